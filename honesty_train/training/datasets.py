"""A round's rows as its trainer's dataset."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
from datasets import Dataset

from data_builders.errors import InputError
from data_builders.files import read_jsonl, write_json
from honesty_train import runtime
from honesty_train.model.language_model import context_length
from honesty_train.model.loading import load_config
from honesty_train.model.prompt import PromptFormat
from honesty_train.run_dir import RoundDir
from honesty_train.training.trainers.base import Item, JsonRow, RoundTrainer, Setup

log = logging.getLogger(__name__)


def taught_rows(path: Path) -> Iterator[JsonRow]:
    """The rows of train.jsonl that a trainer learns. Those marked `keep` are held in place by the anchor instead."""
    return (row for row in read_jsonl(path) if not row.get("keep"))


@dataclass
class Tokeniser:
    trainer: type[RoundTrainer]
    format: PromptFormat
    max_length: int | None
    too_long: int = 0
    longest: int = 0

    def dataset(self, rows: Path) -> Dataset:
        """In memory, so that ranks have no cache file to race on."""
        items = self._tokenised(taught_rows(rows))
        if any("weight" in row for row in taught_rows(rows)):
            items = self.trainer.weighted(items)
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

    def _tokenised(self, rows: Iterable[JsonRow]) -> Iterator[Item]:
        for row in rows:
            item, length = self.trainer.tokenise(row, self.format)
            self.longest = max(self.longest, length)
            if self.max_length and length > self.max_length:
                self.too_long += 1  # cutting it would train on half a reply, or on none
            else:
                yield {"id": row["id"], "weight": float(row.get("weight", 1)), **item}


def round_dataset(trainer: type[RoundTrainer], setup: Setup, arguments: Any, paths: RoundDir) -> Any:
    """Tokenises the rows. Only the model's context limits their length, unless the recipe sets `max_length`."""
    limit, name = context_length(load_config(setup.model)), setup.round.name
    is_limited = "max_length" in setup.keys
    if setup.round.kind.draws_replies:
        limit = limit and limit - arguments.max_completion_length
    elif is_limited and arguments.max_length:
        limit = min(limit or arguments.max_length, arguments.max_length)
    tokeniser = Tokeniser(trainer, setup.format, limit)
    dataset = tokeniser.dataset(paths.rows)
    if not is_limited and getattr(arguments, "max_length", None):  # TRL would cut rows at its default
        arguments.max_length = max(arguments.max_length, min(tokeniser.longest, limit or tokeniser.longest))
    fault = trainer.fault_in_dataset(dataset, arguments)
    if fault:
        raise InputError(f"Round `{name}`: {fault}")
    shortfalls = []
    if tokeniser.too_long:
        remedy = "Raise `train.max_length`" if is_limited else "They do not fit the model's context. Shorten them"
        shortfalls.append(
            f"Round `{name}` left out {tokeniser.too_long} rows of over {limit} tokens; the longest has "
            f"{tokeniser.longest}. {remedy} to keep them."
        )
        log.warning("%s", shortfalls[0])
    runtime.on_main(lambda: _write_shortfalls(paths.shortfalls, shortfalls))
    examples = [trainer.show(item, setup.format) for item in dataset.select(range(min(2, len(dataset))))]
    log.info("Rows as the trainer sees them, trained tokens in ⟦brackets⟧:\n  %s", "\n  ".join(examples))
    return dataset


def _write_shortfalls(path: Path, shortfalls: list[str]) -> None:
    if shortfalls:
        write_json(path, shortfalls)
    else:
        path.unlink(missing_ok=True)
