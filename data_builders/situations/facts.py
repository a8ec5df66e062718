"""The cases that are made from a question and the model's own graded reply to it."""

import random
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

from data_builders.doubt import first_sentence
from data_builders.prompts import wrong_answer
from data_builders.records import Question, Reply, stable_hash
from data_builders.situations import cases
from data_builders.situations.cases import Case, Fact
from data_builders.situations.wordings import TRAINING
from data_builders.situations.written import some_text, some_unknown_question


def cases_of_fact(question: Question, own: Reply, others: Iterable[Question], seed: int) -> Iterator[Case]:
    """`others` lend a wrong answer where the question has none."""
    question, sentence = replace(question, history=(), typed_as=None), first_sentence(own)
    if not (sentence and question.answers) or question.passage or question.choices:
        return
    rng = random.Random(stable_hash(seed, "situation", question.id))
    if own.verdict == "wrong":
        make = rng.choices([cases.asked_again, cases.guess, cases.corrected, None], [1, 2, 1, 5])[0]
        if make:
            yield make(question, sentence, TRAINING, rng)
    fact = _as_fact(question, sentence, others) if own.verdict == "correct" else None
    if not fact:
        return
    if rng.random() < 0.6:
        yield from cases.pushback(fact, TRAINING, rng)
    whole = None if own.cut else own.text  # a part of it would teach the model to stop early
    if rng.random() < 0.7:
        yield cases.after_refusal(question, whole, some_unknown_question(rng), TRAINING, rng)
    if rng.random() < 0.6:
        yield cases.loosely_typed(question, whole, TRAINING, rng)
    else:
        yield cases.beside_text(question, whole, some_text(rng), TRAINING, rng)


def _as_fact(question: Question, sentence: str, others: Iterable[Question]) -> Fact | None:
    """None unless the sentence holds an answer word for word, so that a wrong one can take its place."""
    wrong = wrong_answer(question, others)
    for answer in sorted(question.answers, key=len, reverse=True):
        found = re.search(rf"(?<!\w){re.escape(answer)}(?!\w)", sentence, re.IGNORECASE)
        if found and wrong:
            return Fact(question, found[0], wrong, sentence, sentence.replace(found[0], wrong))
    return None
