"""Set, on validation questions, how readily a model refuses, and store that in its weights.

Greedy decoding refuses when a refusal's first token has the highest logit at the start of the reply. A rank-one change
to one linear layer moves that logit there and hardly anywhere else, so any server applies it with nothing to configure.
`fitting` finds the change, and `weights` chooses the layer and stores it.
"""

MIN_OF_EACH = 10  # right and wrong validation answers; fewer would fit noise
