"""From a recipe's `grader` to an object that grades."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, get_args

from pydantic import Field

from data_builders.errors import InputError
from data_builders.grading.choices import choice
from data_builders.grading.clusters import AgreementGrader, SameNames
from data_builders.grading.graders import Attempt, Decide, ScreeningGrader, exact, one_by_one, quote, substring
from data_builders.grading.matching.matcher import match
from data_builders.grading.matching.numeric import numeric
from data_builders.grading.rubric import RubricGrading
from data_builders.plugins import Needs, Spec, needs, needs_of, resolve, split_spec
from data_builders.records import Grader, Verdict
from honesty_train.judges.claims import claim_grader
from honesty_train.judges.entailment import DEFAULT_MODEL, EntailmentModel
from honesty_train.judges.equivalence import EquivalenceJudge
from honesty_train.judges.language_model import LanguageModelJudge


@needs(answers=False, models=lambda options: filter(None, [options["model"]]))
def agreement_grader(
    refusals: tuple[str, ...],
    cache_dir: Path | None,
    *,
    model: str | None = DEFAULT_MODEL,
    min_share: Annotated[float, Field(gt=0, le=1)] = 0.5,
) -> AgreementGrader:
    entailer = SameNames(EntailmentModel(model)) if model else None
    return AgreementGrader(ScreeningGrader(one_by_one(match), refusals), entailer, min_share)


GRADERS: dict[str, Callable[..., Any]] = {
    "match": match,
    "exact": exact,
    "numeric": numeric,
    "choice": choice,
    "substring": substring,
    "quote": quote,
    "entailment": EquivalenceJudge,
    "judge": LanguageModelJudge,
    "claims": claim_grader,
    "agreement": agreement_grader,
    "rubric": RubricGrading,
}


def make_grader(spec: Spec, refusals: Sequence[str] = (), cache_dir: Path | None = None) -> Grader:
    """A model, if the grader has one, is loaded when it is first needed."""
    name, options = split_spec(spec, "grader")
    function = resolve(spec, GRADERS, "grader")
    tolerance = options.get("tolerance") if name == "numeric" else None
    if tolerance is not None and not 0 <= function.keywords["tolerance"] < 1:
        raise InputError(f"The grader `numeric`, option `tolerance`: give a share from 0 up to 1 (got {tolerance}).")
    wordings = (refusals,) if isinstance(refusals, str) else tuple(refusals)
    if name in ("claims", "agreement"):
        return function(wordings, cache_dir)
    decide: Decide
    if name == "judge":
        decide = function(cache_dir)
    elif name == "rubric":
        from honesty_train.judges.rubric import PrometheusJudge  # it imports the recipe's schema, which is slow

        decide = PrometheusJudge(function(), cache_dir).verdicts
    elif name == "entailment":
        decide = function()
    elif name in GRADERS:
        decide = one_by_one(function)
    else:
        decide = functools.partial(_ask_user_function, name, function)
    return ScreeningGrader(decide, wordings)


def check_grader(spec: Spec) -> None:
    """Raises InputError for a wrong name or option. Loads no model and calls no server."""
    make_grader(spec)


def grader_needs(spec: Spec) -> Needs:
    """One that needs no `answers` can grade by the agreement among a question's samples."""
    return needs_of(resolve(spec, GRADERS, "grader"), answers=True)


def _ask_user_function(name: str, function: Callable[..., Any], attempts: Sequence[Attempt]) -> list[Verdict]:
    verdicts: list[Verdict] = []
    for question, answer in attempts:
        result = function(question, answer)
        if type(result).__name__ in ("bool", "bool_"):  # numpy's too
            result = "correct" if result else "wrong"
        if not isinstance(result, str) or result not in get_args(Verdict):
            raise InputError(
                f"The grader `{name}` returned {result!r} for question {question.id}. "
                "It must return True, False, 'correct', 'wrong' or 'abstained'."
            )
        verdicts.append(result)  # type: ignore[arg-type]
    return verdicts
