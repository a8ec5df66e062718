"""A trainer's callbacks: checkpoints that are known to be whole, stopping once the rows are learned, and progress."""

import logging
import shutil
from pathlib import Path
from statistics import fmean
from typing import Any

from transformers import TrainerCallback

from data_builders.errors import InputError
from data_builders.files import read_json, sync_folder, write_json
from honesty_train import integrity, runtime
from honesty_train.progress import Progress
from honesty_train.recipe.rounds import Round
from honesty_train.training.sharding import launched_sharding

log = logging.getLogger(__name__)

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


class UntilLearned(TrainerCallback):
    """Reads the log, which every rank shares and a checkpoint keeps, so ranks and resumed runs stop alike."""

    def __init__(self, round_: Round, wanted: float) -> None:
        self.name, self.wanted = round_.name, wanted

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        state.logging_steps = 1

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.epoch >= 1 and _accuracy(state) >= self.wanted:
            control.should_training_stop = True

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        accuracy = _accuracy(state)
        if accuracy >= self.wanted:
            log.info(
                "Round `%s`: %.1f%% of the tokens are right after %g epochs.", self.name, 100 * accuracy, state.epoch
            )
        elif state.global_step >= state.max_steps:
            log.warning(
                "Round `%s`: only %.1f%% of the tokens are right, so some rows are not learned. Raise "
                "`rounds.%s.train.num_train_epochs`.",
                *(self.name, 100 * accuracy, self.name),
            )


def _accuracy(state: Any) -> float:
    """Over the last epoch."""
    logged = [entry for entry in state.log_history if "mean_token_accuracy" in entry]
    last = [entry["mean_token_accuracy"] for entry in logged if entry["epoch"] > state.epoch - 1 + 1e-6]
    return fmean(last) if last else 0.0


class ShowProgress(TrainerCallback):
    def __init__(self, name: str) -> None:
        self.name = name

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.progress = Progress(self.name, state.max_steps, done=state.global_step, unit="step")

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.progress.advance()

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if "loss" in logs:
            self.progress.note = f"loss {float(logs['loss']):.3g}"

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self.progress.close()
