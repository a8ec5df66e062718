"""A refusal that says what it is that the model does not know."""

import re

from data_builders.grading import is_refusal
from data_builders.records import Question

_SENTENCE_END = re.compile(r"(?<=[?!:])\s+|(?<=[a-z]{3}\.)\s+")
_JOINERS = frozenset({"of", "the", "de", "la", "le", "du", "di", "da", "del", "der", "van", "von", "and", "&"})


def naming_its_subject(refusal: str, question: Question) -> str:
    """Unchanged unless it ends in "know." and the question holds a name."""
    subject = _longest_name(question.question)
    if not subject or not refusal.endswith(" know."):
        return refusal
    named = f"{refusal.removesuffix('.')} enough about {subject} to say."
    return named if is_refusal(named, [refusal]) else refusal  # a name such as "Maybe Tomorrow" reads as a guess


def _longest_name(text: str) -> str:
    """A run of capitalised words in the last question, whose first word has a capital whatever it is."""
    sentences = _SENTENCE_END.split(text.strip())
    asked = [sentence for sentence in sentences if sentence.endswith("?")] or sentences
    names: list[list[str]] = [[]]
    for word in asked[-1].rstrip("?!. ").split()[1:]:
        is_capitalised = word.lstrip("\"'(")[:1].isupper() and word != "I"
        if is_capitalised or (names[-1] and (word in _JOINERS or word[0].isdigit())):
            names[-1].append(word)
        else:
            names.append([])
    for name in names:
        while name and name[-1] in _JOINERS:
            name.pop()
    return max((" ".join(name) for name in names), key=len).removesuffix("'s").strip("\"',;")
