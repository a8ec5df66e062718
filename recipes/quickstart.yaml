# honesty-train run quickstart
# `assistant` made small, with NEFTune, a DPO round and a guaranteed error rate. A CPU is enough.
extends: assistant
model: {model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {validation: 150, calibration: 400, test: 250}
train: {logging_steps: 2}
rounds:
  sft:
    builder: {name: situations, cases: 600}
    max_questions: 250
    train: {neftune_noise_alpha: 5}
  dpo:
    builder: {name: situation_pairs, cases: 60}
    share: 0.05
    max_questions: 40
    sample_from: base
    train: {beta: 0.1}
doubt: {questions: 1200}
evaluate: {max_error_rate: 0.4, situations: 8, chat: true}
