"""Digests of questions and of the package's own code."""

import ast
import functools
import hashlib
import importlib.util
import json
from collections.abc import Iterable
from pathlib import Path

from data_builders.files import digest, file_digest
from data_builders.records import Question


def questions_digest(questions: Iterable[Question]) -> str:
    hasher = hashlib.sha256()
    for question in questions:
        hasher.update(json.dumps(question.to_json()).encode())
    return hasher.hexdigest()


def code_digest(*modules: str) -> str:
    """Of these modules, or of whole packages with their data files. Comments, docstrings and layout do not count."""
    return digest(list(map(_module_digest, modules)))


@functools.cache
def _module_digest(module: str) -> str:
    spec = importlib.util.find_spec(module)
    assert spec and spec.origin, f"there is no module {module}"
    source = Path(spec.origin)
    files = sorted(source.parent.rglob("*")) if spec.submodule_search_locations else [source]
    files = [file for file in files if file.is_file() and "__pycache__" not in file.parts and file.name[0] != "."]
    return digest([_statements(file) if file.suffix == ".py" else file_digest(file) for file in files])


def _statements(file: Path) -> str:
    tree = ast.parse(file.read_bytes())
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node) is not None:
            node.body[0] = ast.Pass()
    return ast.unparse(tree)
