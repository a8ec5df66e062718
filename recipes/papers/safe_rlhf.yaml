# honesty-train run safe_rlhf --model.model_name_or_path=MODEL --data.train=FILE --max_wrong_share=0.05
# Safe RLHF's objective (Dai et al., 2024): the most correct replies, with wrong ones held under a budget.
# Departures: GRPO in place of PPO; the grader in place of reward and cost models; a damped multiplier; no pretraining loss.
extends: truth_rl
max_wrong_share: 0.05
# At the paper's --sample.temperature=1 the budget holds for samples, and the greedy model refuses far too much.
sample: {temperature: 0.5}
anchor: {batch_size: 4, tokens: 12}
rounds:
  sft: {reuse: warmup}
