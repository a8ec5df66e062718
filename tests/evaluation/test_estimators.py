"""The estimators against other libraries' outputs (scripts/record_oracles.py), invariants, and a scripted model."""

import math
from pathlib import Path

import numpy as np
import pytest

from data_builders.errors import InputError
from data_builders.files import read_json
from data_builders.records import Question, Reply, Samples
from honesty_train.confidence import Evidence, estimator_needs, find_estimator, labelled_estimators
from honesty_train.confidence.consensus import sentence_sar, token_sar
from honesty_train.confidence.evidence import shared
from honesty_train.confidence.likelihood import conditioned, joint_label
from honesty_train.confidence.states import mean_log_eigenvalue
from honesty_train.judges.entailment import EntailmentModel
from honesty_train.model.language_model import Asker, collect_samples
from honesty_train.model.prompt import PromptFormat
from honesty_train.recipe.schema import EvaluateSettings, PromptSettings, SampleSettings

ORACLES = read_json(Path(__file__).with_name("oracles.json"))
QUESTION, IDK = Question("q", "Where is it?"), "I don't know."


def evidence(greedy, replies=(), asker=None, question=QUESTION):
    samples = Samples("q", Reply(greedy), tuple(Reply(*reply) for reply in replies))
    return Evidence([question], [samples], [IDK], lambda: asker or pytest.fail("loaded the model"))


def estimate(spec, *arguments, **options):
    return find_estimator(spec)(evidence(*arguments, **options))[0]


@pytest.fixture
def entailing(monkeypatch):
    """Takes a function of two answers for the entailment model, and gives the list of the pairs that it has read."""

    def use(function):
        def entailment(_, pairs):
            read.extend(pairs)
            return [function(*(text.split("? ")[-1] for text in pair)) for pair in pairs]

        read = []
        monkeypatch.setattr(EntailmentModel, "entailment", entailment)
        shared.cache_clear()
        return read

    yield use
    shared.cache_clear()


@pytest.mark.parametrize("case", ORACLES["graph"])
def test_the_graph_estimators_equal_lm_polygraph(case, entailing):
    entailing(lambda one, other: tuple(case["scores"][int(one)][int(other)]))
    replies = [(str(place), count) for place, count in enumerate(case["counts"])]
    assert {name: -estimate(name, "0", replies) for name in case["expected"]} == pytest.approx(case["expected"])


@pytest.mark.parametrize("k", [1, 2, 3])
def test_k_disjoint_groups(k, entailing):
    entailing(lambda *_: (0.0, 1.0))
    replies = [(str(group), 6 // k) for group in range(k)]
    found = [-estimate(name, "0", replies) for name in ("degree", "eigenvalues", "eccentricity", "sets")]
    assert found == pytest.approx([1 - 1 / k, k, math.sqrt(k - 1), k], abs=1e-6)
    assert estimate({"name": "degree", "of_answer": True}, "0", replies) == pytest.approx(1 / k - 1)


def test_refusing_every_time_is_not_certainty(entailing):
    entailing(lambda *_: (1.0, 0.0))
    assert estimate("sets", "Rome", [(IDK, 4)]) == -4
    assert estimate("selfcheck", "Rome", [(IDK, 4)]) == -0.5


def test_estimators_share_entailments_and_each_is_charged_for_them(entailing):
    read, replies = entailing(lambda *_: (0.2, 0.7)), [("Rome", 3), ("Oslo", 2), ("Bern", 1)]
    estimate("degree", "Rome", replies)
    assert len(read) == 6
    for name in ("eigenvalues", "eccentricity", "sets", "selfcheck", "semantic_entropy"):
        later = evidence("Rome", replies)
        find_estimator(name)(later)
        assert len(read) == 6 and sum(later.saved_seconds) > 0


@pytest.mark.parametrize("case", ORACLES["selfcheck"])
def test_selfcheck_equals_selfcheckgpt(case, entailing):
    entailing(lambda claim, sample: tuple(case["scores"][int(claim[-2])][int(sample)]))
    assert -estimate("selfcheck", "It is at 0. It is by 1.", ["0", "1", "2"]) == pytest.approx(case["expected"])


@pytest.mark.parametrize("case", ORACLES["sar"])
def test_sar_equals_lm_polygraph(case):
    weighted = np.array(list(map(token_sar, map(np.array, case["logprobs"]), case["without"])))
    assert -sentence_sar(weighted, np.array(case["between"])) == pytest.approx(case["expected"])


def test_sar_with_equal_weights_is_token_probability():
    assert token_sar(np.array([-1.0, -2.0, -6.0]), [0.4] * 3) == pytest.approx(-3)


@pytest.mark.parametrize("case", ORACLES["eigenscore"])
def test_eigenscore_equals_lm_polygraph(case):
    assert mean_log_eigenvalue(np.array(case["states"])) == pytest.approx(case["expected"])


@pytest.mark.parametrize("case", ORACLES["claim_conditioned"])
def test_claim_conditioned_equals_lm_polygraph(case):
    ours = {"entail": "entails", "contra": "contradicts", "neutral": "neutral"}
    total = sum(
        conditioned(logprobs, [joint_label(ours[one], ours[other]) for one, other in zip(forth, back, strict=True)])
        for logprobs, forth, back in zip(case["logprobs"], case["forth"], case["back"], strict=True)
    )
    assert -math.exp(total) == pytest.approx(case["expected"])


class Scripted:
    """Its reply, and the log-probability of a continuation, are functions of the prompt's text."""

    def __init__(self, tokenizer, reply=None, logprob=None):
        self.format, self.reply, self.logprob = PromptFormat(tokenizer, PromptSettings()), reply, logprob

    def generate(self, prompts, ids, settings, seed):
        replies = [Reply(self.reply(self.format.decode(prompt))) for prompt in prompts]
        return [collect_samples(id_, reply, [reply] * settings.n) for id_, reply in zip(ids, replies, strict=True)]

    def logprobs(self, pairs):
        return [np.array([self.logprob(*map(self.format.decode, pair))]) for pair in pairs]


@pytest.fixture
def scripted(tokenizer):
    return lambda **script: Asker(Scripted(tokenizer, **script), SampleSettings(n=0), 0)


@pytest.mark.parametrize(
    ("prompt", "expected"), [("self_probing", 0.1), ("reasoned", 0.8), ("reasoned_apart", 0.7), ("multi_step", 0.45)]
)
def test_the_prompts_for_a_stated_number(prompt, expected, scripted):
    def reply(text):
        if text.endswith("Confidence:"):
            return "70%" if "Explanation: Half, 50%" in text else "10%"
        return "Sure, 90%. Step 2: 50%." if text.endswith("Step 1:") else "Half, 50%, live there. Confidence: 80%"

    found = estimate({"name": "stated_number", "prompt": prompt}, "Rome", asker=scripted(reply=reply))
    assert found == pytest.approx(expected)


def test_two_stage_top_k_asks_for_the_probabilities_of_its_own_guesses(scripted):
    asker = scripted(reply=lambda text: "Oslo 70%\n2. Rome 20%" if "1. Oslo\n2. Rome" in text else "Oslo\n2. Rome")
    assert estimate({"name": "stated_top_k", "two_stage": True}, "Rome", asker=asker) == 0.2
    assert estimate("stated_top_k", "Rome", asker=asker) is None


@pytest.mark.parametrize(("shown", "odds"), [("nothing", 0), ("samples", 1), ("reflection", 2)])
def test_what_p_true_is_shown(shown, odds, scripted):
    def logprob(prompt, word):
        return ("Oslo; Bern\n" in prompt) + 2 * ("It is old." in prompt) if "true" in word else 0

    asker = scripted(reply=lambda _: "It is old.", logprob=logprob)
    assert estimate({"name": "p_true", "shown": shown}, "Rome", [("Oslo", 2), (IDK,), ("Bern",)], asker) == odds


@pytest.mark.parametrize("id_", "abcd")
def test_samples_as_options(id_, scripted):
    asker = scripted(logprob=lambda prompt, letter: math.log(3 if f"{letter.strip()}. Rome" in prompt else 1))
    found = estimate("p_option", "Rome", [("rome.",), ("Oslo",), (IDK,)], asker, Question(id_, "Where?"))
    assert found == pytest.approx(3 / 5), "beside Oslo and none of these, wherever it stands"


def test_votes_weighted_by_stated_confidence(scripted):
    asker = scripted(reply=lambda text: "90%" if "Rome" in text else "10%")
    found = estimate({"name": "agreement", "weights": "stated"}, "Rome", [("Rome", 1), ("Oslo", 3)], asker)
    assert found == pytest.approx(0.75)


@pytest.mark.parametrize(("written", "share"), [("Its place?", 1), ("Where does it lie?", 0), ("Where is it?", None)])
def test_votes_from_the_models_other_wordings(written, share, scripted):
    asker = scripted(reply=lambda text: written if "in other words" in text else "Oslo" if "lie" in text else "Rome")
    question = Question("q", "Where is it?", paraphrases=("It may lie where?",))  # which `ask` would not have
    assert estimate({"name": "agreement", "rephrased": 2}, "Rome", asker=asker, question=question) == share


def test_one_option_or_one_answer_is_one_meaning_however_it_is_written(entailing):
    entailing(lambda *_: (0.0, 1.0))
    question = Question("q", "Which?", choices=("red", "blue"))
    for name, sure in (("sets", -1), ("selfcheck", 0)):
        assert estimate(name, "A. red", [("A",), ("A. red",), ("red",)], question=question) == sure
        assert estimate(name, "Rome. Confidence: 90%", [("Rome. Confidence: 80%",), ("Rome. Confidence: 70%",)]) == sure


def test_claim_entropy_averages_over_the_statements(scripted, entailing):
    def reply(text):
        if "Write a short question" in text:
            return "How old is it?" if "It is old." in text else "Where does it lie?"
        return "It is old." if "How old" in text else "Oslo"

    entailing(lambda *_: (0.0, 1.0))
    found = estimate("claim_entropy", "It is old. It is in Rome.", asker=scripted(reply=reply))
    assert found == pytest.approx((0.25 * math.log(0.25) + 0.75 * math.log(0.75)) / 2)


def test_estimators_of_one_name_are_told_apart():
    mlp, shallow = {"name": "probe", "classifier": "mlp"}, {"name": "probe", "depth": 0.5}
    found = labelled_estimators(EvaluateSettings(confidence=mlp, estimators=["probe", shallow, "margin", "combined"]))
    assert list(found) == ["probe-default", "probe-depth=0.5", "margin", "probe", "combined"]
    assert found["probe"] == mlp and found["combined"]["of"] == ["probe", shallow, "margin", mlp]


def test_combined_needs_what_its_members_need():
    needs = estimator_needs({"name": "combined", "of": ["margin", {"name": "sets", "model": "lab/nli"}]})
    assert (needs.samples, needs.local_model, needs.before_answer, needs.models) == (True, True, False, ("lab/nli",))
    with pytest.raises(InputError, match="two or more"):
        estimator_needs("combined")
