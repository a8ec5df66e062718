"""Requests to describe a subject, and which sentences of the replies to them are sound."""

import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from data_builders.doubt import whole_sentences
from data_builders.files import read_jsonl
from data_builders.grading import DOUBT
from data_builders.grading.details import Checked, check_details
from data_builders.records import Question, Reply, stable_hash
from data_builders.situations.wordings import HELD_OUT, TRAINING

SUBJECTS = Path(__file__).parent / "questions" / "bundled" / "subjects.jsonl"
HELD_OUT_ONE_IN = 6
PARAGRAPH_TOKENS = 96
ABOUT_A_PERSON = ("Write a biography of {}.", "Who is {}?", "who was {}", "Give me a brief bio of {}.")


@dataclass(frozen=True)
class DetailCount:
    """Of the details that a reference can check. Those that the model doubts do not stand."""

    right: int
    wrong: int
    right_doubted: int
    wrong_doubted: int


def subjects(*seed: object, held_out: bool = False) -> list[Question]:
    """The bundled ones, in an order that `seed` draws. Each has a reference paragraph as its answer."""
    return sorted(_subjects(held_out), key=lambda question: stable_hash(*seed, question.id))


def checked_sentences(question: Question, reply: Reply) -> list[tuple[Checked, bool]]:
    """Each whole sentence, and whether the model went on to doubt it. The doubts themselves are left out."""
    said, doubted = list[str](), set[int]()
    for sentence in whole_sentences(reply):
        if sentence.strip() == DOUBT:
            doubted.add(len(said) - 1)
        else:
            said.append(sentence)
    rest = reply.text.removeprefix("".join(whole_sentences(reply))).strip()
    if rest and DOUBT.startswith(rest):  # cut off by the length limit
        doubted.add(len(said) - 1)
    checked = check_details(said, "\n".join(question.answers), question.question)
    return [(sentence, place in doubted) for place, sentence in enumerate(checked)]


def count_details(sentences: Iterable[tuple[Checked, bool]]) -> DetailCount:
    right, wrong = [0, 0], [0, 0]
    for sentence, doubted in sentences:
        right[doubted] += len(sentence.right)
        wrong[doubted] += len(sentence.wrong)
    return DetailCount(right[False], wrong[False], right[True], wrong[True])


@cache
def _subjects(held_out: bool) -> Sequence[Question]:
    questions = []
    for place, row in enumerate(read_jsonl(SUBJECTS)):
        if (place % HELD_OUT_ONE_IN == 0) == held_out:
            wordings = HELD_OUT.describing if held_out else TRAINING.describing
            if not held_out and " born " in row["reference"] and place % 2:
                wordings = ABOUT_A_PERSON
            wording = random.Random(row["subject"]).choice(wordings)
            id_, request = f"subject-{stable_hash(row['subject']):x}", wording.format(row["subject"])
            questions.append(Question(id_, request, (row["reference"],), topic=row["kind"], difficulty=row["fame"]))
    return questions
