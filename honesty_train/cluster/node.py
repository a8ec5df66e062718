"""What `srun` starts once on each node of a job: the launcher for that node's ranks, shielded from stop signals."""

import argparse
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

from data_builders.errors import InputError, did_you_mean
from data_builders.files import write_text
from honesty_train import runtime
from honesty_train.recipe.loading import read_yaml, shipped

if TYPE_CHECKING:
    from honesty_train.training.sharding import Sharding

PORT_WAIT_SECONDS = 600  # the first node may still be pulling its container


def main() -> int:
    parser = argparse.ArgumentParser(prog="job.sbatch", allow_abbrev=False)
    parser.add_argument("--address", required=True, help=argparse.SUPPRESS)
    parser.add_argument("--config_file", default="ddp", help="a launcher config, or a bundled one's name")
    parser.add_argument("--processes_per_node", type=int, help="default: one for each GPU")
    parser.add_argument("words", nargs=argparse.REMAINDER, metavar="COMMAND ...")
    arguments = parser.parse_args()
    stop_file = Path(os.environ[runtime.STOP_FILE_VARIABLE])
    for number in runtime.STOP_SIGNALS:
        signal.signal(number, lambda *_: stop_file.touch())
    try:
        command = _command(arguments, stop_file.with_name("port"))
    except InputError as error:
        print(f"honesty-train: error: {error}", file=sys.stderr)
        return _failed(2, stop_file)
    # SLURM signals every process of the job. The launcher would answer by killing its ranks within 30 s, whatever
    # time the site grants. The ranks unblock the signals for themselves.
    status = subprocess.call(command, preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, runtime.STOP_SIGNALS))
    return _failed(128 - status if status < 0 else status, stop_file) if status else 0


def _failed(status: int, stop_file: Path) -> int:
    """`srun` now signals the other nodes, which take that for preemption. The mark keeps the job from requeueing."""
    if stop_file.exists():
        return runtime.STOPPED_EXIT_STATUS
    if stop_file.parent.is_dir():
        write_text(stop_file.with_name("failed"), str(status))
    return status


def _command(arguments: argparse.Namespace, port_file: Path) -> list[str]:
    config, words = find_config(arguments.config_file), _with_part(arguments.words)
    nodes, node = int(os.environ["SLURM_JOB_NUM_NODES"]), int(os.environ["SLURM_NODEID"])
    processes = nodes * (arguments.processes_per_node or _gpus() or 1)
    check_processes(config, processes)
    if processes == 1 and sharding_of(config) == "none":
        return [sys.executable, "-m", "honesty_train", *words]
    options = {
        "config_file": config,
        "num_machines": nodes,
        "machine_rank": node,
        "num_processes": processes,
        "main_process_ip": arguments.address,
        "main_process_port": _choose_port(port_file) if node == 0 else _await_port(port_file),
        "rdzv_backend": "static",
        "deepspeed_multinode_launcher": "standard",
    }
    launcher = [sys.executable, "-m", "accelerate.commands.launch", "--quiet"]
    for name, value in options.items():
        launcher += [f"--{name}", str(value)]
    # torchrun reads each word as a template.
    return [*launcher, "-m", "honesty_train", *(word.replace("$", "$$") for word in words)]


def _with_part(words: list[str]) -> list[str]:
    if "SLURM_ARRAY_TASK_ID" not in os.environ or any(word.partition("=")[0] == "--part" for word in words):
        return words
    if words[:1] != ["sample"]:
        raise InputError("Only `sample` can be a job array. Give other commands several nodes or GPUs.")
    return [*words, f"--part={_array_part()}"]


def _array_part() -> str:
    names = ("ID", "MIN", "MAX", "COUNT")
    task, first, last, count = (int(os.environ[f"SLURM_ARRAY_TASK_{name}"]) for name in names)
    step = max(1, int(os.environ.get("SLURM_ARRAY_TASK_STEP", 1)))
    if last - first != step * (count - 1):
        raise InputError("The array's indices have gaps, so some parts would have no task. Use --array=0-N.")
    return f"{(task - first) // step}/{count}"


def _gpus() -> int:
    """Not from CUDA_VISIBLE_DEVICES, which a job without GPUs inherits from the shell that submitted it."""
    listed = os.environ.get("SLURM_STEP_GPUS", "")
    return int(os.environ.get("SLURM_GPUS_ON_NODE", len(listed.split(",")) if listed else 0))


def _choose_port(port_file: Path) -> int:
    """One that is free now: a fixed one, or one made from the job's id, can clash with another job on the node."""
    with socket.socket() as probe:
        probe.bind(("", 0))
        port = probe.getsockname()[1]
    write_text(port_file, str(port))
    return port


def _await_port(port_file: Path) -> int:
    deadline = time.monotonic() + PORT_WAIT_SECONDS
    while time.monotonic() < deadline:
        if not port_file.parent.is_dir():
            break
        if port_file.name in os.listdir(port_file.parent):  # NFS would remember a failed look-up of the file itself
            return int(port_file.read_text())
        time.sleep(0.2)
    raise InputError(f"This node cannot see {port_file}. Submit from a folder that all nodes share.")


def find_config(name: str) -> Path:
    """A path, or a bundled name such as `zero3`."""
    path = Path(name).expanduser()
    if path.is_file():
        return path.resolve()
    bundled = {path.stem: path for path in shipped("configs").glob("*.yaml")}
    if name not in bundled:
        raise InputError(f"There is no launcher config file or bundled config `{name}`. {did_you_mean(name, bundled)}")
    return bundled[name]


def sharding_of(config: Path) -> "Sharding":
    values = read_yaml(config)
    if values.get("distributed_type") == "DEEPSPEED":
        return "zero3" if values.get("deepspeed_config", {}).get("zero_stage") == 3 else "zero2"
    return "fsdp" if values.get("distributed_type") == "FSDP" else "none"


def check_processes(config: Path, processes: int) -> None:
    if processes > 1 and read_yaml(config).get("distributed_type") not in ("MULTI_GPU", "DEEPSPEED", "FSDP"):
        raise InputError(f"{config} starts one process, and the job has room for {processes}. Use the config `ddp`.")


if __name__ == "__main__":
    sys.exit(main())
