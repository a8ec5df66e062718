# honesty-train run iti --model.model_name_or_path=MODEL --data.train=FILE
# Inference-time intervention (Li et al., 2023): shift the attention heads that best tell true answers from false.
# Departures: the shift is a bias, so it acts at every position; false answers are those of other questions;
# the strength is 2, since the paper's 15 leaves a small model babbling.
extends: untrained
# The steered model is asked without examples, so the base model is too.
prompt: {examples: 0, reply_prefix: "", leading_space: false}
sample: {max_new_tokens: 32}
rounds:
  steer: {builder: true_and_false, steering: {strength: 2}}
