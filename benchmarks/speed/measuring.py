"""Times, tokens, memory and the matrix-product rate."""

import importlib.util
import resource
import threading
import time
from contextlib import ExitStack
from dataclasses import dataclass
from statistics import fmean, median

import torch

from benchmarks.speed.workload import DEVICE
from honesty_train.model.loading import fast_dtype


@dataclass(frozen=True)
class Result:
    rates: list  # items a second, in each repeat
    tokens: float | None  # through the layers, for each item
    flops: float | None  # in the weights' matrix products, for each item
    memory: int | None  # peak bytes
    setting: str
    busy: float | None = None  # the share of the time in which a GPU ran a kernel

    @property
    def rate(self):
        return median(self.rates)


def clock():
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


class Busy(threading.Thread):
    """Asks the driver, from `start` until `share`, for how much of the time a kernel runs. It needs nvidia-ml-py."""

    def __init__(self):
        super().__init__(daemon=True)
        self._percents, self._done = [], threading.Event()

    def run(self):
        while DEVICE == "cuda" and importlib.util.find_spec("pynvml") and not self._done.wait(0.2):
            self._percents.append(torch.cuda.utilization())

    def share(self):
        self._done.set()
        return fmean(self._percents) / 100 if self._percents else None


def peak_memory():
    if DEVICE == "cuda":
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def _passes():
    return 2 if torch.is_grad_enabled() else 1


class Counter(ExitStack):
    """What passes through models. A pass with gradients costs twice: LoRA's frozen weights get none of their own."""

    def __init__(self, *models):
        super().__init__()
        self.tokens = self.flops = 0
        for model in models:
            self._watch(model.get_input_embeddings(), model.get_output_embeddings(), model)

    def _watch(self, embeddings, head, model):
        weights = sum(p.numel() for name, p in model.named_parameters() if ".layers." in name and p.ndim == 2)

        def count_layers(_module, inputs):
            self.tokens += inputs[0].numel()
            self.flops += 2 * weights * inputs[0].numel() * _passes()

        def count_head(_module, inputs):
            self.flops += 2 * head.out_features * inputs[0].numel() * _passes()

        self.enter_context(embeddings.register_forward_pre_hook(count_layers))
        self.enter_context(head.register_forward_pre_hook(count_head))

    def reset(self):
        self.tokens = self.flops = 0


def matrix_rate():
    """The best FLOP/s of a large square product, in the dtype that the models use."""
    size = 8192 if DEVICE == "cuda" else 2048
    matrix, seconds = torch.randn(size, size, device=DEVICE, dtype=fast_dtype()), []
    for _ in range(8):
        started = clock()
        matrix @ matrix
        seconds.append(clock() - started)
    return 2 * size**3 / min(seconds)
