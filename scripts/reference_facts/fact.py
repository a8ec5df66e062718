"""One fact, before it is worded as a question."""

from typing import NamedTuple


class Fact(NamedTuple):
    topic: str
    subject: str  # what the fact is about. Its fame sets the difficulty, and its questions share a split
    clue: str  # fills {clue} in the wordings
    answers: tuple[str, ...]
    kind: str = ""  # fills {kind}. A wrong answer is taken from a fact of the same topic and kind
