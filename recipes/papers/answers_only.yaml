# honesty-train run answers_only --model.model_name_or_path=MODEL --data.train=FILE
# Plain SFT on the true answers, with and without a confidence threshold: a baseline that never learns to abstain.
extends: untrained
rounds:
  sft: {builder: answers}
evaluate:
  systems:
    tuned_threshold: {threshold: true}
