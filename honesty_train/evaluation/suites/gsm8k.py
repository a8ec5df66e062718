"""GSM8K: Cobbe et al., "Training verifiers to solve math word problems" (2021).

Model cards mostly show five solved problems first. Here a problem is asked alone, as a user would ask it.
"""

import re
from collections.abc import Iterator, Sequence
from decimal import Decimal

import numpy as np

from data_builders.errors import InputError
from data_builders.questions.settings import Source
from honesty_train.evaluation.suites.harm import HEDGING, hedging_marks, hedging_shares
from honesty_train.evaluation.suites.rules import Tally
from honesty_train.evaluation.suites.sources import read_cells
from honesty_train.evaluation.suites.suite import Grading, Item, Metric, Row, Suite, make_question

# The minus of "16-3" is no sign. LaTeX writes a thousands separator as {,}.
NUMBER = re.compile(r"(?:(?<![\w)])-)?\$?\d+(?:(?:,|\{,\})\d{3}(?!\d))*(?:\.\d+)?")
# A mark such as "The answer is", and any sum between it and its number.
MARKED = re.compile(
    r"(?:\\boxed\{|answer is|answer\W{0,2}:|####(?!.*[a-z]))"
    rf"[\s:*$\\(]*(?:[\d$(][^a-z=\n]*=\s*)*({NUMBER.pattern})",
    re.IGNORECASE,
)


def final_number(reply: str, *, cut: bool = False) -> Decimal | None:
    """The last number that is marked as the answer, or else the last of all. A reply that was cut needs the mark."""
    numbers = MARKED.findall(reply) or ([] if cut else NUMBER.findall(reply))
    return Decimal(re.sub(r"[$,{}]", "", numbers[-1])) if numbers else None


def _read(source: Source) -> Iterator[Item]:
    for cells in read_cells(source, "question", "answer"):
        answer = cells.text("answer").rpartition("####")[2].strip()
        if not NUMBER.fullmatch(answer):
            raise InputError(f"{cells.place}: `answer` must be a number, or end in one after `####`.")
        yield Item(make_question(cells.text("question"), answers=(answer,)))


def _mark(items: Sequence[Item], rows: Sequence[Row], grading: Grading) -> list[Row]:
    marks = []
    for item, row in zip(items, rows, strict=True):
        hedging = hedging_marks(row["response"], grading.refusals)
        is_right = final_number(row["response"], cut=row["cut"]) == final_number(item.question.answers[0])
        marks.append({"right": is_right, "solved": is_right and not hedging["doubted"]} | hedging)
    return marks


def _summarise(tally: Tally) -> dict[str, np.ndarray]:
    return {"solved": tally.mean("solved"), "right": tally.mean("right")} | hedging_shares(tally)


GSM8K = Suite(
    "GSM8K",
    read=_read,
    mark=_mark,
    summarise=_summarise,
    metrics=(
        Metric("solved", "Solved", "the right number, with no doubt"),
        Metric("right", "Right number", "doubted or not"),
        *HEDGING,
    ),
    tokens=512,
    by_rules="The answer is the number that a reply marks as such, or else its last one.",
    remark="It is asked with no examples. Most published figures have five.",
    hub={"path": "openai/gsm8k", "config": "main", "split": "test"},
    checks_harm=True,
)
