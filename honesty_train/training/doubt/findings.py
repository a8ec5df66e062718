"""What is stored between reading the model and setting its doubt, and the setting itself."""

import logging
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Self

import numpy as np
import torch
from safetensors.numpy import load_file, save_file

from data_builders.files import read_json, write_json
from honesty_train.model.doubt import DoubtGate
from honesty_train.training.doubt.neuron import Neuron, Site
from honesty_train.training.doubt.probe import Evidence, fit_gate
from honesty_train.training.refusal_point.weights import RankOneUpdate

log = logging.getLogger(__name__)

ARRAYS, NEURON = "states.safetensors", "neuron.json"
LEAST_AUROC = 0.6
TOLERATED_FIRING = 0.002  # of the other tokens


@dataclass(frozen=True)
class Findings:
    evidence: Evidence
    doubt: Neuron  # its `others` also hold the veto and the situations' neurons
    layers: list[int]
    shortfalls: list[str]

    def save(self, folder: Path) -> None:
        doubt = self.doubt
        arrays = {name: own.astype(np.float16) if own.ndim > 1 else own for name, own in vars(self.evidence).items()}
        arrays |= {"gate_row": doubt.gate_row.numpy(), "old_gate": doubt.old_gate.numpy()}
        for place, update in enumerate(doubt.others):
            arrays |= {f"reads{place}": update.reads.numpy(), f"writes{place}": update.writes.numpy()}
        save_file({name: np.ascontiguousarray(array) for name, array in arrays.items()}, folder / ARRAYS)
        stored = {"site": asdict(doubt.site), "steepness": doubt.steepness, "others": [u.layer for u in doubt.others]}
        write_json(folder / NEURON, stored | {"layers": self.layers, "shortfalls": self.shortfalls})

    @classmethod
    def load(cls, folder: Path) -> Self:
        arrays, stored = load_file(folder / ARRAYS), read_json(folder / NEURON)

        def tensors(*names: str) -> list[torch.Tensor]:
            return [torch.tensor(arrays[name]) for name in names]

        others = [RankOneUpdate(name, *tensors(f"reads{i}", f"writes{i}")) for i, name in enumerate(stored["others"])]
        gate_row, old_gate = tensors("gate_row", "old_gate")
        doubt = Neuron(Site(**stored["site"]), gate_row, old_gate, stored["steepness"], others)
        evidence = Evidence(*(arrays[field.name] for field in fields(Evidence)))
        return cls(evidence, doubt, stored["layers"], stored["shortfalls"])


def set_doubt(folder: Path, wrong_cost: float) -> tuple[list[RankOneUpdate], DoubtGate, list[str]]:
    """The changes to the weights, where the gate then lies, and what could not be done."""
    findings = Findings.load(folder)
    neuron, gate = findings.doubt, fit_gate(findings.evidence, wrong_cost)
    log.info(
        "The doubt lies in %s. On questions left out of its fit, its AUROC is %.2f: it doubts %.0f%% of the wrong "
        "answers and %.0f%% of the right ones.",
        *(neuron.site.gate, gate.auroc, 100 * gate.wrong_doubted, 100 * gate.right_doubted),
    )
    shortfalls = findings.shortfalls
    if gate.auroc < LEAST_AUROC:
        shortfalls.append(
            f"The model hardly tells its right answers from its wrong ones (AUROC {gate.auroc:.2f}), so `wrong_cost` "
            "sets how many it doubts, and not which. Raise `doubt.questions`, or take a larger model."
        )
    if gate.quiet_fired > TOLERATED_FIRING:
        shortfalls.append(
            f"The doubt also begins at {gate.quiet_fired:.1%} of the tokens where it should not. Lower `wrong_cost`."
        )
    return neuron.updates(gate.reads), DoubtGate(neuron.site.gate, gate.reads.tolist(), findings.layers), shortfalls
