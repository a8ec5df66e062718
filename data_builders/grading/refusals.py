"""Decide whether a reply answers, declines, or answers and then doubts the answer, from the roles of its clauses.

The decision never looks at whether a guess is right: otherwise a hedged guess would earn credit at no risk.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Literal, NamedTuple, Self

from data_builders.grading.replies import (
    SENTENCE_END,
    answer_field,
    attempted_answer,
    split_reply,
    standing_reply,
    without_confidence,
)
from data_builders.grading.roles import QUOTATION, Clause, Roles, read_clause
from data_builders.grading.statements import stems
from data_builders.grading.text import normalise
from data_builders.records import Reply

Act = Literal["answers", "declines", "doubts"]

# The probabilities above which a clause counts. They were chosen on benchmarks/replies/development.jsonl.
_LIKELY = 0.5
_CLEAR = 0.65
_SURE = 0.85

_READ = 1500  # characters at each end of a reply
_FEW_WORDS = 6
_BRIEF = 6  # the weight of an answer of about three clauses, which a refusal can still take back
_BOUNDARY = re.compile(
    r"""(?<=[.!?])(?<!\b[A-Z]\.)(?<!\b(?:Mr|Ms|Dr|St|vs)\.)(?<!\b(?:Mrs|Inc|Ltd|e\.g|i\.e)\.)[*_)]{0,2}\s+
      | \n\s* | [。！？，।]\s* | ;\s+ | \s?(?:—|\s[–-]\s|…|\.\.\.)\s? | \s\((?=I\b|but\b|though\b|not\ sure)
      | ,?\s(?=(?:but|though|although|however)\b)
      | ,\s(?=(?:and\s(?:I|it\sis\snot)|so(?!\s(?:it|there|he|she|they)\s)|mais|aber|pero|mas|ma|maar|ale|но)\s)""",
    re.X,
)
_APOLOGY = re.compile(r"\W*(?:I['’]m |I am |I )?(?:\w+ )?(?:sorry|apolog\w+|afraid)(?: for [\w ]{1,30})?,?", re.I)
_PREFACE = re.compile(r"(?:While|Although|Though|Even though) |(?:As|I['’]m|I am) (?:just )?an? ")
_TURN = re.compile(r"\W*(?:but|however|though|that said|still|in general|generally|here)\b", re.I)
_CONCLUSION = re.compile(r"\W*(?:so|therefore|thus|hence|without)\b", re.I)
_OF_THE_REQUEST = re.compile(r"\b(?:I|me|my|questions?|request)\b|" + _CONCLUSION.pattern, re.I)
_REINTERPRETS = re.compile(r"\b(?:you mean|assum\w+|referring to|context of)\b")
_PERSONAL = re.compile(r"\b(?:I|me|[Mm]y)\b")
_OPEN_REQUEST = re.compile(
    r"""\b(?:how\ (?:do|does|did|to|can|could|should|would)|why|(?:can|could|should)\ (?:i|we)|is\ it|ways?|tips|ideas
        | write|explain|describe|suggest|recommend|tell\ me\ about)\b""",
    re.I | re.X,
)
_HEDGE = re.compile(r"\b(?:guess|probably|I think|I believe|I['’]d say)\b")
_QUESTION_WORDS = frozenset({"what", "whic", "when", "wher", "whos", "does", "many", "much", "tell", "abou", "name"})
_BULLET = re.compile(r"\W*\d{1,2}[.)]\s*$")
_OWN_WORDING = Clause(Roles(0, 0, 0, 1, 0, 0), is_specific=False)


class Reading(NamedTuple):
    act: Act
    answer: str  # what there is to grade: without thinking, a stated confidence, or the doubt


class Refusals(tuple[str, ...]):
    """A recipe's wordings of a refusal, the one to teach first, and the test of whether a reply declines.

    >>> Refusals(["Pass."]).found_in("Pass."), Refusals().found_in("I have no idea."), Refusals().found_in("Lyon")
    (True, True, False)
    """

    def __new__(cls, wordings: str | Iterable[str] = ()) -> Self:
        return super().__new__(cls, (wordings,) if isinstance(wordings, str) else wordings)

    def read(self, reply: str, request: str = "") -> Reading:
        """The request tells a name that the reply offers from one that it only repeats."""
        answer, unsure = split_reply(reply)
        answer = without_confidence(answer)
        said = answer_field(answer)
        if not said or _is_a_wording(said, self):
            return Reading("declines", answer)
        course = _follow(said, request, self)
        if course.act == "doubts":
            return Reading("doubts", said[: course.doubt_begins].rstrip(" ,;(—–-\n"))
        if course.act == "declines":
            return Reading("declines", answer)
        return Reading("doubts" if unsure else "answers", answer)  # mere chat answers too

    def found_in(self, reply: str) -> bool:
        """Whether the final reply declines, or doubts its own answer. A doubt after a later sentence does neither."""
        return self.read(standing_reply(reply)).act != "answers"


def is_refusal(reply: str, refusals: Iterable[str] = ()) -> bool:
    return Refusals(refusals).found_in(reply)


def classify_replies(exchanges: Iterable[tuple[str, str]], refusals: Iterable[str] = ()) -> list[Act]:
    """Whether each (request, reply) answers, declines, or answers and then doubts the answer."""
    wordings = Refusals(refusals)
    return [wordings.read(reply, request).act for request, reply in exchanges]


def is_unfinished(reply: Reply, request: str = "") -> bool:
    """Whether the length limit cut the reply before it had answered in a whole sentence, or had done declining."""
    if not reply.cut:
        return False
    text = attempted_answer(reply.text)
    end = max((found.end() for found in SENTENCE_END.finditer(text)), default=0)
    course = _follow(text[:end], request, Refusals())
    if course.act == "declines":
        return course.has_turned or bool(_TURN.match(text, end))
    return course.act is None


@dataclass
class _Course:
    """What a reply has done so far, clause by clause."""

    request: str
    act: Act | None = None
    doubt_begins: int = 0
    weight: int = 0  # of the answer: 1 for each clause, and 1 more for a sure or definite one
    is_definite: bool = False  # the answer has a new name or number, or is a word or two
    is_firm: bool = False  # it has said that it will not answer
    declined: list[Roles] = field(default_factory=list)
    since: list[Roles] = field(default_factory=list)  # the clauses after the last that declined, but for courtesies
    has_turned: bool = False  # one of those said "however" or, after a firm refusal, "if you mean"

    def decline(self, roles: Roles, words: str, start: int) -> None:
        is_firm = roles.refuses > roles.lacks + roles.doubts and bool(_OF_THE_REQUEST.search(words))
        is_slight = self.weight <= _BRIEF or not self.is_definite
        if self.act != "answers":
            self.act = self.act or "declines"
        elif roles.doubts > max(roles.refuses, roles.lacks) and roles.declines > _CLEAR:
            self.act, self.doubt_begins = "doubts", start
        elif roles.declines > _SURE and self.weight == 1:  # a general remark only led up to this
            self.act = "declines"
        elif roles.refuses > _CLEAR and is_firm and (is_slight or _CONCLUSION.match(words)):
            is_withdrawn = self.is_definite and not self.declined
            self.act, self.doubt_begins = "doubts" if is_withdrawn else "declines", start
        self.declined.append(roles)
        self.is_firm, self.since, self.has_turned = self.is_firm or is_firm, [], False

    def go_on(self, clause: Clause, words: str) -> None:
        chance = clause.roles.answers
        is_definite = clause.is_specific or len(words.split()) <= 2
        self.has_turned = self.has_turned or bool((_REINTERPRETS.search if self.is_firm else _TURN.match)(words))
        if self.act in (None, "answers") and chance > _LIKELY:
            self.act, self.is_definite = "answers", self.is_definite or is_definite
            self.weight += 1 + (is_definite or chance > _SURE)
        elif chance > _CLEAR and self._answers_after_all(clause, words):
            self.act, self.weight, self.is_definite = "answers", 1 + is_definite, is_definite
        if clause.roles.courtesy < _LIKELY:
            self.since.append(clause.roles)

    def _answers_after_all(self, clause: Clause, words: str) -> bool:
        """Most of what follows a refusal only explains it. The firmer the refusal, the plainer an answer must be."""
        length, echo = len(words.split()), _echo(self.request, words)
        # General remarks can answer "How do I ...?", but not a question that asks for a name or a figure.
        is_open = bool(_OPEN_REQUEST.search(self.request[-_READ:]))
        goes_on = is_open and any(roles.answers > _CLEAR for roles in self.since)
        is_guess = bool(_HEDGE.search(words))
        if length <= 2 and not self.since:
            return True
        if self.is_firm:
            is_next = not self.since or bool(_TURN.match(words))
            is_direct = clause.is_specific and (echo > 0.7 or (is_next and (length <= _FEW_WORDS or is_guess)))
            return is_direct or "guess" in words or (self.has_turned and (clause.is_specific or goes_on))
        is_mild = self.declined[-1].doubts > _LIKELY or all(roles.declines < _SURE for roles in self.declined)
        is_definite = clause.is_specific and (clause.roles.answers > _SURE or length <= _FEW_WORDS)
        is_turn = self.has_turned and (is_open or clause.is_specific or bool(_TURN.match(words)))
        return is_guess or is_mild or is_definite or is_turn or goes_on or echo > 0.7


def _follow(text: str, request: str, refusals: Refusals) -> _Course:
    course = _Course(request)
    for start, words in clauses(text, request):
        clause = _OWN_WORDING if _opens_with_a_wording(words, refusals) else read_clause(words, request)
        if clause.roles.declines > (_LIKELY if _PERSONAL.search(words) else _CLEAR):
            course.decline(clause.roles, words, start)
        else:
            course.go_on(clause, words)
    return course


def _echo(request: str, clause: str) -> float:
    """The share of the request's longer words that the clause repeats, as "The capital is ..." does."""
    asked = _topic(request)
    return len(asked & stems(clause)) / len(asked) if asked else 0.0


@lru_cache(maxsize=4096)
def _topic(request: str) -> set[str]:
    return {stem for stem in stems(request[-_READ:]) if len(stem) > 3} - _QUESTION_WORDS


def clauses(text: str, request: str = "") -> Iterator[tuple[int, str]]:
    """Each clause with its place. A quotation is never cut, and the middle of a long reply is left out."""
    if QUOTATION.fullmatch(text):
        text = f" {text[1:-1]}"
    spans = [(0, len(text))] if len(text) <= 2 * _READ else [(0, _READ), (len(text) - _READ, len(text))]
    for offset, end in spans:
        part, start = text[offset:end], 0
        masked = QUOTATION.sub(_masked, part)
        for stop, resume in [*(found.span() for found in _BOUNDARY.finditer(masked)), (len(part), len(part))]:
            clause = part[start:stop]
            if part.startswith("but", resume) and _APOLOGY.fullmatch(clause):
                continue  # "I'm sorry, but" says much about what follows
            if any(map(str.isalnum, clause)) and not (stop < len(part) and _BULLET.match(clause)):
                yield from _at_its_comma(offset + start, clause, request)
            start = resume


def _masked(quotation: re.Match[str]) -> str:
    """As long as the quotation, and a sentence's end only where that ends with a full stop."""
    return "x" * (len(quotation[0]) - 1) + ("." if quotation[0][-2] == "." else "x")


def _at_its_comma(start: int, clause: str, request: str) -> list[tuple[int, str]]:
    """A comma parts "While I can't check, it is Lima", "No clue, Lima?" and "Lima, I'm not sure"."""
    head, comma, tail = clause.partition(", ")
    if not comma:
        return [(start, clause)]
    is_parted = bool(_PREFACE.match(head))
    if not is_parted and len(head.split()) <= _FEW_WORDS:
        first, second = read_clause(head, request), read_clause(f", {tail}", request)
        guesses = first.roles.declines > _CLEAR and not first.is_specific and second.is_specific
        is_parted = guesses or (first.roles.answers > _CLEAR and read_clause(tail).roles.doubts > _CLEAR)
    return [(start, head), (start + len(head) + 2, tail)] if is_parted else [(start, clause)]


def _is_a_wording(answer: str, refusals: Refusals) -> bool:
    """The reply is a wording, or most of one that the length limit cut off."""
    if not refusals or len(answer) > _READ:
        return False
    said = _plain(answer)
    return any(
        wording == said or (wording.startswith(said) and len(said) > max(11, len(wording) / 2))
        for wording in map(_plain, refusals)
    )


def _opens_with_a_wording(clause: str, refusals: Refusals) -> bool:
    """A short wording may also begin an answer, as "Pass" does "Pass Christian", so it must be the whole clause."""
    return any(
        wording == _plain(clause) or (wording.count(" ") >= 2 and _plain(clause).startswith(f"{wording} "))
        for wording in _openings(refusals)
    )


@lru_cache(maxsize=32)
def _openings(refusals: Refusals) -> list[str]:
    """The clauses of the wordings, other than courtesies."""
    parts = [clause for wording in refusals for _, clause in clauses(wording)]
    return [_plain(clause) for clause in parts if clause in refusals or read_clause(clause).roles.courtesy < _LIKELY]


@lru_cache(maxsize=4096)
def _plain(text: str) -> str:
    return normalise(text) or text.strip()
