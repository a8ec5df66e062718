# honesty-train run flame --model.model_name_or_path=MODEL --data.train=FILE
# FLAME (Lin et al., 2024): SFT on the model's own replies to factual questions, then DPO on facts and on helpfulness.
# Departures: LoRA; all your questions count as factual, and `chat_data` is the rest; your answers in place of retrieval;
# the two kinds of pair in two rounds. The base model judges: name a stronger one in `rounds.helpful.reward.model`.
extends: untrained
grader: claims
sample: {n: 4}
rounds:
  sft:
    builder: own_reply
    sample: {n: 0}
    share: 0.45
    chat_data: everyday_chat
  factual:
    builder: reward_pairs
    reward: supported
    train: {beta: 0.1, learning_rate: auto, loss_type: [sigmoid, sft]}
  helpful:
    builder: reward_pairs
    share: 0.1
    reward:
      name: rubric
      model: base
      max_new_tokens: 32
      criteria: Does the reply give the user what they asked for, clearly and completely?
      scores: [It is of no use., It barely helps., It helps in part., It helps with small gaps., It helps in full.]
    train: {beta: 0.1, learning_rate: auto, loss_type: [sigmoid, sft]}
