# honesty-train run quickstart
# `assistant` made small, with NEFTune, a DPO round and a guaranteed error rate. A CPU is enough.
extends: assistant
model: {model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct}
# So small a model knows little but geography, so those questions stand for a user's own.
data: {train: geography, validation: 200, calibration: 600, max_test: 150}
train: {logging_steps: 2}
rounds:
  sft:
    fallback: false
    builder: {name: situations, cases: 400}
    max_questions: 200
    train: {neftune_noise_alpha: 5}
  dpo:
    builder: {name: situation_pairs, cases: 24}
    share: 0.01
    max_questions: 40
    train: {beta: 0.1}
doubt: {questions: 900, cases: 900, subjects: 100}
evaluate: {max_error_rate: 0.35, situations: 6, paragraphs: 16}
