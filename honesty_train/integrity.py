"""Whether a run's files are still as their stages wrote them. A fault is named with its remedy, and nothing is moved.

A JSON file need only be readable, since users edit settings such as generation_config.json. Other files are compared
with their checksums, where the stage left any.
"""

import json
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from data_builders.errors import InputError
from data_builders.files import LARGE_FILE, DamagedFile, file_digest, read_json, write_json
from honesty_train.run_dir import RunDir

_TORCH_SUFFIXES = (".pt", ".pth", ".bin")


def record_checksums(run: RunDir, stage: str, fingerprint: str, paths: Iterable[Path]) -> None:
    files = [file for path in paths for file in _files(path)]
    checksums = {file.relative_to(run.root).as_posix(): file_digest(file) for file in files}
    write_json(run.checksums(stage, fingerprint), checksums)


def is_as_recorded(run: RunDir, stage: str, fingerprint: str) -> bool:
    recorded = _checksums(run, run.checksums(stage, fingerprint))
    return bool(recorded) and all(file.is_file() and file_digest(file) == value for file, value in recorded.items())


def check_files(run: RunDir, paths: Iterable[Path], *, stage: str | None = None) -> None:
    """Each path is a file or a folder that `stage`, or any, makes whole. One that is not there is passed over."""
    recorded: dict[Path, tuple[str, Path]] = {}
    for marker_path in [run.marker(stage)] if stage else run.markers():
        marker = run.read_marker(marker_path)
        if marker and marker["done"]:
            source = run.checksums(marker_path.stem, marker["fingerprint"])
            recorded |= {file: (value, source) for file, value in _checksums(run, source).items()}
    for path in filter(Path.exists, paths):
        expected = [file for file in recorded if file.is_relative_to(path)] if path.is_dir() else []
        for file in sorted({*_files(path), *expected}):
            _check_file(file, path, *recorded.get(file, (None, None)))


def check_readable(folder: Path) -> None:
    """For a folder that has no checksums."""
    for file in _files(folder):
        _check_file(file, folder, None, None)


def remedy(file: Path, whole: Path) -> str:
    """`whole` is what a stage would make again."""
    return f"Restore it from a copy, or remove {'it' if whole == file else whole} and run the recipe again."


def _check_file(file: Path, whole: Path, checksum: str | None, source: Path | None) -> None:
    if checksum and file.is_file() and file_digest(file) == checksum:
        return
    state = "has changed since it was built, and is" if checksum else "is"
    if not file.is_file():
        fault = "is missing."
    elif not _is_readable(file):
        fault = f"{state} cut short or damaged."
    elif checksum and file.suffix != ".json":
        fault = f"has changed since it was built. If you changed it on purpose, remove {source} to go on with it."
    else:
        return
    raise InputError(f"{file} {fault} {remedy(file, whole)}")


def _is_readable(file: Path) -> bool:
    try:
        if file.suffix == ".json":
            content = read_json(file)
            return isinstance(content, list) or (isinstance(content, dict) and bool(content))
        if file.suffix == ".jsonl":
            with file.open("rb") as lines:
                return all(isinstance(json.loads(line), dict) for line in lines if line.strip())
    except ValueError:
        return False
    if file.suffix == ".safetensors":
        return _weights_open(file)
    if file.suffix == ".jinja":
        return _template_parses(file)
    return file.suffix not in _TORCH_SUFFIXES or zipfile.is_zipfile(file)


def _weights_open(file: Path) -> bool:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(file, "numpy"):
            return True
    except SafetensorError:
        return False


def _template_parses(file: Path) -> bool:
    from jinja2 import TemplateSyntaxError
    from transformers.utils.chat_template_utils import render_jinja_template

    try:
        text = file.read_text(encoding="utf-8")
        render_jinja_template([], chat_template=text)  # with no chats, it is only compiled
    except (TemplateSyntaxError, UnicodeDecodeError):
        return False
    return bool(text.strip("\0"))


def _files(path: Path) -> Iterator[Path]:
    """Hidden files and a folder's README.md are the user's, or scratch."""
    if path.is_file():
        yield path
    elif path.is_dir():
        for entry in sorted(path.iterdir()):
            if not entry.name.startswith(".") and entry.name != "README.md":
                yield from _files(entry)


def _checksums(run: RunDir, source: Path) -> dict[Path, str]:
    try:
        stored = read_json(source)
    except (FileNotFoundError, DamagedFile):
        return {}
    checksums = {run.root / name: value for name, value in stored.items()} if isinstance(stored, dict) else {}
    if run.is_of_an_earlier_format:  # whose checksum of a large file is of parts of it
        large = [file for file in checksums if file.is_file() and file.stat().st_size > LARGE_FILE]
        return {file: value for file, value in checksums.items() if file not in large}
    return checksums
