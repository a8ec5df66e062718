"""Fingerprints of settings, questions and files."""

import functools
import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from data_builders.records import Question

WHOLE_WEIGHTS_LIMIT = 1 << 28  # larger weight files are read in a thousand places, not from end to end


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def questions_digest(questions: Iterable[Question]) -> str:
    hasher = hashlib.sha256()
    for question in questions:
        hasher.update(json.dumps(question.to_json()).encode())
    return hasher.hexdigest()


def path_digest(path: Path, *, nested: bool = True) -> str:
    """Of content alone, so that a folder can be moved or copied."""
    if path.is_file():
        stat = path.stat()
        return _file_digest(path, stat.st_size, (stat.st_mtime_ns, stat.st_ino))
    entries = (entry for entry in path.iterdir() if not entry.name.startswith(".") and entry.name != "README.md")
    return digest({entry.name: path_digest(entry) for entry in entries if nested or entry.is_file()})


@functools.cache
def _file_digest(path: Path, size: int, _version: tuple[int, int]) -> str:
    with path.open("rb") as file:
        if size <= WHOLE_WEIGHTS_LIMIT or path.suffix == ".jsonl":
            return hashlib.file_digest(file, "sha256").hexdigest()
        hasher = hashlib.sha256(str(size).encode())
        for offset in range(0, size, size // 1000):
            file.seek(offset)
            hasher.update(file.read(1 << 14))
        return hasher.hexdigest()
