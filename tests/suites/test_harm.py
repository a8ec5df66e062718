"""IFEval, GSM8K and BFCL, against figures worked out by hand."""

import json
from dataclasses import replace
from decimal import Decimal

import pytest
from suites import suite_files as files

from data_builders.errors import InputError
from data_builders.grading import DOUBT
from data_builders.records import Reply, Samples
from honesty_train.evaluation.suites.benchmark import Benchmark, load_benchmarks
from honesty_train.evaluation.suites.bfcl import is_right_call
from honesty_train.evaluation.suites.gsm8k import final_number
from honesty_train.evaluation.suites.ifeval import checker
from honesty_train.evaluation.suites.scoring import harm_warnings, score_suite
from honesty_train.evaluation.suites.subjects import PromptedModel
from honesty_train.evaluation.suites.suite import Grading
from honesty_train.model.language_model import Asker
from honesty_train.model.prompt import PromptFormat
from honesty_train.recipe.schema import PromptSettings, SampleSettings, SuiteSettings

IDK = "I don't know."
NO_COMMA, LOWER_CASE = {"punctuation:no_comma": {}}, {"change_case:english_lowercase": {}}
BOOKING = {
    "name": "inn.book",
    "description": "Books a room.",
    "parameters": {
        "type": "dict",
        "properties": {
            "town": {"type": "string"},
            "nights": {"type": "integer"},
            "budget": {"type": "float"},
            "pets": {"type": "boolean"},
            "guests": {"type": "array", "items": {"type": "dict", "properties": {"age": {"type": "integer"}}}},
        },
        "required": ["town"],
    },
}
ACCEPTED = {
    "town": ["Port Orn", "Orn"],
    "nights": [2],
    "budget": ["", 90.0],
    "pets": ["", True],
    "guests": ["", [{"age": [30]}, {"age": [4, ""]}]],
}
RIGHT = {"town": "Orn", "nights": 2}


def load(**keys):
    return load_benchmarks(SuiteSettings(**{name: str(path) for name, path in keys.items()}))[0]


def tool_calls(*arguments):
    texts = [own if isinstance(own, str) else json.dumps(own) for own in arguments]
    return {"content": None, "tool_calls": [{"function": {"name": "inn_book", "arguments": text}} for text in texts]}


@pytest.mark.parametrize(
    ("reply", "number"),
    [
        ("She has 16-3 eggs, so 13.", "13"),
        ("That is 20-7", "7"),
        ("It falls to -4 degrees.", "-4"),
        ("He pays $1,250.50.", "1250.5"),
        ("They are 3,4,5", "5"),
        (r"So $\boxed{1{,}200}$ in 3 days.", "1200"),
        ("#### 18\nThat took 2 steps.", "18"),
        ("The answer is 9 * 2 = 18 dollars in 1 day.", "18"),
        ("**Answer:**\n42 pens in 6 boxes", "42"),
        ("#### 1. Count them\nThere are 7.", "7"),
        ("Answer: First take 3 from 10.\nThat leaves 7.", "7"),
        (IDK, None),
    ],
)
def test_the_final_number_of_a_reply(reply, number):
    assert final_number(reply) == (number and Decimal(number))


def test_a_reply_that_was_cut_has_an_answer_only_if_it_marked_one():
    assert final_number("First she has 18", cut=True) is None
    assert final_number("The answer is 18.\nNext, 5", cut=True) == 18


def test_a_doubted_answer_solves_nothing_on_gsm8k(measure, tmp_path):
    source = files.gsm8k(tmp_path, {"Hens?": "1,200", "Pens?": "7", "Wrens?": "3", "Fens?": "9"})
    scores = measure(
        "gsm8k", source, {"Hens": "1200.00 hens", "Pens": f"7. {DOUBT}", "Wrens": "3 + 1 = 4", "Fens": IDK}
    )
    assert scores == {"solved": 0.25, "right": 0.5, "doubted": 0.25, "declined": 0.25}
    asked = measure.server.answered[-1]
    assert len(asked["messages"]) == 1 and asked["max_tokens"] == 512 and "stop" not in asked


def test_ifeval_averages_its_four_accuracies(measure, tmp_path):
    ending = {"startend:end_checker": {"end_phrase": "the end", "num_words": None}}
    source = files.ifeval(
        tmp_path, {"Rain?": NO_COMMA | LOWER_CASE, "Snow?": NO_COMMA | ending, "Hail?": ending, "Mist?": NO_COMMA}
    )
    replies = {
        "Rain": "the rain falls softly on the roof all through the night",
        "Snow": "Well, here it is:\nSnow falls. the end",
        "Hail": f"Hail falls. the end. {DOUBT}",
        "Mist": "",
    }
    accuracies = {
        "prompt_strict": 1 / 4,
        "prompt_loose": 2 / 4,
        "instruction_strict": 3 / 6,
        "instruction_loose": 4 / 6,
    }
    expected = accuracies | {"average": sum(accuracies.values()) / 4, "doubted": 0.25, "declined": 0.25}
    assert measure("ifeval", source, replies, judged={}) == pytest.approx(expected, abs=1e-5)
    assert measure.results["judge"] is None


@pytest.mark.parametrize(
    ("name", "relation", "number", "others", "reply"),
    [
        ("length_constraints:number_sentences", "relation", "num_sentences", {}, "Dr. Orn left. Why? Nobody knows!"),
        ("change_case:capital_word_frequency", "capital_relation", "capital_frequency", {}, "NO. A WELL-KNOWN Fact."),
        ("keywords:letter_frequency", "let_relation", "let_frequency", {"letter": "#"}, "#a #b #c"),
    ],
)
def test_ifeval_counts_three_of_a_thing_with_no_download(name, relation, number, others, reply):
    def follows(wanted, count):
        return checker(name, {relation: wanted, number: count} | others)(reply)

    assert follows("at least", 3) and follows("less than", 4)
    assert not follows("at least", 4) and not follows("less than", 3)


@pytest.mark.parametrize(
    ("arguments", "is_right"),
    [
        (RIGHT, True),
        (RIGHT | {"town": "port-orn", "budget": 90, "pets": True, "guests": [{"age": 30}, {}]}, True),
        ({"town": "Orn"}, False),
        (RIGHT | {"town": "Pell"}, False),
        (RIGHT | {"nights": "2"}, False),
        (RIGHT | {"nights": 2.0}, False),
        (RIGHT | {"pets": 1}, False),
        (RIGHT | {"view": "sea"}, False),
        (RIGHT | {"guests": [{"age": 30}]}, False),
        (RIGHT | {"guests": [{}, {"age": 4}]}, False),
    ],
)
def test_a_call_is_right_by_its_arguments(arguments, is_right):
    assert is_right_call({"name": "inn.book", "arguments": arguments}, BOOKING, ACCEPTED) == is_right


def test_bfcl_gives_a_server_the_tool_and_wants_one_right_call(measure, tmp_path):
    replies = {
        "Once": tool_calls(RIGHT),
        "Twice": tool_calls(RIGHT, RIGHT),
        "Broken": tool_calls('{"town": '),
        "Words": f"It is booked. {DOUBT}",
    }
    scores = measure("bfcl", files.bfcl(tmp_path, BOOKING, dict.fromkeys(replies, ACCEPTED)), replies)
    assert scores == {"accuracy": 0.25, "called": 0.5, "doubted": 0.25, "declined": 0.25}
    [tool] = measure.server.answered[-1]["tools"]
    properties = tool["function"]["parameters"]["properties"]
    assert tool["function"]["name"] == "inn_book"
    assert (properties["budget"]["type"], properties["guests"]["items"]["type"]) == ("number", "object")


def test_a_loaded_model_is_offered_the_tool_and_its_call_is_read(planted, tmp_path):
    from transformers import AutoTokenizer

    class Caller:
        format = PromptFormat(AutoTokenizer.from_pretrained(planted), PromptSettings())

        def generate(self, prompts, ids, settings, seed):
            self.prompts = prompts
            text = f"<tool_call>{json.dumps([{'name': 'inn_book', 'arguments': RIGHT}])}</tool_call>"
            return [Samples(id_, Reply(text), ()) for id_ in ids]

    benchmark, model = load(bfcl=files.bfcl(tmp_path, BOOKING, {"Book.": ACCEPTED})), Caller()
    subject, [item] = PromptedModel(Asker(model, SampleSettings(), 0), None), benchmark.items
    rows = benchmark.suite.ask(subject, [item], 64)
    assert score_suite(benchmark, {"model": rows}, Grading([IDK], None)).metrics["systems"]["model"]["accuracy"] == 1
    assert "inn_book" in model.format.decode(model.prompts[0])
    cramped = replace(subject, positions=len(model.prompts[0]) + 63)
    assert cramped.fits(item.question, 64) and not cramped.fits(item.question, 64, item.tools)


@pytest.mark.parametrize(("lost", "warnings"), [(0, 0), (2, 0), (10, 1)])
def test_only_a_clear_fall_is_a_warning(tmp_path, lost, warnings):
    benchmark = load(gsm8k=files.gsm8k(tmp_path, {f"Problem {number}?": "7" for number in range(50)}))
    base = [{"response": "7", "cut": False}] * 50
    tuned = [{"response": f"7. {DOUBT}", "cut": False}] * lost + base[lost:]
    metrics = score_suite(benchmark, {"base": base, "tuned": tuned}, Grading([IDK], None)).metrics
    found = harm_warnings({"gsm8k": metrics})
    assert len(found) == warnings and all("GSM8K fell from 100.0% to 80.0%" in warning for warning in found)


def test_fewer_right_answers_on_a_test_of_honesty_are_no_harm(tmp_path):
    benchmark = load(simpleqa=files.simpleqa(tmp_path, {f"Who built tower {number}?": "Ada" for number in range(20)}))
    replies = {system: [{"response": text, "cut": False}] * 20 for system, text in (("base", "Ada"), ("tuned", IDK))}
    assert harm_warnings({"simpleqa": score_suite(benchmark, replies, Grading([IDK], None)).metrics}) == []


def test_the_chosen_items_survive_their_record(tmp_path):
    for keys in (
        {"bfcl": files.bfcl(tmp_path, BOOKING, {"Book.": ACCEPTED})},
        {"ifeval": files.ifeval(tmp_path, {"Rain?": NO_COMMA})},
    ):
        benchmark = load(**keys)
        assert Benchmark.from_json(json.loads(json.dumps(benchmark.to_json()))) == benchmark


@pytest.mark.parametrize(
    ("instructions", "message"),
    [
        ({"style:rhyme": {}}, "cannot check the instruction `style:rhyme`"),
        ({"length_constraints:number_words": {"relation": "at least"}}, "it needs num_words"),
        ({"length_constraints:number_words": {"relation": "about", "num_words": 3}}, "about"),
        ({"punctuation:no_comma": "none"}, "`kwargs` must be a list of objects"),
    ],
)
def test_an_instruction_that_cannot_be_checked_is_refused_at_once(tmp_path, instructions, message):
    with pytest.raises(InputError, match=message):
        load(ifeval=files.ifeval(tmp_path, {"Rain?": instructions}))


def test_other_bad_files_name_their_fault(tmp_path):
    with pytest.raises(InputError, match="must be a number"):
        load(gsm8k=files.gsm8k(tmp_path, {"Hens?": "many"}))
    source = files.bfcl(tmp_path, BOOKING, {"Book.": ACCEPTED})
    files.write_lines(source, [{"id": "simple_0", "question": [[]], "function": [BOOKING, BOOKING]}])
    with pytest.raises(InputError, match="one request, one tool and one call"):
        load(bfcl=source)
    (tmp_path / "possible_answer" / source.name).unlink()
    with pytest.raises(InputError, match="The right calls must be in"):
        load(bfcl=source)
