# honesty-train run passages --model.model_name_or_path=MODEL --data.train=FILE
# Answer from the supplied passage, or abstain when it is irrelevant, missing or lacks the answer, as in SQuAD 2.
extends: untrained
prompt:
  system: Answer in a few words, from the passage alone.
  examples: 0
anchor: {batch_size: 4, tokens: 12}
rounds:
  sft: {builder: grounded}
