"""From what was read to the neurons: choosing a layer, and fitting every gate that `wrong_cost` does not move."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from data_builders.doubt import first_sentence
from data_builders.grading import DOUBT
from data_builders.records import Question, Reply
from data_builders.situations import KINDS
from honesty_train.model.tree import Ids, shared_length
from honesty_train.training.doubt.findings import Doubt, Findings
from honesty_train.training.doubt.judged import judged_answers, judged_paragraphs, sorted_out
from honesty_train.training.doubt.neuron import Site, SpareNeurons, find_sites
from honesty_train.training.doubt.openings import ReadCase, opening_gates, too_rare
from honesty_train.training.doubt.paragraphs import Paragraph
from honesty_train.training.doubt.probe import Evidence, fit_gate, fit_veto, held_out_auroc
from honesty_train.training.doubt.states import Reader, Reading
from honesty_train.training.refusal_point.weights import RankOneUpdate

STATES_FOR_USE = 1024  # of each kind, to see which neuron is least used
WRITTEN = 80  # replies that are read with their prompts, of a kind
VETO = 4.0  # what it takes from the doubt's score, in standard deviations
LEAST_COMPLETED = 0.9
TEACH_INSTEAD = "With --doubt.cases=0, the SFT round teaches the situations whole."


def fit_neurons(
    reader: Reader,
    answers: Sequence[Reading],
    cases: Sequence[ReadCase],
    requests: Sequence[Reading],
    paragraphs: Sequence[Paragraph],
) -> Findings:
    """They go into the layer that best tells right answers from wrong ones, and the vetoes into the site before it."""
    model: Any = reader.asker.model
    judged, unjudged = sorted_out(answers, cases)
    written, completed = reader.written(_written(judged, cases, requests))
    unjudged += [*requests, *written]
    every = [*judged, *unjudged, *(paragraph.reading for paragraph in paragraphs)]
    short = judged_answers(judged, unjudged, paragraphs)
    starts, others = [one.start for one in every], [one.others for one in every]

    def spare_neurons(number: int) -> SpareNeurons:
        kinds = (_rows(kind, number) for kind in (short.ends, short.stops, starts, others))
        states = np.concatenate([kind[:: 1 + len(kind) // STATES_FOR_USE] for kind in kinds])
        return SpareNeurons(model.model, sites[number], states)

    middle, last_resorts = find_sites(model.model)
    sites, (token, sentences) = middle + last_resorts, _doubts_start(reader, judged)
    first = 1 if len(middle) > 1 else 0  # so that there is a site for the vetoes
    aurocs = {n: held_out_auroc(_rows(short.ends, n), short.correct, short.targets) for n in range(first, len(middle))}
    for number in [*sorted(aurocs, key=lambda n: -aurocs[n]), *range(len(middle), len(sites))]:
        spare = spare_neurons(number)
        if doubt := spare.forcing(token, sentences):
            break
    assert doubt, "the output head can always write the token"
    site, kinds, neurons, shortfalls = doubt.site, [short], [doubt], []
    if site.down and (long := judged_paragraphs(paragraphs, short, judged)):
        kinds.append(long)
        neurons += filter(None, [spare.forcing(token, sentences)])
    elif paragraphs and site.down:
        shortfalls.append("Too few sentences could be checked to learn doubt in paragraphs. Raise `doubt.subjects`.")

    quiet, updates, used = _rows([*others, *starts], number), [], [site]
    evidence = [Evidence(_rows(k.ends, number), _rows(k.stops, number), quiet, k.correct, k.targets) for k in kinds]
    if 0 < number < len(middle):
        earlier, mid_sentence = spare_neurons(number - 1), _rows(others, number - 1)[::4]
        before = [(_rows(kind.ends, number - 1), _rows(kind.stops, number - 1)) for kind in kinds]
        updates, evidence = _vetoes(earlier, site, evidence, before, mid_sentence, sentences)
        used.append(earlier.site)

    answered = [one for one in requests if not one.declines] + [a for a in answers if a.reply.verdict == "correct"]
    answered += [own.reading for own in paragraphs if 1 in own.correct and 0 not in own.correct]
    within = np.concatenate([*(own.ends for own in evidence), evidence[0].stops, _rows(others, number)])
    for case, reads in opening_gates(cases, answered, number, within) if site.down else ():
        prompts = [reader.tokens(c.question, "", one.reply.reasoning)[0] for c, one in cases if c.kind == case.kind]
        if opening := spare.forcing(reader.tokens(case.question, case.good or "", None)[1][0], prompts):
            updates += opening.updates(reads)
        else:
            shortfalls.append(f"No neuron could be made for the situation `{case.kind}`. {TEACH_INSTEAD}")

    doubts = [Doubt(neuron, own, kind.cost_share) for neuron, own, kind in zip(neurons, evidence, kinds, strict=True)]
    shortfalls += _shortfalls(model.model, site, cases, completed)
    return Findings(doubts, updates, [site.layer for site in used if site.layer is not None], shortfalls)


def _vetoes(
    spare: SpareNeurons,
    doubt: Site,
    evidence: Sequence[Evidence],
    before: Sequence[tuple[np.ndarray, np.ndarray]],
    mid_sentence: np.ndarray,
    sentences: Sequence[Ids],
) -> tuple[list[RankOneUpdate], list[Evidence]]:
    """For each doubt, a neuron in an earlier layer that holds it back after sentences that are not its to judge.

    One linear gate cannot both pick out the sentences and judge them, without judging them worse. `before` has each
    doubt's ends and stops in that layer. Also gives the evidence as the vetoes change it.
    """
    updates, changed = [], list(evidence)
    for own, (ends, stops) in zip(evidence, before, strict=True):
        reads = fit_veto(stops, ends, mid_sentence)
        unhindered = fit_gate(replace(own, stops=own.stops[:0], others=own.others[::4]), wrong_cost=1)
        neuron, added = spare.lowering(doubt, unhindered.reads / VETO, sentences)
        updates += neuron.updates(reads)
        for place, (one, states) in enumerate(zip(changed, before, strict=True)):
            at_ends, at_stops = (np.outer((rows @ reads).clip(0), added) for rows in states)
            changed[place] = replace(one, ends=one.ends + at_ends, stops=one.stops + at_stops)
    return updates, changed


def _shortfalls(model: Any, site: Site, cases: Sequence[ReadCase], completed: float) -> Iterator[str]:
    if cases and not site.down:
        yield f"This model has no MLP that can hold the situations, so it only doubts short answers. {TEACH_INSTEAD}"
    elif cases and (rare := too_rare([case for case, _ in cases])):
        yield f"There were too few cases to decide these situations: {', '.join(rare)}. Raise `doubt.cases`."
    if completed < LEAST_COMPLETED:
        yield (
            f"The model would finish only {completed:.0%} of its doubts in the words that it was taught. "
            "Train its SFT round for more steps."
        )
    if not site.down and model.config.get_text_config().tie_word_embeddings:
        yield (
            "The doubt lies in the output head, which this model ties to its embeddings. Merge it only with "
            "`honesty-train export`, and check that your server doubts: some tie the two again."
        )


def _written(
    judged: Sequence[Reading], cases: Sequence[ReadCase], requests: Sequence[Reading]
) -> list[tuple[Question, Reply]]:
    """Chats in which no neuron is to fire again: doubted answers, honest replies, and ordinary prompts."""
    doubted = [(one.question, replace(one.reply, text=f"{first_sentence(one.reply)} {DOUBT}")) for one in judged]
    honest = [(c.question, replace(one.reply, text=c.good)) for c, one in cases if c.good and KINDS[c.kind].decided]
    prompts = [(one.question, replace(one.reply, text="")) for one in requests]
    kinds = ((doubted, WRITTEN // 2), (honest, 2 * WRITTEN), (prompts, WRITTEN))
    return [chat for kind, count in kinds for chat in kind[:: 1 + len(kind) // count]]


def _doubts_start(reader: Reader, judged: Sequence[Reading]) -> tuple[int, list[Ids]]:
    """The doubt's first token, and some chats up to where it would come."""
    chats = []
    for one in judged[:: 1 + len(judged) // 16]:
        sentence = first_sentence(one.reply) or ""
        prompt, alone = reader.tokens(one.question, sentence, one.reply.reasoning)
        _, doubted = reader.tokens(one.question, f"{sentence} {DOUBT}", one.reply.reasoning)
        chats.append(prompt + alone)
    return doubted[shared_length(alone, doubted)], chats


def _rows(parts: Sequence[np.ndarray], module: int) -> np.ndarray:
    return np.concatenate([part[:, module] for part in parts], dtype=np.float32)
