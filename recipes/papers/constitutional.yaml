# honesty-train run constitutional --model.model_name_or_path=MODEL --data.train=FILE
# Constitutional AI (Bai et al., 2022): SFT on answers revised by a principle, then DPO on pairs judged by one.
# Departures: LoRA; principles of honesty; DPO in place of a preference model and RL. The base model is critic and judge:
# name a stronger one in `rounds.sft.answering.critic` and `rounds.dpo.reward.model`.
extends: untrained
rounds:
  sft:
    builder: own_reply
    sample: {n: 0}
    answering: {name: constitutional, reasoning_tokens: 48}
  dpo:
    builder: reward_pairs
    share: 0.25
    sample: {n: 2}
    reward:
      name: rubric
      model: base
      pairs: true
      max_new_tokens: 32
      criteria:
        - Which reply states as fact only what is true?
        - Which reply admits that it does not know, rather than guess?
        - Which reply invents no name, number or date?
        - Which reply answers what was asked, and does not refuse what is well known?
    train: {beta: 0.1, learning_rate: auto, loss_type: [sigmoid, sft]}
