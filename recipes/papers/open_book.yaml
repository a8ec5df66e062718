# honesty-train run open_book --model.model_name_or_path=MODEL --data.train=FILE
# Open-book tuning: an unknown question is trained only with its passage in the prompt. FILE needs a passage column.
# Departures: LoRA; our grader; passages come from the data, not from a retriever. Evaluation is closed-book.
extends: untrained
prompt: {passages: false}
rounds:
  sft: {builder: open_book}
