"""What a source's name stands for: a file, a folder or a Hub id."""

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path

from data_builders.errors import InputError, did_you_mean
from data_builders.tables.arrow_files import arrow_rows, hub_rows
from data_builders.tables.delimited import delimited_rows
from data_builders.tables.headers import Rows
from data_builders.tables.json_files import json_rows
from data_builders.tables.options import TableOptions
from data_builders.tables.sheets.workbooks import SHEETS, workbook_rows

READERS = {
    **dict.fromkeys((".csv", ".tsv", ".tab", ".txt"), delimited_rows),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), json_rows),
    **dict.fromkeys(SHEETS, workbook_rows),
    **dict.fromkeys((".parquet", ".arrow", ".feather"), arrow_rows),
}
NOT_DATA = {"dataset_info.json", "dataset_infos.json"}
_SPLIT_NAME = re.compile(r"(?<![a-z])(train|test|validation|valid|val|dev|calibration)(?:ing)?(?![a-z])")


def source_rows(source: str, options: TableOptions, other_sources: Iterable[str] = ()) -> Rows:
    """`other_sources` are further names to suggest where `source` is not found."""
    path = Path(os.path.expanduser(source))
    rows = _all_rows(source, path, options, other_sources)
    return rows if options.legacy else options.split.rows_of(rows, path)


def _all_rows(source: str, path: Path, options: TableOptions, other_sources: Iterable[str]) -> Rows:
    try:
        if path.is_dir():
            for file in _folder_files(path, options):
                yield from _file_rows(file, options)
        elif path.exists():
            yield from _file_rows(path, options)
        elif re.fullmatch(r"\w[\w.-]*/[\w.-]+", source) and _suffix(path) not in READERS:
            yield from hub_rows(source, options)
        else:
            raise _not_found(source, path, other_sources)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or source}: {error.strerror or error}.") from error


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _file_rows(path: Path, options: TableOptions) -> Rows:
    reader = READERS.get(_suffix(path) if path.is_file() else ".jsonl")  # a pipe has no telling name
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
    for file in sorted(folder.rglob("*")):
        inside = file.relative_to(folder)
        hidden = any(part.startswith((".", "~$", "__MACOSX")) for part in inside.parts)
        if file.is_file() and _suffix(file) in READERS.keys() - {".txt"} and not hidden and file.name not in NOT_DATA:
            match = _SPLIT_NAME.search(str(inside).lower())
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
    nearby = [str(file) for file in path.parent.glob("*") if _suffix(file) in READERS]
    hint = did_you_mean(source, [*nearby, *other_sources])
    return InputError(
        f"There is no file or folder `{source}` (looking from {Path.cwd()}). {hint} A Hub id is written owner/name."
    )
