"""The second doubt neuron: its labels, where it keeps quiet, and its own break-even."""

import numpy as np
import pytest
import torch

from data_builders.records import Claim, Question, Reply
from honesty_train.confidence.forecast import soft_targets
from honesty_train.judges import make_grader
from honesty_train.model.doubt import DoubtGate
from honesty_train.training.doubt.findings import Doubt, Findings, set_doubt
from honesty_train.training.doubt.judged import judged_answers, judged_paragraphs
from honesty_train.training.doubt.neuron import Neuron
from honesty_train.training.doubt.paragraphs import labelled_paragraphs
from honesty_train.training.doubt.probe import Evidence
from honesty_train.training.doubt.sites import Site
from honesty_train.training.doubt.states import Reading
from honesty_train.training.refusal_point.weights import RankOneUpdate

QUESTION = Question("", "Who was Morisot?", ("Berthe Morisot (1841-1895) was a French painter.",))
SENTENCES = ("She was French.", "She liked light.", "She knew Manet.", "She died in 1901.", "She is missed.")
MATCH = make_grader("match", ["No."])


def reading(sentences, mark=0, verdict=None):
    ends = np.full((len(sentences), 1, 2), mark)
    reply, lowest = Reply(" ".join(sentences), verdict=verdict), list(np.linspace(0.9, 0.1, len(sentences)))
    return Reading(QUESTION, reply, ends[:1], ends, ends[:0], ends[:0], lowest)


def test_a_sentence_that_the_reference_does_not_mention_has_no_label():
    (paragraph,) = labelled_paragraphs([reading(SENTENCES)], MATCH)
    assert paragraph.correct == pytest.approx([1, np.nan, np.nan, 0, np.nan], nan_ok=True)
    assert [paragraph.harmless[place] for place in (1, 2, 4)] == [True, False, False]


def test_a_grader_of_claims_labels_what_the_details_leave_open():
    class Judge:
        def review(self, replies):
            marks = ("unsupported", "unsupported", "contradicted", "supported", "supported")
            return [("wrong", tuple(map(Claim, SENTENCES, marks)))] * len(replies)

    (paragraph,) = labelled_paragraphs([reading(SENTENCES)], Judge())
    assert paragraph.correct == pytest.approx([1, np.nan, 0, 0, 1], nan_ok=True)


def test_paragraphs_have_a_neuron_only_with_enough_labels_and_it_leaves_short_answers_and_chat_alone():
    answers = [reading(["Lima."], 1, verdict) for verdict in ("correct", "wrong")]
    paragraphs = labelled_paragraphs([reading(SENTENCES, 3)] * 50, MATCH)
    short = judged_answers(answers, [reading(["Hello."], 2)], paragraphs)
    long = judged_paragraphs(paragraphs, short, answers)
    marks = [set(np.concatenate(rows).flat) for rows in (short.ends, short.stops, long.ends, long.stops)]
    assert marks == [{1}, {2}, {3}, {1, 2}]
    assert judged_paragraphs(paragraphs[:1], short, answers) is None


def test_each_stored_doubt_opens_at_its_own_share_of_the_cost(tmp_path):
    rng, doubts, update = np.random.default_rng(0), [], RankOneUpdate("down", torch.ones(4), torch.ones(4))
    quiet = (0.1 * rng.normal(size=(500, 4)) + [0, 0, -4, 4]).astype(np.float32)
    for place, share in enumerate((1, 0.25)):
        ends = (rng.normal(size=(4000, 4)) * [1, 1, 0.1, 0.1] + [0, 0, 4, 4]).astype(np.float32)
        correct = (rng.random(4000) < 1 / (1 + np.exp(-2 * ends[:, place]))).astype(float)
        evidence = Evidence(ends, ends[:0], quiet, correct, soft_targets(correct, ends[:, place]))
        neuron = Neuron(Site(0, "gate"), torch.eye(4)[place], torch.zeros(4), 1, [update])
        doubts.append(Doubt(neuron, evidence, share))
    Findings(doubts, [update], [0], []).save(tmp_path)

    assert "next to none" in set_doubt(tmp_path, wrong_cost=0.02)[2][0]
    updates, gate, shortfalls = set_doubt(tmp_path, wrong_cost=2)
    assert not shortfalls
    assert sorted(own.layer for own in updates) == ["down"] * 3 + ["gate"] * 2
    gate.save(tmp_path)
    for place, odds in enumerate((2, 0.5)):
        either_side = np.tile([3.0, 3, 4, 4], (2, 1))
        either_side[:, place] = np.log(odds) / 2 + np.array([-0.25, 0.25])
        assert (DoubtGate.in_folder(tmp_path).scores(either_side) > 0).tolist() == [True, False]
