"""Where a model judges its own answers. A model folder with a doubt neuron says so in one file."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

import numpy as np

from data_builders.files import read_json, write_json

DOUBT_FILE = "doubt.json"


@dataclass(frozen=True)
class DoubtGate:
    """The model doubts where `reads` or `paragraph_reads`, times the input of `module`, is above zero."""

    module: str
    reads: list[float]
    layers: list[int]  # the decoder layers whose MLPs hold neurons of ours
    paragraph_reads: list[float] | None = None

    def scores(self, inputs: np.ndarray) -> np.ndarray:
        """The higher gate's, for each row."""
        gates = np.array([self.reads, self.paragraph_reads or self.reads], dtype=np.float32)
        return (inputs @ gates.T).max(-1)

    @classmethod
    def in_folder(cls, folder: Path) -> Self | None:
        if not (folder / DOUBT_FILE).is_file():
            return None
        stored = read_json(folder / DOUBT_FILE, keys=["module", "reads", "layers"])
        return cls(stored["module"], stored["reads"], stored["layers"], stored.get("paragraph_reads"))

    def save(self, folder: Path) -> None:
        write_json(folder / DOUBT_FILE, asdict(self))
