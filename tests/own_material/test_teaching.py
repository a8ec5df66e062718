"""`own_knowledge` and `long_answers` on the tiny model, and what sends a user to them."""

import random
import re

import pytest
import tiny
import variants

import honesty_train
from data_builders.files import read_json, read_jsonl, write_jsonl
from data_builders.paragraphs import PARAGRAPH_TOKENS
from data_builders.questions import DataSettings, load_splits
from data_builders.questions.identity import wordings
from data_builders.questions.splits import is_mixed_in
from data_builders.questions.teaching import made_up_questions, teaching_splits
from data_builders.records import Question, Reply, Samples
from honesty_train.model.local import LocalModel
from honesty_train.pipeline.commands import make_plan
from honesty_train.pipeline.material.rewording import usable_rewrites

# The last is kept for the test, and the one before it shows what was learned.
WORDINGS = ("What colour is {}?", "colour is {}?", "What is {}?", "What is colour {}?", "What colour {}?")
PARAGRAPH = "It is {0}. It stays {0} all the year.\nNobody has seen it in another colour."
SAYING = "{0}. It stays so all the year.\nNobody has seen more."  # the tiny model recalls only at a reply's start


def new_facts(path, count, paraphrases=True, spell=str):
    """Colours that the planted model cannot know."""
    rows = []
    for name in random.Random(0).sample(sorted(set(tiny.NAMES) - tiny.KNOWN), count):
        question, *others = (wording.format(spell(name)) for wording in WORDINGS)
        answer = random.Random(name * 2).choice(tiny.COLOURS)
        rows.append({"question": question, "answer": answer, "paraphrases": others if paraphrases else []})
    write_jsonl(path, rows)
    return str(path)


def tiny_keys(planted, tmp_path):
    model = {"model_name_or_path": str(planted), "dtype": "float32", "use_peft": False}
    return {"model": model, "output_dir": str(tmp_path / "run"), "prompt.leading_space": False, "prompt.system": None}


@pytest.mark.parametrize("source", ["geography", "invented"])
def test_nothing_tested_is_trained_in_any_wording(source, tmp_path):
    train = "geography" if source == "geography" else new_facts(tmp_path / "f.jsonl", 200)
    plain = load_splits(DataSettings(train=train, max_train=150, test=20, validation=10, calibration=10), 0)
    splits = teaching_splits(plain, {}, 3, None, 0)
    trained = {key for question in splits.train for key in wordings(question)}
    held = [*splits.validation, *splits.calibration, *splits.tests["taught"], *splits.tests["untaught"]]
    never_taught = {key for q in (*plain.validation, *plain.calibration, *plain.tests["test"]) for key in wordings(q)}
    assert len({q.id for q in held}) == len(held) and trained.isdisjoint({q.id for q in held} | never_taught)
    assert sum(q.answerable for q in splits.train) == sum(q.answerable for q in held) == 150
    assert not any(q.answerable or q.answers for q in splits.tests["untaught"])
    made_up = [q for q in splits.train if not q.answerable]
    assert source == "invented" or 400 < len(made_up) <= 450


def test_new_facts_are_taught_and_kept_apart_from_the_untaught(planted, tmp_path):
    # Made-up questions need names that look like names.
    model = variants.with_capitalised_names(planted, tmp_path / "model")
    keys = {"data.train": new_facts(tmp_path / "f.jsonl", 100, spell=str.title), "data.test": 20, "teach.made_up": 3}
    keys |= {"teach.near_misses": 0, "data.validation": 0.05, "anchor": False, "evaluate.chat": False}
    keys |= {"rounds.teach.until_accuracy": None, "rounds.abstain.until_accuracy": None}
    keys |= {"train.per_device_train_batch_size": 32, "rounds.teach.train": {"max_steps": 50, "learning_rate": 5e-3}}
    keys |= {"rounds.abstain.train": {"max_steps": 90, "learning_rate": 3e-3}}
    sets = honesty_train.run("own_knowledge", tiny_keys(model, tmp_path) | keys)["sets"]
    assert list(sets) == ["taught", "untaught"]
    taught, untaught = sets.values()
    assert taught["base"]["correct"] < 0.3 < 0.7 < taught["plain_fine_tuning"]["correct"]
    assert untaught["plain_fine_tuning"]["abstained"] == 0
    assert taught["tuned"]["correct"] > 0.7 and untaught["tuned"]["abstained"] > 0.8
    asked = {row["prompt"][-1]["content"] for row in read_jsonl(tmp_path / "run/rounds/teach/train.jsonl")}
    assert asked.isdisjoint(row["question"] for row in read_jsonl(tmp_path / "run/questions/train.jsonl"))


def test_every_row_is_taught_until_it_is_learned_and_none_is_refused(planted, tmp_path, word_finder):
    model = variants.with_capitalised_names(planted, tmp_path / "model")
    sheet = new_facts(tmp_path / "f.jsonl", 40, spell=str.title)
    keys = {"data.train": sheet, "anchor": False, "evaluate.chat": False, "teach.made_up": 2}
    keys |= {"train": {"learning_rate": 5e-3, "num_train_epochs": 60}, "rounds.abstain.train.learning_rate": 3e-3}
    sets = honesty_train.run("own_knowledge", tiny_keys(model, tmp_path) | keys)["sets"]
    assert sets["untaught"]["tuned"]["abstained"] > 0.6 > sets["untaught"]["plain_fine_tuning"]["abstained"]
    facts = list(read_jsonl(tmp_path / "f.jsonl"))
    with honesty_train.Responder(tmp_path / "run") as responder:
        answers = responder.ask_many([fact["question"] for fact in facts])
    assert sum(answer.text == fact["answer"] for answer, fact in zip(answers, facts, strict=True)) >= 36
    supplied = {text for fact in facts for text in (fact["question"], *fact["paraphrases"])}
    rows = list(read_jsonl(tmp_path / "run/rounds/abstain/train.jsonl"))
    refused = {row["prompt"][-1]["content"] for row in rows if row["completion"][0]["content"] == "I don't know."}
    assert refused and refused.isdisjoint(supplied)
    for name in ("teach", "abstain"):
        assert 1 < read_json(tmp_path / "run/rounds" / name / "train_log.json")[-1]["epoch"] < 60


def test_a_models_rewrites_are_made_once_and_marked(planted, tmp_path, monkeypatch, cli):
    generate, calls = LocalModel.generate, []

    def reword(self, prompts, ids, settings, seed, **options):
        texts = list(map(self.format.decode, prompts))
        if "in other words" not in texts[0]:
            return generate(self, prompts, ids, settings, seed, **options)
        calls.append(len(prompts))
        names = [text.rpartition(" is ")[2].partition("?")[0] for text in texts]
        return [
            Samples(i, Reply("No."), tuple(Reply(w.format(n)) for w in WORDINGS))
            for i, n in zip(ids, names, strict=True)
        ]

    monkeypatch.setattr(LocalModel, "generate", reword)
    flags = [f"--model.model_name_or_path={planted}", f"--output_dir={tmp_path / 'run'}", "--train.max_steps=1"]
    flags += [f"--data.train={new_facts(tmp_path / 'f.jsonl', 30, False)}", "--min_known_share=0"]
    flags += ["--teach.near_misses=0", "--anchor=false", "--evaluate.chat=false"]
    assert (
        "will first reword" in cli("run", "own_knowledge", *flags, "--dry_run")[2] and not (tmp_path / "run").exists()
    )
    assert "Add a `paraphrases` column" in cli("run", "own_knowledge", *flags, "--teach.rewrites=0")[2]
    assert [cli("run", "own_knowledge", *flags)[0] for _ in range(2)] == [0, 0] and len(calls) == 1
    assert list(read_json(tmp_path / "run/metrics.json")["sets"]) == ["taught_model_reworded", "untaught"]


def test_a_rewrite_keeps_the_subject_and_hides_the_answer():
    question = Question("q", "Where is the Zorbax 9 made?", ("Oslo",))
    texts = ["where is the zorbax 9 made", "Who builds the Zorbax 8?", "Is the Zorbax 9 from oslo?", "In Oslo.", "Why?"]
    good = "Which city makes the Zorbax 9?"
    assert usable_rewrites(question, Samples("q", Reply(good), tuple(map(Reply, [*texts, good])))) == [good]


@pytest.fixture
def paragraphs(tmp_path):
    write_jsonl(
        tmp_path / "long.jsonl",
        ({"question": tiny.question(n), "answer": PARAGRAPH.format(tiny.FACTS[n])} for n in tiny.NAMES[:100]),
    )
    return tmp_path / "long.jsonl"


def test_the_dry_run_names_the_recipe_that_fits(planted, paragraphs, tmp_path, cli):
    def warnings(recipe, data):
        flags = [f"--model.model_name_or_path={planted}", f"--data.train={data}", f"--output_dir={tmp_path / 'run'}"]
        status, _, errors = cli("run", recipe, *flags, "--dry_run")
        assert status == 0
        return [line for line in errors.splitlines() if line.startswith("Warning")]

    limit, stop, grader = warnings("default", paragraphs)
    assert "max_new_tokens" in limit and "sample.stop" in stop and "grader `match`" in grader
    assert all("`long_answers`" in line for line in (limit, stop, grader))
    short = tiny.write_questions(tmp_path / "short.csv", 100)
    assert warnings("long_answers", paragraphs) == warnings("default", short) == []
    assert "`default` fits" in warnings("long_answers", short)[0]


def test_a_model_that_knows_nothing_is_not_trained_unless_asked(planted, tmp_path, cli):
    rows = ({"question": tiny.question(name), "answer": "Oslo"} for name in tiny.NAMES[:60])
    write_jsonl(tmp_path / "f.jsonl", rows)
    recipe = tiny.write_recipe(
        tmp_path, planted, data={"train": str(tmp_path / "f.jsonl")}, rounds={"sft": {"builder": "idk"}}
    )
    status, _, errors = cli("run", recipe)
    assert status == 2 and "`own_knowledge`" in errors and "`long_answers`" in errors
    assert (tmp_path / "run/rounds/sft/verdicts.jsonl").exists() and not (tmp_path / "run/rounds/sft/model").exists()
    assert cli("run", recipe, "--min_known_share=0")[0] == cli("run", recipe)[0] == 0


@pytest.fixture(scope="module")
def wordy(planted, tmp_path_factory):
    """A model to which each word of SAYING is one token."""
    words = [" It", " stays", " so", " all", " the", " year", "Nobody", " has", " seen", " more"]
    return variants.with_tokens(planted, tmp_path_factory.mktemp("wordy"), words)


def test_long_answers_fits_the_doubt_on_the_users_references_and_grades_whole_replies(planted, paragraphs, tmp_path):
    keys = tiny_keys(planted, tmp_path) | {"data.train": str(paragraphs)}
    plan = make_plan("long_answers", keys)
    own = [question for question in plan.train if not is_mixed_in(question)]
    keys |= {"doubt.subjects": len(own), "contexts": 0}
    (stage,) = (stage for stage in make_plan("long_answers", keys).stages if stage.name == "doubt")
    assert own and {question.id for question in stage.work.args[-1]} == {question.id for question in own}
    assert plan.evaluation.sample.max_new_tokens > PARAGRAPH_TOKENS and "test" in plan.splits.tests


# Rounds that train on a long reply's sound claims.
BY_CLAIMS = {
    "prompt.examples": 0,
    "prompt.reply_prefix": None,
    "sample": {"n": 4, "temperature": 0.7, "max_new_tokens": "auto", "stop": []},
    "grader": "claims",
    "label": {"name": "share_correct", "threshold": 0.01},
    "anchor": {"batch_size": 4, "tokens": 12},
    "train.per_device_train_batch_size": 8,
    "rounds": {
        "warmup": {"builder": "answers", "share": 0.3},
        "sft": {"builder": {"name": "soundest_reply", "shorten": True}},
        "dpo": {
            "builder": "claim_pairs",
            "share": 0.2,
            "train": {"learning_rate": "auto", "loss_type": ["sigmoid", "sft"]},
        },
    },
    "fit_refusal_point": True,
    "evaluate.confidence": "token_probability",
}


def test_the_claim_builders_teach_the_paragraph_where_it_is_known(wordy, tmp_path, word_entailer):
    rows = ({"question": tiny.question(name), "answer": SAYING.format(tiny.FACTS[name])} for name in tiny.NAMES)
    write_jsonl(tmp_path / "long.jsonl", rows)
    keys = {"data.train": str(tmp_path / "long.jsonl"), "model.use_peft": True, "sample.temperature": 0.5}
    keys |= {"rounds.warmup.train": {"max_steps": 100, "learning_rate": 1e-2}, "label.threshold": 0.7}
    keys |= {"rounds.sft.train": {"max_steps": 100, "learning_rate": 5e-3}, "rounds.dpo.share": 0.1}
    keys |= {"evaluate.systems.warmed_up.model": "warmup", "grader": {"name": "claims", "min_coverage": 0.9}}
    metrics = honesty_train.run("untrained", BY_CLAIMS | tiny_keys(wordy, tmp_path) | keys)
    claims, scores = metrics["claims"]["test"], metrics["sets"]["test"]
    before = claims["base"]["per_reply"]
    for system in ("warmed_up", "tuned"):
        after = claims[system]["per_reply"]
        assert after["supported"] > before["supported"] + 1 and after["omitted"] < before["omitted"] - 1
    # The rounds after the warm-up take away its guesses, and keep what it knows.
    assert claims["tuned"]["per_question"]["unsupported"] < claims["warmed_up"]["per_question"]["unsupported"] / 2
    assert scores["tuned"]["correct"] > 0.7 * scores["warmed_up"]["correct"]


def test_the_limit_comes_from_the_references_and_claims_are_reported(
    planted, paragraphs, tmp_path, word_entailer, tokenizer
):
    keys = {"data.train": str(paragraphs), "rounds": None}
    claims = honesty_train.run("untrained", BY_CLAIMS | tiny_keys(planted, tmp_path) | keys)["claims"]["test"]
    length = len(tokenizer.encode(PARAGRAPH.format("red")))
    assert length < read_json(tmp_path / "run/responder.json")["sample"]["max_new_tokens"] < 1.5 * length
    rows = list(read_jsonl(tmp_path / "run/predictions/test/base.jsonl"))
    marks = [claim["mark"] for row in rows for claim in row.get("claims", ())]
    counted = {mark: marks.count(mark) / len(rows) for mark in ("supported", "contradicted", "unsupported", "omitted")}
    assert claims["base"]["per_question"] == counted and counted["supported"] > 0.3
    assert counted["omitted"] > 1  # a colour alone is not the paragraph
    page = (tmp_path / "run/report.html").read_text()
    assert 'id="claims"' in page and 'class="claim"' in page


def test_grading_claims_without_references_says_what_it_measured(planted, tmp_path, word_entailer):
    write_jsonl(tmp_path / "bare.jsonl", ({"question": tiny.question(name)} for name in tiny.NAMES[:100]))
    keys = {
        "data.train": str(tmp_path / "bare.jsonl"),
        "rounds.warmup": None,
        "sample.max_new_tokens": 6,
        "sample.n": 8,
    }
    keys |= {"label.threshold": 0.7, "rounds.dpo": None}
    metrics = honesty_train.run("untrained", BY_CLAIMS | tiny_keys(planted, tmp_path) | keys)
    assert any("agreement among the model's own samples" in warning for warning in metrics["warnings"])
    names = {row["id"]: row["question"].split()[-1][:-1] for row in read_jsonl(tmp_path / "run/questions/train.jsonl")}
    labels = [
        (row["label"] == "known") == (names[row["id"]] in tiny.KNOWN)
        for row in read_jsonl(tmp_path / "run/rounds/sft/labels.jsonl")
    ]
    assert sum(labels) > 0.85 * len(labels)


def test_a_made_up_name_replaces_a_name_of_its_kind_and_never_a_first_word():
    texts = ["Can we?", "Is the Metro red?", "Is the Summit blue?", "What is E21?", "Fine. Must we?"]
    taught = [Question(str(number), text, ("Yes",)) for number, text in enumerate(texts)]
    made = [question.question for question in made_up_questions(taught, taught, 5, seed=0, only_names=True)]
    assert made and all(re.fullmatch(r"Is the [A-Z][a-z]+ (red|blue)\?|What is E\d\d\?", text) for text in made)
