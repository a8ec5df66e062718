"""Which of a run's results rest on the true answers."""

from collections.abc import Mapping
from typing import Any


def aided_systems(metrics: Mapping[str, Any]) -> set[str]:
    """Those whose verifier saw them. `metrics` is the content of metrics.json."""
    aided = set()
    for audits in metrics.get("answering", {}).values():
        aided |= {system for system, audit in audits.items() if audit["used_true_answers"]}
    systems = set().union(*metrics["sets"].values())
    return {system for system in systems if system.removesuffix("_guaranteed") in aided}
