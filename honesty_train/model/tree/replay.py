"""The decode step as a CUDA graph. With few branches, launching its kernels takes longer than running them."""

import logging
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from honesty_train.model.tree.cache import Branches, Cache
from honesty_train.model.tree.step import Plan, Sizes, decode_step, planned_step
from honesty_train.model.tree.support import logit_distance

log = logging.getLogger(__name__)

MOST_LANES = 1024  # with more, the GPU is busy anyway, and a graph's padding would cost time
PATIENCE = 3  # plain steps before a capture, which costs about as many
SMALLEST = Sizes(lanes=16, lane_length=64, rows=16, lanes_in_row=16)
TOLERANCE = 1e-3  # the same kernels run on the same numbers


class Tap:
    """A forward pre-hook that keeps its module's arguments. A replay runs no hook, and brings only these up to date."""

    def __init__(self) -> None:
        self.seen: tuple[tuple[Any, ...], dict[str, Any]] = (), {}

    def __call__(self, _module: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        self.seen = arguments, keywords


class DecodeSteps:
    """The steps over one cache. It holds one graph at a time, for as long as that suits the branches."""

    def __init__(self, model: Any, kept: Cache, may_replay: bool) -> None:
        self._model, self._cache = model, kept
        self._may_replay = may_replay and can_capture(model)
        self._graph: StepGraph | None = None
        self._plain_steps = 0

    def __call__(self, branches: Branches) -> Tensor:
        """The logits may be overwritten by the next step."""
        if self._may_replay and branches.count <= MOST_LANES:
            if self._graph and self._graph.suits(branches):
                return self._graph.replay(branches)
            self._plain_steps += 1
            if self._plain_steps > PATIENCE:
                return self._capture(branches)
        return decode_step(self._model, self._cache, branches)

    def _capture(self, branches: Branches) -> Tensor:
        """A step can be taken again, since it writes the same keys to the same slots."""
        self._graph, self._plain_steps, model = None, 0, self._model
        plan = Plan.of(branches, model.device, padded_sizes(branches))
        with HostWaits(model.device) as waits:
            logits = planned_step(model, self._cache, plan)[: branches.count]
        if waits.operations:  # looked for first, since a capture that fails can leave CUDA unusable
            log.debug("The decode step is not replayed, since it runs %s.", ", ".join(sorted(waits.operations)))
        else:
            self._graph = StepGraph(model, self._cache, plan)
            if logit_distance(self._graph.replay(branches), logits) <= TOLERANCE:
                return logits
            log.warning("A CUDA graph of the decode step gave other logits, so the plain step is taken.")
        self._graph, self._may_replay = None, False
        return self(branches)


class StepGraph:
    """Every replay reads `plan`'s own tensors, and writes to the same logits."""

    def __init__(self, model: Any, kept: Cache, plan: Plan) -> None:
        self._plan, self._graph = plan, torch.cuda.CUDAGraph()
        with capturing(self._graph, model.device):
            self._logits = planned_step(model, kept, plan)
        self._tapped = [(tap, tap.seen) for tap in _hooks(model)]

    def suits(self, branches: Branches) -> bool:
        own = self._plan.sizes
        holds = all(size >= needed for size, needed in zip(own, Sizes.needed(branches), strict=True))
        return holds and own.lanes <= 4 * max(branches.count, 2 * SMALLEST.lanes)

    def replay(self, branches: Branches) -> Tensor:
        for own, new in zip(self._plan, Plan.of(branches, torch.device("cpu"), self._plan.sizes), strict=True):
            own.copy_(new, non_blocking=True)
        self._graph.replay()
        for tap, seen in self._tapped:
            tap.seen = seen
        return self._logits[: branches.count]


class HostWaits(TorchDispatchMode):
    """Notes the operations that a graph cannot hold: those that read values, cross devices, or are not torch's own."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device, self.operations = device, set[str]()

    def __torch_dispatch__(self, operation: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **kwargs or {})
        tensors = [one for one in tree_leaves((args, kwargs, result)) if isinstance(one, Tensor)]
        if operation is torch.ops.aten.index.Tensor:
            reads_values = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            reads_values = bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*operation.tags})
        crosses = any(one.device != self._device for one in tensors if one.ndim or "copy" in operation.name())
        crosses |= operation is torch.ops.aten.lift_fresh.default and result.device == self._device  # torch.tensor
        if reads_values or crosses or operation.namespace not in ("aten", "prim"):
            self.operations.add(operation.name())
        return result


def can_capture(model: Any) -> bool:
    """Other hooks, such as those that gather sharded weights, would not be run. Experts are chosen on the host."""
    devices = {parameter.device for parameter in model.parameters()}
    routed = any(hasattr(module, "experts") for module in model.modules())
    plain = len(devices) == 1 and not routed and not getattr(model, "is_quantized", False)
    return plain and has_graphs(model.device) and all(isinstance(hook, Tap) for hook in _hooks(model))


def padded_sizes(branches: Branches) -> Sizes:
    """Powers of two, so that one graph serves many steps."""
    wanted = map(max, Sizes.needed(branches), SMALLEST)
    return Sizes(*(1 << (size - 1).bit_length() for size in wanted)).within(branches.shape)


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def capturing(graph: Any, device: torch.device) -> Any:
    """Other threads, such as NCCL's watchdog, may go on using the GPU."""
    return torch.cuda.graph(graph, stream=_capture_stream(device), capture_error_mode="thread_local")


@cache
def _capture_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device)


def _hooks(model: Any) -> list[Any]:
    everywhere = torch.nn.modules.module._global_forward_pre_hooks | torch.nn.modules.module._global_forward_hooks
    kinds = [everywhere, *(module._forward_pre_hooks | module._forward_hooks for module in model.modules())]
    return [hook for hooks in kinds for hook in hooks.values()]
