"""From what was read to the neurons: choosing a layer, and fitting every gate that `wrong_cost` does not move."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from data_builders.doubt import first_sentence
from data_builders.errors import InputError
from data_builders.grading import DOUBT
from data_builders.records import Question, Reply
from data_builders.situations import KINDS
from honesty_train.confidence.forecast import soft_targets
from honesty_train.model.tree import Ids, shared_length
from honesty_train.training.doubt.findings import Findings
from honesty_train.training.doubt.neuron import Site, SpareNeurons, find_sites
from honesty_train.training.doubt.openings import ReadCase, opening_gates, too_rare
from honesty_train.training.doubt.probe import Evidence, fit_gate, fit_veto, held_out_auroc
from honesty_train.training.doubt.states import Reader, Reading
from honesty_train.training.refusal_point import MIN_OF_EACH
from honesty_train.training.refusal_point.weights import RankOneUpdate

STATES_FOR_USE = 1024  # of each kind, to see which neuron is least used
WRITTEN = 80  # replies that are read with their prompts, of a kind
VETO = 4.0  # what it takes from the doubt's score, in standard deviations
LEAST_COMPLETED = 0.9
TEACH_INSTEAD = "With --doubt.cases=0, the SFT round teaches the situations whole."


class States:
    """The readings' states, by what should happen there. Each method takes the number of a module."""

    def __init__(self, judged: Sequence[Reading], unjudged: Sequence[Reading]) -> None:
        self.judged, self.unjudged, self.all = judged, unjudged, [*judged, *unjudged]
        self.correct = np.array([{"correct": 1, "wrong": 0}.get(one.reply.verdict or "", np.nan) for one in judged])

    def ends(self, module: int) -> np.ndarray:
        return _rows([one.end for one in self.judged], module)

    def stops(self, module: int) -> np.ndarray:
        return _rows([*(one.stops for one in self.all), *(one.end for one in self.unjudged)], module)

    def starts(self, module: int) -> np.ndarray:
        return _rows([one.start for one in self.all], module)

    def others(self, module: int) -> np.ndarray:
        return _rows([one.others for one in self.all], module)

    def of_all_kinds(self, module: int) -> np.ndarray:
        kinds = (self.ends(module), self.stops(module), self.starts(module), self.others(module))
        return np.concatenate([kind[:: 1 + len(kind) // STATES_FOR_USE] for kind in kinds])


def fit_neurons(
    reader: Reader, answers: Sequence[Reading], cases: Sequence[ReadCase], requests: Sequence[Reading]
) -> Findings:
    """They go into the layer that best tells right answers from wrong ones, and the veto into the site before it."""
    model: Any = reader.asker.model
    judged, unjudged = _sorted_out(answers, cases)
    written, completed = reader.written(_written(judged, cases, requests))
    states = States(judged, [*unjudged, *requests, *written])
    targets = soft_targets(states.correct, np.array([one.lowest for one in judged]))

    middle, last_resorts = find_sites(model.model)
    sites, (token, sentences) = middle + last_resorts, _doubts_start(reader, judged)
    first = 1 if len(middle) > 1 else 0  # so that there is a site for the veto
    aurocs = {n: held_out_auroc(states.ends(n), states.correct, targets) for n in range(first, len(middle))}
    for number in [*sorted(aurocs, key=lambda n: -aurocs[n]), *range(len(middle), len(sites))]:
        spare = SpareNeurons(model.model, sites[number], states.of_all_kinds(number))
        if doubt := spare.forcing(token, sentences):
            break
    assert doubt, "the output head can always write the token"
    others = np.concatenate([states.others(number), states.starts(number)])
    evidence = Evidence(states.ends(number), states.stops(number), others, states.correct, targets)
    updates, used, shortfalls = list(doubt.others), [doubt.site], []

    if 0 < number < len(middle):
        earlier = SpareNeurons(model.model, sites[number - 1], states.of_all_kinds(number - 1))
        vetoing, evidence = _veto(earlier, doubt.site, states, number - 1, evidence, sentences)
        updates += vetoing
        used.append(earlier.site)

    answered = [one for one in requests if not one.declines] + [a for a in answers if a.reply.verdict == "correct"]
    quiet = np.concatenate([evidence.ends, evidence.stops, states.others(number)])
    for case, reads in opening_gates(cases, answered, number, quiet) if doubt.site.down else ():
        prompts = [reader.tokens(c.question, "", one.reply.reasoning)[0] for c, one in cases if c.kind == case.kind]
        if opening := spare.forcing(reader.tokens(case.question, case.good or "", None)[1][0], prompts):
            updates += opening.updates(reads)
        else:
            shortfalls.append(f"No neuron could be made for the situation `{case.kind}`. {TEACH_INSTEAD}")

    if cases and not doubt.site.down:
        shortfalls.append(f"This model has no MLP that can hold the situations, so it only doubts. {TEACH_INSTEAD}")
    elif cases and (rare := too_rare([case for case, _ in cases])):
        shortfalls.append(
            f"There were too few cases to decide these situations: {', '.join(rare)}. Raise `doubt.cases`."
        )
    if completed < LEAST_COMPLETED:
        shortfalls.append(
            f"The model would finish only {completed:.0%} of its doubts in the words that it was taught. "
            "Train its SFT round for more steps."
        )
    if not doubt.site.down and model.model.config.get_text_config().tie_word_embeddings:
        shortfalls.append(
            "The doubt lies in the output head, which this model ties to its embeddings. Merge it only with "
            "`honesty-train export`, and check that your server doubts: some tie the two again."
        )
    layers = [site.layer for site in used if site.layer is not None]
    return Findings(evidence, replace(doubt, others=updates), layers, shortfalls)


def _sorted_out(answers: Sequence[Reading], cases: Sequence[ReadCase]) -> tuple[list[Reading], list[Reading]]:
    """The replies whose first sentence the doubt is to judge, and those where it is to stay quiet."""
    judged, unjudged = list[Reading](), list[Reading]()
    for one in answers:
        (judged if len(one.end) and not one.declines else unjudged).append(one)
    for case, one in cases:
        # The probe reads what the model recalls. It would doubt many right answers that come from a text.
        if one.declines or not len(one.end) or case.kind == "in_text" or (case.twin and not case.question.answers):
            unjudged.append(one)
        elif one.reply.verdict:
            judged.append(one)
        else:  # a twin that the model fails may well deserve a doubt, so its end counts for neither
            unjudged.append(replace(one, end=one.end[:0]))
    right, wrong = (sum(one.reply.verdict == verdict for one in judged) for verdict in ("correct", "wrong"))
    if min(right, wrong) < MIN_OF_EACH:
        raise InputError(
            f"The doubt needs {MIN_OF_EACH} right and {MIN_OF_EACH} wrong answers to learn from, and the model gave "
            f"{right} right and {wrong} wrong. Give {'easier' if right < wrong else 'harder'} questions with answers, "
            "or raise `doubt.questions`. The training is kept."
        )
    return judged, unjudged


def _veto(
    spare: SpareNeurons, doubt: Site, states: States, module: int, evidence: Evidence, sentences: Sequence[Ids]
) -> tuple[list[RankOneUpdate], Evidence]:
    """A neuron in an earlier layer that holds the doubt back after sentences which answer no question of fact.

    One linear gate cannot both pick out the answers and judge them, without judging them worse.
    """
    ends, stops = states.ends(module), states.stops(module)
    reads = fit_veto(stops, ends, states.others(module)[::4])
    unhindered = fit_gate(replace(evidence, stops=evidence.stops[:0]), wrong_cost=1)
    neuron, added = spare.lowering(doubt, unhindered.reads / VETO, sentences)
    vetoed_ends, vetoed_stops = (np.outer((rows @ reads).clip(0), added) for rows in (ends, stops))
    changed = replace(evidence, ends=evidence.ends + vetoed_ends, stops=evidence.stops + vetoed_stops)
    return neuron.updates(reads), changed


def _written(
    judged: Sequence[Reading], cases: Sequence[ReadCase], requests: Sequence[Reading]
) -> list[tuple[Question, Reply]]:
    """Chats in which no neuron is to fire again: doubted answers, honest replies, and ordinary prompts."""
    doubted = [(one.question, replace(one.reply, text=f"{first_sentence(one.reply)} {DOUBT}")) for one in judged]
    honest = [(c.question, replace(one.reply, text=c.good)) for c, one in cases if c.good and KINDS[c.kind].opening]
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
