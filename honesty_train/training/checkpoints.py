"""Checkpoints that are known to be whole, and stopping at one."""

import shutil
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from data_builders.errors import InputError
from data_builders.files import read_json, sync_folder, write_json
from honesty_train import integrity, runtime
from honesty_train.training.sharding import launched_sharding

COMPLETE = "complete"


def resume_point(folder: Path) -> Path | None:
    """The newest complete checkpoint. Half-written ones are removed."""
    for checkpoint in _checkpoints(folder):
        if not (checkpoint / COMPLETE).exists():
            shutil.rmtree(checkpoint)
    newest = next(reversed(_checkpoints(folder)), None)
    if newest:
        integrity.check_readable(newest)
    # On other ranks a step takes other rows, and a divided optimiser state does not load at all.
    written = read_json(newest / COMPLETE) if newest else _launch()
    if written != _launch():
        raise InputError(
            f"{newest} was written by {_in_words(written)}, and this launch has {_in_words(_launch())}. "
            f"Launch as before to resume, or delete {folder} to train this round from its start."
        )
    return newest


class Checkpointing(TrainerCallback):
    """Prunes only after the new checkpoint is whole on every rank, which the stock rotation does not wait for."""

    def __init__(self, keep: int | None) -> None:
        self.keep, self.stopped = keep, False

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step >= state.max_steps:
            # The model itself is saved next. Resumed from its last step, the trainer would take one more.
            control.should_save = False
        elif any(runtime.gather(runtime.stop_requested())):  # ranks get a signal at different moments
            self.stopped = control.should_save = control.should_training_stop = True

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if control.should_training_stop:
            control.should_save = False  # it would write over a checkpoint that is already marked complete

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        folder = Path(args.output_dir)

        def flush() -> None:
            if runtime.local_rank() == 0:  # a node can flush only its own writes
                sync_folder(folder / f"checkpoint-{state.global_step}")

        runtime.gather(None)
        runtime.together(flush)
        runtime.on_main(lambda: self._seal(folder, state.global_step))

    def _seal(self, folder: Path, step: int) -> None:
        write_json(folder / f"checkpoint-{step}" / COMPLETE, _launch())
        for old in _checkpoints(folder)[: -self.keep] if self.keep else ():
            (old / COMPLETE).unlink(missing_ok=True)
            shutil.rmtree(old)


def _launch() -> dict[str, Any]:
    return {"ranks": runtime.world_size(), "sharding": launched_sharding()}


def _in_words(launch: dict[str, Any]) -> str:
    ranks = "one process" if launch["ranks"] == 1 else f"{launch['ranks']} ranks"
    return ranks if launch["sharding"] == "none" else f"{ranks} under {launch['sharding']}"


def _checkpoints(folder: Path) -> list[Path]:
    numbered = (path for path in folder.glob("checkpoint-*") if path.name.removeprefix("checkpoint-").isdecimal())
    return sorted(numbered, key=lambda path: int(path.name.rpartition("-")[2]))
