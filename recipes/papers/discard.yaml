# honesty-train run discard --model.model_name_or_path=MODEL --data.train=FILE
# Discard tuning: SFT on known questions alone, so that training does not teach guessing. It teaches no refusal.
# Departures: LoRA; our grader; "known" means that at least half of ten samples were right.
extends: untrained
rounds:
  sft: {builder: known_only}
