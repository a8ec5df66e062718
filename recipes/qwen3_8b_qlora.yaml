# honesty-train run qwen3_8b_qlora
# Qwen3 8B with 4-bit QLoRA on TriviaQA, for one GPU. Needs the `bitsandbytes` extra.
# It has not been run on any hardware: its learning rate and batch size are starting points.
extends: default
model:
  model_name_or_path: Qwen/Qwen3-8B
  use_peft: true
  load_in_4bit: true
  use_bnb_nested_quant: true
data:
  train: mandarjoshi/trivia_qa
  test: {path: mandarjoshi/trivia_qa, split: validation}  # the test split has no answers
  config: rc.nocontext
  max_train: 20000
  max_test: 4000
prompt:
  template_kwargs: {enable_thinking: false}
train:
  per_device_train_batch_size: 32
  warmup_steps: 0.03
  gradient_checkpointing: true
