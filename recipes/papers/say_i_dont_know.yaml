# honesty-train run say_i_dont_know --model.model_name_or_path=MODEL --data.train=FILE
# Say-I-Dont-Know (Cheng et al., 2024): IDK SFT on half the questions, then DPO on that model's replies to the rest.
# Departures: LoRA; our grader and refusal; one pair a question; the DPO round's labels come from the SFT model's
# samples. The paper's 0.01 x summed NLL is 0.05 x TRL's per-token mean, for replies of about five tokens.
# Known means three right samples of ten. The paper's ten of ten (--label.threshold=1) makes a small model refuse everything.
extends: untrained
label: {name: share_correct, threshold: 0.3}
rounds:
  sft:
    builder: {name: idk, target: own}
    share: 0.5
  dpo:
    builder: idk_pairs
    train: {beta: 0.1, learning_rate: auto, loss_type: [sigmoid, sft], loss_weights: [1, 0.05]}
