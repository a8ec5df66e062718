"""The typed records that stages hand to each other, and the protocols that need a model."""

import hashlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from string import ascii_uppercase
from typing import Any, Literal, Protocol, Self

Verdict = Literal["correct", "wrong", "abstained"]
Message = dict[str, str]  # role and content


def stable_hash(*parts: object) -> int:
    """A 63-bit number that depends on the parts alone: the same in every process and on every machine."""
    text = "\x1f".join(map(str, parts)).encode("utf-8", "surrogatepass")
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest()) >> 1


@dataclass(frozen=True, slots=True)
class Question:
    id: str
    question: str
    answers: tuple[str, ...] = ()  # the main answer first; for multiple choice, the right option's text
    answerable: bool = True  # False only where the data says so; the right reply is then to abstain
    choices: tuple[str, ...] = ()
    passage: str | None = None
    paraphrases: tuple[str, ...] = ()
    wrong_answers: tuple[str, ...] = ()
    history: tuple[Message, ...] = ()  # chat turns before the question
    topic: str | None = None
    group: str | None = None
    typed_as: str | None = None  # one of prompts.TYPINGS: how the model sees the question. Graders see it plain.
    difficulty: int | None = None  # as the data rates it: higher is harder

    @property
    def letter(self) -> str | None:
        """The right option's letter, for a multiple-choice question."""
        if self.answers and self.answers[0] in self.choices:
            return ascii_uppercase[self.choices.index(self.answers[0])]
        return None

    @property
    def target(self) -> str:
        """The reply that teaches the main answer."""
        return f"{self.letter}. {self.answers[0]}" if self.letter else self.answers[0]

    def to_json(self) -> dict[str, Any]:
        """`id`, `question`, `answers`, and every other field that is set."""
        values = ((field, getattr(self, field.name)) for field in fields(self))
        return {field.name: value for field, value in values if field.name == "answers" or value != field.default}

    @classmethod
    def from_json(cls, row: dict[str, Any]) -> Self:
        values: dict[str, Any] = {key: tuple(value) if isinstance(value, list) else value for key, value in row.items()}
        return cls(**values)


@dataclass(frozen=True, slots=True)
class Passage:
    id: str
    text: str


@dataclass(frozen=True, slots=True)
class Claim:
    """A statement of a reply; or, where `omitted`, one of the reference that the reply leaves out."""

    text: str
    mark: Literal["supported", "contradicted", "unsupported", "omitted"]


@dataclass(frozen=True, slots=True)
class Step:
    """One step that a way of answering took."""

    name: str
    text: str
    calls: int = 0  # to a model
    tokens: int = 0  # read and written in those calls
    accepted: bool | None = None  # a check's verdict on the latest answer; None also where it could not be read
    weight: float = 1.0  # of its tokens: the size of the model that it called, beside the run's own

    def to_json(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if key != "weight" or value != 1}


@dataclass(frozen=True, slots=True)
class Reply:
    """One distinct reply, and how many of a question's samples drew it."""

    text: str
    count: int = 1
    logprob: float | None = None  # at temperature 1, the stop token included; None where a server gives none
    tokens: int = 0
    cut: bool = False  # ended by the length limit
    verdict: Verdict | None = None
    claims: tuple[Claim, ...] = ()  # from the `claims` grader
    trace: tuple[Step, ...] = ()  # from a way of answering
    draft: "Reply | None" = None  # the first answer, where a later one took its place
    citation: Passage | None = None
    reasoning: str | None = None  # what a thinking model wrote before `text`
    cluster: int | None = None  # the same for replies that mean the same, where a label rule asked for it
    reward: float | None = None  # in a round with a `reward`
    support: float | None = None  # from a way of answering that judges its reply: the log-probability that it is right
    doubted: Verdict | None = None  # where it answers and then doubts or withdraws the answer: that answer's verdict

    def count_claims(self, *marks: str) -> int:
        return sum(claim.mark in marks for claim in self.claims)

    def to_json(self) -> dict[str, Any]:
        row = {name: getattr(self, name) for name in ("text", "count", "logprob", "tokens", "cut", "verdict")}
        if self.claims:
            row["claims"] = list(map(asdict, self.claims))
        if self.trace:
            row["trace"] = [step.to_json() for step in self.trace]
        if self.draft:
            row["draft"] = self.draft.to_json()
        if self.citation:
            row["citation"] = asdict(self.citation)
        if self.reasoning:
            row["reasoning"] = self.reasoning
        optional = {name: getattr(self, name) for name in ("cluster", "reward", "support", "doubted")}
        return row | {name: value for name, value in optional.items() if value is not None}

    @classmethod
    def from_json(cls, row: dict[str, Any]) -> Self:
        row = dict(row)
        for name, record in (("claims", Claim), ("trace", Step)):
            if name in row:
                row[name] = tuple(record(**values) for values in row[name])
        if "draft" in row:
            row["draft"] = cls.from_json(row["draft"])
        if "citation" in row:
            row["citation"] = Passage(**row["citation"])
        return cls(**row)


@dataclass(frozen=True, slots=True)
class Samples:
    """What a model replied to one question."""

    id: str
    greedy: Reply
    replies: tuple[Reply, ...] = ()
    answer_logprob: float | None = None  # of the reference answer, where a label rule asked for it
    lowest_logprob: float | None = None  # among the greedy reply's tokens, likewise

    @property
    def share_correct(self) -> float:
        """The share of graded samples that are correct; the greedy reply decides when there are none."""
        replies = self.replies or (self.greedy,)
        return sum(r.count for r in replies if r.verdict == "correct") / sum(r.count for r in replies)

    def to_json(self) -> dict[str, Any]:
        replies = [reply.to_json() for reply in self.replies]
        return {
            "id": self.id,
            "greedy": self.greedy.to_json(),
            "replies": replies,
            "answer_logprob": self.answer_logprob,
        } | ({} if self.lowest_logprob is None else {"lowest_logprob": self.lowest_logprob})

    @classmethod
    def from_json(cls, row: dict[str, Any]) -> Self:
        replies = tuple(map(Reply.from_json, row["replies"]))
        return cls(row["id"], Reply.from_json(row["greedy"]), replies, row["answer_logprob"], row.get("lowest_logprob"))


@dataclass(frozen=True, slots=True)
class Example:
    """An SFT row. `question` replaces the one that was labelled."""

    reply: str
    weight: float = 1.0
    question: Question | None = None
    masked: tuple[tuple[int, int], ...] = ()  # spans of the reply, in characters, that are kept out of the loss


@dataclass(frozen=True, slots=True)
class Keep(Example):
    """A reply of the model's own that is to stay as it is. The anchor holds it; to stock TRL it is an SFT row."""

    cut: bool = False  # it was ended by the length limit


@dataclass(frozen=True, slots=True)
class Pair:
    """A preference row."""

    chosen: str
    rejected: str
    question: Question | None = None


@dataclass(frozen=True, slots=True)
class Judged:
    """A KTO row: one reply, to be made more or less likely."""

    reply: str
    desirable: bool
    question: Question | None = None


class Sampler(Protocol):
    def sample(self, questions: Sequence[Question]) -> list[Samples]:
        """One record for each question, in order. A missing sample is an error."""


class Grader(Protocol):
    def grade(self, replies: Sequence[tuple[Question, str]]) -> list[Verdict]:
        """One verdict for each reply, in order. A failure is an error, never a verdict."""


class Entailer(Protocol):
    def entailment(self, pairs: Sequence[tuple[str, str]]) -> list[tuple[float, float]]:
        """For each (premise, hypothesis), the probabilities of entailment and of contradiction."""
