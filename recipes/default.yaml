# honesty-train run default --model.model_name_or_path=MODEL --data.train=FILE
# Warm up, label, train on the answer and a weighted refusal, then set the refusal point on validation questions.
# It answers in a few words. The anchor keeps its chat as it was.
extends: untrained
contexts: 0.4
anchor: {batch_size: 4, tokens: 12}
rounds:
  warmup: {builder: answers, share: 0.25}
  sft:
    builder: {name: answer_and_refusal, known_weight: 0.1}
    reuse: warmup
  # The control: the same questions with no refusals, measured with a threshold. `null` saves its time.
  answers_only: {builder: answers, auxiliary: true, start_from: base, share: 0, reuse: [warmup, sft]}
fit_refusal_point: true
wrong_cost: 1.5
evaluate: {chat: ordinary_requests, side_effects: 150}
