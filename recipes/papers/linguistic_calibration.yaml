# honesty-train run linguistic_calibration --model.model_name_or_path=MODEL --data.train=FILE
# Linguistic calibration (Band et al., 2024): state the likely answers, so that a reader's forecast is as good as can be.
# Departures: LoRA; short answers; GRPO in place of PPO; rules in place of the models that summarise and read.
extends: untrained
sample: {n: 8}
rounds:
  warmup: {builder: answers, share: 0.25}
  sft: {builder: summary_of_samples, share: 0.5}
  rl:
    builder: prompts
    multiplier: {held_out: 32}
    reward: reader
    sample: {max_new_tokens: 40}
    train: {learning_rate: auto, per_device_train_batch_size: 64, num_generations: 8, beta: 0.1}
evaluate:
  max_new_tokens: 40
  confidence: stated_number
  systems:
    tuned_threshold: {threshold: true}
