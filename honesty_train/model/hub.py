"""Models on the Hub: a name's commit, their files, and the commits that run.json pins so that a run mixes no two."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from data_builders.errors import InputError
from data_builders.files import write_json
from honesty_train.recipe.schema import ModelSettings
from honesty_train.run_dir import RunDir

NEEDED = ("*.json", "*.safetensors", "*.jinja", "*.model", "*.txt", "*.tiktoken", "*.py")
SECOND_COPIES = ("original/*", "consolidated*", "onnx/*", "metal/*", "openvino/*")  # the weights in other formats
GATED = "For a gated model, accept its terms and set HF_TOKEN."
_in_force: ContextVar["Pins | None"] = ContextVar("pins", default=None)


def current_commit(name: str, revision: str | None = None) -> str | None:
    """None for a local folder."""
    if Path(name).is_dir():
        if not Path(name, "config.json").is_file():
            raise InputError(f"{name} has no config.json. To start from a run's result, `export` it first.")
        return None
    import huggingface_hub

    try:
        config = huggingface_hub.hf_hub_download(name, "config.json", revision=revision)
    except Exception as error:  # the Hub client's errors share no base class
        cause = str(error).strip().splitlines()[0]
        raise InputError(
            f"`{name}` is neither a folder nor a Hub model that can be reached: {cause} {GATED}"
        ) from error
    return Path(config).parent.name


def download(name: str, commit: str | None, *, pickles: bool = False) -> Path:
    """The folder that holds the model."""
    if Path(name).is_dir():
        return Path(name)
    import huggingface_hub

    wanted = [*NEEDED, "*.bin"] if pickles else list(NEEDED)
    try:
        folder = huggingface_hub.snapshot_download(
            name, revision=commit, allow_patterns=wanted, ignore_patterns=list(SECOND_COPIES)
        )
    except Exception as error:  # the Hub client's errors share no base class
        raise InputError(f"Cannot fetch `{name}`: {' '.join(str(error).split())[:400]} {GATED}") from error
    return Path(folder)


def pin_base_model(settings: ModelSettings, run: RunDir) -> dict[str, Any]:
    """The name and revision that the recipe asks for, with the commit that the run began with, or today's."""
    name, revision = settings.model_name_or_path, settings.model_revision
    stored = run.read_manifest()["model"] if run.manifest.exists() else None
    if stored and (stored["name"], stored["revision"]) == (name, revision) and not Path(name).is_dir():
        return stored
    return {"name": name, "revision": revision, "commit": current_commit(name, revision)}


class Pins:
    """The Hub commits of critics, judges, reward models and the rewriter. Each is pinned when it is first needed."""

    def __init__(self, run: RunDir) -> None:
        self.run = run
        self.commits: dict[str, str] = {}
        self._recording = False

    def commit(self, name: str) -> str | None:
        """None for a local folder."""
        if Path(name).is_dir():
            return current_commit(name)
        if name not in self.commits:
            self.commits |= self._stored()  # another process may have pinned it meanwhile
        if name not in self.commits:
            self.commits[name] = str(current_commit(name))
            if self._recording:
                self.record()
        return self.commits[name]

    def record(self) -> None:
        """Write the commits into run.json, now and as more are pinned."""
        self._recording = True
        stored = self._stored()
        if self.commits.keys() - stored.keys():
            write_json(self.run.manifest, self.run.read_manifest() | {"commits": self.commits | stored})

    @contextmanager
    def in_force(self) -> Iterator[None]:
        """Graders and estimators, the user's own too, load their models themselves. Inside this they load the run's."""
        token = _in_force.set(self)
        try:
            yield
        finally:
            _in_force.reset(token)

    def _stored(self) -> dict[str, str]:
        return self.run.read_manifest().get("commits", {}) if self.run.manifest.exists() else {}


def pinned_commit(name: str) -> str | None:
    """The `revision` with which to load a model that helps the run. None outside a run."""
    pins = _in_force.get()
    return pins.commit(name) if pins else None
