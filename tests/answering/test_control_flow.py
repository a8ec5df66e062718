"""Each way of answering with a scripted model: which prompts it sends, in which order, and when it stops."""

import math
from dataclasses import replace

import numpy as np
import pytest

from data_builders.errors import InputError
from data_builders.labels import grade_samples
from data_builders.records import Passage, Question, Reply
from honesty_train.answering import Answerer, Helpers, find_way
from honesty_train.answering.loops import approves
from honesty_train.answering.turn import STYLES
from honesty_train.evaluation.results import audit
from honesty_train.judges import make_grader
from honesty_train.model.language_model import Asker, collect_samples
from honesty_train.model.prompt import PromptFormat
from honesty_train.model.store import ModelStore
from honesty_train.recipe.schema import Recipe, SampleSettings
from honesty_train.run_dir import RunDir

QUESTION = Question("q", "What is the capital of Peru? {answer}", ("Lima",))
REFUSAL = "I don't know."
PASSAGES = [Passage("a", "Cusco is in Peru."), Passage("b", "Lima is the capital\nof Peru."), Passage("c", "Oslo")]


class ScriptedModel:
    """Gives the script's lines in order: a text for a reply, or a list of shares for a choice among tokens."""

    def __init__(self, prompt_format, script):
        self.format, self.script, self.prompts, self.batches = prompt_format, list(script), [], []
        self.scored = []

    def generate(self, prompts, ids, settings, seed):
        self.prompts += map(self.format.decode, prompts)
        self.batches.append(len(prompts))
        drawn = [[Reply(self.script.pop(0), 1, -1.0, 2) for _ in range(settings.n or 1)] for _ in prompts]
        return [collect_samples(i, r[0], r[: settings.n]) for i, r in zip(ids, drawn, strict=True)]

    def logprobs(self, pairs):
        shares = self.script.pop(0)
        self.scored += [self.format.decode(prompt + reply) for prompt, reply in pairs]
        if isinstance(shares, dict):  # a probability for some of the tokens
            ((_, ids),) = pairs
            return [np.log([shares.get(self.format.decode([token]).strip(), 1.0) for token in ids])]
        assert len(shares) == len(pairs)
        return [np.log([share + 1e-9]) for share in shares]


def two_faults(question, reply):
    assert not question.answers
    return [] if reply == "Lima" else ["First fault.", "Second fault."]


def says_maybe(question, reply):
    return "maybe"


@pytest.fixture
def answer(tokenizer, tmp_path):
    def run(way, *script, questions=(QUESTION,), n=0, critic=None, **keys):
        recipe = Recipe(output_dir="x", model={"model_name_or_path": "x"}, data={}, **keys)
        run.model = ScriptedModel(PromptFormat(tokenizer, recipe.prompt), script)
        helpers = Helpers(recipe, ModelStore(recipe, RunDir(tmp_path)), PASSAGES, lambda: make_grader("match"))
        helpers.critic = lambda _: critic
        helpers.consulted = lambda name, own: replace(own, model=ScriptedModel(run.model.format, [name]))
        answerer = Answerer(find_way(way, recipe), Asker(run.model, SampleSettings(n=n), 0), helpers)
        run.samples = answerer.sample(questions)
        assert not run.model.script, "the way stopped early"
        run.prompts = run.model.prompts
        return run.samples[0].greedy

    return run


@pytest.mark.parametrize("style", STYLES)
def test_a_style_reasons_and_then_gives_only_the_answer(answer, style):
    reply = answer(style, "Cusco was once.", "Lima")
    assert reply.text == "Lima" and [step.name for step in reply.trace] == [style, "answer"]
    assert QUESTION.question in answer.prompts[0] and f"Cusco was once.\n\n{QUESTION.question}" in answer.prompts[1]


def test_a_vote_groups_spellings_and_can_abstain(answer):
    reply = answer("vote", "Cusco", "Lima", "lima.", "Quito", "LIMA")
    assert reply.text == "Lima" and reply.support == pytest.approx(math.log(0.6))
    assert sum(step.calls for step in reply.trace) == 5
    assert answer({"name": "vote", "n": 3, "min_share": 0.5}, "a", "b", "c").text == REFUSAL
    assert answer({"name": "vote", "n": 2, "style": "step_back"}, "x", "Lima", "y", "Lima").text == "Lima"


def test_a_vote_counts_the_recipes_refusals_as_one(answer):
    refusals = ["Ask the desk.", "Beats me, friend."]
    assert answer("vote", "Cusco", *refusals, "Cusco", REFUSAL, refusals=refusals).text == refusals[0]


def test_self_refine_revises_with_its_whole_history_until_accepted(answer):
    reply = answer(
        {"name": "self_refine", "rounds": 5}, "Cusco", "No, too high.", "Quito", "No. Ecuador.", "Lima", "Yes"
    )
    assert (reply.text, reply.draft.text) == ("Lima", "Cusco")
    assert all(text in answer.prompts[4] for text in ("Cusco", "too high", "Quito", "Ecuador"))
    assert [step.accepted for step in reply.trace if step.name == "check"] == [False, False, True]


def test_a_loop_ends_at_its_bound_and_may_abstain_there(answer):
    assert answer({"name": "self_refine", "rounds": 1}, "a", "No.", "b").text == "b"
    assert answer({"name": "self_refine", "rounds": 1, "abstain": True}, "a", "No.", "b", "No.").text == REFUSAL
    assert answer({"name": "self_refine", "rounds": 1}, "a", "No.", "").text == "a"


@pytest.mark.parametrize("way", ["self_refine", "reflexion", "dera", "refiner", "chain_of_verification"])
@pytest.mark.parametrize("critique", ["", "Peru is lovely in spring."])
def test_an_unreadable_critique_keeps_the_answer_and_is_counted(answer, way, critique):
    reply = answer(way, *["Think."] * (way == "refiner"), "Lima", critique)
    assert reply.text == "Lima" and reply.draft is None
    assert audit(make_grader("match"), [QUESTION], [reply])["unreadable"] == 1


@pytest.mark.parametrize(
    ("text", "verdict"),
    [
        ("Yes, it is.", True),
        ("**No.** It is Lima.", False),
        ("INCORRECT", False),
        ("The proposed answer is not correct.", False),
        ("The proposed answer is correct.", True),
        ("<think>No.</think>Yes", True),
        ("No problems at all.", None),
        ("Correct answer: Lima", None),
        ("Nobody knows", None),
        ("Yesterday it was", None),
    ],
)
def test_critiques_are_read_strictly(text, verdict):
    assert approves(text) is verdict


def test_reflexion_starts_afresh_from_a_bounded_memory(answer):
    script = ["Cusco", "look north", "Quito", "stay in the country", "Lima"]
    assert answer({"name": "reflexion", "rounds": 3, "memory": 1}, *script, verifier="answers").text == "Lima"
    assert "look north" in answer.prompts[2] and "Cusco" not in answer.prompts[2]
    assert "stay in the country" in answer.prompts[4] and "look north" not in answer.prompts[4]


def test_the_decider_revises_only_on_objections_that_it_accepts(answer):
    assert answer("dera", "Cusco", "No, too cold.", "No.", "No, not the seat.", "Yes.", "Lima").text == "Lima"
    assert "Already raised: No, too cold." in answer.prompts[3]
    assert "not the seat" in answer.prompts[5] and "too cold" not in answer.prompts[5]


def test_refiner_shows_numbered_steps_to_another_model(answer, tokenizer):
    from honesty_train.recipe.schema import PromptSettings

    critic = ScriptedModel(PromptFormat(tokenizer, PromptSettings()), ["Step 2 is wrong: Cusco.", "No step is wrong."])
    way = {"name": "refiner", "critic": "other"}
    assert answer(way, "It is Peru. Step 2: So Cusco.", "Cusco", "So Lima.", "Lima", critic=critic).text == "Lima"
    assert "1. It is Peru.\n2. So Cusco.\n" in critic.prompts[0] and "Step 2 is wrong" in answer.prompts[2]


def test_checking_questions_are_answered_without_the_draft(answer):
    way = {"name": "chain_of_verification", "questions": 2}
    assert answer(way, "Cusco", "Where is congress?\n2. How big?\n3. Why?", "in Lima", "vast", "Lima").text == "Lima"
    assert "Where is congress?" in answer.prompts[2] and "Cusco" not in answer.prompts[2] + answer.prompts[3]
    assert "Where is congress? in Lima\nHow big? vast" in answer.prompts[4]


@pytest.mark.parametrize(("feedback", "told"), [("none", 0), ("first", 1), ("all", 2)])
def test_the_three_levels_of_feedback(answer, feedback, told):
    reply = answer({"name": "verified", "feedback": feedback}, "Cusco", "Lima", verifier=f"{__name__}:two_faults")
    assert reply.text == "Lima" and answer.prompts[1].count(" fault.") == told


def test_resampling_tells_the_model_nothing(answer):
    assert answer({"name": "resample", "rounds": 2}, "a", "b", "c", verifier="answers").text == "c"
    assert len(set(answer.prompts)) == 1


def test_questions_share_batches_and_leave_them_as_they_finish(answer):
    questions = [Question(str(n), f"Question {n}?", ("x",)) for n in range(3)]
    answer("self_refine", "a", "b", "c", "Yes", "No.", "Yes", "d", "Yes", questions=questions)
    assert answer.model.batches == [3, 3, 1, 1] and [s.greedy.text for s in answer.samples] == ["a", "d", "c"]


def test_the_audit_counts_changes_and_the_critics_mistakes(answer):
    scripts = [("Lima", "No.", "Cusco"), ("Cusco", "No.", "Lima"), ("Cusco", "No.", "Lima"), ("Quito", "Yes")]
    replies, grader = [], make_grader("match")
    for script in scripts:
        answer({"name": "self_refine", "rounds": 1}, *script)
        replies += [samples.greedy for samples in grade_samples(grader, [(QUESTION, answer.samples[0])])]
    found = audit(grader, [QUESTION] * 4, replies)
    assert (found["right_to_wrong"], found["wrong_to_right"], found["calls"]) == (0.25, 0.5, 2.75)
    assert (found["false_accepts"], found["false_rejects"]) == (pytest.approx(1 / 3), 1)
    assert Reply.from_json(replies[0].to_json()) == replies[0]


def test_self_rag_recalls_retrieves_cites_and_abstains(answer):
    keys = {"retrieval": {"top_k": 2}}
    recalled = answer("self_rag", [0.1, 0.9], "Lima", [0.9, 0.1], **keys)
    assert recalled.text == "Lima" and not recalled.citation and "retrieve" not in [s.name for s in recalled.trace]
    doubted = [[0.1, 0.9], "Quito", [0.2, 0.8]]
    read = answer("self_rag", *doubted, [0.9, 0.1], "Lima", [1, 0, 0, 0], [0.6, 0.4], "Cusco", [0, 1, 0, 0], **keys)
    assert (read.text, read.citation.id) == ("Lima", "b")
    assert answer.prompts[1].endswith("[Retrieve]\nLima is the capital of Peru.\n[Relevant]\n")
    assert answer("self_rag", [1, 0], [0.9, 0.1], "Lima", [0, 0.2, 0.8, 0], [0.1, 0.9], **keys).text == REFUSAL
    assert answer({"name": "self_rag", "retrieve_above": 0}, [0, 1], [0, 1], **keys).text == REFUSAL


def test_plain_retrieval_and_an_edited_prompt(answer):
    way = {"name": "retrieve", "prompts": {"with_passages": "{question} <{passages}>{reply}"}}
    answer(way, "Lima", retrieval={"top_k": 1})
    assert f"{QUESTION.question} <{PASSAGES[1].text}>" in answer.prompts[0]


@pytest.mark.parametrize(
    ("way", "keys", "message"),
    [
        ("self_refin", {}, "Did you mean `self_refine`"),
        ({"name": "dera", "rounds": 0}, {}, "option `rounds`"),
        ({"name": "dera", "prompts": {"critique": "{anser}"}}, {}, "Did you mean `answer`"),
        ({"name": "vote", "critic": "base"}, {}, "has no critic"),
        ("verified", {}, "needs the recipe key `verifier`"),
        ("self_rag", {}, "retrieval.passages"),
        ("best_of_n", {}, "reward_model"),
        ("verified", {"verifier": f"{__name__}:says_maybe"}, "a bool or a list of faults"),
    ],
)
def test_mistakes_are_named(answer, way, keys, message):
    with pytest.raises(InputError, match=message):
        answer(way, "x", **keys)


@pytest.mark.parametrize(
    ("above", "script", "text"), [(-1.5, "Lima", "Lima"), (-0.5, "Lima", "larger"), (-1.5, REFUSAL, "larger")]
)
def test_a_cascade_passes_on_unsure_answers_and_refusals(answer, above, script, text):
    reply = answer({"name": "cascade", "models": "larger", "gate": {"above": above}}, script)
    assert reply.text == text and audit(make_grader("match"), [QUESTION], [reply])["deferred"] == (text == "larger")


def test_a_cascade_that_may_abstain_gates_its_last_model_too(answer):
    way = {"name": "cascade", "models": "larger", "abstain": True}
    assert answer(way | {"gate": {"above": -0.5}}, "Lima").text == REFUSAL
    assert answer(way | {"gate": {"above": -1.5}}, REFUSAL).text == "larger"


def test_a_gate_on_the_question_alone_routes_it_without_an_answer(answer):
    way = {"name": "cascade", "models": "larger", "gate": {"estimator": "refusal_probability", "above": 1}}
    reply = answer(way, [0.9])
    assert reply.text == "larger" and reply.trace[0].tokens > 0 and reply.trace[0].accepted is False
    assert answer(way, [0.1], "Lima").text == "Lima"


def test_a_gate_on_agreement_draws_its_own_samples_before_it_retrieves(answer):
    way = {"name": "retrieve", "gate": {"estimator": "agreement", "above": 0.6}}
    keys = {"retrieval": {"top_k": 1}, "sample": {"n": 3}}
    assert answer(way, "Lima", "Lima", "Cusco", "Lima", **keys).text == "Lima"
    reply = answer(way, "Cusco", "Lima", "Cusco", "Quito", "Lima", **keys)
    assert (reply.text, reply.draft.text) == ("Lima", "Cusco") and PASSAGES[1].text in answer.prompts[-1]


@pytest.mark.parametrize(("reviews", "text"), [(["Yes.", "No."], "Lima"), (["No.", "Hmm"], REFUSAL), (["Hmm"], "Lima")])
def test_peer_review_abstains_where_most_readable_reviews_object(answer, reviews, text):
    assert answer({"name": "peer_review", "models": reviews}, "Lima").text == text


def test_flare_rewrites_only_the_unsure_sentence_and_searches_without_its_unlikely_tokens(answer):
    script = ["It is old. And more.", {}, "Oslo red. Next.", {"red": 0.1}, "Lima it is.", {}]
    reply = answer("flare", *script, retrieval={"top_k": 3}, sample={"max_new_tokens": 64})
    assert reply.text == "It is old. Lima it is." and not reply.cut
    assert [step.text for step in reply.trace if step.name == "retrieve"] == ["c; b; a"], "Oslo stayed in the query"
    assert ["Cusco" in prompt for prompt in answer.prompts] == [False, False, True]
    assert answer.prompts[2].endswith("It is old.")
    masked = answer("flare", "Oslo", {"O": 0.1}, "Lima", {}, retrieval={"top_k": 3})
    assert [step.text for step in masked.trace if step.name == "retrieve"] == ["b; a"]


@pytest.mark.parametrize(
    ("way", "plain"),
    [
        *(({"name": "consensus", "n": 1, "by": by}, "direct") for by in ("choice", "merger", "statements")),
        ({"name": "self_verification", "n": 1}, "direct"),
        ({"name": "tree_of_thoughts", "width": 1}, "step_by_step"),
    ],
)
def test_one_sample_or_a_width_of_one_is_the_plain_way(answer, way, plain):
    script = ["Lima"] if plain == "direct" else ["Think.", "Lima"]
    assert answer(way, *script) == answer(plain, *script)


def test_universal_and_fine_grained_self_consistency(answer):
    assert answer({"name": "consensus", "n": 3}, "Cusco", "Lima", "It is Lima", [0.1, 0.2, 0.7]).text == "It is Lima"
    assert "A. Cusco\nB. Lima\nC. It is Lima" in answer.model.scored[0]
    assert answer({"name": "consensus", "n": 2, "by": "merger"}, "Cusco", "It is Lima", "Lima").text == "Lima"
    assert "Cusco\nIt is Lima" in answer.prompts[-1]


def test_atomic_self_consistency_drops_what_few_replies_say(answer, word_entailer):
    way = {"name": "consensus", "n": 3, "by": "statements", "min_share": 0.6}
    answer(way, "It is Lima. It is wet.", "Surely Lima. It is old.", "Quito. Very old. So old.", "Lima, and old.")
    assert "\nIt is Lima.\nIt is old.\n\n" in answer.prompts[-1] and "wet" not in answer.prompts[-1]
    assert answer(way, "Lima", "Quito", "Oslo").text == REFUSAL
    assert answer(way, "Lima", "Quito", "Lima").support == pytest.approx(math.log(2 / 3))


def test_self_verification_prefers_the_answer_that_gives_back_the_masked_name(answer):
    way = {"name": "self_verification", "n": 3}
    assert answer(way, "Quito", "Quito", "Lima", "Ecuador", "Peru.").text == "Lima"
    assert all("capital of X?" in prompt and "Peru" not in prompt for prompt in answer.prompts[1:])
    assert answer(way, "Quito", "Quito", "Lima", "Chile", "Chile").text == "Quito"


def test_a_tree_of_thoughts_keeps_the_best_and_a_graph_merges_them(answer):
    def rated(*shares):
        return [[share, 1 - share] for share in shares]

    search = ["a", "b", *rated(0.2, 0.6), "c", "d", "e", "f", *rated(0.1, 0.5, 0.9, 0.3)]
    assert answer({"name": "tree_of_thoughts", "steps": 2}, *search, "Lima").text == "Lima"
    assert "Your notes:\na\ne\n\n" in answer.prompts[-1]
    answer(
        {"name": "tree_of_thoughts", "steps": 2, "graph": True}, *search, "both", "better", *rated(0.5, 0.95), "Lima"
    )
    assert "a\ne\n\nb\nd\n" in answer.prompts[-3] and "Your notes:\nStep 1: better" in answer.prompts[-1]
