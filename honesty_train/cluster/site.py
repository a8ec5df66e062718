"""A cluster's settings: the keys of the file that `submit --site` takes. docs/scaling.md describes them."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, StringConstraints

from data_builders.errors import InputError
from honesty_train.recipe.loading import merge, nested, read_yaml
from honesty_train.recipe.messages import validated
from honesty_train.recipe.schema import NullIsEmpty, OneOrMore, Section

# Options that the chain of jobs rests on, and what to do instead.
OURS = {
    "array": "set `sample.array`",
    "dependency": "each job depends on the one before it",
    "signal": "set `save_seconds`",
    "chdir": "jobs run in the folder that they are submitted from",
    "ntasks": "a job has one task on each node, which starts a process for each GPU",
    "ntasks-per-node": "a job has one task on each node, which starts a process for each GPU",
    "wrap": "put shell lines in `setup`",
}


def _options(given: dict[str, Any]) -> dict[str, Any]:
    options = {name.replace("_", "-"): value for name, value in given.items()}
    for name, value in options.items():
        if name in OURS:
            raise ValueError(f"`{name}` cannot be set: {OURS[name]}")
        if isinstance(value, list | dict) or not str(value).isprintable():
            raise ValueError(f"`{name}` takes one line of text, a number, or true")
        if name in ("time", "time-min") and not isinstance(value, str | None):
            raise ValueError(f'write `{name}` in quotes, as in "4:00:00": YAML reads a bare 4:00:00 as 14400')
    return options


OptionName = Annotated[str, StringConstraints(pattern=r"^[a-z][a-z0-9_-]*$")]
Options = Annotated[dict[OptionName, Any], NullIsEmpty, AfterValidator(_options)]
VariableName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]
Words = Annotated[list[str], BeforeValidator(lambda value: shlex.split(value) if isinstance(value, str) else value)]


class Resources(Section):
    sbatch: Options = Field(default_factory=dict)
    config_file: str = "ddp"
    processes_per_node: int | None = Field(None, gt=0)


class SampleResources(Resources):
    array: int = Field(1, gt=0)


class Site(Section):
    sbatch: Options = Field(default_factory=dict)
    srun: Options = Field(default_factory=dict)
    modules: Annotated[list[str], OneOrMore] = Field(default_factory=list)
    setup: str = ""
    env: Annotated[dict[VariableName, str], NullIsEmpty] = Field(default_factory=dict)
    container: Words = Field(default_factory=list)
    python: str | None = None
    save_seconds: int = Field(300, gt=0, lt=65536)
    sample: Annotated[SampleResources, NullIsEmpty] = SampleResources()
    build: Annotated[Resources, NullIsEmpty] = Resources()
    train: Annotated[Resources, NullIsEmpty] = Resources()
    evaluate: Annotated[Resources, NullIsEmpty] = Resources()

    def resources(self, command: str) -> Resources:
        return getattr(self, command)

    def options(self, command: str) -> dict[str, Any]:
        """A stage's own over the shared ones."""
        return self.sbatch | self.resources(command).sbatch


def load_site(path: str | None, overrides: Mapping[str, Any]) -> Site:
    if path and not Path(path).expanduser().is_file():
        raise InputError(f"There is no site file {path}. Start from slurm/site.yaml.")
    values = read_yaml(Path(path).expanduser()) if path else {}
    for key, value in overrides.items():
        values = merge(values, nested(key, value))
    return validated(Site, values, path or "The site settings")
