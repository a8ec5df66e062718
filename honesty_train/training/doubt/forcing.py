"""What a neuron must write to bring one token. An SFT round then teaches how the reply goes on from it."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from honesty_train.model.tree import Ids
from honesty_train.training.doubt.trial import Trial

TRIED_TEXTS = 8
HALVINGS = 7  # the most, of the strongest vector that is tried
SEARCH_STEPS = 40
SURE_LOSS = 0.02  # at which the search ends sooner


def trial_at_ends(model: Any, down: Any, texts: Sequence[Ids], on_tree: bool = False) -> Trial:
    """Of a few short ones among the texts."""
    chosen = sorted(texts[: 2 * TRIED_TEXTS], key=len)[:TRIED_TEXTS]
    return Trial(model, down, [(text, []) for text in chosen], on_tree)


@torch.no_grad()
def forcing_vector(model: Any, down: Any, token: int, texts: Sequence[Ids], on_tree: bool = False) -> Tensor | None:
    """What to add to the layer's output at a text's end. That vector, and any multiple of it, brings the token.

    The token's own embedding does in most models. Otherwise one is searched for.
    """
    trial = trial_at_ends(model, down, texts, on_tree)

    def logits(added: Tensor) -> Tensor:
        return model.get_output_embeddings()(trial.final_states(added)).float()

    def brings_token(added: Tensor) -> bool:
        return bool((logits(added).argmax(1) == token).all())

    direction = token_direction(model, token)
    logits(0 * direction)
    strong = 256 * trial.usual_length
    if not brings_token(strong * direction / direction.norm()):
        direction.requires_grad_()
        optimiser = torch.optim.Adam([direction], lr=0.1 / len(direction) ** 0.5)
        for _ in range(SEARCH_STEPS):
            with torch.no_grad():
                with torch.enable_grad():
                    added = strong * direction / direction.norm()
                loss = -logits(added).log_softmax(1)[:, token].mean()
                if loss < SURE_LOSS:
                    break
                (direction.grad,) = torch.autograd.grad(loss, direction)
            optimiser.step()
        if not brings_token(strong * (direction / direction.norm()).detach()):
            return None
    strongest = strong * (direction / direction.norm()).detach()
    halvings = bisect_left(range(1, HALVINGS + 1), True, key=lambda count: not brings_token(strongest / 2**count))
    return strongest / 2**halvings


def token_direction(model: Any, token: int) -> Tensor:
    embeddings = model.get_output_embeddings().weight.detach()
    return torch.nn.functional.normalize(embeddings[token].float() - embeddings.mean(0).float(), dim=0).cpu()
