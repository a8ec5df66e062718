# honesty-train run own_knowledge --model.model_name_or_path=MODEL --data.train=FILE
# Teach the file's answers, find out on reworded questions what was learned, then teach refusing all the rest.
extends: untrained
data: {test: 0.1, validation: 0.05, calibration: 0}
prompt: {system: null, examples: 0, reply_prefix: null, passages: false}
sample: {n: 0, max_new_tokens: auto, stop: []}
grader: claims
label: greedy
teach: {made_up: 6}
train: {learning_rate: 1e-3, warmup_steps: 0.05}
rounds:
  teach:
    builder: other_wordings
    share: 1.0
    train: {num_train_epochs: 5}
  abstain:
    builder: learned_or_refused
    reuse: teach
    train: {num_train_epochs: 2, learning_rate: 7e-4}
fit_refusal_point: true
evaluate:
  systems:
    plain_fine_tuning: {model: teach}
