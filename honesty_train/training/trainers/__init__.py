"""Our subclasses of TRL's trainers. Each is imported when a round uses it, since TRL's take seconds."""

import importlib
from typing import TYPE_CHECKING

from data_builders.trainers import TRAINERS

if TYPE_CHECKING:
    from honesty_train.training.trainers.base import RoundTrainer


def trainer_class(name: str) -> "type[RoundTrainer]":
    module, _, attribute = TRAINERS[name].code.partition(":")
    return getattr(importlib.import_module(f"{__name__}.{module}"), attribute)
