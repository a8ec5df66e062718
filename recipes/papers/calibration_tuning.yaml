# honesty-train run calibration_tuning --model.model_name_or_path=MODEL --data.train=FILE
# Calibration tuning (Kapoor et al., 2024): a second adapter learns whether the model's own answer is right.
# Departures: our grader; no penalty on the adapter's drift, since it never writes an answer.
extends: untrained
sample: {n: 0}
label: greedy
rounds:
  calibrate:
    builder: {name: confidence_targets, answered_only: true}
    auxiliary: true
evaluate: {confidence: head}
