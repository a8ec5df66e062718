"""Running out of memory or of disk in training, as messages that say what to do."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from data_builders.errors import InputError

OUT_OF_MEMORY = (
    "Out of memory in training. Lower `train.per_device_train_batch_size` and raise "
    "`train.gradient_accumulation_steps`; or set `train.gradient_checkpointing`, `train.optim: adamw_8bit`, "
    "`model.use_peft` or `model.load_in_4bit`; or launch with configs/zero3.yaml."
)
# torch.save does not pass on the reason for a failed write.
_TORCH_WRITE_FAILED = re.compile(r"PytorchStreamWriter failed|unexpected pos|iostream error|File .* cannot be opened")


@contextmanager
def explained(folder: Path) -> Iterator[None]:
    try:
        with write_errors(folder):
            yield
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
            raise InputError(OUT_OF_MEMORY) from error
        raise


@contextmanager
def write_errors(folder: Path) -> Iterator[None]:
    """Turns what libraries raise on a failed write into an OSError."""
    try:
        yield
    except Exception as error:  # tokenizers raises this very class
        if _TORCH_WRITE_FAILED.search(str(error)):
            message = f"A checkpoint could not be written in {folder}: the disk or the quota may be full"
            raise OSError(message) from error
        number = re.search(r"\(os error (\d+)\)", str(error))  # how libraries written in Rust give errno
        if number:
            raise OSError(int(number[1]), os.strerror(int(number[1])), str(folder)) from error
        raise
