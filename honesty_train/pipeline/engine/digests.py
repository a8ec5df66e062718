"""Fingerprints of settings, questions and files."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from data_builders.files import file_digest
from data_builders.records import Question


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
        return file_digest(path)
    entries = (entry for entry in path.iterdir() if not entry.name.startswith(".") and entry.name != "README.md")
    return digest({entry.name: path_digest(entry) for entry in entries if nested or entry.is_file()})
