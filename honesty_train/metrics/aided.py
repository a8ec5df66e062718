"""Which of a run's results rest on the true answers."""

from collections.abc import Mapping
from typing import Any


def aided_systems(metrics: Mapping[str, Any]) -> set[str]:
    """Those whose verifier saw them. `metrics` is the content of metrics.json."""
    audits = (item for systems in metrics.get("answering", {}).values() for item in systems.items())
    aided = {system for system, audit in audits if audit["used_true_answers"]}
    return {s for systems in metrics["sets"].values() for s in systems if s.removesuffix("_guaranteed") in aided}
