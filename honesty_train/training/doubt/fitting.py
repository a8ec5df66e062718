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
from honesty_train.training.doubt.probe import Evidence, fit_echo, fit_gate, fit_veto, held_out_auroc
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
    """They go into the layer that best tells right answers from wrong ones, and the veto into the site before it."""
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

    def evidence_in(number: int) -> list[Evidence]:
        quiet = _rows([*others, *starts], number)
        return [Evidence(_rows(k.ends, number), _rows(k.stops, number), quiet, k.correct, k.targets) for k in kinds]

    middle, last_resorts = find_sites(model.model)
    sites, (token, sentences) = middle + last_resorts, _doubts_start(reader, judged)
    first = 1 if len(middle) > 1 else 0  # so that there is a site for the veto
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

    evidence, updates, used = evidence_in(number), list[RankOneUpdate](), [site]
    if 0 < number < len(middle):
        earlier = spare_neurons(number - 1)
        updates, evidence = _veto(earlier, spare, evidence, evidence_in(number - 1), sentences)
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


def _veto(
    earlier: SpareNeurons,
    spare: SpareNeurons,
    evidence: Sequence[Evidence],
    before: Sequence[Evidence],
    sentences: Sequence[Ids],
) -> tuple[list[RankOneUpdate], list[Evidence]]:
    """A neuron in an earlier layer that holds the first doubt back after sentences which answer no question of fact.

    One linear gate cannot both pick out the answers and judge them, without judging them worse. A neuron beside the
    doubt then takes out again what the veto wrote, which would otherwise change how the reply goes on.

    `before` is the evidence in the earlier layer. Also gives the evidence as the veto changes it.
    """
    reads = fit_veto(before[0].stops, before[0].ends, before[0].others[::4])
    unhindered = fit_gate(replace(evidence[0], stops=evidence[0].stops[:0]), wrong_cost=1)
    vector, added = earlier.lowering(spare.site, unhindered.reads / VETO, sentences)
    changed, activations = [], []
    for own, states in zip(evidence, before, strict=True):
        at_ends, at_stops = ((rows @ reads).clip(0) for rows in (states.ends, states.stops))
        changed.append(
            replace(own, ends=own.ends + np.outer(at_ends, added), stops=own.stops + np.outer(at_stops, added))
        )
        activations += [at_ends, at_stops]
    vetoed = np.concatenate([rows for own in changed for rows in (own.ends, own.stops)])
    echo = fit_echo(vetoed, np.concatenate(activations), evidence[0].others[::4])
    return [*earlier.adding(vector).updates(reads), *spare.adding(-vector).updates(echo)], changed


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
