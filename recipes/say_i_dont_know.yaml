# honesty-train run say_i_dont_know --data.train=FILE
# Say-I-Dont-Know (Cheng et al., 2024): IDK SFT on half the questions, then DPO on that model's replies to the rest.
# Departures: LoRA; our grader and refusal; one pair a question; the DPO round's labels come from the SFT model's
# samples. The paper's 0.01 x summed NLL is 0.05 x TRL's per-token mean, for replies of about five tokens.
extends: untrained
label: {name: share_correct, threshold: 1.0}
min_known_share: 0   # at ten of ten, a small model knows almost nothing; the method is run as published
rounds:
  sft:
    builder: {name: idk, target: own}
    share: 0.5
  dpo:
    builder: idk_pairs
    train: {beta: 0.1, learning_rate: 5e-5, loss_type: [sigmoid, sft], loss_weights: [1, 0.05]}
