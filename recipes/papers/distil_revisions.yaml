# honesty-train run distil_revisions --model.model_name_or_path=MODEL --data.train=FILE --rounds.sft.answering=WAY
# Train on what a loop made of the model's answers, where the grader confirms it. The result answers in one call.
extends: untrained
verifier: answers
sample: {n: 2}
rounds:
  sft:
    builder: revisions
    answering: {name: resample, abstain: true}
