"""From a run folder of format 1 to format 2, whose markers name the values and the code behind each result.

The stored recipe is planned again, and each stage that it had begun gets the marker that it would have today. Its code
is marked unknown, so `run RUN_DIR` keeps the result and `run RECIPE` does the cheap stages again.
"""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from data_builders.errors import InputError
from data_builders.files import LARGE_FILE, file_digest, read_json, read_jsonl, write_json, write_text
from honesty_train.pipeline.engine.ledger import Ledger, Marker, new_marker
from honesty_train.pipeline.engine.stage import Sharded, Stage
from honesty_train.pipeline.plan import Plan
from honesty_train.recipe.loading import load_recipe, recipe_text
from honesty_train.recipe.schema import Recipe
from honesty_train.run_dir import FORMAT_VERSION, RunDir

log = logging.getLogger(__name__)


def adopted_markers(run: RunDir, given: Recipe) -> dict[str, Marker]:
    """The new marker of each stage that the folder holds. Nothing is written."""
    old = {path.stem: marker for path in run.markers() if (marker := run.read_marker(path))}
    if not old:
        return {}
    plan = _stored_plan(run, given)
    adopted: dict[str, Marker] = {}
    ledger, is_doubtful = Ledger(run, keeps_outdated=True, adopted=adopted), _may_have_other_inputs(plan)
    for stage in plan.stages:
        expected = ledger.expected_marker(stage)
        if stage.name in old and expected and _holds_its_questions(stage) and not _lacks_kept_rows(stage, plan, old):
            code = {name: "unknown" if is_doubtful else _code_then(name, value) for name, value in stage.code.items()}
            adopted[stage.name] = new_marker(run, stage, expected["inputs"], code) | {"done": old[stage.name]["done"]}
    return adopted


def migrate(ledger: Ledger) -> None:
    """Write the adopted markers. The format's version goes last, so a migration that is cut short is done again."""
    run = ledger.run
    for name, marker in ledger.adopted.items():
        old = run.read_marker(run.marker(name))
        if old and run.checksums(name, old["fingerprint"]).exists():
            checksums = read_json(run.checksums(name, old["fingerprint"]))
            for file in filter(lambda file: _is_large(run.root / file), checksums):
                checksums[file] = file_digest(run.root / file)  # format 1 read only parts of it
            write_json(run.checksums(name, marker["fingerprint"]), checksums)
        write_json(run.marker(name), marker)
    if run.recipe.exists():
        write_text(run.recipe, recipe_text(load_recipe(run.root)))
    manifest = run.read_manifest() | {"format_version": FORMAT_VERSION}
    manifest.pop("unhashed_folders", None)
    write_json(run.manifest, manifest)
    log.info("%s now has format %d, which earlier versions of honesty-train do not open.", run.root, FORMAT_VERSION)


def with_adopted_stages(plan: Plan) -> Plan:
    if not plan.run.is_of_an_earlier_format:
        return plan
    return replace(plan, ledger=replace(plan.ledger, adopted=adopted_markers(plan.run, plan.given)))


def _stored_plan(run: RunDir, given: Recipe) -> Plan:
    stored = run.read_manifest()["model"]
    overrides: dict[str, Any] = {"reuse_runs": []}
    if stored["commit"] is None and not Path(stored["name"]).is_dir():
        overrides["model.model_name_or_path"] = given.model.model_name_or_path  # it has been moved
    try:
        return Plan.of(load_recipe(run.root, overrides), keeps_outdated=True)
    except InputError as error:
        raise InputError(
            f"{run.root} is from an earlier version, and its own recipe is needed to keep its results. {error} "
            f"Mend that in {run.recipe}, or use another `output_dir`."
        ) from error


def _code_then(name: str, today: Any) -> Any:
    """Format 1 had the first version of each costly stage, and the TRL of today."""
    return {"version": 1, "defaults": today}.get(name, "unknown")


def _may_have_other_inputs(plan: Plan) -> bool:
    """The old markers do not say what the questions or a local model were, so either may have changed since."""
    folder, last_run = Path(plan.recipe.model.model_name_or_path), plan.run.manifest.stat().st_mtime
    is_newer = folder.is_dir() and any(file.stat().st_mtime > last_run for file in folder.iterdir() if file.is_file())
    return is_newer or not plan.context.material.is_kept


def _holds_its_questions(stage: Stage) -> bool:
    """A stage that was stopped half-way is not to be finished with other questions. Its first shard tells."""
    if not isinstance(stage.work, Sharded) or stage.name == "anchor" or not stage.work.shards:
        return True
    shard = stage.work.shards[0]
    return not shard.path.exists() or [row["id"] for row in read_jsonl(shard.path)] == [q.id for q in shard.questions]


def _lacks_kept_rows(stage: Stage, plan: Plan, old: dict[str, Marker]) -> bool:
    """Format 1 had no rows for the answers that the anchor keeps. A `hold` stage that is still to do needs them."""
    hold = f"{stage.round}.hold"
    is_to_do = any(other.name == hold for other in plan.stages) and not old.get(hold, {}).get("done")
    return is_to_do and stage.name == f"{stage.round}.build"


def _is_large(file: Path) -> bool:
    return file.is_file() and file.stat().st_size > LARGE_FILE
