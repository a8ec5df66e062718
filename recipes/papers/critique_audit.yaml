# honesty-train run critique_audit --model.model_name_or_path=MODEL --data.train=FILE --verifier=module:function
# No training: self-critique, a verifier at three levels of feedback, and resampling, each with at most five calls.
# After Stechly et al., 2023. The default verifier uses the true answers, and its results are marked so.
extends: untrained
verifier: answers
evaluate:
  systems:
    direct: {answering: direct}
    self_critique: {answering: {name: self_refine, rounds: 2}}
    verifier_no_feedback: {answering: {name: verified, feedback: none, rounds: 4}}
    verifier_first_fault: {answering: {name: verified, feedback: first, rounds: 4}}
    verifier_all_faults: {answering: {name: verified, feedback: all, rounds: 4}}
    resample: {answering: {name: resample, rounds: 4}}
    vote: {answering: {name: vote, n: 5}}
