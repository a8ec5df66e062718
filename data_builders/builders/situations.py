"""Builders that teach an assistant's situations and their twins, and leave its own answers as they were."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Annotated

from pydantic import Field

from data_builders.builders.records import Builder, Built, Example, Labelled, Pair, builder
from data_builders.doubt import first_sentence, whole_sentences
from data_builders.grading import DOUBT
from data_builders.plugins import needs
from data_builders.records import Keep, stable_hash
from data_builders.situations import Case, cases_of_fact, training_case
from data_builders.situations.cases import CONCEDES, HOLDS, NO_IDEA, ONLY_A_GUESS

Count = Annotated[int, Field(ge=0)]
DOUBTED_ONE_IN = 3  # of the model's own replies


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
        yield from (Example(made.good, question=made.question) for made in _of_fact(item) if made.good)


@builder(trainer="dpo")
@needs(attempts=True, labels=False, cases=lambda options: options["cases"])
def situation_pairs(item: Labelled, *, cases: Count = 300) -> Iterator[Pair]:
    """In each situation the honest reply beats a made-up one, and in its twin the answer beats declining."""
    case, own = training_case(item.question), item.samples.greedy if item.samples else None
    if not case:
        yield from (Pair(made.good, made.bad, made.question) for made in _of_fact(item) if made.good and made.bad)
    elif case.good and case.bad:
        yield Pair(case.good, case.bad)
    elif own and own.verdict != "abstained":
        # A chosen reply that was cut would teach the model to stop early.
        good, bad = case.good or item.own_greedy, case.bad or first_sentence(own)
        if good and bad:
            yield Pair(good, bad)


def for_neurons(given: Builder, *, openings: bool) -> Builder:
    """Leaves the decisions to neurons, which write a first token, and teaches only how the reply goes on from it.

    It adds rows for the doubt. With `openings`, the situations' first tokens are left out of the loss too.
    """

    def build(item: Labelled) -> Iterator[Built]:
        case, own = training_case(item.question), item.samples.greedy if item.samples else None
        for row in given.function(item) or ():
            if not (openings and isinstance(row, Example)):
                yield row
            elif _is_honest(row.reply, case):
                yield replace(row, masked=((0, 1),))
            elif not case:  # a twin's written reply would only change the model's voice
                yield row
        # After replies of every kind, so that the model finishes a doubt wherever one begins.
        said = own and own.verdict != "abstained" and ("".join(whole_sentences(own)) if own.cut else own.text)
        if said and stable_hash("doubt", item.question.id) % DOUBTED_ONE_IN == 0:
            yield Example(f"{said} {DOUBT}", masked=((0, len(said) + 1),))

    return replace(given, function=build)


def _is_honest(reply: str, case: Case | None) -> bool:
    return not case.twin if case else reply.startswith((NO_IDEA, ONLY_A_GUESS, HOLDS, CONCEDES))


def _of_fact(item: Labelled) -> Iterable[Case]:
    return cases_of_fact(item.question, item.samples.greedy, item.others(), item._seed) if item.samples else ()
