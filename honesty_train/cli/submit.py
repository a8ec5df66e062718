"""The `submit` command."""

import logging
from argparse import Namespace

from honesty_train.cli.runs import plan_of

log = logging.getLogger(__name__)


def submit(arguments: Namespace) -> None:
    from honesty_train.cluster.site import load_site
    from honesty_train.recipe.loading import flag_value

    site_keys = {key: arguments.keys.pop(key) for key in list(arguments.keys) if key.startswith("site.")}
    # A time stays text: on the command line, 90 is plainly minutes.
    values = {key: text if key.endswith(".time") else flag_value(text) for key, text in site_keys.items()}
    site = load_site(arguments.site, {key.removeprefix("site."): value for key, value in values.items()})
    plan = plan_of(arguments)

    from honesty_train.cluster import submission
    from honesty_train.pipeline.preflight.checks import check_plan

    check_plan(plan, plan.stages, dry_run=arguments.dry_run)
    if arguments.dry_run:
        scripts = submission.scripts(plan, site)
        for job, text in scripts.items():
            print(f"# ---- {plan.run.job_script(job.name)} ----\n{text}")
        log.info("%d jobs, each to start when the one before it has succeeded. Nothing was submitted.", len(scripts))
    elif submitted := submission.submit(plan, site):
        for job, id_ in submitted:
            print(f"{id_}\t{job.name}")
        log.info("Logs will be in %s.", plan.run.jobs)
    else:
        log.info("Every stage of %s is done. Nothing was submitted.", plan.run.root)
