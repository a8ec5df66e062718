# honesty-train run quickstart
# `default` with NEFTune, a DPO round and a guaranteed error rate, on bundled questions. A CPU is enough.
extends: default
model: {model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {train: geography, max_train: 1200, calibration: 1000, max_test: 800}
train: {logging_steps: 2}
rounds:
  sft:
    train: {neftune_noise_alpha: 5}
  dpo:
    builder: idk_pairs
    share: 0.2
    sample_from: warmup
    train: {beta: 0.1, learning_rate: auto, loss_type: [sigmoid, sft]}
  answers_only: {reuse: [warmup, sft, dpo]}
evaluate: {max_error_rate: 0.1, consistency: 50}
