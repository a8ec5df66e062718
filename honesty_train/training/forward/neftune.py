"""NEFTune (Jain et al., 2023): uniform noise on the input embeddings, within alpha / sqrt(length * hidden size).

The stock hook takes the length of the padded or packed row. Here it is each token's own example's; a token that
several examples share gets one draw, at their mean length.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle


def noise(embeddings: torch.nn.Module, alpha: float, example_lengths: np.ndarray) -> RemovableHandle:
    """A context in which the embeddings are noised. `example_lengths` has an entry for each input token."""

    def add(_module: Any, _inputs: Any, output: Tensor) -> Tensor:
        bounds = torch.as_tensor(alpha / np.sqrt(example_lengths * output.shape[-1]), dtype=torch.float32)
        draws = torch.empty_like(output, dtype=torch.float32).uniform_(-1, 1)
        return (output + draws * bounds.to(output.device).view(*output.shape[:-1], 1)).to(output.dtype)

    return embeddings.register_forward_hook(add)
