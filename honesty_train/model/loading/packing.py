"""Weights in the order in which a CPU multiplies them. Otherwise oneDNN sorts them anew for every product."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear, Parameter

from honesty_train.model.scorer import decoder_layers

USUAL_ROWS = 64


class PackedLinear(Linear):
    """It becomes an ordinary layer again as soon as its weight is read, or a gradient must pass through it."""

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        packed: Any = self._parameters["weight"]
        self.__class__ = Linear  # type: ignore[assignment]
        with torch.inference_mode(False):
            self._parameters["weight"] = Parameter(packed.to_dense(), requires_grad=False)
        return self.weight

    def forward(self, input: Tensor) -> Tensor:
        if input.requires_grad or input.dtype != torch.bfloat16:
            return super().forward(input)
        return torch.ops.mkldnn._linear_pointwise.default(input, self._parameters["weight"], self.bias, "none", [], "")


def pack_weights(model: Any) -> None:
    """For a model that is only asked: it cannot be trained or saved afterwards."""
    layers = [layer for layer in decoder_layers(model).modules() if type(layer) is Linear]
    layers = [layer for layer in layers if layer.weight.is_cpu and layer.weight.dtype == torch.bfloat16]
    if layers and not torch.cuda.is_available() and torch.cpu._is_avx512_bf16_supported():
        model.requires_grad_(False)
        for layer in layers:
            packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight, USUAL_ROWS)
            layer.weight, layer.__class__ = Parameter(packed, requires_grad=False), PackedLinear
