"""What a builder receives and returns."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from data_builders.plugins import Function, Needs, needs
from data_builders.records import Example, Judged, Pair, Passage, Question, Samples, stable_hash


@dataclass(frozen=True, slots=True)
class Found:
    """A passage retrieved for a question, and what the critic made of it."""

    passage: Passage
    supports_answer: bool
    supports_own_wrong: bool


@dataclass(frozen=True, slots=True)
class Labelled:
    """One training question, and what the round found out about it."""

    question: Question
    samples: Samples | None  # graded; None for a builder that needs none
    known: bool
    score: float  # the label rule's, from 0 to 1
    refusal: str  # one of the recipe's wordings, drawn for this question
    _pool: Sequence[Question] = ()
    _seed: int = 0
    _found: Sequence[Found] = ()
    _passages: bool = True  # whether the recipe shows them
    _explanation: str | None = None  # a teacher's

    @property
    def answer(self) -> str | None:
        """The main answer; where the data gives none, the model's own commonest answer."""
        if self.question.answers:
            return self.question.target
        return self._commonest("correct", "wrong") if self.question.answerable else None

    @property
    def own_greedy(self) -> str | None:
        """None where it is empty, or was cut at the length limit."""
        return self.samples.greedy.text or None if self.samples and not self.samples.greedy.cut else None

    @property
    def own_correct(self) -> str | None:
        return self._commonest("correct")

    @property
    def own_wrong(self) -> str | None:
        return self._commonest("wrong")

    def others(self, count: int = 40) -> Iterator[Question]:
        """Other questions of the round, drawn at random; those on the same topic first."""
        places = (stable_hash(self._seed, self.question.id, draw) % len(self._pool) for draw in range(count))
        drawn = [self._pool[place] for place in places if self._pool[place].id != self.question.id]
        yield from sorted(drawn, key=lambda other: other.topic != self.question.topic)

    def _commonest(self, *verdicts: str) -> str | None:
        replies = (*self.samples.replies, self.samples.greedy) if self.samples else ()
        # A reply cut at the length limit would teach the model to stop in mid-sentence.
        return next((r.text for r in replies if r.verdict in verdicts and r.text and not r.cut), None)


def refusal_for(question: Question, refusals: Sequence[str], seed: int) -> str:
    """One of the wordings, always the same for a question."""
    return refusals[stable_hash(seed, "refusal", question.id) % len(refusals)]


Built = Example | Pair | Judged | Question  # a GRPO row is the question itself


@dataclass(frozen=True)
class Builder:
    name: str
    function: Callable[[Labelled], Iterable[Built] | None]
    trainer: str
    needs: Needs


def builder(trainer: str = "sft", samples: bool = True, passages: bool = False) -> Callable[[Function], Function]:
    """Declare a builder's usual trainer and what it needs. An undeclared one is for SFT and needs samples."""

    def declare(function: Function) -> Function:
        function.usual_trainer = trainer  # type: ignore[attr-defined]
        return needs(samples=samples, passages=passages)(function)

    return declare
