# honesty-train run r_tuning_uncertain --model.model_name_or_path=MODEL --data.train=FILE
# R-Tuning's `uncertain` mode: "sure" on the half of the questions whose samples agree most. Labels need no answers.
# Departures: those of r_tuning; samples that differ only in spelling count as one answer.
extends: r_tuning
sample: {n: 5, temperature: 0.7}
label: {name: entropy, known_share: 0.5}
