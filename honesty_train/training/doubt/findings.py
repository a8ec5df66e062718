"""What is stored between reading the model and setting its gate, and the setting itself."""

import logging
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import load_file, save_file

from data_builders.doubt import first_sentence
from data_builders.errors import InputError
from data_builders.files import read_json, write_json
from data_builders.grading import DOUBT
from honesty_train.model.doubt import DoubtGate
from honesty_train.model.language_model import Asker
from honesty_train.model.local import LocalModel
from honesty_train.model.tree import shared_length
from honesty_train.training.doubt.answers import Answer
from honesty_train.training.doubt.neuron import Neuron, Site, find_sites, make_neuron
from honesty_train.training.doubt.probe import Evidence, fit_gate, held_out_auroc, soft_targets
from honesty_train.training.doubt.states import read_states
from honesty_train.training.refusal_point import MIN_OF_EACH
from honesty_train.training.refusal_point.weights import RankOneUpdate

log = logging.getLogger(__name__)

ARRAYS, NEURON = "states.safetensors", "neuron.json"
STATES_FOR_USE = 2048  # of each kind, to see which neuron is least used
LEAST_AUROC = 0.6
LEAST_COMPLETED = 0.9
TOLERATED_FIRING = 0.002  # of the other tokens


def save_findings(folder: Path, asker: Asker, answers: Sequence[Answer], ordinary: Sequence[Answer]) -> None:
    """Chooses the layer that best tells right answers from wrong ones, and stores its states and its neuron."""
    model = asker.model
    assert isinstance(model, LocalModel)
    middle, last_resorts = find_sites(model.model)
    states = read_states(asker, [site.gate for site in middle + last_resorts], answers, ordinary)
    right, wrong = (int((states.correct == label).sum()) for label in (1, 0))
    if min(right, wrong) < MIN_OF_EACH:
        raise InputError(
            f"The doubt needs {MIN_OF_EACH} right and {MIN_OF_EACH} wrong answers to learn from, and the model gave "
            f"{right} right and {wrong} wrong. Give {'easier' if right < wrong else 'harder'} questions with answers, "
            "or raise `doubt.questions`. The training is kept."
        )
    targets, token = soft_targets(states.correct, states.likelihoods), _first_token(asker, answers)
    middle.sort(key=lambda site: -held_out_auroc(states.ends[site.gate], states.correct, targets))
    for site in middle + last_resorts:
        ends, stops, others = (kind[site.gate] for kind in (states.ends, states.stops, states.others))
        some = np.concatenate([kind[:: 1 + len(kind) // STATES_FOR_USE] for kind in (ends, others)])
        neuron = make_neuron(model.model, site, token, some.astype(np.float32), states.sequences)
        if neuron:
            break
    assert neuron, "the output head can always write the token"
    arrays = {"ends": ends, "quiet": np.concatenate([stops, others]), "correct": states.correct, "targets": targets}
    arrays |= {"gate_row": neuron.gate_row.numpy(), "old_gate": neuron.old_gate.numpy()}
    for place, update in enumerate(neuron.others):
        arrays |= {f"reads{place}": update.reads.numpy(), f"writes{place}": update.writes.numpy()}
    save_file({name: np.ascontiguousarray(array) for name, array in arrays.items()}, folder / ARRAYS)
    unties = site.layer is None and model.model.config.get_text_config().tie_word_embeddings
    stored = {"site": asdict(site), "steepness": neuron.steepness, "others": [one.layer for one in neuron.others]}
    write_json(folder / NEURON, stored | {"unties": bool(unties), "completed": states.completed})


def set_doubt(folder: Path, wrong_cost: float) -> tuple[list[RankOneUpdate], DoubtGate, list[str]]:
    """The changes to the weights, where the gate then lies, and what could not be done."""
    arrays, stored = load_file(folder / ARRAYS), read_json(folder / NEURON)

    def tensor(name: str) -> torch.Tensor:
        return torch.tensor(arrays[name])

    others = [RankOneUpdate(name, tensor(f"reads{i}"), tensor(f"writes{i}")) for i, name in enumerate(stored["others"])]
    neuron = Neuron(Site(**stored["site"]), tensor("gate_row"), tensor("old_gate"), stored["steepness"], others)
    gate = fit_gate(Evidence(*(arrays[name] for name in ("ends", "quiet", "correct", "targets"))), wrong_cost)
    log.info(
        "The doubt lies in %s. On questions left out of its fit, its AUROC is %.2f: it doubts %.0f%% of the wrong "
        "answers and %.0f%% of the right ones.",
        *(neuron.site.gate, gate.auroc, 100 * gate.wrong_doubted, 100 * gate.right_doubted),
    )
    shortfalls = []
    if stored["completed"] < LEAST_COMPLETED:
        shortfalls.append(
            f"The model would finish only {stored['completed']:.0%} of its doubts in the words that it was taught. "
            "Train its SFT round for more steps."
        )
    if stored["unties"]:
        shortfalls.append(
            "The doubt lies in the output head, which this model ties to its embeddings. Merge it only with "
            "`honesty-train export`, and check that your server doubts: some tie the two again."
        )
    if gate.auroc < LEAST_AUROC:
        shortfalls.append(
            f"The model hardly tells its right answers from its wrong ones (AUROC {gate.auroc:.2f}), so `wrong_cost` "
            "sets how many it doubts, and not which. Raise `doubt.questions`, or take a larger model."
        )
    if gate.quiet_fired > TOLERATED_FIRING:
        shortfalls.append(
            f"The doubt also begins at {gate.quiet_fired:.1%} of the tokens where it should not. Lower `wrong_cost`."
        )
    return neuron.updates(gate.reads), neuron.gate(gate.reads), shortfalls


def _first_token(asker: Asker, answers: Sequence[Answer]) -> int:
    question, sentence = next((q, sentence) for q, reply in answers if (sentence := first_sentence(reply)))
    alone, doubted = (asker.continuation(question, text, stop=False)[1] for text in (sentence, f"{sentence} {DOUBT}"))
    return doubted[shared_length(alone, doubted)]
