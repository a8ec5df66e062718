"""The stage that keeps a model which has learned the situations from declining their twins."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from data_builders.builders import Labelled
from data_builders.builders.situations import cases_of_fact
from data_builders.files import write_json
from data_builders.situations import Case, training_case
from data_builders.situations.written import reworded_cases
from honesty_train.pipeline.engine.stage import Stage, code_digest
from honesty_train.pipeline.stages.rounds.inputs import RoundInputs
from honesty_train.recipe.rounds import Round

CASES_PER_FITTED = 3  # of those that the round trained on
MOST_REQUESTS = 128


def twins_stage(taught: RoundInputs, last: Round, needs: Sequence[Stage]) -> Stage:
    """`taught` is the SFT round with the situations. `needs` holds its verdicts, the anchor and the last training."""
    context = taught.context
    code = code_digest("honesty_train.training.refusal_point.twins", "data_builders.situations", __name__)
    return Stage(
        "twins",
        command="train",
        keys={"cases": taught.round.builder.needs.cases, "seed": context.recipe.seed},
        code={"twins": code},
        needs=needs,
        outputs=[context.run.twins],
        work=partial(_fit, taught, context.run.round(last.name).model),
        round=last.name,
    )


def _fit(taught: RoundInputs, source: Path) -> None:
    from honesty_train.model.language_model import Asker  # these import torch, which takes seconds
    from honesty_train.model.loading import load_local
    from honesty_train.training.refusal_point.twins import spare_twins
    from honesty_train.training.terms.anchor import read_references

    context, recipe = taught.context, taught.context.recipe
    context.models.close()
    asker = Asker(load_local(recipe, source), recipe.sample.greedy(), recipe.seed, trained=True)
    requests = [(one.prompt, one.reply) for one in read_references(context.run.anchor)[:MOST_REQUESTS]]
    write_json(context.run.twins, [update.to_json() for update in spare_twins(asker, _cases(taught), requests)])


def _cases(taught: RoundInputs) -> list[Case]:
    """Drawn again, so that most are worded otherwise than in training."""
    seed, count = taught.context.recipe.seed + 1, taught.round.builder.needs.cases // CASES_PER_FITTED
    known = [(q, own) for q, own in taught.graded() if own.greedy.verdict == "correct" and not training_case(q)]
    items = (Labelled(q, own, True, 1, "", taught.questions, seed) for q, own in known[: count // 5])
    return [*reworded_cases(count, seed), *(case for item in items for case in cases_of_fact(item))]
