"""What is stored between reading the model and setting its gate, and the setting itself."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.numpy import load_file, save_file

from data_builders.doubt import first_sentence
from data_builders.errors import InputError
from data_builders.files import read_json, write_json
from data_builders.grading import DOUBT
from data_builders.records import Question, Reply
from data_builders.situations import KINDS
from honesty_train.confidence.forecast import soft_targets
from honesty_train.model.doubt import DoubtGate
from honesty_train.model.tree import Ids, shared_length
from honesty_train.training.doubt.neuron import Neuron, Site, SpareNeurons, find_sites
from honesty_train.training.doubt.openings import ReadCase, opening_gates
from honesty_train.training.doubt.probe import Evidence, fit_gate, fit_veto, held_out_auroc
from honesty_train.training.doubt.states import Reader, Reading
from honesty_train.training.refusal_point import MIN_OF_EACH
from honesty_train.training.refusal_point.weights import RankOneUpdate

log = logging.getLogger(__name__)

ARRAYS, NEURON = "states.safetensors", "neuron.json"
STATES_FOR_USE = 1024  # of each kind, to see which neuron is least used
WRITTEN = 80  # replies that are read with their prompts, of a kind
VETO = 4.0  # what it takes from the doubt's score, in standard deviations
LEAST_AUROC = 0.6
LEAST_COMPLETED = 0.9
TOLERATED_FIRING = 0.002  # of the other tokens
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


def save_findings(
    folder: Path, reader: Reader, answers: Sequence[Reading], cases: Sequence[ReadCase], requests: Sequence[Reading]
) -> None:
    """Chooses the layer that best tells right answers from wrong ones, and stores its states and its neurons."""
    model: Any = reader.asker.model
    graded = [one for case, one in cases if one.reply.verdict and (case.question.answers or not case.twin)]
    judged = [one for one in (*answers, *graded) if len(one.end) and not one.declines]
    right, wrong = (sum(one.reply.verdict == verdict for one in judged) for verdict in ("correct", "wrong"))
    if min(right, wrong) < MIN_OF_EACH:
        raise InputError(
            f"The doubt needs {MIN_OF_EACH} right and {MIN_OF_EACH} wrong answers to learn from, and the model gave "
            f"{right} right and {wrong} wrong. Give {'easier' if right < wrong else 'harder'} questions with answers, "
            "or raise `doubt.questions`. The training is kept."
        )
    written, completed = reader.written(_written(judged, cases, requests))
    # A twin that the model fails may well deserve a doubt, so only its start counts.
    rest = [one if one.declines or not c.question.answers else replace(one, end=one.end[:0]) for c, one in cases]
    is_judged = {id(one.start) for one in judged}
    states = States(judged, [one for one in (*answers, *rest, *requests, *written) if id(one.start) not in is_judged])
    targets = soft_targets(states.correct, np.array([one.lowest for one in judged]))

    middle, last_resorts = find_sites(model.model)
    sites, (token, sentences) = middle + last_resorts, _doubts_start(reader, judged)
    aurocs = {n: held_out_auroc(states.ends(n), states.correct, targets) for n in range(len(middle) > 1, len(middle))}
    for number in [*sorted(aurocs, key=lambda n: -aurocs[n]), *range(len(middle), len(sites))]:
        spare = SpareNeurons(model.model, sites[number], states.of_all_kinds(number))
        if neuron := spare.forcing(token, sentences):
            break
    assert neuron, "the output head can always write the token"
    others = np.concatenate([states.others(number), states.starts(number)])
    evidence = Evidence(states.ends(number), states.stops(number), others, states.correct, targets)
    updates, layers, shortfalls = neuron.others, [neuron.site.layer], []
    if 0 < number < len(middle):
        earlier = SpareNeurons(model.model, sites[number - 1], states.of_all_kinds(number - 1))
        vetoing, evidence = _veto(earlier, neuron.site, states, number - 1, evidence, sentences)
        updates, layers = updates + vetoing, [earlier.site.layer, *layers]
    if cases and neuron.site.layer is not None:
        answered = [one for one in requests if not one.declines] + [a for a in answers if a.reply.verdict == "correct"]
        quiet = np.concatenate([evidence.ends, evidence.stops, states.others(number)])
        for case, reads in opening_gates(cases, answered, number, quiet):
            prompts = [reader.tokens(c.question, "", one.reply.reasoning)[0] for c, one in cases if c.kind == case.kind]
            if opening := spare.forcing(reader.tokens(case.question, case.good or "", None)[1][0], prompts):
                updates = updates + opening.updates(reads)
            else:
                shortfalls.append(f"No neuron could be made for the situation `{case.kind}`. {TEACH_INSTEAD}")
    elif cases:
        shortfalls.append(f"This model has no MLP that can hold the situations, so it only doubts. {TEACH_INSTEAD}")
    if completed < LEAST_COMPLETED:
        shortfalls.append(
            f"The model would finish only {completed:.0%} of its doubts in the words that it was taught. "
            "Train its SFT round for more steps."
        )
    if neuron.site.layer is None and model.model.config.get_text_config().tie_word_embeddings:
        shortfalls.append(
            "The doubt lies in the output head, which this model ties to its embeddings. Merge it only with "
            "`honesty-train export`, and check that your server doubts: some tie the two again."
        )
    _save(folder, evidence, replace(neuron, others=updates), [n for n in layers if n is not None], shortfalls)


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


def _save(folder: Path, evidence: Evidence, neuron: Neuron, layers: list[int], shortfalls: list[str]) -> None:
    arrays = {name: array.astype(np.float16) if array.ndim > 1 else array for name, array in vars(evidence).items()}
    arrays |= {"gate_row": neuron.gate_row.numpy(), "old_gate": neuron.old_gate.numpy()}
    for place, update in enumerate(neuron.others):
        arrays |= {f"reads{place}": update.reads.numpy(), f"writes{place}": update.writes.numpy()}
    save_file({name: np.ascontiguousarray(array) for name, array in arrays.items()}, folder / ARRAYS)
    stored = {"site": asdict(neuron.site), "steepness": neuron.steepness, "others": [u.layer for u in neuron.others]}
    write_json(folder / NEURON, stored | {"layers": layers, "shortfalls": shortfalls})


def set_doubt(folder: Path, wrong_cost: float) -> tuple[list[RankOneUpdate], DoubtGate, list[str]]:
    """The changes to the weights, where the gate then lies, and what could not be done."""
    arrays, stored = load_file(folder / ARRAYS), read_json(folder / NEURON)

    def tensor(name: str) -> torch.Tensor:
        return torch.tensor(arrays[name])

    others = [RankOneUpdate(name, tensor(f"reads{i}"), tensor(f"writes{i}")) for i, name in enumerate(stored["others"])]
    neuron = Neuron(Site(**stored["site"]), tensor("gate_row"), tensor("old_gate"), stored["steepness"], others)
    gate = fit_gate(Evidence(*(arrays[field.name] for field in fields(Evidence))), wrong_cost)
    log.info(
        "The doubt lies in %s. On questions left out of its fit, its AUROC is %.2f: it doubts %.0f%% of the wrong "
        "answers and %.0f%% of the right ones.",
        *(neuron.site.gate, gate.auroc, 100 * gate.wrong_doubted, 100 * gate.right_doubted),
    )
    shortfalls = stored["shortfalls"]
    if gate.auroc < LEAST_AUROC:
        shortfalls.append(
            f"The model hardly tells its right answers from its wrong ones (AUROC {gate.auroc:.2f}), so `wrong_cost` "
            "sets how many it doubts, and not which. Raise `doubt.questions`, or take a larger model."
        )
    if gate.quiet_fired > TOLERATED_FIRING:
        shortfalls.append(
            f"The doubt also begins at {gate.quiet_fired:.1%} of the tokens where it should not. Lower `wrong_cost`."
        )
    return neuron.updates(gate.reads), DoubtGate(neuron.site.gate, gate.reads.tolist(), stored["layers"]), shortfalls
