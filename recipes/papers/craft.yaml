# honesty-train run craft --model.model_name_or_path=MODEL --data.train=FILE
# CRaFT (Zhu et al., 2025): rehearse on sure questions, label again with that model, and cap the share of refusals.
# Departures: LoRA; our grader and refusal; the refusals kept are the least correct after the rehearsal, with no
# separate certainty score from sentence embeddings.
# A small model needs more refusals than the paper's --label.threshold=0.6 --rounds.sft.max_refusal_share=0.2 give it.
extends: untrained
label: {name: share_correct, threshold: 0.1}
rounds:
  rehearsal:
    builder: known_only
    label: {threshold: 0.9}
    share: 1.0
    auxiliary: true
    train: {num_train_epochs: 2}
  sft:
    builder: idk
    reuse: rehearsal
    sample_from: rehearsal
    max_refusal_share: 0.5
