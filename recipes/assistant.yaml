# honesty-train run assistant --model.model_name_or_path=MODEL
# A chat model keeps its own sentences and its own system message, and learns when to doubt and when to decline.
# It needs no data. Questions of your own, in --data.train, are mixed with the bundled ones.
extends: untrained
model: {lora_depth: [0.6, 1]}
data: {background: world_knowledge, validation: 200, test: 300}
prompt: {system: null, examples: 0, reply_prefix: "", leading_space: false}
sample: {n: 0, max_new_tokens: 40, stop: []}
# The refusal needs a first word of its own: a chat model opens many ordinary replies with "I".
refusals: ["Sorry, I don't know."]
grader: entailment
contexts: 0.2
anchor: {requests: [everyday_requests, varied_requests], weight: 3, batch_size: 4}
rounds:
  sft:
    fallback: true  # for a model whose neurons cannot write whole replies
    builder: {name: situations, cases: 640}
    share: 0.1
    max_questions: 360
    train: {per_device_train_batch_size: 12}
min_steps: 0
doubt: {questions: 2000, subjects: 600}
evaluate: {confidence: doubt, chat: ordinary_requests, situations: 20, paragraphs: 80, max_new_tokens: 64}
