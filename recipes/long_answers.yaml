# honesty-train run long_answers --model.model_name_or_path=MODEL --data.train=FILE
# For answers that are paragraphs: the assistant, with each sentence of its replies held against your references.
extends: assistant
grader: claims
evaluate: {max_new_tokens: 128}
