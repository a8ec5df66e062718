# honesty-train run elical --model.model_name_or_path=MODEL --data.train=FILE --data.mix_in=QUESTIONS_WITHOUT_ANSWERS
# Trains a confidence and leaves the answers untouched. Most of its questions need no answer.
# EliCal (Ni et al., 2025): a head learns how far the samples agree, and then, from a few labels, what is right.
# Departures: the head is the gap between two words' logits, with cross-entropy in place of squared error;
# it reads the answer as well as the question; ten samples.
extends: untrained
rounds:
  elicit:
    builder: confidence_targets
    label: {name: agreement, with_greedy: true}
    share: 1.0
    auxiliary: true
  calibrate:
    builder: {name: confidence_targets, answered_only: true}
    label: greedy
    sample: {n: 0}
    reuse: elicit
    start_from: elicit
    auxiliary: true
    train: {learning_rate: 4e-4, per_device_train_batch_size: 8, num_train_epochs: 5}
evaluate: {confidence: head}
