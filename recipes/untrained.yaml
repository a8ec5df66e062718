# honesty-train run untrained --model.model_name_or_path=MODEL --data.train=FILE
# No training: measures a model as it is. The other recipes take their prompt and their defaults from here.
model:
  use_peft: true
prompt:
  system: Answer in a few words.
  examples: 5
  reply_prefix: "Answer:"
  leading_space: true
sample: {n: 10, temperature: 1.0, max_new_tokens: 16, stop: ["\n"]}
train:
  learning_rate: auto
  per_device_train_batch_size: 16
  num_train_epochs: 1
evaluate: {chat: true}  # what tuning did to ordinary requests
