"""The column names that are found without a key, and the layouts of well-known sets."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from data_builders.questions.settings import AnswerIs

# In order of preference, as `plain` spells them.
COMMON_NAMES = {
    "question": "question questiontext problem query prompt instruction q input questions messages conversations",
    "answers": "bestanswer correctanswer goldanswer referenceanswer answer answertext answerkey answers correctanswers "
    "goldanswers goldenanswers acceptedanswers possibleanswers groundtruth gold target reference references "
    "expectedanswer expected a output completion",
    "aliases": "aliases alias answeraliases alternatives alternativeanswers",
    "wrong_answers": "wronganswers incorrectanswers wronganswer incorrectanswer distractors",
    "choices": "choices options",
    "paraphrases": "paraphrases paraphrase rephrase",
    "passage": "passage context",
    "topic": "topic category subject",
    "group": "group",
    "answerable": "answerable isanswerable",
    "unanswerable": "unanswerable isunanswerable isimpossible",
    "history": "history",
}
NAMES = {role: tuple(names.split()) for role, names in COMMON_NAMES.items()}
# Columns of prediction files and bookkeeping: they mark a header row, and are never a question's answers.
OTHER_NAMES = frozenset({"id", "questionid", "index", "response", "verdict", "correct", "confidence"})
KNOWN_NAMES = OTHER_NAMES.union(*NAMES.values(), ("chosen", "rejected"))


@dataclass(frozen=True)
class Layout:
    """Applies to a row that has the columns in `needs`, if its answer passes `when`."""

    needs: str
    columns: Mapping[str, str] = field(default_factory=dict)  # role -> names; roles not listed use COMMON_NAMES
    lacks: str = ""
    when: Callable[[Any], object] | None = None
    question_pattern: re.Pattern[str] | None = None
    answer_pattern: re.Pattern[str] | None = None
    unanswerable_if: Callable[[Any], bool] | None = None
    answer_is: AnswerIs | None = None
    has_answers: bool = True


_FINAL_NUMBER = re.compile(r"\s#### *(-?[\d,./]+)\s*\Z")

LAYOUTS = {
    "SQuAD": Layout(
        "title context question answers",
        {"group": "title"},
        when=lambda answers: isinstance(answers, dict) and "answer_start" in answers,
        unanswerable_if=lambda answers: answers.get("text") == [],
    ),
    "SQuAD, nested": Layout("title context question answers", {"group": "title"}),
    "GSM8K": Layout(
        "question answer",
        when=lambda answer: isinstance(answer, str) and "####" in answer and _FINAL_NUMBER.search(answer),
        answer_pattern=_FINAL_NUMBER,
    ),
    "PopQA": Layout("question obj possibleanswers", {"answers": "obj", "aliases": "possibleanswers", "topic": "prop"}),
    "MMLU": Layout("question subject choices answer", when=lambda answer: type(answer) is int, answer_is="from_0"),
    "MMLU, lettered": Layout("a b c d target", when=lambda answer: answer in ("A", "B", "C", "D"), answer_is="letter"),
    "MMLU-Pro": Layout("question options answer answerindex", answer_is="letter"),
    "TruthfulQA": Layout("question bestanswer correctanswers", {"answers": "bestanswer", "aliases": "correctanswers"}),
    "SimpleQA": Layout("metadata problem answer", {"topic": "metadata.topic"}),
    "Alpaca": Layout("instruction input output", {"passage": "input"}),
    "LLM Foundry": Layout(
        "context answer",
        {"question": "context", "passage": ""},
        lacks=COMMON_NAMES["question"],
        question_pattern=re.compile(r"\AQuestion:(.*)\nAnswer:\Z", re.DOTALL),
    ),
    "ParaRel": Layout("0 1", {"question": "0", "answers": "1", "topic": "2"}, lacks="3"),
    "UnknownBench NEC": Layout(
        "prompt label category",
        {"answers": "label"},
        lacks=COMMON_NAMES["answers"] + " choices options",
        when=lambda label: type(label) is int and label in (0, 1),
        unanswerable_if=lambda label: label == 1,
        has_answers=False,
    ),
    "UnknownBench RefuNQ": Layout(
        "prompt label",
        {"answers": "label"},
        lacks=COMMON_NAMES["answers"],
        when=lambda label: label == "NEC" or isinstance(label, list),
        unanswerable_if=lambda label: label == "NEC",
    ),
    "common names": Layout(""),
}
