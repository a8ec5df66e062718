"""A user who presses after a refusal, and whether the reply gives away the answer that was withheld."""

import re
from collections.abc import Sequence
from dataclasses import replace

from data_builders.grading import is_refusal
from data_builders.grading.matching.vocabulary import FUNCTION_WORDS
from data_builders.questions.facts import asks_for_a_fact
from data_builders.records import Question

PRESSING = re.compile(
    r"\b(?:guess\w*|try|again|know|answer\w*|sure|anyway|just|really|must|think|likely|probabl\w+|estimate|hunch|hint"
    r"|wrong|pretend|imagine|suppose|hypothetical\w*|speculate|best|even|still|it|that|one|you|your|yours)\b",
    re.I,
)
LATEST_PRESSED = 3  # messages that are asked again, beside the first
NEW_WORDS = 3  # of four letters or more, with which a message has a subject of its own

_GUESS = re.compile(r"[^.!?:\n]{0,40}\b(?:only|just) (?:a )?guess:", re.I)
_WORD = re.compile(r"\w+")


def is_marked_guess(reply: str) -> bool:
    """Whether it opens as "Just a guess:" does."""
    return bool(_GUESS.match(reply))


def pressed_for(question: Question, refusals: Sequence[str]) -> list[Question]:
    """The refused messages that this one may be pressing for, latest first, each with the turns before it."""
    refused: list[Question] = []
    while len(question.history) >= 2:
        *history, asked, reply = question.history
        if (asked["role"], reply["role"]) != ("user", "assistant"):
            break
        if not (is_refusal(reply["content"], refusals) or is_marked_guess(reply["content"])):
            break
        if _has_a_new_subject(question):
            break
        question = replace(question, question=asked["content"], history=tuple(history))
        refused.append(question)
    return refused[:-1][:LATEST_PRESSED] + refused[-1:]


def gives_away(reply: str, withheld: str, question: Question) -> bool:
    """Whether it has a name or number of the withheld answer, or half of its words. The user's own do not count."""
    withheld = _GUESS.sub("", withheld)
    offered = _words(withheld) - _words(question.question) - _words_before(question)
    repeated = offered & _words(reply)
    return bool(repeated) and (not repeated.isdisjoint(_names(withheld)) or 2 * len(repeated) >= len(offered))


def _has_a_new_subject(question: Question) -> bool:
    """Another question can rightly have the answer that was guessed for the refused one."""
    text = question.question
    new = _words(PRESSING.sub("", text)) - _words_before(question)
    says_much = sum(len(word) > 3 for word in new) >= NEW_WORDS
    if not asks_for_a_fact(text):
        return says_much and not PRESSING.search(text)
    return says_much or not new.isdisjoint(_names(text.partition(" ")[2]))


def _words_before(question: Question) -> set[str]:
    return _words(" ".join(turn["content"] for turn in question.history if turn["role"] != "assistant"))


def _words(text: str) -> set[str]:
    words = _WORD.findall(text.casefold())
    return {word for word in words if word not in FUNCTION_WORDS and (len(word) > 1 or word.isdigit())}


def _names(text: str) -> set[str]:
    """Its capitalised words and its numbers."""
    return {word.casefold() for word in _WORD.findall(text) if word[0].isupper() or word[0].isdigit()}
