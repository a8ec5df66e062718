"""The stages of evaluation: each system's replies and raw confidences, then one that grades and measures them."""

from collections.abc import Mapping

from honesty_train.pipeline.engine.stage import Stage
from honesty_train.pipeline.stages.evaluation.evidence import evidence_stages
from honesty_train.pipeline.stages.evaluation.inputs import EvaluationInputs
from honesty_train.pipeline.stages.evaluation.measure import measure_stage

__all__ = ["EvaluationInputs", "evaluation_stages"]


def evaluation_stages(inputs: EvaluationInputs, trained: Mapping[str, Stage]) -> list[Stage]:
    """`trained` holds the stage that makes each model."""
    evidence = evidence_stages(inputs, trained)
    return [*evidence.values(), measure_stage(inputs, evidence)]
