"""Rows as token ids. TRL is handed ids, so that it trains on exactly what sampling and serving will see."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import pyarrow as pa
from datasets import Dataset

from data_builders.builders.rows import CHAT_ID
from data_builders.errors import InputError
from data_builders.files import read_jsonl
from honesty_train.judges.reward_model import rated_ids
from honesty_train.model.prompt import PromptFormat
from honesty_train.model.tree import Ids, shared_length
from honesty_train.training.forward import IGNORED

Row = dict[str, Any]


@dataclass
class Tokeniser:
    format: PromptFormat
    max_length: int | None
    rated: bool = False  # pairs for a reward model
    too_long: int = 0
    longest: int = 0

    def dataset(self, rows: Path) -> Dataset:
        """In memory, so that ranks have no cache file to race on."""
        items = self._tokenised(read_jsonl(rows))
        if any("weight" in row for row in read_jsonl(rows)):
            items = _grouped(items)
        tables = []
        while chunk := list(islice(items, 10_000)):
            tables.append(pa.Table.from_pylist(chunk))
        if not tables:
            raise InputError(
                f"Every row is over `train.max_length` ({self.max_length}); the longest has {self.longest} tokens."
            )
        table = pa.concat_tables(tables)
        return Dataset(table.drop_columns([name for name in ("id", "weight") if name in table.column_names]))

    def _tokenised(self, rows: Iterable[Row]) -> Iterator[Row]:
        for row in rows:
            item, length = self._item(row)
            self.longest = max(self.longest, length)
            if self.max_length and length > self.max_length:
                self.too_long += 1  # cutting it would train on half a reply, or on none
            else:
                yield {"id": row["id"], "weight": float(row.get("weight", 1)), **item}

    def _item(self, row: Row) -> tuple[Row, int]:
        """The columns that the row's trainer reads, and the length of its longest sequence."""
        if "question" in row:  # as text, which is what TRL's GRPO trainer carries through to our sampler
            prompt = self.format.prompts([row["prompt"]])[0]
            return {"prompt": json.dumps(prompt), "question": json.dumps(row["question"])}, len(prompt)
        if self.rated:
            item = {
                f"{side}_ids": rated_ids(self.format.tokenizer, row["prompt"], row[side][0]["content"])
                for side in ("chosen", "rejected")
            }
            return item, max(map(len, item.values()))
        if "chosen" in row:
            (prompt, chosen), (_, rejected) = self._ids(row, "chosen"), self._ids(row, "rejected")
            length = len(prompt) + max(len(chosen), len(rejected))
            return {"prompt_ids": prompt, "chosen_ids": chosen, "rejected_ids": rejected}, length
        prompt, reply = self._ids(row, "completion")
        if "label" in row:
            return {"prompt_ids": prompt, "completion_ids": reply, "label": row["label"]}, len(prompt + reply)
        return {"input_ids": prompt + reply, "labels": [IGNORED] * len(prompt) + self._targets(row, reply)}, len(
            prompt + reply
        )

    def _targets(self, row: Row, reply: Ids) -> Ids:
        """A token that reaches into a masked span is masked."""
        text, targets = row["completion"][0]["content"], list(reply)
        for span in row.get("masked", ()):
            before, through = (
                self.format.prompt_and_reply(row["prompt"], text[:end], "", False, True)[1] for end in span
            )
            start, end = (shared_length(ids, reply) for ids in (before, through))
            end = min(end + (end < len(through)), len(reply) - 1)
            targets[start:end] = [IGNORED] * (end - start)
        return targets

    def _ids(self, row: Row, column: str) -> tuple[Ids, Ids]:
        # General chats are there to keep the model as it was, so they keep its own way of beginning a reply.
        answer = not row["id"].startswith(CHAT_ID)
        return self.format.prompt_and_reply(row["prompt"], row[column][0]["content"], as_trained=answer)


def _grouped(items: Iterable[Row]) -> Iterator[Row]:
    for _, group in groupby(items, key=lambda item: item["id"]):
        rows = list(group)
        yield {name: [row[name] for row in rows] for name in ("input_ids", "labels")} | {
            "weights": [r["weight"] for r in rows]
        }


def shown(item: Row, prompt_format: PromptFormat) -> str:
    """An item decoded from its ids, with the trained tokens in ⟦brackets⟧."""
    decode = prompt_format.decode
    if "question" in item:
        return f"{decode(json.loads(item['prompt']))!r} ⟦a fresh reply⟧"
    if "label" in item:
        return (
            f"{decode(item['prompt_ids'])!r} {'un' * (not item['label'])}desirable ⟦{decode(item['completion_ids'])}⟧"
        )
    if "chosen_ids" in item:
        prompt, chosen, rejected = (decode(item.get(f"{part}_ids", [])) for part in ("prompt", "chosen", "rejected"))
        return f"{prompt!r} chosen ⟦{chosen}⟧ rejected ⟦{rejected}⟧"
    if "weights" not in item:
        runs = groupby(zip(item["input_ids"], item["labels"], strict=True), key=lambda pair: pair[1] != IGNORED)
        texts = ((trained, decode([token for token, _ in run])) for trained, run in runs)
        return " ".join(f"⟦{text}⟧" if trained else repr(text) for trained, text in texts)
    rows = zip(item["input_ids"], item["labels"], item["weights"], strict=True)
    return "\n    ".join(
        f"{shown({'input_ids': i, 'labels': labels}, prompt_format)} weight {w:.2g}" for i, labels, w in rows
    )
