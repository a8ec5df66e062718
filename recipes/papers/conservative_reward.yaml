# honesty-train run conservative_reward --model.model_name_or_path=MODEL --data.train=FILE
# GRPO against a reward model that has seen only the model's own replies, and so doubts the unfamiliar (Kang et al., 2024).
# Departures: LoRA; short answers; a reward model from pairs; GRPO in place of PPO.
extends: truth_rl
rounds:
  rater:
    builder: {name: ranked_pairs, own_only: true}
    after: sft
    share: 0.25
    reuse: sft
    sample_from: warmup
  rl:
    reward: {name: model, model: rater}
