"""The rows that a source's name stands for: those of a file, a folder or a Hub data set."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path
from typing import Any

from data_builders.errors import InputError, did_you_mean
from data_builders.tables.json_files import json_rows
from data_builders.tables.limits import ALLOWED_TEXT, CELL, Expansion
from data_builders.tables.rows import Rows, TableOptions
from data_builders.tables.text_files import delimited_rows
from data_builders.tables.workbooks import SHEETS, workbook_rows

BATCH = 1000
NOT_DATA = {"dataset_info.json", "dataset_infos.json"}
_SPLIT_NAME = re.compile(r"(?<![a-z])(train|test|validation|valid|val|dev|calibration)(?:ing)?(?![a-z])")


def arrow_rows(path: Path, options: TableOptions) -> Rows:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.memory_map(str(path)) as file:
            magic = file.read(6)
            file.seek(0)
            if magic.startswith(b"PAR1"):
                table = pyarrow.parquet.ParquetFile(file)
                groups = map(table.metadata.row_group, range(table.num_row_groups))
                Expansion(path).add(sum(group.total_byte_size + CELL * group.num_rows for group in groups))
                batches = table.iter_batches(16)  # few, since one long text may be stored once for many rows
            elif magic == b"ARROW1":
                reader = pyarrow.ipc.open_file(file)
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                batches = pyarrow.ipc.open_stream(file)
            yield from _batch_rows(_within_limits(batches, path), str(path))
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(
            f"{path} is not a whole Parquet or Arrow file ({error}). Download or save it again."
        ) from error


def _within_limits(batches: Iterable[Any], path: Path) -> Iterator[Any]:
    expansion = Expansion(path, ALLOWED_TEXT)
    for batch in batches:
        expansion.add(batch.nbytes + CELL * batch.num_rows)
        yield batch


def hub_rows(name: str, options: TableOptions) -> Rows:
    """`datasets` reads data files only: since version 4 it refuses to run a repository's script."""
    import datasets

    try:
        if options.split.wanted:
            split, options.split.found = options.split.wanted, True
            table = datasets.load_dataset(name, options.config, split=split, revision=options.revision)
        else:
            splits = datasets.load_dataset(name, options.config, revision=options.revision)
            split = options.split.among(map(str, splits), name)
            table = splits[split]
    except InputError:
        raise
    except Exception as error:  # the Hub client, the network and each file format have errors of their own
        raise InputError(
            f"There is no file `{name}`, and it cannot be loaded from the Hugging Face Hub: {str(error)[:600]}\n"
            "Check the path, or the id with its `config`, `split` and `revision`. A gated set needs `hf auth login`."
        ) from error
    yield from _batch_rows(table.with_format("arrow").iter(BATCH), f"{name} ({split})")


def _batch_rows(batches: Iterable[Any], name: str) -> Rows:
    numbers = count(1)
    for batch in batches:
        for start in range(0, batch.num_rows, BATCH):
            for row in batch.slice(start, BATCH).to_pylist():
                yield f"{name}, row {next(numbers)}", row


READERS = {
    **dict.fromkeys((".csv", ".tsv", ".tab", ".txt"), delimited_rows),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), json_rows),
    **dict.fromkeys(SHEETS, workbook_rows),
    **dict.fromkeys((".parquet", ".arrow", ".feather"), arrow_rows),
}


def source_rows(source: str, options: TableOptions, other_sources: Iterable[str] = ()) -> Rows:
    """`other_sources` are further names to suggest where `source` is not found."""
    path = Path(os.path.expanduser(source))
    return options.split.rows_of(_all_rows(source, path, options, other_sources), path)


def _all_rows(source: str, path: Path, options: TableOptions, other_sources: Iterable[str]) -> Rows:
    try:
        if path.is_dir():
            for file in _folder_files(path, options):
                yield from _file_rows(file, options)
        elif path.exists():
            yield from _file_rows(path, options)
        elif re.fullmatch(r"\w[\w.-]*/[\w.-]+", source) and format_suffix(path) not in READERS:
            yield from hub_rows(source, options)
        else:
            raise _not_found(source, path, other_sources)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or source}: {error.strerror or error}.") from error


def visible_files(folder: Path) -> Iterator[Path]:
    for file in sorted(folder.rglob("*")):
        hidden = any(part.startswith((".", "~$", "__MACOSX")) for part in file.relative_to(folder).parts)
        if not hidden and file.name.lower() not in ("thumbs.db", "desktop.ini") and file.is_file():
            yield file


def format_suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _file_rows(path: Path, options: TableOptions) -> Rows:
    reader = READERS.get(format_suffix(path) if path.is_file() else ".jsonl")  # a pipe has no telling name
    if reader is None:
        raise InputError(f"{path}: the name does not end in a format that can be read. Use {', '.join(READERS)}.")
    if path.suffix.lower() == ".gz" and reader not in (delimited_rows, json_rows):
        raise InputError(f"{path}: only text formats are read through gzip. Unpack it first.")
    return reader(path, options)


def _folder_files(folder: Path, options: TableOptions) -> list[Path]:
    if (folder / "dataset_dict.json").is_file():
        splits = _saved_list(folder / "dataset_dict.json", "splits")
        folder /= options.split.among(splits, str(folder))
    if (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file():
        return [folder / name for name in _saved_list(folder / "state.json", "_data_files")]
    if options.config and (folder / options.config).is_dir():
        folder /= options.config
    by_split: dict[str, list[Path]] = {}
    for file in visible_files(folder):
        if format_suffix(file) in READERS.keys() - {".txt"} and file.name not in NOT_DATA:
            match = _SPLIT_NAME.search(str(file.relative_to(folder)).lower())
            by_split.setdefault(match[1] if match else "other", []).append(file)
    if not by_split:
        raise InputError(f"The folder {folder} holds no CSV, JSON, workbook, Parquet or Arrow file.")
    if list(by_split) == ["other"]:
        return by_split["other"]
    # Files that name no split are never passed over unless the user asks for one.
    return by_split[options.split.among(by_split, str(folder), has_default="other" not in by_split)]


def _saved_list(path: Path, key: str) -> list[str]:
    """The splits or the files that `save_to_disk` recorded."""
    try:
        return [item["filename"] if isinstance(item, dict) else item for item in json.loads(path.read_bytes())[key]]
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path} is damaged. Save the data set again with `save_to_disk`.") from None


def _not_found(source: str, path: Path, other_sources: Iterable[str]) -> InputError:
    nearby = [str(file) for file in path.parent.glob("*") if format_suffix(file) in READERS]
    hint = did_you_mean(source, [*nearby, *other_sources])
    return InputError(
        f"There is no file or folder `{source}` (looking from {Path.cwd()}). {hint} A Hub id is written owner/name."
    )
