"""What a neuron must write to bring one token. An SFT round then teaches how the reply goes on from it."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor

from honesty_train.model.scorer import decoder_layers
from honesty_train.model.tree import Ids, padded
from honesty_train.model.tree.support import in_eval_mode
from honesty_train.training.doubt.sites import can_speak

TRIED_TEXTS = 8
HALVINGS = 7  # the most, of the strongest vector that is tried
SEARCH_STEPS = 40
SURE_LOSS = 0.02  # at which the search ends sooner


class Trial:
    """Runs some texts with a vector added to a layer's output at their ends."""

    def __init__(self, model: Any, down: Any, texts: Sequence[Ids]) -> None:
        self.model, self.down, texts = model, down, sorted(texts[: 2 * TRIED_TEXTS], key=len)[:TRIED_TEXTS]
        self.ids = torch.as_tensor(padded([np.array(text) for text in texts])[0], device=model.device)
        self.ends = list(range(len(texts))), [len(text) - 1 for text in texts]
        self.usual_length = 0.0  # of the output there
        layers = decoder_layers(model) if can_speak(model) else ()
        self._below = list(takewhile(lambda layer: down not in layer.modules(), layers))
        self._from_below: list[Any] = []

    def at_ends(self, states: Tensor) -> Tensor:
        return states.reshape(*self.ids.shape, -1)[self.ends]

    def final_states(self, added: Tensor) -> Tensor:
        def add(_module: Any, _arguments: Any, output: Tensor) -> Tensor:
            torch.set_grad_enabled(added.requires_grad)  # only from here on, so that the layers before keep nothing
            self.usual_length = float(self.at_ends(output).detach().float().norm(dim=1).median())
            shaped = output.detach().reshape(*self.ids.shape, -1).clone()
            shaped[self.ends] += added.to(shaped)
            return shaped.reshape(output.shape)

        if self._from_below or not self._below:
            once: Any = skipped(self._below, *self._from_below or [None])
        else:
            once = self._below[-1].register_forward_hook(lambda _, __, output: self._from_below.append(output))
        with once, self.down.register_forward_hook(add), in_eval_mode(self.model):
            return self.at_ends(self.model.get_decoder()(input_ids=self.ids, use_cache=False)[0])


@torch.no_grad()
def forcing_vector(model: Any, down: Any, token: int, texts: Sequence[Ids]) -> Tensor | None:
    """What to add to the layer's output at a text's end. That vector, and any multiple of it, brings the token.

    The token's own embedding does in most models. Otherwise one is searched for.
    """
    trial = Trial(model, down, texts)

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


@contextmanager
def skipped(layers: Sequence[Any], output: Any) -> Iterator[None]:
    """Inside, the layers compute nothing, and give what the last of them gave before."""
    forwards = [layer.forward for layer in layers]
    for layer in layers:
        layer.forward = lambda *_, **__: output
    try:
        yield
    finally:
        for layer, forward in zip(layers, forwards, strict=True):
            layer.forward = forward
