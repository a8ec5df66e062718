"""The stage that sends the finished metrics to the trackers that the recipe names in `report_to`."""

from pathlib import Path

from honesty_train.evaluation.trackers import check_trackers, scalars, send
from honesty_train.pipeline.engine.stage import Stage
from honesty_train.pipeline.stages.context import Context

# The `train` keys that say where a tracker keeps its runs.
DESTINATION_KEYS = ("project", "trackio_space_id", "trackio_bucket_id", "trackio_static_space_id", "hub_private_repo")


def tracking_stage(context: Context, measure: Stage) -> Stage | None:
    """A stage of its own, so that a tracker's outage costs no result, and one can be named after the run."""
    recipe, run = context.recipe, context.run
    sections = [recipe.train | round_.settings.train for round_ in context.rounds] or [recipe.train]
    reporting = [section for section in sections if _trackers(section.get("report_to"))]
    if not reporting:
        return None
    trackers = list(dict.fromkeys(name for section in reporting for name in _trackers(section["report_to"])))
    check_trackers(trackers)
    arguments = {key: reporting[-1][key] for key in DESTINATION_KEYS if key in reporting[-1]}
    arguments["run_name"] = f"{recipe.train.get('run_name') or Path(recipe.output_dir).name}-evaluate"
    return Stage(
        "trackers",
        command="evaluate",
        keys={"report_to": trackers, **arguments},
        needs=[measure],
        outputs=[],
        work=lambda: send(scalars(run.read_metrics()), trackers, arguments, run),
    )


def _trackers(report_to: object) -> list[str]:
    names = report_to if isinstance(report_to, list) else [report_to]
    return [str(name) for name in names if name and name != "none"]
