# accelerate launch --config_file configs/zero3.yaml --num_processes 8 -m honesty_train run llama3_70b
# Llama 3.3 70B with LoRA on TriviaQA, for eight 80 GB GPUs. Needs the `deepspeed` extra.
# It has not been run on any hardware: its learning rate and batch size are starting points.
# The model is gated: accept its terms on the Hub and set HF_TOKEN.
extends: default
model:
  model_name_or_path: meta-llama/Llama-3.3-70B-Instruct
  use_peft: true
data:
  train: mandarjoshi/trivia_qa
  test: {path: mandarjoshi/trivia_qa, split: validation}  # the test split has no answers
  config: rc.nocontext
  max_train: 20000
  max_test: 4000
sample: {shard_size: 128}  # a stop waits for the shard in hand
train:
  per_device_train_batch_size: 8
  warmup_steps: 0.03
  gradient_checkpointing: true
  save_steps: 50
