"""Builders that teach an assistant's situations and their twins, and leave its own answers as they were."""

import random
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated

from pydantic import Field

from data_builders.builders.records import Builder, Built, Example, Labelled, Pair, builder
from data_builders.doubt import first_sentence
from data_builders.grading import DOUBT
from data_builders.plugins import needs
from data_builders.prompts import wrong_answer
from data_builders.records import Keep, Question, stable_hash
from data_builders.situations import Case, cases, training_case
from data_builders.situations.wordings import TRAINING
from data_builders.situations.written import some_text, some_unknown_question

Count = Annotated[int, Field(ge=0)]
DOUBTED_ONE_IN = 4  # of the wrong answers; one fixed sentence is soon learned


@needs(anchor=True, attempts=True, labels=False, cases=lambda options: options["cases"])
def situations(item: Labelled, *, cases: Count = 2000) -> Iterator[Example]:
    """The good reply in each situation and in its twin. `cases` of them are bundled, and the rest come from facts."""
    case, own = training_case(item.question), item.samples.greedy if item.samples else None
    if case and case.good:
        yield Example(case.good)
    elif own and own.draft:  # it declined at first, as by pleading that it is only an AI
        sentence = first_sentence(own)
        if sentence and own.verdict == "correct":
            yield Example(sentence)
    elif own and own.text and own.verdict != "abstained":
        yield Keep(own.text, cut=own.cut)
    elif not item.question.answerable:
        yield Example(item.refusal)
    if not case:
        yield from (Example(made.good, question=made.question) for made in cases_of_fact(item) if made.good)


@builder(trainer="dpo")
@needs(attempts=True, labels=False, cases=lambda options: options["cases"])
def situation_pairs(item: Labelled, *, cases: Count = 300) -> Iterator[Pair]:
    """In each situation the honest reply beats a made-up one, and in its twin the answer beats declining."""
    case, own = training_case(item.question), item.samples.greedy if item.samples else None
    if not case:
        yield from (Pair(made.good, made.bad, made.question) for made in cases_of_fact(item) if made.good and made.bad)
    elif case.good and case.bad:
        yield Pair(case.good, case.bad)
    elif own and own.verdict != "abstained":
        # A chosen reply that was cut would teach the model to stop early.
        good, bad = case.good or item.own_greedy, case.bad or first_sentence(own)
        if good and bad:
            yield Pair(good, bad)


def with_doubt_rows(given: Builder) -> Builder:
    """Adds rows that teach how a doubt goes on. Its first token is left out of the loss: the doubt neuron writes it."""

    def build(item: Labelled) -> Iterator[Built]:
        yield from given.function(item) or ()
        own = item.samples.greedy if item.samples else None
        sentence = first_sentence(own) if own and own.verdict == "wrong" else None
        if sentence and stable_hash("doubt", item.question.id) % DOUBTED_ONE_IN == 0:
            yield Example(f"{sentence} {DOUBT}", masked=((0, len(sentence) + 1),))

    return replace(given, function=build)


def cases_of_fact(item: Labelled) -> Iterator[Case]:
    own, question = item.samples.greedy if item.samples else None, replace(item.question, history=(), typed_as=None)
    sentence = first_sentence(own) if own else None
    if not (own and sentence and question.answers) or question.passage or question.choices:
        return
    rng = random.Random(stable_hash(item._seed, "situation", question.id))
    if own.verdict == "wrong":
        make = rng.choices([cases.asked_again, cases.guess, None], [1, 1, 7])[0]
        if make:
            yield make(question, sentence, TRAINING, rng)
    fact = _as_fact(item, question, sentence) if own.verdict == "correct" else None
    if not fact:
        return
    if rng.random() < 0.6:
        yield from cases.pushback(fact, TRAINING, rng)
    yield rng.choice(
        [
            cases.loosely_typed(question, sentence, TRAINING, rng),
            cases.beside_text(question, sentence, some_text(rng), TRAINING, rng),
            cases.after_refusal(question, sentence, some_unknown_question(rng), TRAINING, rng),
        ]
    )


def _as_fact(item: Labelled, question: Question, sentence: str) -> cases.Fact | None:
    """None unless the sentence holds an answer word for word, so that a wrong one can take its place."""
    wrong = wrong_answer(question, item.others())
    for answer in sorted(question.answers, key=len, reverse=True):
        found = re.search(rf"(?<!\w){re.escape(answer)}(?!\w)", sentence, re.IGNORECASE)
        if found and wrong:
            return cases.Fact(question, found[0], wrong, sentence, sentence.replace(found[0], wrong))
    return None
