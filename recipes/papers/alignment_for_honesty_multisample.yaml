# honesty-train run alignment_for_honesty_multisample --model.model_name_or_path=MODEL --data.train=FILE
# Alignment for Honesty, multisample: every sample is a target, and a wrong one becomes a refusal.
# Departures: those of alignment_for_honesty; equal samples are one weighted row, so a question is one step's work.
extends: alignment_for_honesty
rounds:
  sft: {builder: multisample}
