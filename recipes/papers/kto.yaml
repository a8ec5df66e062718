# honesty-train run kto --model.model_name_or_path=MODEL --data.train=FILE
# KTO (Ethayarajh et al., 2024) on single replies marked good or bad, after an SFT round that teaches the refusal.
# Departures: LoRA; a refusal point, without which it refuses nearly everything (--fit_refusal_point=false).
extends: untrained
fit_refusal_point: true
rounds:
  warmup: {builder: answers, share: 0.25}
  sft:
    builder: {name: answer_and_refusal, known_weight: 0.1}
    reuse: warmup
  kto:
    builder: judged_replies
    sample_from: warmup
    train: {learning_rate: auto}
