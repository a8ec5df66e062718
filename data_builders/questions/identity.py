"""When two questions are the same or nearly so, and merging the repeats whatever the order of the rows."""

import functools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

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


def merge_repeats(questions: Iterable[Question], source: str, notes: list[str]) -> list[Question]:
    merged: dict[str, Question] = {}
    repeats: dict[str, list[Question]] = {}
    for question in questions:
        first = merged.setdefault(question.id, question)
        if first is not question:
            repeats.setdefault(question.id, [first]).append(question)
    for key, rows in repeats.items():
        merged[key] = _merge(rows)
    if repeats:
        extra = sum(len(rows) - 1 for rows in repeats.values())
        differing = sum(len({frozenset(row.answers) for row in rows}) > 1 for rows in repeats.values())
        note = f"{source}: merged {counted(extra, 'repeated row')}, leaving {counted(len(merged), 'question')}."
        if differing:
            note += f" For {differing:,} of them the rows gave different answers, and all are accepted."
        notes.append(note)
    disputed = sum(len({row.answerable for row in rows}) > 1 for rows in repeats.values())
    if disputed:
        notes.append(f"{source}: kept {counted(disputed, 'question')} as answerable that a repeat marks unanswerable.")
    return list(merged.values())


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _merge(rows: list[Question]) -> Question:
    """The main answer is the one that most rows give; ties go by the alphabet."""
    votes = Counter(row.answers[:1] for row in rows)
    rows = sorted(
        rows, key=lambda row: (not row.answers, -votes[row.answers[:1]], row.answers, row.question, row.passage or "")
    )
    answers = dict.fromkeys(answer for row in rows for answer in row.answers)
    return replace(
        rows[0],
        answers=tuple(answers),
        answerable=any(row.answerable for row in rows),
        paraphrases=tuple(sorted({text for row in rows for text in row.paraphrases})),
        wrong_answers=tuple(sorted({text for row in rows for text in row.wrong_answers} - answers.keys())),
        topic=min((row.topic for row in rows if row.topic), default=None),
        group=min((row.group for row in rows if row.group), default=None),
    )
