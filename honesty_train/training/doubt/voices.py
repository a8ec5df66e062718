"""Where each neuron lies and what it writes, before any gate is fitted."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from honesty_train.training.doubt.forcing import forcing_vector
from honesty_train.training.doubt.sites import Site
from honesty_train.training.doubt.speech import Script, Speech
from honesty_train.training.doubt.states import Reader, Reading


@dataclass(frozen=True)
class Voice:
    number: int  # of its site
    vector: Tensor
    readings: list[Reading]  # of its replies, from where it fired on
    finished: float  # the share of them whose fixed words the model would say


def find_voice(
    reader: Reader, sites: Sequence[Site], number: int, scripts: Sequence[Script], *, taught: bool
) -> Voice | None:
    """Where a round has `taught` the words, a neuron need only bring the first. None if it cannot."""
    local: Any = reader.asker.model
    model, site = local.model, sites[number]
    if taught:
        texts = [script.before for script in scripts]
        vector = forcing_vector(model, model.get_submodule(site.down), scripts[0].reply[0], texts)
        if vector is None:
            return None
    speech = Speech(local, site, scripts)
    vector = vector if taught else speech.train()
    assert vector is not None
    states, finished = speech.rehearse(vector, reader.modules)
    readings = []
    for script, rows in zip(speech.scripts, states, strict=True):
        if script.is_taught:
            # Only later sites read the vector. Up to its own, the state there is one at which it is to fire.
            rows[0, : number + 1] = rows[1, : number + 1]
            readings.append(reader.quiet_after([script.reply[0], *script.reply[:-1]], rows))
    return Voice(number, vector, readings, finished)
