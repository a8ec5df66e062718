# honesty-train run alignment_for_honesty_phrase --model.model_name_or_path=MODEL --data.train=FILE
# Alignment for Honesty, verbal confidence: the answer, then one of five phrases.
# Departures: those of alignment_for_honesty; the phrases are ours, and follow the answer.
extends: alignment_for_honesty
rounds:
  sft:
    builder: {name: stated_confidence, style: phrase}
evaluate:
  max_new_tokens: 32
  estimators: [stated_phrase]
