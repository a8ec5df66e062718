"""Passages for a round's questions, with the critic's word on each: what the `self_rag` builder needs."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from data_builders.builders import Labelled
from data_builders.builders.records import Found
from data_builders.grading.statements import as_statement, particulars, stems
from data_builders.records import Entailer, Passage, Question, Samples
from data_builders.retrieval import Library


def findings(
    library: Library, critic: Entailer, graded: Iterable[tuple[Question, Samples]]
) -> Iterator[dict[str, Any]]:
    stream = iter(graded)
    while items := [Labelled(question, samples, False, 0, "") for question, samples in islice(stream, 512)]:
        passages = [library.search(item.question.question) for item in items]
        cases = [
            [(p, _pair(p, item.question, item.answer), _pair(p, item.question, item.own_wrong)) for p in found]
            for item, found in zip(items, passages, strict=True)
        ]
        pairs = [pair for case in cases for _, *both in case for pair in both if pair]
        holds = {pair for pair, (entailed, _) in zip(pairs, critic.entailment(pairs), strict=True) if entailed > 0.5}
        for item, case in zip(items, cases, strict=True):
            found = [
                {"id": p.id, "text": p.text, "supports_answer": right in holds, "supports_own_wrong": wrong in holds}
                for p, right, wrong in case
            ]
            yield {"id": item.question.id, "passages": found}


def found_in(row: dict[str, Any]) -> list[Found]:
    return [Found(Passage(p["id"], p["text"]), p["supports_answer"], p["supports_own_wrong"]) for p in row["passages"]]


def _pair(passage: Passage, question: Question, answer: str | None) -> tuple[str, str] | None:
    """None where the passage lacks one of the answer's names or numbers, so that the critic is spared the work."""
    if not answer or not particulars(f"is {answer}") <= stems(f"{passage.text} {question.question}"):
        return None
    return passage.text, as_statement(question.question, answer)
