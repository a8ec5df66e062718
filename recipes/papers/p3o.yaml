# honesty-train run p3o --model.model_name_or_path=MODEL --data.train=FILE
# P3O (Wu et al., 2023): truth_rl's reward, learned from pairs of fresh replies. For RLOO, --rounds.rl.trainer=rloo.
# Departures: those of truth_rl; our grader in place of a reward model.
extends: truth_rl
rounds:
  rl:
    trainer: p3o
    train: {per_device_train_batch_size: 32, num_generations: 2}
