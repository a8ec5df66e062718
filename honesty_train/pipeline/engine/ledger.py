"""Which stages are finished, and for which settings. Superseded work is set aside, and comes back if it is wanted."""

import glob
import json
import logging
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

from data_builders.errors import InputError
from data_builders.files import atomic, atomic_folder, count_rows, digest, path_digest, write_json
from honesty_train import integrity
from honesty_train.pipeline.engine.stage import Sharded, Stage
from honesty_train.run_dir import RunDir

log = logging.getLogger(__name__)

SET_ASIDE_MARKER = "stage.json"

Marker = dict[str, Any]
Inputs = dict[str, list[str]]  # by the stage that wrote them, the digests of the files that a stage reads


@dataclass(frozen=True)
class Ledger:
    run: RunDir
    keeps_outdated: bool = False  # results that only an upgrade has changed count as done
    adopted: Mapping[str, Marker] = field(default_factory=dict)  # a migration's markers, until they are written

    def fingerprint(self, stage: Stage) -> str | None:
        """The digest of its keys, its code and its inputs' content; None until those inputs exist."""
        marker = self.expected_marker(stage)
        return marker["fingerprint"] if marker else None

    def expected_marker(self, stage: Stage, known: dict[Stage, list[Path] | None] | None = None) -> Marker | None:
        """What the marker of the finished stage must say; None until its inputs exist."""
        known = {} if known is None else known
        inputs: Inputs = {}
        for need in stage.needs:
            if need not in known:
                expected = self.expected_marker(need, known)
                known[need] = self._finished_outputs(need, expected["fingerprint"] if expected else None)
            outputs = known[need]
            if outputs is None:
                return None
            inputs[need.name] = [path_digest(path) for path in outputs]
        for stored in self._stored_markers(stage.name) if self.keeps_outdated else ():
            as_stored = new_marker(self.run, stage, inputs, stored.get("code", {}))
            if as_stored["fingerprint"] == stored["fingerprint"]:
                return as_stored
        return new_marker(self.run, stage, inputs, stage.code)

    def why_stale(self, stage: Stage) -> str | None:
        """What has changed since the folder's result of this stage was made. None if nothing has, or if only an
        earlier stage is to be redone: that may well give the same files again."""
        stored = self._marker(stage.name)
        if stored is None or self.is_current(stage):
            return None
        expected = self.expected_marker(stage)
        code = stored.get("code", {}) if self.keeps_outdated else stage.code
        changes = [*_changes(stored.get("keys"), _as_json(stage.keys)), *_code_changes(stored, code)]
        for name, digests in expected["inputs"].items() if expected else ():
            if digests not in stored.get("inputs", {}).values():
                changes.append(f"the result of {name} changed")
        if expected and not changes:
            return "it has other inputs"
        return _first_few(changes)

    def outdated(self, stages: Sequence[Stage]) -> dict[str, str]:
        """The stages that are kept though this version would do them differently, each with what has changed."""
        changes = {stage.name: _code_changes(self._marker(stage.name), stage.code) for stage in stages}
        kept = [stage.name for stage in stages if changes[stage.name] and self.is_begun(stage)]
        return {name: str(_first_few(changes[name])) for name in kept}

    def is_done(self, stage: Stage) -> bool:
        return self._finished_outputs(stage, self.fingerprint(stage)) is not None

    def is_begun(self, stage: Stage) -> bool:
        return self._marker(stage.name) is not None and self.is_current(stage)

    def is_current(self, stage: Stage) -> bool:
        """Whatever the folder holds of this stage belongs to the present settings."""
        marker = self._marker(stage.name)
        return marker is None or marker["fingerprint"] == self.fingerprint(stage)

    def check_files(self, stages: Sequence[Stage]) -> None:
        """Refuses to go on from a file that is no longer as its stage wrote it."""
        for stage in filter(self.is_begun, stages):
            integrity.check_files(self.run, [*stage.pieces, *filter(Path.is_file, stage.extras)], stage=stage.name)
            for path, rows in stage.expected_rows.items():
                if path.exists() and count_rows(path) != rows:
                    whole = next(piece for piece in stage.pieces if path.is_relative_to(piece))
                    raise InputError(f"{path} has {count_rows(path)} rows, not {rows}. {integrity.remedy(path, whole)}")

    def sweep(self, stages: Sequence[Stage]) -> None:
        """Leave in place only results of the present settings."""
        planned = {self.run.marker(stage.name) for stage in stages}
        for path in set(self.run.markers()) - planned:
            self._set_aside(path.stem)
        # All reasons first: once a stage is set aside, those after it have no inputs to compare.
        stale = [stage for stage in stages if not self.is_current(stage)]
        reasons = {stage.name: self.why_stale(stage) for stage in stale}
        for name, reason in reasons.items():
            if reason:
                log.info("%s is stale: %s.", name, reason)
        if waiting := [name for name, reason in reasons.items() if not reason]:
            log.info("Redone only if their inputs come out differently: %s.", ", ".join(waiting))
        if stale:
            log.info("The old results are kept in superseded/.")
        # From the last, so that a kill never leaves metrics beside a model that they were not measured on.
        for stage in reversed(stale):
            self._set_aside(stage.name)
        for stage in stages:
            self.settle(stage)

    def forget(self, stages: Sequence[Stage]) -> None:
        """Move these stages' results to superseded/, from where they never come back."""
        for stage in stages:
            self.settle(stage)
            self._keep(stage.name, [*stage.paths, self.run.marker(stage.name)])

    def settle(self, stage: Stage) -> None:
        fingerprint, marker = self.fingerprint(stage), self._marker(stage.name)
        if marker is None and self.run.marker(stage.name).exists():
            self._replace_damaged_marker(stage, fingerprint)
        elif marker and marker["fingerprint"] != fingerprint:
            log.info("%s is stale: %s.", stage.name, self.why_stale(stage) or "its inputs are gone")
            self._set_aside(stage.name)
        if fingerprint:
            self._bring_back(stage, fingerprint)

    def begin(self, stage: Stage) -> None:
        self.settle(stage)
        if self.is_done(stage):
            return
        marker = self._marker(stage.name)
        # Files that no marker vouches for may belong to other settings. A finished stage that has lost one of its
        # files writes them all again.
        if marker is None or (marker["done"] and not isinstance(stage.work, Sharded)):
            self._keep(stage.name, stage.paths)
        self._mark(stage, done=False)

    def finish(self, stage: Stage) -> None:
        written = [*stage.pieces, *filter(Path.is_file, stage.extras)]
        integrity.record_checksums(self.run, stage.name, str(self.fingerprint(stage)), written)
        self._mark(stage, done=True)

    def borrow(self, stage: Stage, others: Sequence[RunDir]) -> bool:
        """Copy the stage from another run that has finished it with the same fingerprint."""
        fingerprint = self.fingerprint(stage)
        for other in others:
            for marker in filter(None, map(other.read_marker, other.markers())):
                sources = [other.root / path for path in marker["paths"]]
                if marker["done"] and marker["fingerprint"] == fingerprint and _can_lend(other, sources, stage):
                    for source, target in zip(sources, stage.paths, strict=True):
                        _copy(source, target)
                    log.info("%s: copied from %s.", stage.name, other.root)
                    return True
        return False

    def _marker(self, name: str) -> Marker | None:
        return self.adopted.get(name) or self.run.read_marker(self.run.marker(name))

    def _stored_markers(self, name: str) -> Iterator[Marker]:
        """The stage's own, and then those that were set aside, the latest first."""
        if marker := self._marker(name):
            yield marker
        aside = self.run.superseded(name, "")
        paths = aside.parent.glob(f"{glob.escape(aside.name)}{'?' * 12}/{SET_ASIDE_MARKER}")
        yield from filter(None, map(self.run.read_marker, sorted(paths, key=os.path.getmtime, reverse=True)))

    def _mark(self, stage: Stage, *, done: bool) -> None:
        write_json(self.run.marker(stage.name), {**(self.expected_marker(stage) or {}), "done": done})

    def _replace_damaged_marker(self, stage: Stage, fingerprint: str | None) -> None:
        path = self.run.marker(stage.name)
        if fingerprint and integrity.is_as_recorded(self.run, stage.name, fingerprint):
            log.warning("%s was damaged. The stage's files are whole, so it is written again.", path)
            self._mark(stage, done=True)
        else:
            log.warning("%s is damaged, so the stage is redone. Its files are kept in superseded/.", path)
            self._keep(stage.name, [*stage.paths, path])

    def _finished_outputs(self, stage: Stage, fingerprint: str | None) -> list[Path] | None:
        if fingerprint is None:
            return None
        aside = self.run.superseded(stage.name, fingerprint)
        markers = {self.run.root: self._marker(stage.name), aside: self.run.read_marker(aside / SET_ASIDE_MARKER)}
        for root, marker in markers.items():
            if not marker or not marker["done"] or marker["fingerprint"] != fingerprint:
                continue
            if all((root / piece.relative_to(self.run.root)).exists() for piece in (*stage.outputs, *stage.pieces)):
                return [root / output.relative_to(self.run.root) for output in stage.outputs]
        return None

    # In both directions the live marker covers the files while they move, so a kill between steps mixes nothing.

    def _set_aside(self, name: str) -> None:
        marker = self._marker(name)
        if marker is None:
            self._keep(name, [self.run.marker(name)])
            return
        aside = self.run.superseded(name, marker["fingerprint"])
        write_json(aside / SET_ASIDE_MARKER, marker)
        for path in marker["paths"]:
            if (self.run.root / path).exists():
                _make_room(aside / path)
                _rename(self.run.root / path, aside / path)
        self.run.marker(name).unlink()

    def _bring_back(self, stage: Stage, fingerprint: str) -> None:
        aside = self.run.superseded(stage.name, fingerprint)
        marker = self.run.read_marker(aside / SET_ASIDE_MARKER)
        if marker is None:
            return
        returning = [path for path in marker["paths"] if (aside / path).exists()]
        self._keep(stage.name, [self.run.root / path for path in returning])
        write_json(self.run.marker(stage.name), marker)
        for path in returning:
            _rename(aside / path, self.run.root / path)
        (aside / SET_ASIDE_MARKER).unlink()
        _remove_empty_folders(aside)

    def _keep(self, name: str, paths: Sequence[Path]) -> None:
        """Move files out of a stage's way. They never come back by themselves."""
        present = [path for path in paths if path.exists()]
        aside = self.run.superseded(name, digest([path_digest(path) for path in present]))
        for path in present:
            target = aside / path.relative_to(self.run.root)
            _make_room(target)
            _rename(path, target)


def new_marker(run: RunDir, stage: Stage, inputs: Inputs, code: Mapping[str, Any]) -> Marker:
    """The inputs' names are not in the fingerprint, so that a round may be renamed or lent to another run."""
    keys, code = _as_json(stage.keys), _as_json(code)
    return {
        "fingerprint": digest([keys, code, list(inputs.values())]),
        "paths": [str(path.relative_to(run.root)) for path in stage.paths],
        "keys": keys,
        "code": code,
        "inputs": inputs,
    }


def _as_json(value: Any) -> Any:
    return json.loads(json.dumps(value, default=str))


def _changes(old: Any, new: Any, name: str = "") -> Iterator[str]:
    """Each value that differs, by its dotted name."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in {**old, **new}:
            yield from _changes(old.get(key), new.get(key), f"{name}.{key}".lstrip("."))
    elif old != new:
        values = f" from {json.dumps(old)} to {json.dumps(new)}"
        yield f"`{name or 'keys'}` changed{values if len(values) < 60 else ''}"  # a digest would tell nothing


def _code_changes(marker: Marker | None, code: Mapping[str, Any]) -> list[str]:
    return list(_changes(marker.get("code", {}), _as_json(code), "code")) if marker else []


def _first_few(changes: Sequence[str]) -> str | None:
    more = f", and {len(changes) - 3} more" if len(changes) > 3 else ""
    return "; ".join(changes[:3]) + more or None


def _can_lend(other: RunDir, sources: Sequence[Path], stage: Stage) -> bool:
    outputs = sources[: len(stage.outputs)]
    try:
        integrity.check_files(other, [*outputs, *filter(Path.is_file, sources)])
    except InputError as error:
        log.warning("%s is not copied from %s: %s", stage.name, other.root, error)
        return False
    shards = [outputs[0] / piece.name for piece in stage.pieces] if isinstance(stage.work, Sharded) else []
    return all(path.exists() for path in (*outputs, *shards))


def _make_room(path: Path) -> None:
    if path.exists():
        names = (path.with_name(f"{path.name}.{number}") for number in count(1))
        path.rename(next(name for name in names if not name.exists()))


def _rename(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    source.rename(target)


def _remove_empty_folders(root: Path) -> None:
    for folder, _, _ in os.walk(root, topdown=False):
        if not os.listdir(folder):
            os.rmdir(folder)


def _copy(source: Path, target: Path) -> None:
    if source.is_file():
        with atomic(target) as scratch:
            shutil.copyfile(source, scratch)
    elif source.is_dir():
        with atomic_folder(target) as scratch:
            shutil.copytree(source, scratch, dirs_exist_ok=True)
