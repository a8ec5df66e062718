# honesty-train run icd --model.model_name_or_path=MODEL --data.train=FILE
# Induce-then-contrast decoding (Zhang et al., 2023): decode against a copy of the model that was taught false answers.
# Departures: both models are warmed up on the format; false answers are those of other questions.
extends: untrained
rounds:
  warmup: {builder: answers, share: 0.5}
  liar: {builder: false_answers, auxiliary: true}
sample:
  decoding: {name: contrastive, amateur: liar}
evaluate:
  systems:
    plain: {decoding: plain}
