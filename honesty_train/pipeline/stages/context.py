"""What every stage of a run may draw on."""

import heapq
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from data_builders.corrections import CorrectedGrader, read_corrections
from data_builders.errors import InputError
from data_builders.plugins import Spec, source_of
from data_builders.records import Grader, Question, stable_hash
from honesty_train.answering import Helpers, find_way
from honesty_train.judges import check_grader, make_grader
from honesty_train.pipeline.stages.length_limits import fitting_limit
from honesty_train.pipeline.stages.models import Models
from honesty_train.pipeline.stages.splits import material_of
from honesty_train.recipe.rounds import in_hash_order, resolve_rounds
from honesty_train.recipe.schema import AUTO, Recipe, SampleSettings
from honesty_train.run_dir import RunDir


class Context:
    """Cheap checks come first, so that a misspelt name is reported before any file is read or anything fetched."""

    def __init__(self, recipe: Recipe) -> None:
        self.rounds = resolve_rounds(recipe)
        check_grader(recipe.grader)
        for spec in recipe.ways_of_answering:
            find_way(spec, recipe)
        self.run = _run_folder(Path(recipe.output_dir).expanduser())
        for path in recipe.reuse_runs:
            RunDir.open(path)
        if self.rounds and recipe.data.train is None:
            raise InputError("`data.train` is missing: the rounds need questions to train on.")
        self.recipe = recipe
        material = material_of(recipe, self.run)
        self.splits, self.passages, self.unworded = material.splits, material.passages, material.unworded
        self.train = in_hash_order(self.splits.train, recipe.seed)
        self.corrections = read_corrections(self.run.pilot)
        self.models = Models(recipe, self.run, self._examples())
        self._fit_limits()
        self.helpers = Helpers(self.models.recipe, self.run, self.passages, lambda: self.grader)

    @cached_property
    def grader(self) -> Grader:
        return CorrectedGrader(
            make_grader(self.recipe.grader, self.recipe.refusals, self.run.judge_cache), self.corrections
        )

    def free_memory(self) -> None:
        """Before training. The grader may hold a model too, and loads it again when it is next needed."""
        vars(self).pop("grader", None)
        self.close_models()

    def close_models(self) -> None:
        self.helpers.close()
        self.models.close()

    @property
    def grader_keys(self) -> Any:
        return [plugin_keys(self.recipe.grader), self.recipe.refusals, sorted(self.corrections.items())]

    def _fit_limits(self) -> None:
        """The run's recipe then holds the number, so that `ask` and a cluster's jobs need not work it out."""
        if AUTO not in (self.recipe.sample.max_new_tokens, *(round_.sample.max_new_tokens for round_ in self.rounds)):
            return
        limit = fitting_limit(self.models.recipe, self.train or self.splits.validation)

        def fitted(sample: SampleSettings) -> SampleSettings:
            return sample.model_copy(update={"max_new_tokens": sample.max_new_tokens or limit})

        self.recipe.sample = self.models.recipe.sample = fitted(self.recipe.sample)
        self.rounds = [replace(round_, sample=fitted(round_.sample)) for round_ in self.rounds]
        self.splits.notes.append(f"Replies may have up to {limit} tokens, going by the reference answers.")

    def _examples(self) -> Sequence[Question]:
        if not (wanted := self.recipe.prompt.examples):
            return ()
        answered = [q for q in self.splits.train or self.splits.validation if q.answers]
        if len(answered) <= wanted:
            raise InputError(
                f"`prompt.examples: {wanted}` needs more than {wanted} training questions with answers. Lower it."
            )
        # The same for every seed, so that runs which differ in it can share the base model's greedy replies.
        return heapq.nsmallest(wanted + 1, answered, key=lambda q: stable_hash("example", q.id))


def plugin_keys(spec: Spec) -> Any:
    return [{"name": spec} if isinstance(spec, str) else spec, source_of(spec)]


def _run_folder(root: Path) -> RunDir:
    run = RunDir(root)
    if run.manifest.exists():
        return RunDir.open(root)
    if root.is_file() or any(
        path.exists() for path in (run.model, run.questions, run.predictions, run.metrics, run.report)
    ):
        raise InputError(
            f"{root} holds files of yours that a run would move or overwrite. Choose another `output_dir`."
        )
    return run
