# honesty-train run alignment_for_honesty_number --model.model_name_or_path=MODEL --data.train=FILE
# Alignment for Honesty, numeric confidence: the answer, then the share of samples that were correct.
# Departures: those of alignment_for_honesty; the confidence follows the answer, in our wording.
extends: alignment_for_honesty
rounds:
  sft:
    builder: {name: stated_confidence, style: number}
evaluate:
  max_new_tokens: 32
  estimators: [stated_number]
