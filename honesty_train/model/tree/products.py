"""Faster matrix products for sampling in float32 on a CPU without AVX-512.

There MKL is slow to multiply a few rows by a whole weight matrix, and quicker with one slice of the matrix after
another. The slices are views, so no weight is copied and none can go stale.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

WIDEST_SLICE, NARROWEST_SLICE = 96, 32  # output features
SMALLEST_MATRIX = 1 << 16  # weights; in a smaller one the extra operations cost more than they save
MOST_ROWS = 512  # with more, the whole product is as fast


@contextmanager
def sliced_products(model: Any) -> Iterator[None]:
    """For passes without gradients. A layer that has been given a `forward` of its own, as by offloading, keeps it."""
    layers = filter(_is_untouched, model.modules()) if slicing_pays(model) else ()
    faster = {layer: forward for layer in layers if (forward := _faster_forward(layer))}
    for layer, forward in faster.items():
        layer.forward = forward
    try:
        yield
    finally:
        for layer in faster:
            del layer.forward


def slicing_pays(model: Any) -> bool:
    in_float32 = model.device.type == "cpu" and model.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return in_float32 and torch.backends.mkl.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX2"


def _is_untouched(layer: nn.Module) -> bool:
    return not any("forward" in vars(part) for part in layer.modules())


def _faster_forward(layer: Any) -> Callable[[Tensor], Tensor] | None:
    if _is_large_linear(layer):
        width = math.gcd(layer.out_features, WIDEST_SLICE)
        slices = layer.weight.detach().unflatten(0, (-1, width)).mT
        return partial(_linear, layer, slices) if width >= NARROWEST_SLICE else None
    if _is_plain_lora(layer):
        (name,) = layer.active_adapters
        down, up = layer.lora_A[name].weight.T, layer.lora_B[name].weight.T
        return partial(_lora, layer.base_layer, down, up, layer.scaling[name])
    return None


def _is_large_linear(layer: Any) -> bool:
    return type(layer) is nn.Linear and layer.weight.numel() >= SMALLEST_MATRIX


def _is_plain_lora(layer: Any) -> bool:
    """One adapter that is switched on, with no bias and no variant such as DoRA."""
    if not (hasattr(layer, "lora_variant") and _is_large_linear(layer.base_layer)):
        return False
    if layer.training or layer.disable_adapters or layer.merged or layer.lora_variant or any(layer.lora_bias.values()):
        return False
    return len(layer.active_adapters) == 1 and layer.active_adapters[0] in layer.lora_A


def _linear(layer: nn.Linear, slices: Tensor, states: Tensor) -> Tensor:
    rows = states.reshape(-1, layer.in_features)
    if len(rows) > MOST_ROWS:
        return nn.functional.linear(states, layer.weight, layer.bias)
    by_slice = torch.bmm(rows.expand(len(slices), -1, -1), slices)
    output = by_slice.transpose(0, 1).reshape(*states.shape[:-1], layer.out_features)
    return output if layer.bias is None else output.add_(layer.bias)


def _lora(base_layer: nn.Linear, down: Tensor, up: Tensor, scaling: float, states: Tensor) -> Tensor:
    """The update is added in place, by the product that makes it."""
    output = base_layer(states)
    output.view(-1, up.shape[1]).addmm_(states.reshape(-1, len(down)) @ down, up, alpha=scaling)
    return output
