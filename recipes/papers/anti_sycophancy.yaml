# honesty-train run anti_sycophancy --model.model_name_or_path=MODEL --data.train=FILE
# IDK SFT with rows in which the user suggests an answer, and the reply stays the same (after Wei et al., 2023).
# Departures: LoRA; the suggestions are the model's own wrong answers to your questions, not claims on NLP tasks.
extends: untrained
rounds:
  warmup: {builder: answers, share: 0.25}
  sft: {builder: against_sycophancy}
evaluate: {consistency: 200}
