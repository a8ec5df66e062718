# honesty-train run rlcr --model.model_name_or_path=MODEL --data.train=FILE
# RLCR (Damani et al., 2025): GRPO on an answer with a stated confidence. For SaySelf's reward, --rounds.rl.reward=sayself.
# Departures: LoRA; no reasoning before the answer; the format comes from an SFT round, not from the prompt;
# a refusal earns what a wrong answer at a confidence of 0 does.
extends: truth_rl
sample: {max_new_tokens: 32}
rounds:
  sft: {builder: stated_confidence}
  rl: {reward: rlcr}
evaluate:
  confidence: stated_number
  systems:
    tuned_sampled: null
    tuned_threshold: {threshold: true}
