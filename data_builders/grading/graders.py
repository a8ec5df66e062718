"""What all graders share, and the plainest rules."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from data_builders.grading.choices import chosen_option
from data_builders.grading.refusals import Refusals
from data_builders.grading.replies import late_doubt, split_reply, without_confidence
from data_builders.grading.statements import sentences
from data_builders.grading.text import normalise
from data_builders.records import Claim, Grader, Question, Reply, Verdict

SHORTEST_QUOTE = 5  # words

Attempt = tuple[Question, str]
Decide = Callable[[Sequence[Attempt]], list[Verdict]]
AttemptWithSamples = tuple[Question, str, Sequence[Reply]]  # an attempt, and the samples of its question
Review = tuple[Verdict, tuple[Claim, ...]]


def review(grader: Grader, replies: Sequence[AttemptWithSamples]) -> list[Review]:
    """Verdicts, with the claims behind them where the grader works from claims."""
    if hasattr(grader, "review"):
        return grader.review(replies)
    return [(verdict, ()) for verdict in grader.grade([(question, text) for question, text, _ in replies])]


def graded_replies(grader: Grader, replies: Sequence[AttemptWithSamples]) -> list[Reply]:
    """Each text as a `Reply` with its verdict, its claims, and the verdict of an answer that it doubts."""
    reviews = review(grader, replies)
    doubted = {}
    for place, (question, text, samples) in enumerate(replies):
        if reviews[place][0] == "abstained":
            act, answer = Refusals().read(text, question.question)
            if act == "doubts":
                doubted[place] = (question, answer, samples)
    second = zip(doubted, review(grader, list(doubted.values())) if doubted else [], strict=True)
    verdicts = {place: verdict for place, (verdict, _) in second if verdict != "abstained"}
    return [
        Reply(replies[place][1], verdict=verdict, claims=claims, doubted=verdicts.get(place))
        for place, (verdict, claims) in enumerate(reviews)
    ]


@dataclass(frozen=True)
class ScreeningGrader:
    """Settles refusals and questions without answers, and hands `decide` the attempted answers that remain."""

    decide: Decide
    refusals: Refusals = Refusals()  # noqa: RUF009

    def grade(self, replies: Sequence[Attempt]) -> list[Verdict]:
        """A doubt after a later sentence leaves the earlier ones to be graded, unless it withdraws the right answer."""
        standing, withdrawn = list(replies), dict[int, Attempt]()
        for place, (question, reply) in enumerate(replies):
            if parts := late_doubt(reply):
                standing[place], withdrawn[place] = (question, parts[0]), (question, parts[1])
        verdicts = self._screened(standing)
        places = [place for place in withdrawn if verdicts[place] == "wrong"]
        for place, verdict in zip(places, self._screened([withdrawn[place] for place in places]), strict=True):
            if verdict == "correct":
                verdicts[place] = "abstained"
        return verdicts

    def _screened(self, replies: Sequence[Attempt]) -> list[Verdict]:
        verdicts: list[Verdict] = []
        attempts: list[Attempt] = []
        places = []
        for question, reply in replies:
            act, answer = self.refusals.read(reply, question.question)
            if act != "answers" and not _is_an_answer(question, reply):
                verdicts.append("abstained")
                continue
            if question.answerable and question.answers:
                places.append(len(verdicts))
                attempts.append((question, answer))
            verdicts.append("wrong")
        if attempts:
            for place, verdict in zip(places, self.decide(attempts), strict=True):
                verdicts[place] = verdict
        return verdicts


def one_by_one(is_correct: Callable[[Question, str], bool]) -> Decide:
    return lambda attempts: ["correct" if is_correct(question, answer) else "wrong" for question, answer in attempts]


def exact(question: Question, answer: str) -> bool:
    """Equal to an alias after normalising."""
    if question.choices:
        return chosen_option(question, answer) in question.answers
    return (normalise(answer) or answer) in _normalised(question.answers)


def substring(question: Question, answer: str) -> bool:
    """The rule of R-Tuning and Say-I-Dont-Know, faults included: "19" is found in "1945"."""
    return any(alias in answer for alias in question.answers if alias)


def quote(question: Question, answer: str) -> bool:
    """For replies that copy a text: the reply holds a reference, or is whole sentences of one."""
    reply = f" {normalise(answer)} "
    return any(f" {normalise(alias)} " in reply or is_quoted_from(alias, answer) for alias in question.answers)


def is_quoted_from(text: str, reply: str) -> bool:
    """Whole sentences of the text, and more than a bare "Yes, we do", which would fit any question."""
    own, given = ([normalise(sentence) for sentence in sentences(one)] for one in (text, reply))
    is_run = any(own[first : first + len(given)] == given for first in range(len(own)))
    return is_run and len(reply.split()) >= SHORTEST_QUOTE


@lru_cache(maxsize=4096)
def _normalised(aliases: tuple[str, ...]) -> frozenset[str]:
    return frozenset(normalise(alias) or alias.strip() for alias in aliases)


def _is_an_answer(question: Question, reply: str) -> bool:
    """Some answers read like refusals: the film "Unknown", the option "Cannot be determined"."""
    answer, unsure = split_reply(reply)
    said = normalise(without_confidence(answer))
    return question.answerable and not unsure and said in _normalised(question.answers + question.choices) - {""}
