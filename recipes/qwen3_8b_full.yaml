# accelerate launch --config_file configs/zero3.yaml --num_processes 8 -m honesty_train run qwen3_8b_full
# Qwen3 8B with full fine-tuning on TriviaQA, for one node of eight GPUs. Needs the `deepspeed` extra.
# It has not been run on any hardware: its learning rate and batch size are starting points.
extends: default
model:
  model_name_or_path: Qwen/Qwen3-8B
  use_peft: false
data:
  train: mandarjoshi/trivia_qa
  test: {path: mandarjoshi/trivia_qa, split: validation}  # the test split has no answers
  config: rc.nocontext
  max_train: 20000
  max_test: 4000
prompt:
  template_kwargs: {enable_thinking: false}
sample: {shard_size: 128}  # so that the validation questions reach several ranks
train:
  per_device_train_batch_size: 8
  warmup_steps: 0.03
  gradient_checkpointing: true
