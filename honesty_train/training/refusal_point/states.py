"""Reading a model at the layer that holds its refusal point, and finding what raises the refusal there."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from sklearn.linear_model import Ridge
from torch import Tensor

from honesty_train.model.local import LocalModel
from honesty_train.model.scorer import decoder_layers
from honesty_train.model.tree import Ids, padded
from honesty_train.model.tree.support import in_eval_mode
from honesty_train.training.refusal_point.weights import projections, shape_of

TOKENS_AT_ONCE = 2048
STAND_INS_AT_ONCE = 256
REPLAY_TOLERANCE = 0.05  # 16-bit arithmetic stays well within it
RIVALS = 256  # the likeliest first tokens, whose logits are to stay as they are
GRADIENT_PROMPTS = 8


@torch.no_grad()
def layer_inputs(model: LocalModel, layer: Any, pairs: Sequence[tuple[Ids, Ids]]) -> list[np.ndarray]:
    """For each prompt and continuation, what enters `layer` at the prompt's last token and at each later one."""
    if layer is model.model.get_output_embeddings():
        return model.hidden_states(pairs, depth=1.0)
    inputs: list[np.ndarray] = []
    seen: list[Tensor] = []
    at_once = max(1, TOKENS_AT_ONCE // max((len(prompt) + len(rest) for prompt, rest in pairs), default=1))
    with layer.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0])):
        for first in range(0, len(pairs), at_once):
            batch = pairs[first : first + at_once]
            shape = _final_states(model.model, [prompt + rest for prompt, rest in batch]).shape
            for row, (prompt, rest) in zip(seen.pop().reshape(*shape[:2], -1), batch, strict=True):
                inputs.append(row[len(prompt) - 1 : len(prompt) + len(rest)].float().cpu().numpy().copy())
    return inputs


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
        self.inputs: dict[Any, list[Tensor]] = {}
        if not prompts or layer is model.model.get_output_embeddings():
            self.states: Tensor | None = self._read_again() if prompts else torch.zeros(0, 0)
            return
        self.states = None
        at_once = max(1, TOKENS_AT_ONCE // max(map(len, prompts)))
        real = torch.cat([self._record(prompts[first : first + at_once]) for first in range(0, len(prompts), at_once)])
        if (self._replayed() - real).norm() > REPLAY_TOLERANCE * real.norm():  # the layer has other inputs too
            self.inputs = {}

    @torch.no_grad()
    def logits(self) -> Iterator[Tensor]:
        """Some prompts at a time."""
        head, states = self.model.model.get_output_embeddings(), self.states
        if states is None:
            states = self._replayed() if self.inputs else self._read_again()
        for part in states.split(64) if self.prompts else ():
            yield head(part.to(head.weight)).float()

    def _read_again(self) -> Tensor:
        return torch.as_tensor(np.concatenate(self.model.hidden_states([(p, []) for p in self.prompts], depth=1.0)))

    @torch.no_grad()
    def _record(self, prompts: Sequence[Ids]) -> Tensor:
        """Adds these prompts' inputs, and returns their final states."""
        model, rows, ends = self.model.model, range(len(prompts)), [len(prompt) - 1 for prompt in prompts]
        seen: dict[Any, Tensor] = {}

        def keep(module: Any, arguments: tuple[Tensor, ...]) -> None:
            if self.layer not in seen and arguments:
                seen[module] = arguments[0].reshape(len(prompts), -1, arguments[0].shape[-1])[rows, ends].cpu()

        with ExitStack() as hooks:
            for module in (decoder_layers(model)[-1], *projections(model)):
                hooks.enter_context(module.register_forward_pre_hook(keep))
            states = _final_states(model, prompts)
        for module, inputs in seen.items():
            self.inputs.setdefault(module, []).append(inputs)
        return states[rows, ends].float().cpu()

    @torch.no_grad()
    def _replayed(self) -> Tensor:
        given: dict[Any, Tensor] = {}

        def hand_over(module: Any, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            return given[module].to(arguments[0]).reshape(arguments[0].shape), *arguments[1:]

        states = []
        with ExitStack() as hooks:
            for module in self.inputs:
                hooks.enter_context(module.register_forward_pre_hook(hand_over))
            whole = {module: torch.cat(parts) for module, parts in self.inputs.items()}
            for first in range(0, len(self.prompts), STAND_INS_AT_ONCE):
                given |= {module: inputs[first : first + STAND_INS_AT_ONCE] for module, inputs in whole.items()}
                stand_ins = [prompt[-1:] for prompt in self.prompts[first : first + STAND_INS_AT_ONCE]]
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
