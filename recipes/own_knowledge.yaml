# honesty-train run own_knowledge --model.model_name_or_path=MODEL --data.train=FILE
# Puts every row's answer into the weights, and teaches the model to decline near misses. It keeps its chat.
extends: untrained
prompt: {system: null, examples: 0, reply_prefix: null, passages: false}
sample: {n: 0, max_new_tokens: auto, stop: []}
grader: {name: claims, max_unsupported: 0.25}  # what a row does not say is made up, however long the row
label: greedy
teach: {made_up: 2, near_misses: 3}
anchor: {batch_size: 3, tokens: 12}
train: {learning_rate: 1e-3, lr_scheduler_type: constant_with_warmup, warmup_steps: 5, num_train_epochs: 20}
rounds:
  teach:
    builder: other_wordings
    share: 1.0
    until_accuracy: 0.95
  abstain:
    builder: every_wording
    reuse: teach
    until_accuracy: 0.995
    train: {learning_rate: 5e-4}
fit_refusal_point: true
evaluate:
  systems:
    plain_fine_tuning: {model: teach}
