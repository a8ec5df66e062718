"""Set, on validation questions, how readily the model refuses, and fold that into its weights.

Greedy decoding refuses when a refusal's first token has the highest logit at the start of the reply. One linear
direction of the last hidden state marks that position. Adding a multiple of it to that token's row of the output head
moves the refusal point there and hardly anywhere else, so any server applies it with no threshold to configure.
A second direction, a probe, adds what the state says about being right and the logits leave out.
"""

from honesty_train.training.refusal_point.fitting import fit_refusal_point

__all__ = ["fit_refusal_point"]
