"""What a stage is handed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from data_builders.sampling import Shard, ShardWork
from honesty_train import runtime
from honesty_train.answering import Helpers
from honesty_train.model.store import ModelStore
from honesty_train.model.tree.repeats import repeated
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

        def one_of_many(shard: Shard) -> Sequence[dict[str, Any]]:
            with repeated(len(shards) / runtime.world_size()):
                return work(shard)

        return Sharded(shards, one_of_many, worker=self.models.worker, around=self.models.journal.beside)

    def free_memory(self) -> None:
        """Each model is loaded again when it is next needed."""
        self.helpers.close()
        self.models.close()
