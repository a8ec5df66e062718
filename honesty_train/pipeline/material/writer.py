"""The model that writes questions for a run, and the files that keep them. The user may edit those."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from data_builders.errors import InputError
from data_builders.files import read_jsonl, write_jsonl
from data_builders.records import Question, Samples
from honesty_train import runtime
from honesty_train.model.store import ModelStore
from honesty_train.progress import Progress
from honesty_train.recipe.schema import BASE, Recipe, SampleSettings

T = TypeVar("T")


@dataclass(frozen=True)
class WrittenFile:
    """A line for each question that texts were written for. Lines by another author stay, and are not used."""

    path: Path
    column: str
    author: list[Any]  # the model and the settings

    def texts(self) -> dict[str, list[str]]:
        """By question id."""
        return {row["id"]: row[self.column] for row in self.own_rows()}

    def own_rows(self) -> list[dict[str, Any]]:
        return [row for row in self._rows() if row["by"] == self.author]

    def lacking(self, questions: Sequence[Question]) -> list[Question]:
        stored = self.texts()
        return [question for question in questions if question.id not in stored]

    def add(self, written: Sequence[tuple[Question, Sequence[str]]]) -> None:
        new = [
            {"id": question.id, "question": question.question, self.column: texts, "by": self.author}
            for question, texts in written
        ]
        write_jsonl(self.path, [*self._rows(), *new])

    def _rows(self) -> list[dict[str, Any]]:
        rows = list(read_jsonl(self.path, keys=["id", self.column, "by"])) if self.path.exists() else []
        for row in rows:
            if not isinstance(row[self.column], list) or not all(isinstance(text, str) for text in row[self.column]):
                raise InputError(f"{self.path}: the `{self.column}` of question {row['id']} must be a list of texts.")
        return rows


def writer_name(recipe: Recipe) -> str:
    return _chosen(recipe) or recipe.model.model_name_or_path


def _chosen(recipe: Recipe) -> str | None:
    return (recipe.teach.rewriter if recipe.teach else None) or recipe.writer


def write_lines(
    models: ModelStore,
    examples: Sequence[tuple[str, str]],
    requests: Sequence[str],
    keys: Sequence[str],
    *,
    draws: int,
    tokens: int,
) -> list[Samples]:
    """The writer's one-line replies. `examples` are requests with their replies, and `keys` decide the draws."""
    name = _chosen(models.recipe)
    if name and models.folder(name):
        raise InputError(
            "`writer` and `teach.rewriter` must be a folder or a Hub id: the questions are written before any round."
        )
    model = models.open(name, "rewriter") if name else models.open(BASE, "rewriter", models.recipe.server)
    shown = []
    for request, reply in examples:
        shown += [{"role": "user", "content": request}, {"role": "assistant", "content": reply}]
    prompts = model.format.prompts([[*shown, {"role": "user", "content": request}] for request in requests])
    return model.generate(
        prompts, keys, SampleSettings(n=draws, temperature=0.8, max_new_tokens=tokens, stop=["\n"]), 0
    )


def in_batches(items: Sequence[T], recipe: Recipe, task: str) -> Iterator[Sequence[T]]:
    """The caller saves each batch, so a stopped run loses at most one."""
    size = recipe.sample.shard_size
    with Progress(task, len(items)) as progress:
        for start in range(0, len(items), size):
            runtime.raise_if_stopped()
            yield items[start : start + size]
            progress.advance(len(items[start : start + size]))
