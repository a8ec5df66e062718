"""A stage: what it depends on, what it writes, and the work."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from data_builders.sampling import Shard, ShardWork


@dataclass(frozen=True)
class Sharded:
    """Work that ranks and array tasks divide between them."""

    shards: Sequence[Shard]
    work: ShardWork


@dataclass(eq=False)
class Stage:
    name: str
    command: str  # the subcommand that runs it alone
    keys: Any  # every setting that its result depends on; never a path or a round's name
    needs: Sequence["Stage"]
    outputs: Sequence[Path]  # what later stages read
    work: Callable[[], None] | Sharded
    extras: Sequence[Path] = field(default=())  # its other files, which move with it
    on_all_ranks: bool = False
    round: str | None = None

    @property
    def paths(self) -> list[Path]:
        return [*self.outputs, *self.extras]
