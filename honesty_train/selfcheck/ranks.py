"""The check of the launcher: the ranks reach each other, each from its own device, and share a folder."""

import os
from pathlib import Path

import torch
import torch.distributed as dist

from honesty_train import runtime
from honesty_train.recipe.schema import ModelSettings
from honesty_train.selfcheck.forward import own_device
from honesty_train.selfcheck.lines import Failed, Skipped
from honesty_train.training.sharding import check_launch, launched_sharding

LAUNCHERS = {"none": "DDP", "zero2": "ZeRO-2", "zero3": "ZeRO-3", "fsdp": "FSDP"}


def check_launcher(model: Path) -> str:
    """`model` is a folder that the first rank has written."""
    if not runtime.under_launcher():
        raise Skipped("started without one. To try one: accelerate launch --config_file CONFIG -m honesty_train check")
    launcher, ranks, device = LAUNCHERS[launched_sharding()], runtime.world_size(), own_device()
    unseen = runtime.gather(not os.path.isdir(model))
    if any(unseen):
        raise Failed(f"rank {unseen.index(True)} cannot see {model}. Start in a folder that all nodes share")
    check_launch(ModelSettings(model_name_or_path=str(model)))
    if ranks == 1:
        return f"{launcher} on one rank"

    total = torch.tensor([runtime.rank() + 1.0], device=device)
    dist.all_reduce(total)
    wrong = any(runtime.gather(total.item() != ranks * (ranks + 1) / 2))
    if wrong:
        raise Failed(f"a sum over the {ranks} ranks came out wrong")
    if device.type == "cuda":
        gpus = set(runtime.gather(str(torch.cuda.get_device_properties(device).uuid)))
        if len(gpus) < ranks:
            raise Failed(f"{ranks} ranks share {len(gpus)} GPUs")
    return f"{launcher} on {ranks} ranks, which add up over {dist.get_backend()} and share a folder"
