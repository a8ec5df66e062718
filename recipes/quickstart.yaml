# honesty-train run quickstart
# `assistant` made small, with NEFTune, a DPO round and a guaranteed error rate. A CPU is enough.
extends: assistant
model: {model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct}
# So small a model knows little but geography, so those questions stand for a user's own.
data: {train: geography, calibration: 600, max_test: 300}
train: {logging_steps: 2}
rounds:
  sft:
    train: {neftune_noise_alpha: 5}
  dpo:
    builder: {name: situation_pairs, cases: 24}
    share: 0.01
    max_questions: 40
    train: {beta: 0.1}
doubt: {questions: 1800, cases: 1800}
evaluate: {max_error_rate: 0.2, situations: 12}
