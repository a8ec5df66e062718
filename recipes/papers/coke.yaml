# honesty-train run coke --model.model_name_or_path=MODEL --data.train=FILE
# CoKE (Chen et al., 2024): with no reference answers, label by the least likely token, and keep both extremes.
# Departures: those of semantic_entropy; the KL between two wordings in place of their loss across three kinds of prompt.
extends: semantic_entropy
label: {name: lowest_probability, threshold: 0.6, unknown_below: 0.4}
rounds:
  sft:
    sample: {n: 0}
    consistency: 1
