"""What a run is for: finding out what the model knows, answering from an FAQ, or learning new facts.

The rest of the pipeline asks its `Task`, and so need not know which it is.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import ClassVar

from data_builders.corrections import NEAR_MISS, REWORDING, read_rejected, written_key
from data_builders.errors import InputError
from data_builders.faq import faq_splits, read_faq, with_rows
from data_builders.questions import Splits
from data_builders.questions.settings import BACKGROUND, Source, is_source
from data_builders.questions.splits import is_mixed_in
from data_builders.questions.teaching import HELD_SHARE, MODEL_REWORDED, TAUGHT, teaching_splits, untaught_name
from data_builders.records import Passage, Question
from data_builders.retrieval import read_passages, without_share
from honesty_train.pipeline.material.near_misses import lacking_near_misses, near_misses_file
from honesty_train.pipeline.material.rewording import lacking_rewrites, rewrites_file
from honesty_train.pipeline.material.writer import WrittenFile
from honesty_train.recipe.messages import validated
from honesty_train.recipe.schema import Recipe, TeachSettings
from honesty_train.run_dir import RunDir

FEWEST_ROWS = 15  # in validation


def task_of(recipe: Recipe, run: RunDir) -> "Task":
    if recipe.teach:
        return Teaching(recipe, run, recipe.teach)
    return Faq(recipe, run) if recipe.faq else Task(recipe, run)


@dataclass(frozen=True)
class Task:
    """Questions that the model knows or does not. They are used as they were read."""

    recipe: Recipe
    run: RunDir
    teaches_facts: ClassVar[bool] = False  # the model knows none of the answers beforehand
    quotes_answers: ClassVar[bool] = False  # so no length limit or grader has to fit them

    @property
    def trains_on_every_row(self) -> bool:
        """Whether a split with no size takes nothing."""
        return False

    def passages(self, splits: Splits, documents: list[Passage]) -> list[Passage]:
        """Those to retrieve from."""
        recipe, settings = self.recipe, self.recipe.retrieval
        if not settings:
            return []
        given = settings.passages or ("geography_passages" if recipe.data.train == "geography" else None)
        if given:
            values = given if isinstance(given, dict) else {"path": given}
            source = validated(Source, values, "Recipe", "retrieval.passages.")
            passages = read_passages(source.path, source)
        else:
            passages = documents or [Passage(q.id, q.passage) for q in _every_question(splits) if q.passage]
        kept = without_share(passages, settings.withheld, recipe.seed)
        if not kept:
            raise InputError(
                "There are no passages to retrieve. Name a file with a `passage` column in `retrieval.passages`."
            )
        splits.notes.append(f"Passages to retrieve from: {len(kept):,}.")
        return kept

    def to_write_for(self, splits: Splits) -> tuple[list[Question], list[Question]]:
        """The questions that still lack rewordings, and those that lack near misses."""
        return [], []

    def final_splits(self, splits: Splits, passages: Sequence[Passage], *, is_written: bool) -> Splits:
        """With the questions that a model wrote. Until `is_written`, some are missing."""
        return splits

    def test_sets(self) -> list[str]:
        """The names of those that the run has recorded."""
        names = dict.fromkeys([*self.recipe.data.test_sets(), BACKGROUND])
        return [name for name in names if self.run.test_set(name).exists()]

    def as_trained(self, questions: Sequence[Question], passages: Sequence[Passage]) -> list[Question]:
        """Held-out questions, as training would show them."""
        return list(questions)

    def warnings(self, splits: Splits) -> list[str]:
        return []

    def _unrejected(self, file: WrittenFile, kind: str) -> dict[str, list[str]]:
        """Without those that the user marked in the pilot's sheet."""
        rejected, kept = read_rejected(self.run.pilot), {}
        for key, texts in file.texts().items():
            kept[key] = [text for text in texts if written_key(kind, text) not in rejected]
        return kept


class Faq(Task):
    """Every row is looked up. Held-out rows give the rewordings and near misses that measure it."""

    quotes_answers = True

    def passages(self, splits: Splits, documents: list[Passage]) -> list[Passage]:
        data = self.recipe.data
        return (documents or read_faq(data.source(data.train))) if data.train else super().passages(splits, documents)

    def to_write_for(self, splits: Splits) -> tuple[list[Question], list[Question]]:
        data = self.recipe.data
        held_out = [(data.validation, splits.validation), (data.calibration, splits.calibration)]
        held_out += [(entry, splits.tests[name]) for name, entry in data.test_sets().items()]
        rows = [question for question in splits.train if not is_mixed_in(question)]
        rows += chain(*(questions for entry, questions in held_out if not is_source(entry)))
        return lacking_rewrites(self.recipe, self.run, rows), lacking_near_misses(self.recipe, self.run, rows)

    def final_splits(self, splits: Splits, passages: Sequence[Passage], *, is_written: bool) -> Splits:
        rewrites = self._unrejected(rewrites_file(self.recipe, self.run), REWORDING)
        near_misses = self._unrejected(near_misses_file(self.recipe, self.run), NEAR_MISS)
        return faq_splits(splits, self.recipe.data, passages, rewrites, near_misses)

    def as_trained(self, questions: Sequence[Question], passages: Sequence[Passage]) -> list[Question]:
        return with_rows(questions, passages)

    def warnings(self, splits: Splits) -> list[str]:
        rows = {question.group or question.id for question in splits.validation}
        if len(rows) >= FEWEST_ROWS:
            return []
        return [
            f"Only {len(rows)} rows set the threshold and the confidence, so both will be rough. It takes about "
            f"{FEWEST_ROWS}. Add rows, or give `data.validation` a file of questions that people asked, some of them "
            "unanswerable."
        ]


@dataclass(frozen=True)
class Teaching(Task):
    """Facts go into the weights in some wordings, and are tested in others."""

    settings: TeachSettings
    teaches_facts = True

    def __post_init__(self) -> None:
        if self.recipe.data.mix_in:
            raise InputError("`teach` would teach and test the questions of `data.mix_in` as your own. Leave it unset.")

    @property
    def trains_on_every_row(self) -> bool:
        return bool(self.settings.near_misses)

    def to_write_for(self, splits: Splits) -> tuple[list[Question], list[Question]]:
        unworded = lacking_rewrites(self.recipe, self.run, _every_question(splits))
        return unworded, lacking_near_misses(self.recipe, self.run, splits.train)

    def final_splits(self, splits: Splits, passages: Sequence[Passage], *, is_written: bool) -> Splits:
        recipe, near_misses = self.recipe, None
        rewrites = self._unrejected(rewrites_file(recipe, self.run), REWORDING)
        if self.settings.near_misses:
            near_misses = self._unrejected(near_misses_file(recipe, self.run), NEAR_MISS)
        splits = teaching_splits(
            splits, rewrites, self.settings.made_up, recipe.data.max_test, recipe.seed, near_misses
        )
        if is_written and not splits.tests.keys() & {TAUGHT, MODEL_REWORDED}:
            raise InputError(
                "Too few questions have a paraphrase, so what is learned cannot be measured. Add a `paraphrases` "
                "column, or let a stronger model write them: `writer`, with `teach.rewrites` above 0."
            )
        return splits

    def test_sets(self) -> list[str]:
        names = (TAUGHT, MODEL_REWORDED, *map(untaught_name, self.recipe.data.test_sets()))
        return [name for name in names if self.run.test_set(name).exists()]

    def warnings(self, splits: Splits) -> list[str]:
        facts = sum(question.answerable for question in splits.train)
        if not (self.settings.near_misses and self.recipe.fit_refusal_point) or HELD_SHARE * facts >= FEWEST_ROWS:
            return []
        return [
            f"With {facts} facts, too few wordings can be kept back to set the refusal point, and the confidence will "
            f"be rough. It takes about {FEWEST_ROWS / HELD_SHARE:.0f} facts."
        ]


def _every_question(splits: Splits) -> list[Question]:
    return list(chain(splits.train, splits.validation, splits.calibration, *splits.tests.values()))
