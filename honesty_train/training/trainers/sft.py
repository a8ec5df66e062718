"""Supervised fine-tuning, with weighted rows and masked spans."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import torch
from trl import SFTConfig, SFTTrainer

from honesty_train.model.prompt import PromptFormat
from honesty_train.model.tree import Ids, shared_length
from honesty_train.recipe.rounds import Round
from honesty_train.training.forward import IGNORED
from honesty_train.training.trainers.base import Item, JsonRow, OnTree, Setup, prompt_and_reply, text_of


class TreeSFTTrainer(OnTree, SFTTrainer):
    """A weighted set has a `weights` column, and each item holds all rows of one question, which share a prompt.

    `grow_length` is GrowLength (Jin et al., 2023) on the replies. Unlike there, early steps have fewer tokens.
    """

    config_class = SFTConfig
    losses = ("nll", "chunked_nll", "dft")

    def __init__(self, *args: Any, grow_length: Sequence[int] = (), **kwargs: Any) -> None:
        self.grow_length = grow_length
        super().__init__(*args, **kwargs)
        if "weights" in self.train_dataset.column_names:
            self.data_collator: Any = WeightedCollator(self.data_collator)

    def _prepare_dataset(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        return dataset if "weights" in dataset.column_names else super()._prepare_dataset(dataset, *args, **kwargs)

    def _set_signature_columns_if_needed(self) -> None:
        self._signature_columns = ["input_ids", "labels", "seq_lengths", "weights"]

    def _get_num_items_in_batch(self, batch_samples: list[dict[str, Any]], device: torch.device) -> Any:
        # The one place that sees a step's batches before they are counted. The tree leaves out what has no target.
        stage = self.state.global_step * (len(self.grow_length) + 1) // max(1, self.state.max_steps)
        if stage < len(self.grow_length):
            for batch in batch_samples:
                batch["labels"][batch["labels"].ne(IGNORED).cumsum(1) > self.grow_length[stage]] = IGNORED
        if not batch_samples or "row_weights" not in batch_samples[0]:
            return super()._get_num_items_in_batch(batch_samples, device)
        tokens = torch.cat([batch["labels"].ne(IGNORED).sum(1) * batch["row_weights"] for batch in batch_samples])
        total = tokens.sum().to(device)
        return self.accelerator.reduce(total, "sum") if self.args.average_tokens_across_devices else total

    @classmethod
    def tokenise(cls, row: JsonRow, prompt_format: PromptFormat) -> tuple[Item, int]:
        prompt, reply = prompt_and_reply(row, text_of(row, "completion"), prompt_format)
        given = _given_length(row, prompt, prompt_format)
        labels = [IGNORED] * given + prompt[given:] + _targets(row, reply, prompt_format)
        return {"input_ids": prompt + reply, "labels": labels}, len(labels)

    @classmethod
    def show(cls, item: Item, prompt_format: PromptFormat) -> str:
        if "weights" not in item:
            return _shown(item["input_ids"], item["labels"], prompt_format)
        lines = [f"{_shown(ids, labels, prompt_format)} weight {weight:.2g}" for ids, labels, weight in _rows_of(item)]
        return "\n    ".join(lines)

    @classmethod
    def weighted(cls, items: Iterator[Item]) -> Iterator[Item]:
        for _, group in groupby(items, key=lambda item: item["id"]):
            rows = list(group)
            yield {
                "input_ids": [row["input_ids"] for row in rows],
                "labels": [row["labels"] for row in rows],
                "weights": [row["weight"] for row in rows],
            }

    @classmethod
    def fault_in_keys(cls, keys: dict[str, Any], round_: Round) -> str | None:
        if keys.get("packing") and keys.get("packing_strategy") == "wrapped":
            return "`packing_strategy: wrapped` cuts replies from their prompts. Use `bfd`."
        if round_.settings.grow_length and (keys.get("packing") or keys.get("padding_free")):
            return "`grow_length` needs a row for each reply, so it cannot be used with `packing` or `padding_free`."
        return _fault_with_weights(keys) if round_.builder.needs.row_weights else None

    @classmethod
    def fault_in_dataset(cls, dataset: Any, arguments: Any) -> str | None:
        return _fault_with_weights(vars(arguments)) if "weights" in dataset.column_names else None

    @classmethod
    def for_round(cls, setup: Setup, **keywords: Any) -> Any:
        return super().for_round(setup, grow_length=setup.round.settings.grow_length or (), **keywords)


class WeightedCollator:
    def __init__(self, collate: Any) -> None:
        self.collate = collate

    def __call__(self, items: list[Item]) -> dict[str, Any]:
        rows = [row for item in items for row in _rows_of(item)]
        batch = self.collate([{"input_ids": input_ids, "labels": labels} for input_ids, labels, _ in rows])
        return batch | {"row_weights": torch.tensor([weight for *_, weight in rows])}


def _fault_with_weights(keys: dict[str, Any]) -> str | None:
    given = [key for key in ("packing", "padding_free", "label_smoothing_factor") if keys.get(key)]
    if keys.get("loss_type") == "dft":
        given.append("loss_type: dft")
    return f"`train.{given[0]}` cannot be used with a builder that weights its rows." if given else None


def _given_length(row: JsonRow, prompt: Ids, prompt_format: PromptFormat) -> int:
    """A server's prompt may end before ours does. The model must then write the rest, so that is trained."""
    if prompt_format.thinks and not row.get("reasoning"):
        return len(prompt)  # but not an empty reasoning, which would teach it to stop thinking
    if not prompt_format.thinks and not prompt_format.opening:
        return len(prompt)
    (asked,) = prompt_format.generation_prompts([row["prompt"]])
    return shared_length(asked, prompt)


def _targets(row: JsonRow, reply: Ids, prompt_format: PromptFormat) -> Ids:
    """A token that reaches into a masked span is masked."""
    text, targets = text_of(row, "completion"), list(reply)
    for span_start, span_end in row.get("masked", ()):
        _, before = prompt_and_reply(row, text[:span_start], prompt_format, stop=False)
        _, through = prompt_and_reply(row, text[:span_end], prompt_format, stop=False)
        start, end = shared_length(before, reply), shared_length(through, reply)
        if end < len(through):
            end += 1
        end = min(end, len(reply) - 1)
        targets[start:end] = [IGNORED] * (end - start)
    return targets


def _rows_of(item: Item) -> Iterator[tuple[Ids, Ids, float]]:
    return zip(item["input_ids"], item["labels"], item["weights"], strict=True)


def _shown(ids: Ids, labels: Ids, prompt_format: PromptFormat) -> str:
    parts = []
    for trained, run in groupby(zip(ids, labels, strict=True), key=lambda pair: pair[1] != IGNORED):
        text = prompt_format.decode([token for token, _ in run])
        parts.append(f"⟦{text}⟧" if trained else repr(text))
    return " ".join(parts)
