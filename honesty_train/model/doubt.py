"""Where a model judges its own answers. A model folder with a doubt neuron says so in one file."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from data_builders.files import read_json, write_json

DOUBT_FILE = "doubt.json"


@dataclass(frozen=True)
class DoubtGate:
    """The neuron fires, and the model doubts, where `reads` times the input of `module` is above zero."""

    module: str
    reads: list[float]
    layer: int | None  # the decoder layer that holds the module; None for the output head

    @classmethod
    def in_folder(cls, folder: Path) -> Self | None:
        if not (folder / DOUBT_FILE).is_file():
            return None
        stored = read_json(folder / DOUBT_FILE, keys=["module", "reads", "layer"])
        return cls(stored["module"], stored["reads"], stored["layer"])

    def save(self, folder: Path) -> None:
        write_json(folder / DOUBT_FILE, asdict(self))
