"""Several commands in one `accelerate launch`, since starting the ranks costs more than a tiny run.

Run as a script, this is what each rank executes.
"""

import contextlib
import gc
import io
import json
import os
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

CONFIGS = Path(__file__).parents[1] / "configs"


@dataclass
class Command:
    words: list
    stop_at_step: int | None = None  # the last rank alone gets SIGTERM during this training step
    stop_at_shard: int | None = None  # or after writing this many shards
    list_files: str | None = None  # a folder whose files are noted afterwards
    hub_set: str | None = None  # a CSV file that `datasets` reads, with a cold cache, in place of any Hub set


@dataclass
class Outcome:
    status: int
    log: str
    models_alive: int
    files: list
    hub_reads: int
    out: str
    trained_dtypes: list  # for each training, of the weights that it changes


def launch(config, folder, commands, processes=2):
    """Gives, for each named command, every rank's outcome."""
    folder = Path(folder)
    (folder / "commands.json").write_text(json.dumps({name: vars(c) for name, c in commands.items()}, default=str))
    words = [sys.executable, "-m", "accelerate.commands.launch", "--config_file", CONFIGS / f"{config}.yaml"]
    words += ["--num_processes", processes, "--main_process_port", 0, __file__, folder]
    with (
        (folder / "launch.log").open("w") as log,
        subprocess.Popen(map(str, words), stdout=log, stderr=log) as launcher,
    ):
        try:
            launcher.wait(timeout=1200)
        finally:
            launcher.terminate()  # it ends its ranks
    assert launcher.returncode == 0, (folder / "launch.log").read_text()[-8000:]
    ranks = [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(processes)]
    return {name: [Outcome(**rank[name]) for rank in ranks] for name in commands}


def run_here(command):
    from unittest import mock

    import datasets
    from transformers import PreTrainedModel

    import honesty_train.training.train  # noqa: F401
    from data_builders.sampling import Shard
    from honesty_train import runtime
    from honesty_train.cli import main
    from honesty_train.training.callbacks import Checkpointing

    write, written, dtypes = Shard.write, [], {}

    def signal_if(due):
        if due and runtime.rank() == runtime.world_size() - 1:
            os.kill(os.getpid(), signal.SIGTERM)

    def on_step_begin(_, args, state, control, model, **__):
        dtypes[args.output_dir] = sorted({str(weight.dtype) for weight in model.parameters() if weight.requires_grad})
        signal_if(state.global_step + 1 == command.stop_at_step)

    def write_shard(shard, rows):
        write(shard, rows)
        written.append(shard)
        signal_if(len(written) == command.stop_at_shard)

    def read_hub_set(*_, **__):
        return datasets.DatasetDict.from_csv({"train": command.hub_set}, cache_dir=f"{command.hub_set}.cache")

    gc.freeze()  # each collection would walk all that torch and TRL have imported, and take longer than a tiny stage
    log, out = io.StringIO(), io.StringIO()
    handlers = {number: signal.getsignal(number) for number in runtime.STOP_SIGNALS}
    with (
        mock.patch.object(Checkpointing, "on_step_begin", on_step_begin),
        mock.patch.object(Shard, "write", write_shard),
        mock.patch.object(datasets, "load_dataset", side_effect=read_hub_set) as load_dataset,
        contextlib.redirect_stderr(log),
        contextlib.redirect_stdout(out),
    ):
        status = main([str(word) for word in command.words])
    for number, handler in handlers.items():
        signal.signal(number, handler)
    runtime._signals.clear()
    listed = Path(command.list_files) if command.list_files else None
    files = [str(path.relative_to(listed)) for path in listed.rglob("*")] if listed else []
    gc.collect()
    models = sum(issubclass(type(thing), PreTrainedModel) for thing in gc.get_objects())
    gc.unfreeze()
    return Outcome(
        status, log.getvalue(), models, files, load_dataset.call_count, out.getvalue(), list(dtypes.values())
    )


def weights(folder):
    from safetensors.torch import load_file

    tensors = {name: t for path in Path(folder).glob("*.safetensors") for name, t in load_file(path).items()}
    assert tensors, f"{folder} holds no weights"
    if "lm_head.weight" in tensors and tensors["lm_head.weight"].equal(tensors["model.embed_tokens.weight"]):
        del tensors["lm_head.weight"]  # ZeRO-2 saves a tied head under both names
    return tensors


def assert_same_weights(folder, other, tolerance=0.0):
    import torch

    torch.testing.assert_close(weights(folder), weights(other), rtol=0, atol=tolerance)


def allow_fsdp_without_gpus():
    """FSDP2 works over gloo. accelerate would quietly use DDP instead, which is why a run refuses it."""
    from unittest import mock

    from accelerate import DistributedType, PartialState
    from accelerate.state import AcceleratorState

    from honesty_train.training import sharding

    initialise = AcceleratorState.__init__

    def as_on_gpus(state, *args, fsdp_plugin=None, **kwargs):
        initialise(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin and state.distributed_type == DistributedType.MULTI_CPU:
            state.distributed_type = PartialState._shared_state["distributed_type"] = DistributedType.FSDP
            state.fsdp_plugin = fsdp_plugin
            if state.mixed_precision != "no":
                fsdp_plugin.set_mixed_precision(state.mixed_precision)

    AcceleratorState.__init__ = as_on_gpus
    sharding.torch = mock.Mock()  # which has a GPU


if __name__ == "__main__":
    import torch

    from honesty_train import runtime

    if os.environ.get("ACCELERATE_USE_FSDP") == "true" and not torch.cuda.is_available():
        allow_fsdp_without_gpus()
    folder = Path(sys.argv[1])
    commands = json.loads((folder / "commands.json").read_text())
    outcomes = {}
    for name, command in commands.items():
        outcomes[name] = vars(run_here(Command(**command)))
        (folder / f"rank{runtime.rank()}.json").write_text(json.dumps(outcomes))
        runtime.gather(None)
    runtime.leave()
