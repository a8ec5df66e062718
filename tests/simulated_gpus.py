"""Tensors that stay in host memory, but claim to be on `cuda:N` and obey CUDA's rules of placement.

A device is a label on a tensor's storage, so views and parameters keep it. No kernel of CUDA's is run.
"""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

HOST = torch.device("cpu")
INDEXING = {"__getitem__", "__setitem__"}
ACROSS_DEVICES = {"copy_", "__set__", "view_as", "expand_as", "_has_compatible_shallow_copy_type"}


def device_of(tensor):
    return getattr(tensor.untyped_storage(), "simulated_device", HOST)


class SimulatedGpus(TorchFunctionMode):
    def __torch_function__(self, function, _types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), function.__name__
        if name == "__get__":
            return _attribute(function, *args)
        if name == "cpu":
            return _moved(args[0], HOST)
        if name == "to":
            return _to(*args, **kwargs)
        if name in ("numpy", "__array__") and device_of(args[0]) != HOST:
            raise TypeError(f"A tensor on {device_of(args[0])} cannot become an array.")
        if name in ACROSS_DEVICES:
            return function(*args, **kwargs)
        if kwargs.get("device") is not None:
            return _moved(function(*args, **kwargs | {"device": HOST}), kwargs["device"])
        device = _indexed_device(*args) if name in INDEXING else _common_device(name, (args, kwargs))
        result = function(*args, **kwargs)
        if device != HOST:
            for tensor in _tensors(result):
                tensor.untyped_storage().simulated_device = device
        return result


def _tensors(values):
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


def _attribute(getter, tensor):
    device = device_of(tensor)
    claimed = {"device": device, "is_cuda": device != HOST, "is_cpu": device == HOST}
    name = getter.__self__.__name__ if hasattr(getter.__self__, "__name__") else None
    return claimed[name] if name in claimed else getter(tensor)


def _moved(tensor, device):
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", 0)
    if device == device_of(tensor):
        return tensor
    copy = tensor.clone()
    copy.untyped_storage().simulated_device = device
    return copy


def _to(tensor, *args, device=None, dtype=None, copy=False, non_blocking=False):
    for given in args:
        if isinstance(given, torch.Tensor):
            device, dtype = device_of(given), given.dtype
        elif isinstance(given, torch.dtype):
            dtype = given
        elif given is not None and not isinstance(given, bool):
            device = given
    return _moved(tensor.to(dtype or tensor.dtype, copy=copy), device_of(tensor) if device is None else device)


def _indexed_device(tensor, index, value=None):
    """An index may also be on the host."""
    device = device_of(tensor)
    for part in _tensors(index):
        if device_of(part) not in (HOST, device):
            raise RuntimeError(f"An index on {device_of(part)} cannot be used on {device}.")
    return _common_device("assignment", (tensor, value)) if _tensors(value) else device


def _common_device(name, values):
    """A scalar on the host goes with any device."""
    devices = {device_of(tensor) for tensor in _tensors(values) if tensor.ndim or device_of(tensor) != HOST}
    if len(devices) > 1:
        raise RuntimeError(f"`{name}` got tensors on {' and '.join(sorted(map(str, devices)))}.")
    return devices.pop() if devices else HOST
