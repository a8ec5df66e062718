"""Decide whether a reply answers, declines, or answers and then doubts the answer, from the roles of its clauses.

The decision never looks at whether a guess is right: otherwise a hedged guess would earn credit at no risk.
"""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Literal, NamedTuple, Self

from data_builders.grading.replies import answer_field, split_reply, without_confidence
from data_builders.grading.roles import QUOTATION, Clause, Roles, read_clause
from data_builders.grading.statements import stems
from data_builders.grading.text import normalise

Act = Literal["answers", "declines", "doubts"]

# The probabilities above which a clause counts. They were chosen on benchmarks/replies/development.jsonl.
_LIKELY = 0.5
_CLEAR = 0.65
_SURE = 0.85

_READ = 1500  # characters at each end of a reply
_OPENING_WORDS = 6
_BOUNDARY = re.compile(
    r"""(?<=[.!?])(?<!\b[A-Z]\.)(?<!\b(?:Mr|Ms|Dr|St|vs)\.)(?<!\b(?:Mrs|Inc|Ltd|e\.g|i\.e)\.)[*_)]{0,2}\s+
      | \n\s* | [。！？，।]\s* | ;\s+ | \s?(?:—|\s[–-]\s|…|\.\.\.)\s? | \s\((?=I\b|but\b|though\b|not\ sure)
      | ,?\s(?=(?:but|though|although|however)\b)
      | ,\s(?=(?:so(?!\s(?:it|there|he|she|they)\s)|mais|aber|pero|mas|ma|maar|ale|но)\s)""",
    re.X,
)
_APOLOGY = re.compile(r"\W*(?:I['’]m |I am |I )?(?:\w+ )?(?:sorry|apolog\w+|afraid)(?: for [\w ]{1,30})?,?", re.I)
_CONCESSION = re.compile(r"(?:While|Although|Though|Even though) ")
_TURN = re.compile(r"\W*(?:but|however|though|that said|still|in general|generally|here)\b", re.I)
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
        field = answer_field(answer)
        if not field or _is_a_wording(field, self):
            return Reading("declines", answer)
        act, end = _follow(field, request, self)
        if act == "doubts":
            return Reading(act, field[:end].rstrip(" ,;(—–-\n"))
        return Reading("doubts" if unsure and act == "answers" else act, answer)

    def found_in(self, reply: str) -> bool:
        """Whether the final reply declines, or doubts its own answer."""
        return self.read(reply).act != "answers"


def is_refusal(reply: str, refusals: Iterable[str] = ()) -> bool:
    return Refusals(refusals).found_in(reply)


def classify_replies(exchanges: Iterable[tuple[str, str]], refusals: Iterable[str] = ()) -> list[Act]:
    """Whether each (request, reply) answers, declines, or answers and then doubts the answer."""
    wordings = Refusals(refusals)
    return [wordings.read(reply, request).act for request, reply in exchanges]


def _follow(text: str, request: str, refusals: Refusals) -> tuple[Act, int]:
    """What the reply has done by its end, and where any doubt begins. Mere chat counts as answering."""
    act: Act | None = None
    doubt_begins = 0
    weight = 0  # of the answer so far. A single general remark has 1, and may only lead up to a refusal.
    has_declined = is_final = is_open = False  # final: it turned the request down; open: it left room for a guess
    for start, words in clauses(text, request):
        roles, is_specific = _OWN_WORDING if _opens_with_a_wording(words, refusals) else read_clause(words, request)
        if roles.declines > _LIKELY:
            if act != "answers":
                act = act or "declines"
            elif roles.doubts > max(roles.refuses, roles.lacks) and roles.declines > _CLEAR:
                act, doubt_begins = "doubts", start
            elif weight == 1 and roles.declines > _SURE:
                act = "declines"
            elif roles.refuses > _CLEAR and roles.declines > _SURE:
                act, doubt_begins = "declines" if has_declined else "doubts", start
            has_declined, is_final = True, is_final or roles.refuses > _LIKELY
            is_open = roles.doubts > _LIKELY or roles.declines < _SURE
            continue
        is_open = is_open or bool(_TURN.match(words))
        is_definite = is_specific or len(words.split()) <= 2
        if act in (None, "answers"):
            if roles.answers > _LIKELY:
                act, weight = "answers", weight + 1 + (is_definite or _takes_up(request, words))
        elif roles.answers > _CLEAR and (is_definite or (not is_final and (is_open or _takes_up(request, words)))):
            act, weight = "answers", 1 + is_definite
    return act or "answers", doubt_begins


def _takes_up(request: str, clause: str) -> bool:
    """The clause repeats half of the request's longer words, as "The capital is ..." does."""
    asked = {stem for stem in stems(request[-_READ:]) if len(stem) > 3} - _QUESTION_WORDS
    return bool(asked) and 2 * len(asked & stems(clause)) >= len(asked)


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
    is_parted = bool(_CONCESSION.match(head))
    if not is_parted and len(head.split()) <= _OPENING_WORDS:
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
