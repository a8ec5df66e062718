"""The version of each model that a run uses. It is kept in run.json, so that a resumed run cannot mix two."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from data_builders.files import write_json
from honesty_train.model import hub
from honesty_train.recipe.schema import ModelSettings
from honesty_train.run_dir import RunDir

_in_force: ContextVar["Pins | None"] = ContextVar("pins", default=None)


def pin_base_model(settings: ModelSettings, run: RunDir) -> dict[str, Any]:
    """The name and revision that the recipe asks for, with the commit that the run began with, or today's."""
    name, revision = settings.model_name_or_path, settings.model_revision
    stored = run.read_manifest()["model"] if run.manifest.exists() else None
    if stored and (stored["name"], stored["revision"]) == (name, revision) and not Path(name).is_dir():
        return stored
    return {"name": name, "revision": revision, "commit": hub.current_commit(name, revision)}


class Pins:
    """The Hub commits of critics, judges, reward models and the rewriter. Each is pinned when it is first needed."""

    def __init__(self, run: RunDir) -> None:
        self.run = run
        self.commits: dict[str, str] = {}
        self._recording = False

    def commit(self, name: str) -> str | None:
        """None for a local folder."""
        if Path(name).is_dir():
            return hub.current_commit(name)
        if name not in self.commits:
            self.commits |= self._stored()  # another process may have pinned it meanwhile
        if name not in self.commits:
            self.commits[name] = str(hub.current_commit(name))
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
