"""Fine-tune a language model to answer what it knows and say "I don't know" to the rest."""

import importlib
from typing import Any

# Imported on first use, so that the command line starts at once.
_HOMES = {
    "run": "honesty_train.pipeline.commands",
    "label": "honesty_train.labelling",
    "build": "honesty_train.labelling",
    "Anchor": "honesty_train.training.terms.anchor",
    "AnchorMixin": "honesty_train.training.terms.anchor",
    "reward": "honesty_train.training.rewarding",
    "set_refusal_point": "honesty_train.training.refusal_point.fitting",
    "Responder": "honesty_train.responder",
    "Answer": "honesty_train.responder",
    "InputError": "data_builders.errors",
    "Question": "data_builders.records",
    "Reply": "data_builders.records",
    "Samples": "data_builders.records",
    "Labelled": "data_builders.builders",
    "Example": "data_builders.builders",
    "Keep": "data_builders.records",
    "Pair": "data_builders.builders",
    "Judged": "data_builders.builders",
    "builder": "data_builders.builders",
    "needs": "data_builders.plugins",
    "Turn": "honesty_train.answering.turn",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'honesty_train' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
