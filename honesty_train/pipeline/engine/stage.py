"""A stage: what it depends on, what it writes and the work. Also the digests of its questions and its code."""

import ast
import functools
import hashlib
import importlib.util
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from data_builders.files import digest, file_digest
from data_builders.records import Question
from data_builders.sampling import Shard, ShardWork
from honesty_train import runtime


@dataclass(frozen=True)
class Sharded:
    """Work that ranks and array tasks divide between them."""

    shards: Sequence[Shard]
    work: ShardWork
    worker: Callable[[], tuple[int | None, int]] = lambda: (runtime.rank(), runtime.world_size())  # place, and number
    around: Callable[[Path], AbstractContextManager[Any]] = nullcontext  # entered while a shard is made and written
    at_once: Callable[[], int] = lambda: 1  # how many shards `work` is given as one


@dataclass(eq=False)
class Stage:
    name: str
    command: str  # the subcommand that runs it alone
    keys: Any  # by name, every setting that its result depends on; never a path or a round's name
    needs: Sequence["Stage"]
    outputs: Sequence[Path]  # what later stages read
    work: Callable[[], None] | Sharded
    code: Mapping[str, Any] = field(default_factory=dict)  # by name, all that an upgrade can change about its result
    extras: Sequence[Path] = field(default=())  # its other files, which move with it
    on_all_ranks: bool = False
    round: str | None = None
    rows: Mapping[Path, int] = field(default_factory=dict)  # in those of its files where that is known beforehand

    @property
    def paths(self) -> list[Path]:
        return [*self.outputs, *self.extras]

    @property
    def pieces(self) -> Sequence[Path]:
        """The files and folders that it makes whole."""
        return [shard.path for shard in self.work.shards] if isinstance(self.work, Sharded) else self.outputs

    @property
    def expected_rows(self) -> Mapping[Path, int]:
        if isinstance(self.work, Sharded):
            return {shard.path: len(shard.questions) for shard in self.work.shards}
        return self.rows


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
