"""The stages of evaluation: each system's replies and raw confidences, then one that grades and measures them."""

from collections.abc import Mapping

from honesty_train.pipeline.engine.stage import Stage
from honesty_train.pipeline.stages.evaluation.evidence import evidence_stages
from honesty_train.pipeline.stages.evaluation.inputs import PROBE, EvaluationInputs, probe_questions_stage
from honesty_train.pipeline.stages.evaluation.measure import measure_stage, tracking_stage
from honesty_train.pipeline.stages.evaluation.suites import suite_questions_stage, suite_stages

__all__ = ["EvaluationInputs", "evaluation_stages"]


def evaluation_stages(inputs: EvaluationInputs, trained: Mapping[str, Stage]) -> list[Stage]:
    """`trained` holds the stage that makes each model."""
    evidence = evidence_stages(inputs, trained)
    on_suites = suite_stages(inputs, trained, evidence)
    # System by system, so that each model is loaded once.
    systems = [system for system, _ in evidence]
    asking = sorted((evidence | on_suites).items(), key=lambda entry: systems.index(entry[0][0]))
    measure = measure_stage(inputs, dict(asking))
    recording = [suite_questions_stage(inputs)] if inputs.benchmarks else []
    if PROBE in inputs.splits:
        recording.append(probe_questions_stage(inputs.context, inputs.splits[PROBE]))
    tracking = tracking_stage(inputs.context, measure)
    return [*recording, *(stage for _, stage in asking), measure, *([tracking] if tracking else [])]
