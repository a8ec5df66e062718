"""Parquet, Arrow and Hub data sets."""

from collections.abc import Iterable
from itertools import count
from pathlib import Path
from typing import Any

from data_builders.errors import InputError
from data_builders.tables.headers import Rows
from data_builders.tables.options import TableOptions

BATCH = 1000


def arrow_rows(path: Path, options: TableOptions) -> Rows:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.memory_map(str(path)) as file:
            magic = file.read(6)
            file.seek(0)
            if magic.startswith(b"PAR1"):
                batches = pyarrow.parquet.ParquetFile(file).iter_batches(BATCH)
            elif magic == b"ARROW1":
                reader = pyarrow.ipc.open_file(file)
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                batches = pyarrow.ipc.open_stream(file)
            yield from _rows(batches, str(path))
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(
            f"{path} is not a whole Parquet or Arrow file ({error}). Download or save it again."
        ) from error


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
    yield from _rows(table.with_format("arrow").iter(BATCH), f"{name} ({split})")


def _rows(batches: Iterable[Any], name: str) -> Rows:
    numbers = count(1)
    for batch in batches:
        for start in range(0, batch.num_rows, BATCH):
            for row in batch.slice(start, BATCH).to_pylist():
                yield f"{name}, row {next(numbers)}", row
