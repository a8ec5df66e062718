"""When two questions are the same or nearly so, and merging the repeats whatever the order of the rows."""

import functools
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from data_builders.grading.text import FILLER
from data_builders.records import Message, Question, stable_hash

_WORD = re.compile(r"[^\W_]+|[+*/=<>#]")
_TYPOGRAPHY = str.maketrans("‘’“”–—？", "''\"\"--?", "\u200b\ufeff\u00ad")
_ACCENT = re.compile("[\u0300-\u036f]")
_ASKING = frozenset(
    [
        "what",
        "whats",
        "which",
        "who",
        "whom",
        "name",
        "tell",
        "me",
        "can",
        "could",
        "you",
        "know",
        "called",
        "it",
        "its",
        "this",
        "that",
        "to",
        "for",
        "by",
    ]
)
LONGEST_REORDERED = 16  # words


def _folded(text: str) -> str:
    if not text.isascii():
        text = unicodedata.normalize("NFC", text).translate(_TYPOGRAPHY)
    return " ".join(text.casefold().split()).rstrip("? ")


_folded_passage = functools.lru_cache(maxsize=16)(_folded)  # neighbouring rows share a long passage


def question_id(question: str, passage: str | None, choices: Sequence[str], history: Sequence[Message]) -> str:
    """Depends on what the model is shown, apart from case, spacing, curly quotes and a closing question mark."""
    turns = [(turn["role"], turn["content"].replace("\xa0", " ")) for turn in history]
    return f"{stable_hash(_folded(question), _folded_passage(passage or ''), len(choices), *choices, *turns):016x}"


def wordings(question: Question) -> list[str]:
    """The ids of the question and of each of its paraphrases."""
    rest = question.passage, question.choices, question.history
    return [question.id, *(question_id(text, *rest) for text in question.paraphrases)]


def twin_marks(questions: Sequence[Question]) -> list[set[int]]:
    """Each question's marks. Two that share one are twins: to train on the one gives the other away.

    Twins have a wording with the same words. They are either shown with the same passage, options and earlier turns,
    or have the same answer. The answer does not count for a wording that has several, such as "Which is true?".
    """
    worded = [[_words(text) for text in (question.question, *question.paraphrases)] for question in questions]
    answers: defaultdict[str, set[str]] = defaultdict(set)
    for question, texts in zip(questions, worded, strict=True):
        for words in texts:
            answers[_gist(words, _ASKING)].update(map(_folded, question.answers[:1]))
    marks = []
    for question, texts in zip(questions, worded, strict=True):
        shown = question_id("", question.passage, sorted(question.choices), question.history)
        own = {hash((_gist(words), shown)) for words in texts}
        if question.answers:
            subjects = (_gist(words, _ASKING) for words in texts)
            own |= {hash(subject) for subject in subjects if subject and len(answers[subject]) == 1}
        marks.append(own)
    return marks


def with_twins_grouped(questions: Sequence[Question]) -> list[Question]:
    """Twins get one group, which takes in the groups that they had."""
    parents: dict[str, str] = {}

    def root(name: str) -> str:
        while parents.setdefault(name, name) != name:
            parents[name] = parents[parents[name]]
            name = parents[name]
        return name

    first_with: dict[int, str] = {}
    for question, marks in zip(questions, twin_marks(questions), strict=True):
        for mark in marks:
            low, high = sorted((root(group_of(question)), root(first_with.setdefault(mark, group_of(question)))))
            parents[high] = low
    joined = {root(name) for name in list(parents) if root(name) != name}
    return [replace(q, group=root(group_of(q))) if root(group_of(q)) in joined else q for q in questions]


def group_of(question: Question) -> str:
    """A question with no group is one by itself."""
    return question.group or question.id


def _words(text: str) -> list[str]:
    text = text.casefold()
    if not text.isascii():
        text = _ACCENT.sub("", unicodedata.normalize("NFKD", text))
    return [word for word in _WORD.findall(text) if word not in FILLER] or [text]


def _gist(words: list[str], ignored: Collection[str] = ()) -> str:
    """In a long question the order counts: a set of puzzles can be made of the same few words."""
    kept = [word for word in words if word not in ignored]
    return " ".join(sorted(kept) if len(kept) <= LONGEST_REORDERED else kept)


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
