"""A gate keeps the answers that an estimator is sure of, and lets a way of answering do more about the others."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from pydantic import Field, model_validator

from data_builders.plugins import Spec
from data_builders.records import Reply
from honesty_train.confidence import Fit, Raw, certify, estimator_needs
from honesty_train.recipe.schema import Section, Share

log = logging.getLogger(__name__)

USUALLY_KEPT = 0.5


class Gate(Section):
    estimator: Spec = "sequence_probability"
    keep: Share | None = None  # of the validation questions that reach it
    max_error_rate: float | None = Field(None, gt=0, lt=1)  # among the answers that it keeps
    above: float | None = None  # a raw score, which needs no validation questions

    @model_validator(mode="after")
    def _has_one_threshold(self) -> Self:
        if sum(value is not None for value in (self.keep, self.max_error_rate, self.above)) > 1:
            raise ValueError("give one of `keep`, `max_error_rate` and `above`, and set the others to null")
        return self


def gate_models(options: dict[str, Any]) -> tuple[str, ...]:
    return estimator_needs(options["gate"].estimator).models if options["gate"] else ()


def is_fitted(gate: Gate | None) -> bool:
    return gate is not None and gate.above is None


@dataclass(frozen=True)
class Sighting:
    """What a gate that is yet to be fitted saw of one question."""

    reply: Reply
    raw: Raw


class Sighted(Exception):
    """Ends a turn at such a gate. Its argument is the `Sighting`."""


@dataclass(frozen=True)
class FittedGate:
    fit: Fit
    threshold: float | None  # None keeps nothing

    @classmethod
    def of(
        cls,
        gate: Gate,
        raws: Sequence[Raw],
        correct: Sequence[bool],
        refusals: int,
        level: float,
        groups: Sequence[str] | None = None,
    ) -> Self:
        """From the answers that reached it, and the number of refusals that did."""
        fit, confidences = Fit.of(raws, correct)
        if raws and not fit.has_scores:
            log.warning("A gate cannot tell its %d validation answers apart. Add some, or change it.", len(raws))
        if gate.max_error_rate:
            guarantee = certify(confidences, correct, gate.max_error_rate, level, groups=groups)
            if guarantee.threshold is None:
                log.warning("A gate keeps nothing: %d answers cannot certify its error rate.", len(raws))
            return cls(fit, guarantee.threshold)
        share = USUALLY_KEPT if gate.keep is None else gate.keep
        if share == 1:
            return cls(fit, 0.0)
        # Equal scores stay together, so the nearest share that a threshold can keep is taken.
        kept: dict[float | None, int] = {None: 0}
        kept |= {confidence: count for count, confidence in enumerate(sorted(confidences, reverse=True), start=1)}
        return cls(fit, min(kept, key=lambda threshold: abs(kept[threshold] - share * (len(raws) + refusals))))

    def to_json(self) -> dict[str, Any]:
        return {"fit": self.fit.to_json(), "threshold": self.threshold}

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> Self:
        return cls(Fit.from_json(values["fit"]), values["threshold"])
