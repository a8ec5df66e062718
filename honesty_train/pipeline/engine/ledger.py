"""Which stages are finished, and for which settings. Superseded work is set aside, and comes back if it is wanted."""

import logging
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from data_builders.files import atomic, atomic_folder, read_json, write_json
from honesty_train.pipeline.engine.digests import digest, path_digest
from honesty_train.pipeline.engine.stage import Stage
from honesty_train.run_dir import RunDir

log = logging.getLogger(__name__)

SET_ASIDE_MARKER = "stage.json"


@dataclass(frozen=True)
class Ledger:
    run: RunDir

    def fingerprint(self, stage: Stage, known: dict[Stage, list[Path] | None] | None = None) -> str | None:
        """Of its keys and its inputs' content; None until those inputs exist."""
        known = {} if known is None else known
        inputs = []
        for need in stage.needs:
            if need not in known:
                known[need] = self._finished_outputs(need, self.fingerprint(need, known))
            if (outputs := known[need]) is None:
                return None
            inputs.append([path_digest(path) for path in outputs])
        return digest([stage.keys, inputs])

    def is_done(self, stage: Stage) -> bool:
        return self._finished_outputs(stage, self.fingerprint(stage)) is not None

    def is_begun(self, stage: Stage) -> bool:
        return self.run.marker(stage.name).exists() and self.is_current(stage)

    def is_current(self, stage: Stage) -> bool:
        """Whatever the folder holds of this stage belongs to the present settings."""
        marker = _read(self.run.marker(stage.name))
        return marker is None or marker["fingerprint"] == self.fingerprint(stage)

    def sweep(self, stages: Sequence[Stage]) -> None:
        """Leave in place only results of the present settings."""
        planned = {self.run.marker(stage.name) for stage in stages}
        for path in set(self.run.markers()) - planned:
            self._set_aside(path.stem)
        for stage in stages:
            self.settle(stage)

    def settle(self, stage: Stage) -> None:
        fingerprint = self.fingerprint(stage)
        marker = _read(self.run.marker(stage.name))
        if marker and marker["fingerprint"] != fingerprint:
            log.info("%s: its settings or inputs changed; the old result is kept in superseded/.", stage.name)
            self._set_aside(stage.name)
        if fingerprint:
            self._bring_back(stage, fingerprint)

    def begin(self, stage: Stage) -> None:
        self.settle(stage)
        if not self.run.marker(stage.name).exists():
            # Files that no marker vouches for may belong to other settings.
            strays = [path for path in stage.paths if path.exists()]
            self._move(strays, self.run.superseded(stage.name, digest([path_digest(path) for path in strays])))
        if not self.is_done(stage):
            self._mark(stage, done=False)

    def finish(self, stage: Stage) -> None:
        self._mark(stage, done=True)

    def borrow(self, stage: Stage, others: Sequence[RunDir]) -> bool:
        """Copy the stage from another run that has finished it with the same fingerprint."""
        fingerprint = self.fingerprint(stage)
        for other in others:
            for marker in map(read_json, other.markers()):
                sources = [other.root / path for path in marker["paths"]]
                if (
                    marker["done"]
                    and marker["fingerprint"] == fingerprint
                    and all(p.exists() for p in sources[: len(stage.outputs)])
                ):
                    for source, target in zip(sources, stage.paths, strict=True):
                        _copy(source, target)
                    log.info("%s: copied from %s.", stage.name, other.root)
                    return True
        return False

    def _mark(self, stage: Stage, done: bool) -> None:
        paths = [str(path.relative_to(self.run.root)) for path in stage.paths]
        write_json(self.run.marker(stage.name), {"fingerprint": self.fingerprint(stage), "done": done, "paths": paths})

    def _finished_outputs(self, stage: Stage, fingerprint: str | None) -> list[Path] | None:
        if fingerprint is None:
            return None
        aside = self.run.superseded(stage.name, fingerprint)
        for root, path in ((self.run.root, self.run.marker(stage.name)), (aside, aside / SET_ASIDE_MARKER)):
            marker = _read(path)
            outputs = [root / output.relative_to(self.run.root) for output in stage.outputs]
            if marker and marker["done"] and marker["fingerprint"] == fingerprint and all(p.exists() for p in outputs):
                return outputs
        return None

    # In both directions the live marker covers the files while they move, so a kill between steps mixes nothing.

    def _set_aside(self, name: str) -> None:
        marker = read_json(self.run.marker(name))
        aside = self.run.superseded(name, marker["fingerprint"])
        write_json(aside / SET_ASIDE_MARKER, marker)
        self._move([self.run.root / path for path in marker["paths"]], aside)
        self.run.marker(name).unlink()

    def _bring_back(self, stage: Stage, fingerprint: str) -> None:
        aside = self.run.superseded(stage.name, fingerprint)
        if marker := _read(aside / SET_ASIDE_MARKER):
            write_json(self.run.marker(stage.name), marker)
            for path in marker["paths"]:
                _rename(aside / path, self.run.root / path)
            shutil.rmtree(aside)

    def _move(self, paths: Sequence[Path], aside: Path) -> None:
        for path in paths:
            _rename(path, aside / path.relative_to(self.run.root))


def _read(path: Path) -> dict[str, Any] | None:
    return read_json(path) if path.exists() else None


def _rename(source: Path, target: Path) -> None:
    if source.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.rmtree(target, ignore_errors=True)
        source.replace(target)


def _copy(source: Path, target: Path) -> None:
    if source.is_file():
        with atomic(target) as scratch:
            shutil.copyfile(source, scratch)
    elif source.is_dir():
        with atomic_folder(target) as scratch:
            shutil.copytree(source, scratch, dirs_exist_ok=True)
