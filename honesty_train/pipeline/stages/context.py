"""What a stage is handed."""

from collections.abc import Sequence
from dataclasses import dataclass

from data_builders.sampling import Shard, ShardWork
from honesty_train.answering import Helpers
from honesty_train.model.store import ModelStore
from honesty_train.pipeline.engine.stage import Sharded
from honesty_train.pipeline.stages.splits import Material
from honesty_train.recipe.rounds import Round
from honesty_train.recipe.schema import Recipe
from honesty_train.run_dir import RunDir


@dataclass(frozen=True)
class Context:
    recipe: Recipe  # resolved: the base model's revision is its commit, and every length limit is a number
    rounds: list[Round]
    run: RunDir
    material: Material
    models: ModelStore
    helpers: Helpers
    unhashed: dict[str, str]  # judges' folders that an older run's fingerprints know by name alone, with their digests

    def asking(self, shards: Sequence[Shard], work: ShardWork) -> Sharded:
        """Work that asks one of the run's models."""
        return Sharded(shards, work, worker=self.models.worker, around=self.models.journal.beside)

    def free_memory(self) -> None:
        """Each model is loaded again when it is next needed."""
        self.helpers.close()
        self.models.close()
