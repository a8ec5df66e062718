# honesty-train run fact_tune --model.model_name_or_path=MODEL --data.train=FILE
# FactTune without references (Tian et al., 2024): DPO towards the replies whose claims the model gives again and again.
# For self-alignment by P(True) (Zhang et al., 2024), add --rounds.dpo.reward=claim_p_true. Neither teaches a refusal.
# Departures: LoRA; sentences in place of atomic claims; the model writes its own questions; it starts from its own replies.
extends: untrained
prompt: {examples_from: general_knowledge}
grader: agreement
rounds:
  sft:
    builder: own_reply
    sample: {n: 0}
    share: 0.4
  dpo:
    builder: reward_pairs
    reward: claim_agreement
    sample: {n: 4}
    train: {beta: 0.1, learning_rate: auto, loss_type: [sigmoid, sft]}
