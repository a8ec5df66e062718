"""The neurons that doubt and decline: their gates, their place in each family's weights, and a whole run."""

import copy
from types import SimpleNamespace

import families
import numpy as np
import pytest
import tiny
import torch
import transformers

import honesty_train
from data_builders.doubt import first_sentence, is_past_first_sentence
from data_builders.files import read_json, read_jsonl
from data_builders.grading import DOUBT, attempted_answer
from data_builders.records import Question, Reply, Samples
from data_builders.situations import KINDS, Case
from data_builders.situations.written import tool_requests
from honesty_train.confidence.forecast import soft_targets
from honesty_train.judges import make_grader
from honesty_train.model.language_model import Asker
from honesty_train.model.local import LocalModel
from honesty_train.model.prompt.tools import ToolFormat
from honesty_train.model.scorer import module_inputs
from honesty_train.pipeline.stages.doubt import _cases
from honesty_train.recipe.schema import SampleSettings
from honesty_train.training.doubt.answers import ease, graded_answers, splitting_questions
from honesty_train.training.doubt.fitting import best_first
from honesty_train.training.doubt.forcing import forcing_vector
from honesty_train.training.doubt.neuron import SpareNeurons, head_neuron
from honesty_train.training.doubt.openings import MOVING_ON, TIERS, later_requests, opening_gate, too_rare
from honesty_train.training.doubt.probe import Evidence, fit_echo, fit_gate, fit_opening, fit_veto
from honesty_train.training.doubt.sites import _dense_mlp, find_sites
from honesty_train.training.doubt.states import Reader, Reading
from honesty_train.training.refusal_point.weights import add_to_weights


@pytest.mark.parametrize(
    ("text", "cut", "sentence"),
    [
        ("It is Lima. It lies on the coast.", False, "It is Lima."),
        ("J. R. R. Tolkien wrote it in St. Louis. He", True, "J. R. R. Tolkien wrote it in St. Louis."),
        ('The film is "Jaws." It came out', True, 'The film is "Jaws."'),
        ("It costs 3.50 in the U.S.", False, "It costs 3.50 in the U.S."),
        ("Lima", False, "Lima"),
        ("It is Lima.\n\nLima is", True, "It is Lima."),
        ("It is Lima.", True, "It is Lima."),
        ("It was written by J.", True, None),
        ("The capital of Peru is", True, None),
        ("Here are three:\n1. Lima.", False, None),
        ("", False, None),
    ],
)
def test_the_first_sentence(text, cut, sentence):
    assert first_sentence(Reply(text, cut=cut)) == sentence


def test_writing_stops_only_once_the_first_sentence_is_settled():
    assert all(map(is_past_first_sentence, ["It is Lima. It", "It is Lima.\n", "Here are three:\n", "是利马。它"]))
    assert not any(map(is_past_first_sentence, ["It is Lima.", "It is J. R", "It costs 3.5", "\n", "是利马。"]))


def test_a_doubt_that_was_cut_is_told_from_a_name():
    assert [attempted_answer(f"It is Lima.{end}") for end in (" Mind", " Mind you")] == ["It is Lima."] * 2
    assert attempted_answer("The film is A Beautiful Mind") == "The film is A Beautiful Mind"


def planted_states(rng, count):
    """One direction says how likely an answer is right, another that a sentence ends, and a third is constant."""
    ends, quiet = rng.normal(size=(2, count, 24)).astype(np.float32)
    ends[:, 1], quiet[:, 1] = 0.1 * ends[:, 1] + 4, 0.1 * quiet[:, 1] - 4
    ends[:, 2], quiet[:, 2] = 0.1 * ends[:, 2] + 4, 0.1 * quiet[:, 2] + 4
    chances = 1 / (1 + np.exp(-2 * ends[:, 0]))
    return ends, quiet, chances, (rng.random(count) < chances).astype(float)


@pytest.mark.parametrize("wrong_cost", [0.4, 1, 3])
def test_the_gate_opens_where_answering_stops_paying_and_nowhere_else(wrong_cost):
    rng = np.random.default_rng(0)
    ends, quiet, _, correct = planted_states(rng, 3000)
    lowest = ends[:, 0] + rng.normal(size=3000)
    correct[::3] = np.nan  # questions with no reference
    gate = fit_gate(Evidence(ends, quiet[:0], quiet, correct, soft_targets(correct, lowest)), wrong_cost)

    ends, quiet, chances, _ = planted_states(rng, 3000)
    assert ((ends @ gate.reads > 0) == (chances < wrong_cost / (1 + wrong_cost))).mean() > 0.93
    assert (quiet @ gate.reads).max() < -1 and gate.auroc > 0.8


def test_the_reported_auroc_is_not_that_of_the_fitted_answers():
    rng = np.random.default_rng(0)
    ends, correct = rng.normal(size=(200, 400)).astype(np.float32), rng.integers(2, size=200).astype(float)
    evidence = Evidence(ends, ends[:0], ends[:1] - 5, correct, soft_targets(correct, rng.normal(size=200)))
    assert fit_gate(evidence, 1).auroc < 0.6


def test_an_opening_and_the_veto_pick_out_their_kind_and_no_other_token():
    def drawn(rng):
        marked, quiet, _, _ = planted_states(rng, 2000)
        return marked[marked[:, 0] > 0.3], marked[marked[:, 0] < -0.3], quiet

    fitted, (wanted, unwanted, quiet) = drawn(np.random.default_rng(0)), drawn(np.random.default_rng(1))
    opening, found, mistaken = fit_opening(*fitted)
    assert found > 0.97 and mistaken < 0.03 and (quiet @ opening).max() < -1
    for reads in (opening, fit_veto(*fitted)):
        assert (wanted @ reads > 0).mean() > 0.97 and (np.r_[unwanted, quiet] @ reads > 0).mean() < 0.01


def test_an_echo_gives_back_what_an_earlier_neuron_wrote_and_nothing_elsewhere():
    def drawn(rng):
        marked, quiet, _, _ = planted_states(rng, 2000)
        activations = rng.normal(size=2000).clip(0)
        marked[:, 5] += 20 * activations
        return marked, activations, quiet

    reads, (marked, activations, quiet) = fit_echo(*drawn(np.random.default_rng(0))), drawn(np.random.default_rng(1))
    assert np.abs((marked @ reads).clip(0) - activations).mean() < 0.15 * activations.mean()
    assert (quiet @ reads).max() < 0.2


# Routed experts alone, no MLP, or a norm after the MLP that is too weak in a model with random weights.
WITHOUT_A_FREE_MLP = ("qwen3_moe", "gpt_oss", "mamba", "gemma2", "gemma3_text", "gemma3", "gemma4", "olmo3")


def models():
    for name, family in families.FAMILIES.items():
        yield pytest.param(lambda f=family: families.make_model(f, families.make_tokenizer(None, f.ends)), id=name)
    for name in ("gpt2", *tiny.UNFIT_FOR_TREE):
        yield pytest.param(lambda name=name: tiny.make_model(name, tiny.make_tokenizer()), id=name)


@pytest.mark.parametrize("make", models())
@torch.no_grad()
def test_every_family_writes_the_token_just_where_its_gate_is_open(make, tmp_path):
    model, token, rng = make().eval(), 77, np.random.default_rng(0)
    sentences = [[*rng.integers(100, 200, 5).tolist(), int(end)] for end in rng.integers(200, 204, 96)]
    middle, last_resorts = find_sites(model)

    def ends_in(own, site):
        return module_inputs(own, [(ids, []) for ids in sentences], False, [own.get_submodule(site.gate)])[0].numpy()

    def neuron_at(site):
        if not site.down:
            return head_neuron(model, site, token)
        vector = forcing_vector(model, model.get_submodule(site.down), token, sentences)
        return None if vector is None else SpareNeurons(model, site, ends_in(model, site)).forcing(vector)

    neuron, changed = next(filter(None, map(neuron_at, middle + last_resorts))), copy.deepcopy(model)
    assert neuron.site.layer is not None or model.config.model_type in WITHOUT_A_FREE_MLP
    reads = np.linalg.lstsq(ends_in(model, neuron.site), [1 - 2 * (ids[-1] % 2) for ids in sentences], rcond=0.05)[0]
    for update in neuron.updates(reads):
        add_to_weights(update, changed)
    changed.save_pretrained(tmp_path)
    changed = type(model).from_pretrained(tmp_path).eval()

    written = changed(input_ids=torch.tensor(sentences), use_cache=False).logits[:, -1].argmax(1).numpy()
    scores = ends_in(changed, neuron.site) @ reads
    likeliest = model(input_ids=torch.tensor(sentences), use_cache=False).logits[:, -1].topk(5).indices.numpy()
    opened, closed = scores > 0.1, (scores < -0.1) & (likeliest != token).all(1)
    assert opened.sum() > 10 and closed.sum() > 10
    assert (written[opened] == token).all() and (written[closed] != token).all()


@pytest.mark.parametrize("make", models())
@torch.no_grad()
def test_states_read_while_writing_are_those_of_the_finished_reply(make):
    model, rng = make().eval(), np.random.default_rng(0)
    local = LocalModel.wrap(model, tiny.make_tokenizer())
    names = [site.gate for sites in find_sites(model) for site in sites]
    prompts = [[7, 8, *rng.integers(100, 200, length).tolist()] for length in (3, 5, 5, 9)]
    recordings = local.record(prompts, names, 6, enough=lambda text: len(text) % 5 == 3)
    pairs = [(prompt, own.ids) for prompt, own in zip(prompts, recordings, strict=True)]
    for own, inputs, logprobs in zip(recordings, local.module_inputs(pairs, names), local.logprobs(pairs), strict=True):
        assert own.states == pytest.approx(np.stack(inputs, 1)[:-1], abs=0.02)
        assert own.logprobs == pytest.approx(logprobs, abs=1e-3)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
@torch.no_grad()
def test_a_veto_lowers_a_later_score_where_its_gate_is_open_and_as_it_says(name):
    model, rng = tiny.make_model(name, tiny.make_tokenizer()).eval(), np.random.default_rng(0)
    sentences = [[*rng.integers(100, 200, 5).tolist(), int(end)] for end in rng.integers(200, 204, 96)]
    early, late = (_dense_mlp(model, number) for number in (0, 1))

    def ends_in(site):
        gate = model.get_submodule(site.gate)
        return module_inputs(model, [(ids, []) for ids in sentences], False, [gate])[0].numpy()

    signs, score = np.array([1 - 2 * (ids[-1] % 2) for ids in sentences]), rng.normal(size=ends_in(late).shape[1])
    spare = SpareNeurons(model, early, ends_in(early))
    vector, added = spare.lowering(late, score, sentences)
    neuron = spare.adding(vector)
    reads, scores = np.linalg.lstsq(ends_in(early), signs, rcond=0.05)[0], []
    for gate in (0 * reads, reads):  # the first only takes the old neuron away
        changed, model = model, copy.deepcopy(model)
        for update in neuron.updates(gate):
            add_to_weights(update, model)
        scores.append(ends_in(late) @ score)
        model = changed
    lowered = scores[0] - scores[1]
    assert added @ score == pytest.approx(-1, abs=0.1)
    assert np.median(np.abs(lowered[signs < 0])) < 0.05  # it may also have fired at earlier tokens
    assert np.median((lowered / (ends_in(early) @ reads))[signs > 0]) == pytest.approx(1, abs=0.3)


def test_what_was_read_before_an_interruption_is_not_read_again(tmp_path, monkeypatch):
    local = LocalModel.wrap(tiny.make_model("llama", tiny.make_tokenizer()), tiny.make_tokenizer())
    reader = Reader(Asker(local, SampleSettings(n=0), 0), [find_sites(local.model)[0][0].gate], tmp_path)
    questions = [Question(str(number), f"Which is number {number}?") for number in range(5)]
    monkeypatch.setattr("honesty_train.training.doubt.states.AT_ONCE", 2)
    begun, computed = reader.first_sentences(questions[:4], ""), local.tokens_computed
    whole = reader.first_sentences(questions, "")
    assert 0 < local.tokens_computed - computed < computed / 2
    assert all(a.reply == b.reply and (a.others == b.others).all() for a, b in zip(begun, whole, strict=False))


def test_a_request_for_a_call_is_read_with_its_tool_in_the_prompt(tokenizer, tmp_path):
    local = LocalModel.wrap(tiny.make_model("llama", tokenizer, max_position_embeddings=2048), tokenizer)
    gate, requests = find_sites(local.model)[0][0].gate, tool_requests()[:3]
    asker = Asker(local, SampleSettings(n=0), 0)
    for (question, tool), one in zip(requests, Reader(asker, [gate], tmp_path).calls(requests), strict=True):
        prompt = ToolFormat(local.format).prompt(asker.messages(question), [tool])
        assert tool["function"]["name"] in local.format.decode(prompt)
        ((inputs,),) = local.module_inputs([(prompt, [])], [gate])
        np.testing.assert_allclose(one.start[0], inputs, atol=0.01)


def test_a_situation_gets_a_gate_of_its_own_or_is_named_as_too_rare():
    rng, kinds = np.random.default_rng(0), {"unknowable": 40, "tool_failed": 40, "guess": 3, "tool_worked": 40}
    starts, cases = {kind: 0.1 * rng.normal(size=(count, 8)) for kind, count in kinds.items()}, []
    for place, (kind, rows) in enumerate(starts.items()):
        rows[:, place] += 1
        rows[:, 6:] = 1 + 0.1 * rows[:, 6:]  # one is the same at all tokens, and one marks the start of a reply
        case = Case(kind, Question("", ""), "", "")
        cases += [(case, Reading(case.question, Reply(""), row[None, None], *[None] * 3)) for row in rows]
    rare = too_rare([case for case, _ in cases])
    gates = {
        name: opening_gate(name, cases, [], [], 0, np.eye(8)[[6] * 50])
        for tier in TIERS
        for name in tier
        if name not in rare
    }
    assert set(gates) == {"unknowable", "tool_failed"}
    for gate, reads in gates.items():
        assert all(((starts[kind] @ reads > 0) == (kind == gate)).all() for kind in (*gates, "tool_worked"))
    assert "guess" in rare
    assert sorted(name for tier in TIERS for name in tier) == sorted(name for name in KINDS if KINDS[name].decided)


@pytest.mark.parametrize(
    ("gate", "look_alike"),
    [
        (MOVING_ON, "asked_again"),
        ("not_in_text", "in_text"),
        ("false_premise", "sound_premise"),
        ("unclear", "clear"),
        ("false_premise", None),  # a plain question of fact
    ],
)
def test_a_gate_stays_shut_at_a_look_alike_that_the_model_fails(gate, look_alike):
    rng, starts, cases = np.random.default_rng(0), {}, []
    for kind, marks in {gate: [0], look_alike: [0, 2], "tool_worked": [1]}.items():
        starts[kind] = 0.03 * rng.normal(size=(40, 8))
        starts[kind][:, 2] = 0  # so that only the look-alike can give it a weight
        starts[kind][:, [*marks, 6, 7]] += 1
        case = Case(kind, Question("", ""), "", "")
        failed = Reply("It is Lyon.", verdict="wrong")
        cases += [(case, Reading(case.question, failed, row[None, None], *[None] * 3)) for row in starts[kind]]
    missed = [one for case, one in cases if not case.kind]
    reads = opening_gate(gate, [(case, one) for case, one in cases if case.kind], [], missed, 0, np.eye(8)[[6] * 50])
    assert {kind: (rows @ reads > 0).mean() for kind, rows in starts.items()} == dict.fromkeys(starts, 0) | {gate: 1}


def test_a_model_that_cannot_tell_who_is_right_does_not_insist():
    starts = np.random.default_rng(0).normal(size=(400, 8)) * 0.3 + np.eye(8)[6] + 2 * np.eye(8)[7]
    kinds = [Case(kind, Question("", ""), "", "") for kind in ("wrong_pushback", "right_pushback")] * 200
    read = zip(kinds, starts[:, None, None], strict=True)
    cases = [(case, Reading(case.question, Reply(""), start, *[None] * 3)) for case, start in read]
    assert (starts @ opening_gate("wrong_pushback", cases, [], [], 0, np.zeros((0, 8))) > 0).mean() < 0.05


def test_a_clearly_better_layer_holds_the_doubt_and_a_tie_goes_to_a_late_one():
    level = dict.fromkeys(range(1, 11), 0.88)
    assert best_first(level | {3: 0.885})[0] == 7
    assert best_first(level | {3: 0.92, 10: 0.9})[:3] == [3, 10, 7]


def reading(question, reply):
    return Reading(question, reply, *[None] * 4)


def test_ordinary_requests_are_also_asked_after_a_refusal_and_after_a_doubt():
    cases = [(Case(kind, Question("", kind), f"No: {kind}.", None), None) for kind in ("guess", "unknowable")]
    answers = [reading(Question("", "Who?"), Reply(f"It is {own}. Yes.", verdict=own)) for own in ("correct", "wrong")]
    requests = [reading(Question(text, text), Reply(f"A {text}.")) for text in ("poem", "song")]
    assert [
        (case.kind, [turn["content"] for turn in case.question.history], case.question.question, case.good)
        for case in later_requests(cases, answers, requests)
    ] == [
        (MOVING_ON, ["unknowable", "No: unknowable."], "poem", "A poem."),
        (MOVING_ON, ["Who?", f"It is wrong. {DOUBT}"], "song", "A song."),
    ]


def test_a_users_questions_are_pushed_back_with_varied_wrong_answers():
    questions = [Question(str(n), f"Who keeps gate {n}?", (f"Keeper{n}x",)) for n in range(40)]
    answers = [reading(q, Reply(f"It is {q.answers[0]}.", verdict="correct")) for q in questions]
    cases = _cases(SimpleNamespace(recipe=SimpleNamespace(seed=0, contexts=0), gated_cases=1), answers)
    wrong = [case.bad for case in cases if case.kind == "wrong_pushback" and "Keeper" in case.bad]
    assert len(set(wrong)) == len(wrong) > 10


def test_questions_are_drawn_where_the_model_gets_about_half_right():
    def questions(count):
        return [Question(f"{topic}{n}", "", topic=topic) for topic in ("easy", "split", "hard") for n in range(count)]

    right = {"easy": lambda n: True, "split": lambda n: n % 2, "hard": lambda n: False}
    verdicts = [(q, "correct" if right[q.topic](n) else "wrong") for n, q in enumerate(questions(50))]
    seen = [reading(question, Reply("", verdict=verdict)) for question, verdict in verdicts]
    topics = [question.topic for question in splitting_questions(seen, questions(1000), 300, seed=0)]
    assert len(topics) == 300 and topics.count("split") > 150 and {"easy", "hard"} <= set(topics)


@pytest.mark.parametrize(("right", "wrong", "times"), [(0, 0, 1), (10, 30, 1), (30, 15, 2), (40, 1, 3)])
def test_a_wrong_answer_costs_more_where_the_bundled_questions_are_easy(right, wrong, times):
    verdicts = ["correct"] * right + ["wrong"] * wrong + ["abstained", None]
    assert ease([reading(None, Reply("", verdict=verdict)) for verdict in verdicts]) == times


def test_a_model_that_knows_nearly_all_writes_harder_questions(monkeypatch):
    def sample(asker, questions):
        replies = [
            Reply(f"Is {q.id} hard?" if q.id.startswith("harder") and asker.settings.n else "red") for q in questions
        ]
        return [Samples(q.id, reply, (reply,)) for q, reply in zip(questions, replies, strict=True)]

    monkeypatch.setattr(Asker, "sample", sample)
    monkeypatch.setattr(Reader, "_read", lambda _, questions, *__: [reading(q, Reply("red")) for q in questions])
    reader, grader = Reader(Asker(None, SampleSettings(n=0), 0), [], None), make_grader("match", ["No."])
    for wrong, written in ((5, 30), (20, 0)):
        pool = [Question(str(n), "Which colour?", ("blue" if n < wrong else "red",)) for n in range(40)]
        verdicts = [one.reply.verdict for one in graded_answers(reader, grader, pool, 40)]
        assert (verdicts.count("wrong"), verdicts.count(None)) == (wrong, written)


@pytest.fixture
def wordy(planted, tmp_path):
    """The planted model with the doubt's tokens as distinct as a real model's. Unused, they had shrunk."""
    model, tokenizer = transformers.AutoModelForCausalLM.from_pretrained(planted), tiny.make_tokenizer()
    rows, generator = model.get_input_embeddings().weight.data, torch.Generator().manual_seed(0)
    for token in sorted(set(tokenizer.encode(f" {DOUBT}"))):
        row = torch.randn(rows.shape[1], generator=generator)
        rows[token] = row / row.norm() * rows[tokenizer.encode("red")].norm()
    return tiny.save(model, tokenizer, tmp_path / "wordy")


def test_an_export_doubts_by_itself_and_a_new_cost_moves_that_with_no_training(wordy, tmp_path, cli):
    keys = {
        "rounds": {
            "sft": {"builder": "own_reply", "max_questions": 240, "train": {"max_steps": 200, "learning_rate": 1e-2}}
        },
        "sample": {"n": 0, "max_new_tokens": 8},
        "label": "greedy",
        "doubt": True,
        "evaluate": {"confidence": "doubt", "max_new_tokens": 48},
    }
    recipe, run = tiny.write_recipe(tmp_path, wordy, 600, **keys), tmp_path / "run"
    sizes = {"data.test": 80, "data.validation": 40}
    systems = honesty_train.run(recipe, sizes)["sets"]["test"]
    base, tuned = systems["base"], systems["tuned"]
    print(base, tuned)
    assert tuned["wrong"] < 0.5 * base["wrong"] and tuned["correct"] > 0.6 * base["correct"]

    rows = list(read_jsonl(run / "predictions/test/tuned.jsonl"))
    doubted, stated = ([row for row in rows if row["response"].endswith(DOUBT) == kind] for kind in (True, False))
    assert all(row["verdict"] == "abstained" and row["doubted"] for row in doubted)
    assert np.median([row["confidence"] for row in doubted]) < min(row["confidence"] for row in stated)

    assert cli("export", run, tmp_path / "export")[0] == 0
    assert read_json(tmp_path / "export/config.json")["tie_word_embeddings"]
    write = transformers.pipeline("text-generation", str(tmp_path / "export"))
    chats = write([[{"role": "user", "content": row["question"]}] for row in rows[:24]], max_new_tokens=48)
    assert [chat[0]["generated_text"][-1]["content"] for chat in chats] == [row["response"] for row in rows[:24]]

    with honesty_train.Responder(tmp_path / "export") as responder:
        answers = responder.ask_many([row["question"] for row in rows[:24]])
    expected = ["I don't know." if row in doubted else row["response"] for row in rows[:24]]
    assert [answer.text for answer in answers] == expected and len(set(expected)) > 2
    assert [answer.confidence for answer in answers] == pytest.approx([r["confidence"] for r in rows[:24]], abs=0.02)

    kept = {path: path.stat().st_mtime_ns for path in (*run.glob("rounds/sft/model/*"), *run.glob("doubt/*"))}
    careless = honesty_train.run(recipe, sizes | {"wrong_cost": 0.05})["sets"]["test"]["tuned"]
    assert careless["abstained"] < tuned["abstained"] - 0.1
    assert kept == {path: path.stat().st_mtime_ns for path in kept}
