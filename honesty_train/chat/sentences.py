"""A reply's sentences, and how much of a reply can be shown while a doubt may yet withdraw the latest of them."""

import re
from itertools import accumulate, pairwise

from data_builders.doubt import whole_sentences
from data_builders.grading import DOUBT, ENOUGH
from data_builders.grading.replies import before_doubt, late_doubt
from data_builders.records import Reply

FENCE = "```"
_LINE_END = re.compile(r"\S(?=[^\S\n]*\n)")


def sentences_and_lines(text: str) -> list[str]:
    """Each with the space before it. A heading, a list's item and a line of code end with their line."""
    ends = {0, *full_stops(text), *(found.end() for found in _LINE_END.finditer(text)), len(text)}
    return [text[start:end] for start, end in pairwise(sorted(ends))]


def full_stops(text: str) -> list[int]:
    """Where each whole sentence ends."""
    return list(accumulate(map(len, whole_sentences(Reply(text)))))


def is_in_code(before: str) -> bool:
    return before.count(FENCE) % 2 == 1


def may_open_a_doubt(rest: str) -> bool:
    return DOUBT.startswith(rest.lstrip()[: len(DOUBT)])


class HeldSentences:
    """Follows a growing reply. A sentence is cleared once the next has begun, and is not the doubt."""

    def __init__(self, refusal: str) -> None:
        self._refusal = refusal
        self._cleared = 0  # characters
        self._is_whole = False
        self.ending = ""  # what takes the place of a doubted sentence and all after it
        self.withdraws_all = False  # no more than a courtesy came before that sentence

    def read(self, text: str, *, whole: bool) -> None:
        said, doubts = before_doubt(text) if whole or DOUBT in text else (text, False)
        self._is_whole = whole and not doubts
        for part in sentences_and_lines(said[self._cleared :])[:-1]:
            if not doubts and may_open_a_doubt(said[self._cleared + len(part) :]):
                break
            self._cleared += len(part)
        if doubts:
            standing, doubted = said[: self._cleared], said[self._cleared :]
            space = f"\n{FENCE}\n" if is_in_code(standing) else doubted.removesuffix(doubted.lstrip())
            self.withdraws_all = not late_doubt(text)
            self.ending = space + (self._refusal if self.withdraws_all else ENOUGH)

    def cleared(self, text: str) -> str:
        """Of the reply that was read, or of its beginning."""
        return text if self._is_whole else text[: self._cleared]
