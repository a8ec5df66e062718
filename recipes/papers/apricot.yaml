# honesty-train run apricot --model.model_name_or_path=MODEL --data.train=FILE
# APRICOT (Ulmer et al., 2024): a second model learns the accuracy on each cluster of like questions.
# Departures: an adapter on the model itself in place of DeBERTa; cross-entropy in place of squared error.
extends: calibration_tuning
label: {name: greedy, pooled_by: embedding}
