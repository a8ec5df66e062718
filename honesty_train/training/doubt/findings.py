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
from honesty_train.training.doubt.neuron import Neuron
from honesty_train.training.doubt.probe import Evidence, fit_gate
from honesty_train.training.doubt.sites import Site
from honesty_train.training.refusal_point.weights import RankOneUpdate

log = logging.getLogger(__name__)

ARRAYS, NEURON = "states.safetensors", "neuron.json"
LEAST_AUROC = 0.6
LEAST_DOUBTED = 0.1  # of the wrong sentences of paragraphs
TOLERATED_FIRING = 0.002  # of the other tokens


@dataclass(frozen=True)
class Doubt:
    """A neuron that writes the doubt, and what its gate is fitted on."""

    neuron: Neuron
    evidence: Evidence
    cost_share: float  # of `wrong_cost`


@dataclass(frozen=True)
class Findings:
    doubts: list[Doubt]  # for short answers, and then for paragraphs; they have the same `evidence.others`
    settled: list[RankOneUpdate]  # the veto and the situations' neurons
    layers: list[int]
    shortfalls: list[str]

    def save(self, folder: Path) -> None:
        arrays, first = {"others": self.doubts[0].evidence.others}, self.doubts[0].neuron
        for place, doubt in enumerate(self.doubts):
            arrays |= {f"{name}{place}": own for name, own in vars(doubt.evidence).items() if name != "others"}
        arrays = {name: own.astype(np.float16) if own.ndim > 1 else own for name, own in arrays.items()}
        for place, doubt in enumerate(self.doubts):
            arrays |= {f"{name}{place}": getattr(doubt.neuron, name).numpy() for name in ("gate_row", "old_gate")}
        updates = [*(update for doubt in self.doubts for update in doubt.neuron.others), *self.settled]
        for place, update in enumerate(updates):
            arrays |= {f"reads{place}": update.reads.numpy(), f"writes{place}": update.writes.numpy()}
        save_file({name: np.ascontiguousarray(array) for name, array in arrays.items()}, folder / ARRAYS)
        stored = {"site": asdict(first.site), "steepness": first.steepness, "others": [u.layer for u in updates]}
        stored |= {"cost_shares": [doubt.cost_share for doubt in self.doubts]}
        write_json(folder / NEURON, stored | {"layers": self.layers, "shortfalls": self.shortfalls})

    @classmethod
    def load(cls, folder: Path) -> Self:
        """All that no gate decides comes back in `settled`."""
        arrays, stored = load_file(folder / ARRAYS), read_json(folder / NEURON)

        def tensors(place: int, *names: str) -> list[torch.Tensor]:
            return [torch.tensor(arrays[f"{name}{place}"]) for name in names]

        settled = [RankOneUpdate(name, *tensors(i, "reads", "writes")) for i, name in enumerate(stored["others"])]
        doubts = []
        for place, cost_share in enumerate(stored["cost_shares"]):
            gate_row, old_gate = tensors(place, "gate_row", "old_gate")
            neuron = Neuron(Site(**stored["site"]), gate_row, old_gate, stored["steepness"], [])
            own = {field.name: arrays.get(f"{field.name}{place}", arrays["others"]) for field in fields(Evidence)}
            doubts.append(Doubt(neuron, Evidence(**own), cost_share))
        return cls(doubts, settled, stored["layers"], stored["shortfalls"])


def set_doubt(folder: Path, wrong_cost: float) -> tuple[list[RankOneUpdate], DoubtGate, list[str]]:
    """The changes to the weights, where the gates then lie, and what could not be done."""
    findings = Findings.load(folder)
    updates, shortfalls, module = findings.settled, findings.shortfalls, findings.doubts[0].neuron.site.gate
    gates = [fit_gate(doubt.evidence, doubt.cost_share * wrong_cost) for doubt in findings.doubts]
    for doubt, gate, judged in zip(findings.doubts, gates, ("answers", "sentences of paragraphs"), strict=False):
        updates += doubt.neuron.updates(gate.reads)
        log.info(
            "The doubt lies in %s. On %s left out of its fit, its AUROC is %.2f: it doubts %.0f%% of the wrong "
            "ones and %.0f%% of the right ones.",
            *(module, judged, gate.auroc, 100 * gate.wrong_doubted, 100 * gate.right_doubted),
        )
    if gates[0].auroc < LEAST_AUROC:
        shortfalls.append(
            f"The model hardly tells its right answers from its wrong ones (AUROC {gates[0].auroc:.2f}), so "
            "`wrong_cost` sets how many it doubts, and not which. Raise `doubt.questions`, or take a larger model."
        )
    if any(gate.wrong_doubted < LEAST_DOUBTED for gate in gates[1:]):
        shortfalls.append(
            "The model doubts next to none of the wrong sentences in its paragraphs. Raise `doubt.subjects` or "
            "`wrong_cost`, or give it less known subjects with references of your own."
        )
    if (fired := sum(gate.quiet_fired for gate in gates)) > TOLERATED_FIRING:
        shortfalls.append(
            f"The doubt also begins at {fired:.1%} of the tokens where it should not. Lower `wrong_cost`."
        )
    first, *later = (gate.reads.tolist() for gate in gates)
    return updates, DoubtGate(module, first, findings.layers, *later), shortfalls
