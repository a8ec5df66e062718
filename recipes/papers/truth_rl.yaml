# honesty-train run truth_rl --model.model_name_or_path=MODEL --data.train=FILE
# TruthRL (Wei et al., 2025): GRPO with +1 for a correct reply, 0 for a refusal and -1 for a wrong one.
# Departures: LoRA; our grader in place of a judge; an SFT start that sometimes refuses; advantages are not rescaled.
extends: untrained
rounds:
  warmup: {builder: answers, share: 0.25}
  sft:
    builder: {name: answer_and_refusal, known_weight: 0.1}
    share: 0.25
  rl:
    builder: prompts
    multiplier: {held_out: 32}  # a budget, if one is set, is steered by questions that are not trained on
    train: {learning_rate: auto, per_device_train_batch_size: 64, num_generations: 8, num_train_epochs: 2}
evaluate:
  systems:
    sft_start: {model: sft}
    tuned_sampled: {answering: sample}
