"""What a stage is handed, and the stage that records its questions."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial

from data_builders.files import atomic_folder, digest, write_jsonl
from data_builders.sampling import Shard, ShardWork
from honesty_train.answering import Helpers
from honesty_train.model.store import ModelStore
from honesty_train.pipeline.engine.stage import Sharded, Stage, questions_digest
from honesty_train.pipeline.material import Material
from honesty_train.pipeline.versions import reading_code
from honesty_train.recipe.rounds import Round
from honesty_train.recipe.schema import Recipe, SampleSettings
from honesty_train.run_dir import RunDir

BATCH_OPERATIONS = 1e16  # under a minute of an H100, by estimate
MOST_SHARDS = 64  # each holds a lock, and so an open file
USUAL_PROMPT = 50  # tokens that it does not share with the others


@dataclass(frozen=True)
class Context:
    recipe: Recipe  # resolved: the base model's revision is its commit, and every length limit is a number
    rounds: list[Round]
    run: RunDir
    material: Material
    models: ModelStore
    helpers: Helpers

    @property
    def teachers(self) -> list[Round]:
        """The rounds that teach the words of a doubt. With none, the neurons write those themselves."""
        return [round_ for round_ in self.rounds if round_.can_teach_doubt]

    @property
    def gated_cases(self) -> int:
        """How many bundled cases the situations' neurons are fitted on. With none, training makes those decisions."""
        has_words = not self.teachers or any(round_.builder.needs.cases for round_ in self.teachers)
        return self.recipe.doubt.cases if self.recipe.doubt and has_words else 0

    def asking(self, shards: Sequence[Shard], work: ShardWork, sample: SampleSettings | None = None) -> Sharded:
        """Work that asks one of the run's models. With `sample`, it only draws such replies to a shard's questions,
        and so can take several shards as one."""
        at_once = partial(self._shards_at_once, sample)
        return Sharded(shards, work, worker=self.models.worker, around=self.models.journal.beside, at_once=at_once)

    def _shards_at_once(self, sample: SampleSettings | None) -> int:
        """One shard leaves most of a GPU idle. But a stop waits for the batch in hand, so its arithmetic is limited."""
        import torch

        from honesty_train.model.loading import parameter_count

        if sample is None or self.recipe.server or not torch.cuda.is_available():
            return 1
        reasoning = self.recipe.prompt.max_reasoning_tokens if self.recipe.prompt.thinks else 0
        tokens = USUAL_PROMPT + (sample.n + 1) * (sample.max_new_tokens + reasoning)
        operations = 2 * parameter_count(self.recipe.model) * tokens * sample.shard_size
        return max(1, min(MOST_SHARDS, int(BATCH_OPERATIONS / operations)))

    def free_memory(self) -> None:
        """Each model is loaded again when it is next needed."""
        self.helpers.close()
        self.models.close()


def questions_stage(context: Context) -> Stage:
    run, splits = context.run, context.material.splits
    files = {run.split(name): getattr(splits, name) for name in ("train", "validation", "calibration")}
    files |= {run.test_set(name): questions for name, questions in splits.tests.items()}
    relative = {path.relative_to(run.questions): questions for path, questions in files.items()}
    passages = [asdict(passage) for passage in context.material.passages]

    def write() -> None:
        with atomic_folder(run.questions) as folder:
            for path, questions in relative.items():
                write_jsonl(folder / path, (question.to_json() for question in questions))
            if passages:
                write_jsonl(folder / run.passages.name, passages)

    keys = {str(path): questions_digest(questions) for path, questions in relative.items()}
    if passages:
        keys["passages"] = digest(passages)
    rows = {path: len(questions) for path, questions in files.items()}
    return Stage(
        "questions",
        command="run",
        keys=keys,
        code=reading_code(),
        needs=[],
        outputs=[run.questions],
        work=write,
        rows=rows,
    )
