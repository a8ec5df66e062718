"""Atomic writes, streamed reads and digests of the files that we write ourselves."""

import functools
import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from data_builders.errors import InputError

LARGE_FILE = 1 << 28  # bytes; the digest of a larger file is remembered between commands


class DamagedFile(InputError, ValueError):
    """A file of ours that can no longer be read."""


def damaged(place: Path | str) -> DamagedFile:
    return DamagedFile(f"{place} is cut short or damaged. Mend it, or remove the file and run the recipe again.")


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """A scratch file that takes the place of `path` once it is whole and on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{os.urandom(4).hex()}.part")
    try:
        yield scratch
        with scratch.open("rb") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def remove_scratch_files(folder: Path) -> None:
    """Those that killed processes left behind. Only for when nothing else is writing in `folder`."""
    for path in folder.rglob(f".*.{'[0-9a-f]' * 8}.part"):
        if path.is_file():
            path.unlink()


def write_text(path: Path, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def read_json(path: Path, *, keys: Sequence[str] = ()) -> Any:
    """`keys` are those that it must have."""
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise damaged(path) from error
    if not _has_keys(content, keys):
        raise damaged(path)
    return content


def write_jsonl(path: Path, rows: Iterable[Any]) -> int:
    """Returns the number of rows written."""
    count = 0
    encode = json.JSONEncoder(ensure_ascii=False).encode
    with atomic(path) as scratch, scratch.open("w", encoding="utf-8") as file:
        for row in rows:
            file.write(encode(row) + "\n")
            count += 1
    return count


def read_jsonl(path: Path, *, keys: Sequence[str] = ()) -> Iterator[Any]:
    """`keys` are those that each row must have."""
    with path.open("rb") as file:
        for number, line in enumerate(file, start=1):
            if line.isspace():
                continue
            try:
                row = json.loads(line)
            except ValueError as error:
                raise damaged(f"Line {number} of {path}") from error
            if keys and not _has_keys(row, keys):
                raise damaged(f"Line {number} of {path}")
            yield row


def count_rows(path: Path) -> int:
    with path.open("rb") as file:
        return sum(not line.isspace() for line in file)


def _has_keys(content: Any, keys: Sequence[str]) -> bool:
    return all(isinstance(content, dict) and key in content for key in keys)


def digest(value: Any) -> str:
    """The SHA-256 of a value as JSON."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def path_digest(path: Path, *, nested: bool = True) -> str:
    """The digest of a file or a folder. It is of content alone, so that a folder can be moved or copied."""
    if path.is_file():
        return file_digest(path)
    entries = (entry for entry in path.iterdir() if not entry.name.startswith(".") and entry.name != "README.md")
    return digest({entry.name: path_digest(entry) for entry in entries if nested or entry.is_file()})


def file_digest(path: Path) -> str:
    """The SHA-256 of a whole file. It is read again only when the file system says that it has changed."""
    stat = path.stat()
    return _file_digest(path.resolve(), stat.st_size, (stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino))


@functools.cache
def _file_digest(path: Path, size: int, version: tuple[int, ...]) -> str:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "honesty-train" / "digests"
    remembered = cache / digest([path, size, version])
    with suppress(OSError):
        return remembered.read_text(encoding="utf-8")
    with path.open("rb") as file:
        found = hashlib.file_digest(file, "sha256").hexdigest()
    if size > LARGE_FILE:
        with suppress(OSError):  # a compute node's home may be read-only
            write_text(remembered, found)
    return found


def sync_folder(folder: Path) -> None:
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.fsync(file.fileno())


def scratch_folder(folder: Path) -> Path:
    """Where `folder` is written before `publish_folder`; every rank gets the same answer."""
    return folder.with_name(f".{folder.name}.part")


def publish_folder(folder: Path) -> None:
    sync_folder(scratch_folder(folder))
    shutil.rmtree(folder, ignore_errors=True)
    scratch_folder(folder).replace(folder)


@contextmanager
def atomic_folder(folder: Path) -> Iterator[Path]:
    scratch = scratch_folder(folder)
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(parents=True)
    try:
        yield scratch
        publish_folder(folder)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
