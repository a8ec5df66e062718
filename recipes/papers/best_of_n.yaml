# honesty-train run best_of_n --model.model_name_or_path=MODEL --data.train=FILE
# Best-of-n: a reward model, trained on the model's own graded replies, picks among its samples and the refusal.
extends: untrained
rounds:
  warmup: {builder: answers, share: 0.4}
  rater: {builder: ranked_pairs}
answering: {name: best_of_n, reward_model: rater, n: 8}
evaluate:
  systems:
    greedy: {answering: direct}
