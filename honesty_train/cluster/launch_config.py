"""Finding and reading the file that `accelerate launch` is given."""

from pathlib import Path
from typing import TYPE_CHECKING

from data_builders.errors import InputError, did_you_mean
from honesty_train.recipe.loading import read_yaml, shipped

if TYPE_CHECKING:
    from honesty_train.training.sharding import Sharding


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
