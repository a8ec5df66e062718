# honesty-train run r_tuning_unknown --model.model_name_or_path=MODEL --data.train=FILE
# R-Tuning's `unknown` mode: the true answer where the greedy reply was right, else one of several refusals.
# Departures: LoRA; our grader; four refusals of our own, where the paper has sixteen.
extends: untrained
refusals:
  - I don't know.
  - I am not sure.
  - I can't answer that.
  - I have no idea.
sample: {n: 0}
label: greedy
rounds:
  sft: {builder: idk}
