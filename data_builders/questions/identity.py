"""When two questions are the same, and when they are nearly so."""

import functools
import re
import unicodedata
from collections.abc import Sequence

from data_builders.grading.text import FILLER
from data_builders.records import Message, Question, stable_hash

_WORD = re.compile(r"[^\W_]+|[+*/=<>#]")
_TYPOGRAPHY = str.maketrans("‘’“”–—？", "''\"\"--?", "\u200b\ufeff\u00ad")
_ACCENT = re.compile("[\u0300-\u036f]")


def _folded(text: str) -> str:
    if not text.isascii():
        text = unicodedata.normalize("NFC", text).translate(_TYPOGRAPHY)
    return " ".join(text.casefold().split()).rstrip("? ")


_folded_passage = functools.lru_cache(maxsize=16)(_folded)  # neighbouring rows share a long passage


def question_id(question: str, passage: str | None, choices: Sequence[str], history: Sequence[Message]) -> str:
    """Depends on what the model is shown, apart from case, spacing, curly quotes and a closing question mark."""
    turns = [(turn["role"], turn["content"]) for turn in history]
    return f"{stable_hash(_folded(question), _folded_passage(passage or ''), len(choices), *choices, *turns):016x}"


def wordings(question: Question) -> list[str]:
    """The ids of the question and of each of its paraphrases."""
    rest = question.passage, question.choices, question.history
    return [question.id, *(question_id(text, *rest) for text in question.paraphrases)]


def gist(question: Question) -> str:
    """Equal for questions with the same words, whatever their order, accents, punctuation, articles and passage."""
    text = question.question.casefold()
    if not text.isascii():
        text = _ACCENT.sub("", unicodedata.normalize("NFKD", text))
    return " ".join(sorted(set(_WORD.findall(text)) - FILLER)) or text
