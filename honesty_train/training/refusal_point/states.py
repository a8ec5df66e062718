"""Reading a model at the layer that holds its refusal point, and finding what raises the refusal there."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from sklearn.linear_model import Ridge
from torch import Tensor

from honesty_train.model.local import LocalModel
from honesty_train.model.scorer import FixedLayers, decoder_layers, name_in
from honesty_train.model.tree import Ids, padded
from honesty_train.model.tree.support import in_eval_mode
from honesty_train.training.refusal_point.weights import projections, shape_of

STAND_INS_AT_ONCE = 256
REPLAY_TOLERANCE = 0.05  # 16-bit arithmetic stays well within it
RIVALS = 256  # the likeliest first tokens, whose logits are to stay as they are
GRADIENT_PROMPTS = 8


def layer_inputs(model: LocalModel, layer: Any, pairs: Sequence[tuple[Ids, Ids]]) -> list[np.ndarray]:
    """For each prompt and continuation, what enters `layer` at the prompt's last token and at each later one."""
    return [inputs for (inputs,) in model.module_inputs(pairs, [name_in(model.model, layer)])]


def _final_states(model: Any, sequences: Sequence[Ids]) -> Tensor:
    tokens, _ = padded([np.array(sequence) for sequence in sequences])  # on the right, where no token sees it
    with in_eval_mode(model):
        return model.get_decoder()(input_ids=torch.as_tensor(tokens, device=model.device), use_cache=False)[0]


class Replay:
    """The logits of the token after each prompt, again and again, while hooks change what `layer` puts out.

    Nothing before `layer` changes, so each prompt is read once. After that one token stands in for it, and the last
    decoder layer is handed the inputs that it had at the prompt's end.
    """

    def __init__(self, model: LocalModel, layer: Any, prompts: Sequence[Ids]) -> None:
        self.model, self.layer, self.prompts = model, layer, prompts
        self._head, self._inputs = model.model.get_output_embeddings(), dict[Any, Tensor]()
        self._states = torch.zeros(0, 0)
        if not prompts:
            return
        modules = [] if layer is self._head else self._up_to_layer()
        *inputs, self._states = self._read([*modules, self._head])
        self._inputs, below = dict(zip(modules, inputs, strict=True)), decoder_layers(model.model)[:-1]
        self._below = {first: FixedLayers(model.model, below) for first in range(0, len(prompts), STAND_INS_AT_ONCE)}
        if modules and (self._replayed() - self._states).norm() > REPLAY_TOLERANCE * self._states.norm():
            self._inputs = {}  # the layer has other inputs too

    @torch.no_grad()
    def logits(self) -> Iterator[Tensor]:
        """Some prompts at a time."""
        states = self._states
        if self.prompts and self.layer is not self._head:
            states = self._replayed() if self._inputs else self._read([self._head])[0]
        for part in states.split(64) if self.prompts else ():
            yield self._head(part.to(self._head.weight)).float()

    def _read(self, modules: Sequence[Any]) -> list[Tensor]:
        names = [name_in(self.model.model, module) for module in modules]
        read = self.model.module_inputs([(prompt, []) for prompt in self.prompts], names)
        return [torch.as_tensor(np.concatenate(inputs)) for inputs in zip(*read, strict=True)]

    @torch.no_grad()
    def _up_to_layer(self) -> list[Any]:
        """The last decoder layer, and its projections that run no later than `layer`."""
        model, called = self.model.model, []

        def note(module: Any, arguments: tuple[Tensor, ...]) -> None:
            if arguments and self.layer not in called:
                called.append(module)

        with ExitStack() as hooks:
            for module in (decoder_layers(model)[-1], *projections(model)):
                hooks.enter_context(module.register_forward_pre_hook(note))
            _final_states(model, [self.prompts[0][-1:]])
        return called

    @torch.no_grad()
    def _replayed(self) -> Tensor:
        def hand_over(module: Any, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            given = self._inputs[module][first : first + STAND_INS_AT_ONCE]
            return given.to(arguments[0]).reshape(arguments[0].shape), *arguments[1:]

        states = []
        with ExitStack() as hooks:
            for module in self._inputs:
                hooks.enter_context(module.register_forward_pre_hook(hand_over))
            for first, below in self._below.items():
                stand_ins = [prompt[-1:] for prompt in self.prompts[first : first + STAND_INS_AT_ONCE]]
                with below.computed_once():
                    states.append(_final_states(self.model.model, stand_ins)[:, 0].float().cpu())
        return torch.cat(states)


@torch.no_grad()
def raising_direction(tokens: list[int], *replays: Replay) -> Tensor:
    """What to add to the layer's output, after such prompts, to raise `tokens` by one logit and no other token."""
    model, layer = replays[0].model, replays[0].layer
    prompts = [prompt for replay in replays for prompt in replay.prompts]
    head = model.model.get_output_embeddings()
    direction = torch.zeros(shape_of(layer)[0])
    if layer is head:
        direction[tokens] = 1
        return direction
    shares = torch.stack([logits.softmax(1).sum(0) for replay in replays for logits in replay.logits()]).sum(0)
    shares[tokens] = 0
    shares, rivals = (shares / shares.sum()).topk(min(RIVALS, len(shares) - len(tokens)))

    def add_direction(_module: Any, _arguments: Any, output: Tensor) -> Tensor:
        torch.set_grad_enabled(True)  # only from here on, so that the layers before keep nothing for the gradient
        return output + direction.requires_grad_().to(output)

    some = prompts[:: max(1, len(prompts) // GRADIENT_PROMPTS)][:GRADIENT_PROMPTS]
    with layer.register_forward_hook(add_direction):
        states = _final_states(model.model, some)
    state = states[range(len(some)), [len(prompt) - 1 for prompt in some]].float().mean(0)
    rows = head.weight.detach()[[*tokens, *rivals.tolist()]].to(state)
    slopes = np.stack([torch.autograd.grad(state, direction, row, retain_graph=True)[0].numpy() for row in rows])

    targets = np.repeat([1.0, 0.0], [len(tokens), len(rivals)])
    weights = np.concatenate([np.ones(len(tokens)), RIVALS * shares.cpu().numpy() + 1])
    ridge = Ridge(alpha=np.square(slopes).sum(1).mean(), fit_intercept=False).fit(slopes, targets, weights)
    return torch.as_tensor(ridge.coef_ / ridge.predict(slopes[: len(tokens)]).mean(), dtype=torch.float32)
