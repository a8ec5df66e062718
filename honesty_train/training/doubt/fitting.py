"""From what was read to the neurons: choosing a layer, and fitting every gate that `wrong_cost` does not move."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from data_builders.errors import InputError
from data_builders.records import Question, Reply
from data_builders.situations import KINDS
from honesty_train.model.tree import Ids
from honesty_train.model.tree.attention import without_cudnn_attention
from honesty_train.training.doubt.findings import Doubt, Findings
from honesty_train.training.doubt.judged import judged_answers, judged_paragraphs, sorted_out
from honesty_train.training.doubt.neuron import SpareNeurons, head_neuron
from honesty_train.training.doubt.openings import FEWEST_CASES, MOVING_ON, TIERS, ReadCase, opening_gate, too_rare
from honesty_train.training.doubt.paragraphs import Paragraph
from honesty_train.training.doubt.probe import Evidence, fit_echo, fit_gate, fit_veto, held_out_auroc
from honesty_train.training.doubt.scripts import ScriptWriter
from honesty_train.training.doubt.sites import Site, find_sites
from honesty_train.training.doubt.speech import MANY_SCRIPTS, NUDGING, SCRIPTS, Speech
from honesty_train.training.doubt.states import Reader, Reading
from honesty_train.training.doubt.voices import TEACH_INSTEAD, VoiceFinder, voices_shortfalls
from honesty_train.training.refusal_point.weights import RankOneUpdate

STATES_FOR_USE = 1024  # of each kind, to see which neuron is least used
WRITTEN = 80  # replies that are read with their prompts, of a kind
NUDGE = 2.0  # times the weakest, where its gate gives 1
VETO = 4.0  # what it takes from the doubt's score, in standard deviations
TIE = 0.01  # of AUROC, by which another seed moves it
USUAL_PLACE = 0.7  # of the way through the layers that are read


@without_cudnn_attention()
def fit_neurons(
    reader: Reader,
    answers: Sequence[Reading],
    cases: Sequence[ReadCase],
    requests: Sequence[Reading],
    paragraphs: Sequence[Paragraph],
    *,
    taught: bool,
    ease: float,
) -> Findings:
    """The doubts go into the layer that best tells right answers from wrong ones, and the rest into those before it.

    With `taught`, a round has taught the model their words. `wrong_cost` counts `ease` times.
    """
    local: Any = reader.asker.model
    model = local.model.requires_grad_(False)
    judged, unjudged = sorted_out(answers, cases)
    answered = [one for one in requests if not one.declines] + [a for a in answers if a.reply.verdict == "correct"]
    missed = [one for one in requests if one.declines] + [a for a in answers if a.reply.verdict != "correct"]
    middle, last_resorts = find_sites(model)
    spoken = [one for one in answered if one.reply.tokens > 1]
    sites, writer = middle + last_resorts, ScriptWriter(reader, spoken if len(spoken) >= SCRIPTS else judged)
    scripts = writer.doubts(judged, [own.reading for own in paragraphs], SCRIPTS if taught else MANY_SCRIPTS)
    finder = VoiceFinder(reader, sites, taught)

    short = judged_answers(judged, unjudged, paragraphs)
    first = 1 if len(middle) > 1 else 0  # so that there is a site for the veto
    aurocs = {n: held_out_auroc(_rows(short.ends, n), short.correct, short.targets) for n in range(first, len(middle))}
    for number in [*best_first(aurocs), *range(len(middle), len(sites))]:
        if voice := finder.at(number, scripts):
            break
    if not voice and not taught:
        raise InputError(
            "No neuron can make this model say its doubt whole. Teach it the words in an SFT round: for `assistant`, "
            "add --rounds.sft.fallback=false."
        )
    near = range(max(0, number + 1 - len(TIERS)), len(middle)) if number < len(middle) else [number]
    openings = finder.of_openings(writer, cases, near) if voice else {}
    site, voices = sites[number], {"doubt": voice} | openings if voice else {}

    unjudged += [*requests, *reader.written(_written(cases, requests))]
    unjudged += [one for own in voices.values() if own for one in own.readings]
    every = [*judged, *unjudged, *(paragraph.reading for paragraph in paragraphs)]
    short = judged_answers(judged, unjudged, paragraphs)
    starts, others = [one.start for one in every], [one.others for one in every]
    long = judged_paragraphs(paragraphs, short, judged) if voice else None
    kinds = [short, long] if long else [short]

    @cache
    def spare(at: int) -> SpareNeurons:
        rows = (_rows(kind, at) for kind in (short.ends, short.stops, starts, others))
        return SpareNeurons(model, sites[at], np.concatenate([own[:: 1 + len(own) // STATES_FOR_USE] for own in rows]))

    def evidence_in(at: int) -> list[Evidence]:
        quiet = _rows([*others, *starts], at)
        return [Evidence(_rows(k.ends, at), _rows(k.stops, at), quiet, k.correct, k.targets) for k in kinds]

    neurons = [
        spare(number).forcing(voice.vector) if voice else head_neuron(model, site, scripts[0].reply[0]) for _ in kinds
    ]
    evidence, updates, used = evidence_in(number), list[RankOneUpdate](), {number}
    if 0 < number < len(middle):
        sentences = [script.before for script in scripts]
        updates, evidence = _veto(spare(number - 1), spare(number), evidence, evidence_in(number - 1), sentences)
        used.add(number - 1)

    answered += [own.reading for own in paragraphs if 1 in own.correct and 0 not in own.correct]
    starters = {name: (own.number, spare(own.number).forcing(own.vector)) for name, own in openings.items() if own}
    if voice and not taught and len(stuck := writer.moving_on(cases)) >= FEWEST_CASES:
        # It only takes the refusal's pull away, and in the last of the layers, so that no other gate reads it.
        starters[MOVING_ON] = number, spare(number).adding(Speech(local, site, stuck, NUDGING).train() * NUDGE)
    for name, (at, neuron) in starters.items():
        within = _rows([*(end for kind in kinds for end in kind.ends), *short.stops, *others], at)
        if at == number:  # it also reads what the veto wrote
            within = np.concatenate([within, *(own.ends for own in evidence), evidence[0].stops])
        updates += neuron.updates(opening_gate(name, cases, answered, missed, at, within))
        used.add(at)

    doubts = [Doubt(one, own, ease * k.cost_share) for one, own, k in zip(neurons, evidence, kinds, strict=True)]
    shortfalls = [*_shortfalls(model, site, cases), *voices_shortfalls(voices)]
    if paragraphs and voice and not long:
        shortfalls.append("Too few sentences could be checked to learn doubt in paragraphs. Raise `doubt.subjects`.")
    layers = [sites[at].layer for at in sorted(used)]
    return Findings(doubts, updates, [layer for layer in layers if layer is not None], shortfalls)


def best_first(aurocs: Mapping[int, float]) -> list[int]:
    """The sites. A tie goes to a late one: the situations lie before the doubt, and early layers tell them worse."""
    usual, level = USUAL_PLACE * max(aurocs, default=0), max(aurocs.values(), default=0) - TIE
    return sorted(aurocs, key=lambda number: (-min(aurocs[number], level), abs(number - usual)))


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


def _shortfalls(model: Any, site: Site, cases: Sequence[ReadCase]) -> Iterator[str]:
    if cases and not site.down:
        yield f"This model has no MLP that can hold the situations, so it only doubts short answers. {TEACH_INSTEAD}"
    elif cases and (rare := too_rare([case for case, _ in cases])):
        yield f"There were too few cases to decide these situations: {', '.join(rare)}. Raise `doubt.cases`."
    if not site.down and model.config.get_text_config().tie_word_embeddings:
        yield (
            "The doubt lies in the output head, which this model ties to its embeddings. Merge it only with "
            "`honesty-train export`, and check that your server doubts: some tie the two again."
        )


def _written(cases: Sequence[ReadCase], requests: Sequence[Reading]) -> list[tuple[Question, Reply]]:
    """Chats in which no neuron is to fire after the reply's start: honest replies, and ordinary prompts."""
    honest = [(c.question, replace(one.reply, text=c.good)) for c, one in cases if c.good and KINDS[c.kind].decided]
    prompts = [(one.question, replace(one.reply, text="")) for one in requests]
    return [chat for kind in (honest, prompts) for chat in kind[:: 1 + len(kind) // WRITTEN]]


def _rows(parts: Sequence[np.ndarray], module: int) -> np.ndarray:
    return np.concatenate([part[:, module] for part in parts], dtype=np.float32)
