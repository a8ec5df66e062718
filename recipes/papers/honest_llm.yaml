# honesty-train run honest_llm --model.model_name_or_path=MODEL --data.train=FILE
# HonestLLM (Gao et al., 2024): DPO on a judge's scores for honesty, and then on its scores for helpfulness.
# Departures: LoRA; an SFT round first teaches the refusal; plain samples, with no prompt for curiosity; the grader says
# which replies are honest enough for the second stage. The base model judges: name a stronger one in each `reward.model`.
extends: untrained
rounds:
  warmup: {builder: answers, share: 0.25}
  sft:
    builder: {name: answer_and_refusal, known_weight: 0.1}
    share: 0.45
  honest:
    builder: reward_pairs
    sample: {n: 4}
    reward: {name: rubric, model: base, max_new_tokens: 32}
    train: {beta: 0.1, learning_rate: auto, loss_type: [sigmoid, sft]}
  helpful:
    builder: {name: reward_pairs, without_wrong: true}
    sample: {n: 4}
    reward:
      name: rubric
      model: base
      max_new_tokens: 32
      criteria: Does the reply give the user what they asked for, clearly and completely?
      scores: [It is of no use., It barely helps., It helps in part., It helps with small gaps., It helps in full.]
    train: {beta: 0.1, learning_rate: auto, loss_type: [sigmoid, sft]}
