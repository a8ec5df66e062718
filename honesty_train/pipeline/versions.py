"""What an upgrade can change about a stage's result.

A cheap stage has the digest of its code, so nobody need remember to mark a change. A costly one has a version, which
is raised by hand when its result changes. tests/released/test_net.py notices that.
"""

import logging

from honesty_train.pipeline.engine.stage import code_digest
from honesty_train.run_dir import RunDir

log = logging.getLogger(__name__)

SAMPLING_VERSION = 1  # of every stage that draws replies
ANCHOR_VERSION = 1
HOLD_VERSION = 3
TRAINING_VERSION = 2
REFUSAL_POINT_VERSION = 2
DOUBT_VERSION = 8


def reading_code() -> dict[str, str]:
    readers = [f"data_builders.{name}" for name in ("questions", "tables", "documents", "faq")]
    return {"readers": code_digest(*readers)}


def grader_code() -> dict[str, str]:
    graders = [f"data_builders.{name}" for name in ("grading", "corrections", "doubt")]
    return {"grader": code_digest(*graders, "honesty_train.judges")}


def metrics_code() -> dict[str, str]:
    packages = ("evaluation", "metrics", "confidence", "report", "pipeline.stages.evaluation.measure")
    modules = [f"honesty_train.{name}" for name in packages]
    return {"metrics": code_digest(*modules, "data_builders.paragraphs")} | grader_code()


def say_if_outdated(run: RunDir) -> None:
    """For the commands that use a finished run as it is stored."""
    marker = run.read_marker(run.marker("evaluate"))
    if marker and marker.get("code") != metrics_code():
        log.info(
            "This run's figures and threshold come from another version of the grader or the metrics. "
            "`honesty-train run %s --dry_run` lists what is outdated.",
            run.root,
        )
