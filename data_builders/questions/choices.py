"""Which option a multiple-choice row's answer points at."""

import re
from string import ascii_uppercase
from typing import Any

from data_builders.errors import InputError
from data_builders.questions.settings import AnswerIs

_LETTER = re.compile(r"\(?([A-Za-z])[).]?")


def checked_choices(texts: list[str], place: str) -> tuple[str, ...]:
    while texts and not texts[-1]:  # a row with fewer options than the table has columns
        texts.pop()
    if "" in texts:
        raise InputError(f"{place}: option {texts.index('') + 1} is empty, though a later one is not. Fill it in.")
    if len(texts) == 1 or len(texts) > len(ascii_uppercase):
        raise InputError(
            f"{place}: found {len(texts)} option(s), and multiple choice takes 2 to 26. "
            "Set `separator` to the character between options, or `choices: false` to ignore them."
        )
    return tuple(texts)


def right_option(answer: str, choices: tuple[str, ...], answer_is: AnswerIs | None, labels: Any, place: str) -> str:
    """`labels` are the options' own names, where the row has them (ARC's are letters or digits)."""
    positions: dict[str, int] = {}
    folded = [choice.casefold() for choice in choices]
    if answer in choices:
        positions["text"] = choices.index(answer)
    elif answer.casefold() in folded:
        positions["text"] = folded.index(answer.casefold())
    if letter := _LETTER.fullmatch(answer):
        positions["letter"] = ascii_uppercase.index(letter[1].upper())
    if answer.isdecimal() and len(answer) < 3:
        positions |= {"from_0": int(answer), "from_1": int(answer) - 1}
    if answer_is is None and isinstance(labels, list) and answer in labels:
        positions = {"label": labels.index(answer)}
    readings = {way: choices[i] for way, i in positions.items() if 0 <= i < len(choices) and answer_is in (None, way)}
    if len(set(readings.values())) == 1:
        return next(iter(readings.values()))
    if readings:
        ways = " or ".join(f"`answer_is: {way}` for {option[:40]!r}" for way, option in readings.items())
        raise InputError(f"{place}: the answer {answer!r} could point at more than one option. Set {ways}.")
    raise InputError(
        f"{place}: the answer {answer[:60]!r} is none of the {len(choices)} options. Give the option's text or letter, "
        "or set `answer_is` to text, letter, from_0 or from_1."
    )
