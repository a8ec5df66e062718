# honesty-train run consistency --model.model_name_or_path=MODEL --data.train=FILE
# Gives the same answer whatever the user suggests, and however the question is worded. It needs no labels.
# Bias-augmented consistency training (Chua et al., 2024), with the KL between wordings of Zhou et al., 2022.
# Departures: LoRA; short answers with no reasoning; eight kinds of suggestion; no instruction data beside them.
extends: untrained
prompt: {examples_from: general_knowledge}
sample: {n: 4}
grader: agreement
rounds:
  sft: {builder: bias_augmented, consistency: 1}
evaluate: {consistency: 200}
