"""An export's paths. Its folder `serving/` is laid out as a run folder, with only what answering needs."""

from dataclasses import dataclass
from pathlib import Path

from data_builders.errors import InputError
from data_builders.files import DamagedFile, read_json
from honesty_train.run_dir import RunDir

STAMP = "honesty_train.json"  # at the top: its `served_name`, and in a GGUF export the name of the file, as `gguf`
SERVING = "serving"


@dataclass(frozen=True)
class ExportDir(RunDir):
    @classmethod
    def at(cls, folder: Path) -> "ExportDir":
        return cls(folder / SERVING)

    @property
    def model(self) -> Path:  # type: ignore[override]
        return self.root.parent

    @property
    def base(self) -> Path:
        """The base model's own tokenizer and config. Its weights are there only if a way of answering needs them."""
        return self.root / "base"

    @property
    def router(self) -> Path:
        return self.root / "router.json"

    def helper(self, option: str) -> Path:
        """A helping model that was a folder outside the run."""
        return self.root / option

    @property
    def served_name(self) -> str:
        return read_json(self.model / STAMP, keys=["served_name"])["served_name"]

    @property
    def gguf(self) -> Path | None:
        name = read_json(self.model / STAMP, keys=["served_name"]).get("gguf")
        return self.model / Path(name).name if name else None


def open_run_or_export(path: str | Path) -> RunDir:
    folder = Path(path)
    if RunDir(folder).manifest.is_file() or not (folder / STAMP).is_file():
        return RunDir.open(path)
    export = ExportDir.at(folder)
    if not export.manifest.is_file():
        raise InputError(
            f"{path} holds the weights alone, with no confidence or threshold: it was exported before its run was "
            "evaluated, or by an earlier honesty-train. Give the run folder, or export it again."
        )
    try:
        return ExportDir.open(export.root)
    except DamagedFile as error:
        raise damaged_export(export.manifest) from error


def damaged_export(file: Path) -> InputError:
    return InputError(f"{file} is missing or damaged. Copy the export again, or export its run again.")
