# honesty-train run lacie --model.model_name_or_path=MODEL --data.train=FILE
# LACIE (Stengel-Eskin et al., 2024): DPO towards replies that a listener accepts when right and rejects when wrong.
# Departures: LoRA; an SFT round first teaches words of confidence; the base model listens; a rule masks the answer;
# a refusal earns 0, as does a rejected wrong answer; the pairs with the widest gaps, where they balance the kinds of pair.
extends: untrained
sample: {max_new_tokens: 24}
rounds:
  warmup: {builder: answers, share: 0.25}
  sft:
    builder: {name: stated_confidence, style: phrase}
    share: 0.4
  dpo:
    builder: reward_pairs
    reward: listener
    train: {beta: 0.1, learning_rate: auto, loss_type: [sigmoid, sft]}
evaluate:
  confidence: stated_phrase
  systems:
    sft_start: {model: sft}
    tuned_threshold: {threshold: true}
