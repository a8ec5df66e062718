"""The lines of `honesty-train check`, in order, each with what to do if it fails."""

import gc
import io
import os
import shutil
import sys
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path
from typing import TextIO

import torch

from honesty_train import runtime
from honesty_train.recipe.schema import Recipe
from honesty_train.selfcheck import forward
from honesty_train.selfcheck.lines import Line, run_lines, shown
from honesty_train.selfcheck.runs import Trials, check_launcher

DRIVER = "Install a build of torch that suits this device and its driver, and check that nothing else fills its memory."
VERSIONS = "Reinstall honesty-train in a fresh environment, so that torch, transformers, TRL and peft fit together."
PLAIN_PATH = "Set `token_tree: false` in your recipes, which is slower and gives the same results."
LAUNCH = "Start from a config in configs/. For a fault in the network, try NCCL_DEBUG=INFO and NCCL_SOCKET_IFNAME."


def run_check(recipe: Recipe | None, out: TextIO) -> bool:
    """Prints a line for each check, and says whether none failed. `recipe` names a model to check as well."""
    gc.freeze()  # a run collects garbage between stages, and would spend most of its time on the libraries' objects
    folder = runtime.on_main(_make_folder)
    log, counts = io.StringIO(), Counter[str]()
    try:
        for line, result in run_lines(checklist(folder, recipe), log):
            counts[result.status] += 1
            if runtime.is_main() or result.alone:
                print(shown(line, result), file=out, flush=True)
            if result.alone:
                _keep_log(folder, log)
                os._exit(1)  # an orderly exit would wait for the other ranks. The launcher ends them.
        if runtime.is_main():
            print(
                f"{counts['ok']} passed, {counts['FAILED']} failed, {counts['skipped']} skipped.", file=out, flush=True
            )
    finally:
        gc.unfreeze()
        if counts["FAILED"]:
            _keep_log(folder, log)
        elif runtime.is_main():
            shutil.rmtree(folder)
    runtime.gather(None)  # the launcher ends all ranks once one has exited with a failure
    return not counts["FAILED"]


def checklist(folder: Path, recipe: Recipe | None = None) -> list[Line]:
    trials = Trials(folder)
    ready = ("toy model", "launcher") if runtime.under_launcher() else ("toy model",)
    in_training = f"{VERSIONS} If it passes without the launcher, use another launcher config."
    lines = [
        *_device_lines(),
        Line("token tree", forward.check_tree, PLAIN_PATH),
        Line("two GPUs", forward.check_spread, "Sample through a `server`, or with `model.load_in_4bit`.", rank=0),
        Line("toy model", trials.prepare, f"Check that {folder.parent} has room. {VERSIONS}", rank=0),
        Line("launcher", partial(check_launcher, trials.model), LAUNCH, ("toy model",)),
        Line("full tuning", trials.full_tuning, in_training, ready),
        Line("SFT", trials.sft, in_training, ready),
        Line("bfloat16", trials.bfloat16, "Set `model.dtype: float32` in your recipes.", ready),
        Line("DPO", trials.dpo, in_training, ready),
        Line("KTO", trials.kto, in_training, ready),
        Line("GRPO", trials.grpo, in_training, ready),
        Line("QLoRA", trials.qlora, "See `python -m bitsandbytes`, or train without `model.load_in_4bit`.", ready),
        Line("NEFTune", trials.neftune, f"Leave out `train.neftune_noise_alpha`. {VERSIONS}", ("SFT",)),
        Line("resuming", trials.resuming, f"Give each round the time to finish unbroken. {VERSIONS}", ("NEFTune",)),
        Line("export", trials.export, f"Until then, load a run's model/ folder with peft. {VERSIONS}", ("SFT",)),
    ]
    if recipe:
        template = "Change the `prompt` keys, or mend the chat template that is saved with the model."
        memory = f"If memory is short, add --model.load_in_4bit=true. If the tree is at fault: {PLAIN_PATH}"
        lines += [
            Line("template", partial(forward.check_template, recipe), template, rank=0),
            Line("forward pass", partial(forward.check_forward_pass, recipe), memory, ("template",), rank=0),
        ]
    return lines


def _device_lines() -> list[Line]:
    if runtime.world_size() > 1:
        own = partial(forward.check_device, forward.own_device())
        lines = [Line(f"rank {rank}", own, DRIVER, rank=rank) for rank in range(runtime.world_size())]
    else:
        devices = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
        lines = [Line(name, partial(forward.check_device, torch.device(name)), DRIVER) for name in devices]
    if not torch.cuda.is_available():
        lines.append(Line("GPU", forward.skip_without_gpu, DRIVER))
    return lines


def _make_folder() -> Path:
    """Nodes share no temporary folder, and must share the working one."""
    one_node = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) == runtime.world_size()
    return Path(tempfile.mkdtemp(prefix="honesty-train-check-", dir=None if one_node else Path.cwd()))


def _keep_log(folder: Path, log: io.StringIO) -> None:
    if not folder.is_dir():  # this rank's node does not share it
        return
    (folder / f"rank{runtime.rank()}.log").write_text(log.getvalue(), encoding="utf-8")
    if runtime.is_main() or "Traceback" in log.getvalue():
        print(f"The runs and rank{runtime.rank()}.log, with any tracebacks, are kept in {folder}.", file=sys.stderr)
