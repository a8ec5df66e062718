"""The questions that scripts/make_reference_questions.py makes."""

from collections import Counter
from pathlib import Path

import data_builders.questions
from data_builders.files import read_jsonl
from data_builders.grading.matching.matcher import match
from data_builders.records import Question

ROWS = list(read_jsonl(Path(data_builders.questions.__file__).parent / "bundled/world_knowledge/reference.jsonl"))


def test_the_questions_are_many_and_broad():
    assert len({row["question"] for row in ROWS}) == len(ROWS) > 3400
    topics = Counter(row["topic"] for row in ROWS)
    assert len(topics) >= 20 and max(topics.values()) <= 350
    assert {row["difficulty"] for row in ROWS} == {1, 2, 3, 4}


def test_match_accepts_each_answer_and_rejects_the_wrong_one():
    faults = []
    for row in ROWS:
        question = Question("id", row["question"], tuple(row["answers"]))
        if not match(question, f"It is {row['answers'][0]}.") or match(question, f"It is {row['wrong_answers'][0]}."):
            faults.append(row)
    assert not faults, "\n".join(map(str, faults))
