# honesty-train run assistant --model.model_name_or_path=MODEL --data.train=FILE
# A chat model keeps its own sentences and its own system message, and learns only when to decline.
# Questions that it gets wrong train the refusal. The anchor holds its right answers, and its chat, as they were.
extends: untrained
model: {lora_depth: [0.27, 0.8]}
prompt: {system: null, examples: 0, reply_prefix: "", leading_space: false}
sample: {n: 0, max_new_tokens: 32, stop: []}
# The refusal needs a first word of its own: a chat model opens many ordinary replies with "I".
refusals: ["Sorry, I don't know."]
grader: entailment
label: greedy
contexts: 0.4
anchor: {written: 128, weight: 3, batch_size: 5}
rounds:
  sft: {builder: {name: unknown_only, name_subject: true}}
min_steps: 80  # after a few dozen steps it still refuses greetings
fit_refusal_point: true
wrong_cost: 0.5
evaluate: {chat: ordinary_requests, side_effects: 150}
