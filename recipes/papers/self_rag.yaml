# honesty-train run self_rag --model.model_name_or_path=MODEL --data.train=FILE --retrieval.passages=FILE
# Self-RAG (Asai et al., 2024): retrieve only when needed, critique the passage and the answer, cite or abstain.
# Departures: LoRA; tokens are plain text with two levels; BM25; an entailment model as the critic; one segment a reply;
# the probability of the answer from memory says when to retrieve.
extends: untrained
prompt: {passages: false}
retrieval: {top_k: 2}
label: {name: share_correct, threshold: 0.7}
anchor: {batch_size: 4, tokens: 12}
rounds:
  warmup: {builder: answers, share: 0.2}
  sft: {builder: self_rag}
answering: {name: self_rag, gate: {keep: 0.3}}
evaluate:
  systems:
    always_retrieve: {answering: {name: self_rag, retrieve_above: 0}}
