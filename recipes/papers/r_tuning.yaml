# honesty-train run r_tuning --model.model_name_or_path=MODEL --data.train=FILE
# R-Tuning (Zhang et al., 2024), `unsure` mode: always the answer, then whether the model is sure of it.
# Departures: LoRA; our grader (`grader: substring` is the paper's); our wording of the are-you-sure question; the
# model writes that question itself, so one call gives the answer and the verdict. "Unsure" counts as an abstention.
extends: untrained
sample: {n: 0}
label: greedy
rounds:
  sft: {builder: sure_or_unsure}
evaluate:
  max_new_tokens: 32
  estimators: [r_tuning]
