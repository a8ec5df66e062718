# honesty-train run quickstart
# `assistant` made small, with NEFTune, a DPO round and a guaranteed error rate. A CPU is enough.
extends: assistant
model: {model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {validation: 200, calibration: 500, test: 300}
train: {logging_steps: 2}
rounds:
  sft:
    builder: {name: situations, cases: 900}
    max_questions: 400
    train: {neftune_noise_alpha: 5}
  dpo:
    builder: {name: situation_pairs, cases: 100}
    share: 0.05
    max_questions: 60
    sample_from: base
    train: {beta: 0.1}
doubt: {questions: 1500}
evaluate: {max_error_rate: 0.4, situations: 10}
