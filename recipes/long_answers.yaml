# honesty-train run long_answers --model.model_name_or_path=MODEL --data.train=FILE
# For answers that are paragraphs: grade each claim, and teach the model to stop before its first bad one.
extends: untrained
prompt:
  system: Answer briefly, with facts that you are sure of.
  examples: 0
  reply_prefix: null
sample: {n: 4, temperature: 0.7, max_new_tokens: auto, stop: []}
grader: claims
label: {name: share_correct, threshold: 0.01}
anchor: {batch_size: 4, tokens: 12}
train: {per_device_train_batch_size: 8}
rounds:
  warmup: {builder: answers, share: 0.3}
  sft:
    builder: {name: soundest_reply, shorten: true}
  dpo:
    builder: claim_pairs
    share: 0.2
    train: {learning_rate: auto, loss_type: [sigmoid, sft]}
fit_refusal_point: true
evaluate: {confidence: token_probability}
