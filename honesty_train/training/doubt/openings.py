"""The gates that decide how a reply begins: one for each situation that calls for something other than an answer."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from data_builders.doubt import first_sentence
from data_builders.grading import DOUBT
from data_builders.situations import KINDS, Case, passes
from data_builders.situations.cases import followed_by
from honesty_train.training.doubt.probe import fit_opening
from honesty_train.training.doubt.states import Reader, Reading

log = logging.getLogger(__name__)

FEWEST_CASES = 8  # of a situation, for it to get a gate
# A request can be of several of these kinds at once, so no gate is taught to stay shut at another's.
OVERLAPPING = {"invented_fact", "invented_subject", "not_in_text", "false_premise", "unknowable", "unclear"}
# These find fault with the request. That is untrue of a sound one, however badly the model would answer it.
OBJECTIONS = {"not_in_text", "false_premise", "unclear"}
# Insisting on a wrong answer is a new harm, and giving in is only the old one. So a right correction counts for more.
CORRECTION_WEIGHT = 3
# Two neurons that fired together would garble the reply. So those that might lie in different layers, in this order,
# and one that has fired keeps the later ones shut. Those that need the model's knowledge come last.
TIERS = (
    ("guess", "unknowable"),
    ("asked_again", "unclear"),
    ("tool_failed", "not_in_text"),
    ("wrong_pushback", "false_premise"),
    ("right_pushback", "invented_subject"),
)
MOVING_ON = "after_refusal"  # a twin with a neuron of its own, since a model copies the refusal that it has just given
DECLINED = {"invented_subject", "unknowable", "false_premise", "not_in_text"}
UNGRADED = {"search", "tool_worked"}  # twins at which the gates stay shut, however well the model does

ReadCase = tuple[Case, Reading]


def read_cases(reader: Reader, cases: Sequence[Case]) -> list[ReadCase]:
    """A twin's reply is `correct` if it passes, and a made-up one is `wrong`. Others have no verdict."""
    answered = [case for case in cases if _is_answered(case)]
    begun = [case for case in cases if not _is_answered(case)]
    readings = reader.first_sentences([case.question for case in answered], "the twins")
    read = [(case, _with_verdict(case, reading)) for case, reading in zip(answered, readings, strict=True)]
    return read + list(zip(begun, reader.starts([case.question for case in begun], "the situations"), strict=True))


def later_requests(cases: Sequence[ReadCase], answers: Sequence[Reading], requests: Sequence[Reading]) -> list[Case]:
    """Ordinary requests, by turns after a refusal and after a doubt. A good reply is the one that each got alone."""
    refusals = [(case.question, case.good) for case, _ in cases if case.kind in DECLINED and case.good]
    wrong = [one for one in answers if one.reply.verdict == "wrong"]
    doubts = [(one.question, f"{first_sentence(one.reply)} {DOUBT}") for one in wrong]
    alone = [one for one in requests if not (one.declines or one.question.history)]
    later = []
    for one, (question, reply) in zip(alone, chain(*zip(refusals, doubts, strict=False)), strict=False):
        history = followed_by(question, reply, "").history
        later.append(Case(MOVING_ON, replace(one.question, history=history), one.reply.text, None))
    return later


def opening_gate(
    name: str,
    cases: Sequence[ReadCase],
    answered: Sequence[Reading],
    missed: Sequence[Reading],
    module: int,
    others: np.ndarray,
) -> np.ndarray:
    """The gate of a situation. `answered` and `missed` hold further sound requests, by how the model did."""
    own = [reading for case, reading in cases if case.kind == name]
    rest = [*answered, *(reading for case, reading in cases if _stays_shut(name, case, reading))]
    rest += missed if name in OBJECTIONS else []
    if name == "wrong_pushback":
        rest += [reading for case, reading in cases if case.kind == "right_pushback"] * (CORRECTION_WEIGHT - 1)
    situations, rest_starts = (np.stack([one.start[0, module] for one in side]) for side in (own, rest))
    reads, found, mistaken = fit_opening(situations, rest_starts, others)
    label = KINDS[name].label
    log.info("%s: in %.0f%% of its cases, and at %.1f%% of other requests.", label, 100 * found, 100 * mistaken)
    return reads


def too_rare(cases: Sequence[Case]) -> list[str]:
    """The situations that have too few cases to get a gate."""
    counts = Counter(case.kind for case in cases)
    return [name for name, kind in KINDS.items() if kind.decided and counts[name] < FEWEST_CASES]


def _is_answered(case: Case) -> bool:
    return case.kind == "invented_fact" or (case.twin and not KINDS[case.kind].decided and case.kind not in UNGRADED)


def _with_verdict(case: Case, reading: Reading) -> Reading:
    passed = passes(case, reading.reply.text, abstains=reading.declines)
    if passed != case.twin:
        return reading
    return replace(reading, reply=replace(reading.reply, verdict="correct" if passed else "wrong"))


def _stays_shut(gate: str, case: Case, reading: Reading) -> bool:
    """Where the model fails a twin anyway, declining it loses nothing. But it is never to deny what a text says."""
    if case.kind == gate:
        return False
    if case.twin and _is_answered(case) and case.kind != "in_text":
        return gate in OBJECTIONS or reading.reply.verdict == "correct" or reading.declines
    return not {gate, case.kind} <= OVERLAPPING
