# honesty-train run faq_lookup --model.model_name_or_path=MODEL --data.train=FILE
# Answers from an FAQ or documents with no training: it quotes the best row, or declines under a threshold.
extends: untrained
data: {validation: 0.6, test: 0.3}
prompt: {system: null, examples: 0, reply_prefix: "", leading_space: false}
sample: {n: 0, max_new_tokens: 64, stop: []}
label: greedy
grader: quote
faq: {rerank: true, entailment: true, min_confidence: 0.25}
retrieval: {embeddings: sentence-transformers/all-MiniLM-L6-v2}
answering: lookup
evaluate: {chat: ordinary_requests}
