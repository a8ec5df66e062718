"""A round's rows as its trainer's dataset."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import pyarrow as pa
from datasets import Dataset

from data_builders.errors import InputError
from data_builders.files import read_jsonl
from honesty_train.model.prompt import PromptFormat
from honesty_train.training.kinds.kind import Item, Kind, Row


def taught_rows(path: Path) -> Iterator[Row]:
    """The rows of train.jsonl that a trainer learns. Those marked `keep` are held in place by the anchor instead."""
    return (row for row in read_jsonl(path) if not row.get("keep"))


@dataclass
class Tokeniser:
    kind: Kind
    format: PromptFormat
    max_length: int | None
    too_long: int = 0
    longest: int = 0

    def dataset(self, rows: Path) -> Dataset:
        """In memory, so that ranks have no cache file to race on."""
        items = self._tokenised(taught_rows(rows))
        if any("weight" in row for row in taught_rows(rows)):
            items = self.kind.weighted(items)
        tables = []
        while chunk := list(islice(items, 10_000)):
            tables.append(pa.Table.from_pylist(chunk))
        if not self.longest:
            raise InputError(
                "There is nothing to teach: the model answers every question rightly. Give it harder ones."
            )
        if not tables:
            raise InputError(
                f"Every row is over {self.max_length} tokens, the limit of `train.max_length` or the model's context; "
                f"the longest has {self.longest}."
            )
        table = pa.concat_tables(tables)
        return Dataset(table.drop_columns([name for name in ("id", "weight") if name in table.column_names]))

    def _tokenised(self, rows: Iterable[Row]) -> Iterator[Item]:
        for row in rows:
            item, length = self.kind.tokenise(row, self.format)
            self.longest = max(self.longest, length)
            if self.max_length and length > self.max_length:
                self.too_long += 1  # cutting it would train on half a reply, or on none
            else:
                yield {"id": row["id"], "weight": float(row.get("weight", 1)), **item}
