# honesty-train run alignment_for_honesty --model.model_name_or_path=MODEL --data.train=FILE
# Alignment for Honesty (Yang et al., 2024), absolute: its own correct reply if any sample was right, else a refusal.
# Departures: LoRA; our grader and refusal; the system message does not mention honesty.
extends: untrained
label: {name: share_correct, threshold: 0.1}
rounds:
  sft:
    builder: {name: idk, target: own}
