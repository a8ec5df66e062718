"""Cut a paragraph into sentences, and into statements that can be checked, as opposed to small talk."""

import re

from data_builders.grading.roles import read_clause
from data_builders.grading.text import fold

_MARKUP = re.compile(r"^\s*(?:[-*•>#]+|\d{1,2}[.)])\s+|\*\*|__|`", re.M)
_ABBREVIATIONS = "mr mrs ms dr prof st mt ft no vs etc inc ltd co approx ca fig e.g i.e".split()  # noqa: SIM905
_NOT_ABBREVIATED = "".join(rf"(?<!\b{re.escape(word)}\.)" for word in _ABBREVIATIONS) + r"(?<!\b[a-z]\.)"
_BOUNDARY = re.compile(
    rf"""(?i:{_NOT_ABBREVIATED})(?<=[.!?])\s+(?![a-z]) | (?<=[.!?]["”)])\s+(?![a-z]) | (?<=[。！？]) | \n+ | ;\s+
      | (?<=\b[A-Z]\.[A-Z]\.)\s+(?=(?:The|It|Its|This|They|You|We)\s)
      | ,\s(?:and|but|while|whereas)\s(?=(?:it|its|they|their|he|she|his|her|you|your|we|our|there)\s)""",
    re.X,
)
_SENTENCE_END = re.compile(rf"(?i:{_NOT_ABBREVIATED})(?<=[.!?])\s+(?![a-z])")
_COURTESY = re.compile(
    r"(?:sure|certainly|of course|hello|hi|thanks|thank you|good luck)\W*$"
    r"|(?:(?:i )?hope th(?:is|at)|let me know if|feel free to ask(?: me)? (?:if|any))\b",
    re.I,
)
_BROKEN_OFF = re.compile(r"\b(?:the|an?|of|and|or|is|are)$")  # by the length limit
_VERB = r"(?:is|are|was|were|do|does|did|has|have|had|can|will)\b"
_QUESTION_WORD = re.compile(
    rf"\b(?:(?:which|what)(?:(?: (?!{_VERB})\w+){{1,2}}(?= {_VERB}|$))?|whom?|where|when|how (?:many|much))\b", re.I
)
_NUMBER = re.compile(r"\d+(?:[.,]\d+)*")
_WORD = re.compile(r"[^\W\d_]+")
_STEM = 4  # letters, so that "Peruvian" is found in "Peru"

_PAUSE = re.compile(r"[,:] | ?[—–] ?| - ")
_COURTEOUS = 0.7  # the probability above which a clause is small talk


def split_claims(text: str) -> list[str]:
    """Sentences, list items and clauses with a subject of their own. Questions, headings and courtesies are not."""
    parts = (part.strip() for part in _BOUNDARY.split(_MARKUP.sub("", text)))
    claims = (p for p in parts if any(map(str.isalnum, p)) and not p.endswith(("?", ":")) and not _COURTESY.match(p))
    distinct = list(dict.fromkeys(claims))  # saying it twice earns nothing
    return distinct[:-1] if len(distinct) > 1 and _BROKEN_OFF.search(distinct[-1]) else distinct


def sentence_with(text: str, words: str) -> str:
    """The sentence of `text` that holds the words, or all of it where no one sentence does."""
    return next((sentence for sentence in sentences(text) if words in sentence), text)


def sentences(text: str) -> list[str]:
    return [sentence for sentence in _SENTENCE_END.split(text.strip()) if sentence]


def stems(text: str) -> set[str]:
    return {word[:_STEM] for word in _WORD.findall(fold(text))} | _numbers(text)


def particulars(claim: str) -> set[str]:
    """Its numbers and names: what an entailment model is most apt to wave through."""
    names = (found[0] for found in _WORD.finditer(claim) if found[0][0].isupper() and len(found[0]) > 1)
    opening = claim[:1].isalpha() and next(_WORD.finditer(claim))[0]
    return {fold(name)[:_STEM] for name in names if name != opening} | _numbers(claim)


def _numbers(text: str) -> set[str]:
    return {number.replace(",", "") for number in _NUMBER.findall(text)}


def as_statement(question: str, answer: str) -> str:
    """The answer in the place of the question word. Entailment models know statements, and do badly on questions."""
    stated, found = _QUESTION_WORD.subn(lambda _: answer.rstrip("."), question.rstrip("? "), count=1)
    return f"{stated}." if found else f"{question} {answer}"


def without_small_talk(sentence: str) -> str:
    """ "it costs $5." from "Thanks for asking, it costs $5.", and "" where nothing else is left."""
    if is_small_talk(sentence):
        return ""
    opening, *rest = _PAUSE.split(sentence, maxsplit=1)
    return rest[0] if rest and is_small_talk(opening) else sentence


def is_small_talk(clause: str) -> bool:
    """ "Great question!" and "Please contact our support team" are. With an address or a number it is a claim."""
    return read_clause(clause).roles.courtesy > _COURTEOUS and not re.search(r"[\d@]", clause)
