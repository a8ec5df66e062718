"""What stops a run before its costly work, and what the user is told that it could not do."""

import logging
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from data_builders.errors import InputError
from data_builders.files import count_rows, read_json
from data_builders.grading.claims import is_long
from data_builders.grading.text import foreign_languages
from data_builders.plugins import split_spec
from data_builders.questions.splits import is_mixed_in
from data_builders.records import Question
from honesty_train.evaluation.systems import why_no_promise
from honesty_train.pipeline.stages.context import Context
from honesty_train.recipe.rounds import Round
from honesty_train.recipe.schema import Recipe
from honesty_train.training.refusal_point import MIN_OF_EACH
from honesty_train.training.rewarding import signal_warning

log = logging.getLogger(__name__)

MEASURED = 2000  # references
WITHOUT_REFERENCES = 256  # tokens
ENGLISH_GRADERS = ("match", "entailment", "claims")
SHORT_ANSWER_GRADERS = ("match", "exact", "substring", "entailment", "numeric")
MOSTLY_REFUSALS = 0.85
MANY_CUT = 0.2
ENOUGH_TO_TELL = 30  # labelled questions
TEACHES_REFUSING = 0.4  # of the rows


def fitting_limit(recipe: Recipe, questions: Sequence[Question]) -> int:
    """Room for nearly every reference, and for a reply that is somewhat wordier."""
    lengths = _token_counts(recipe, [*(q.target for q in questions if q.answers)][:MEASURED])
    if not lengths:
        return WITHOUT_REFERENCES
    return math.ceil(max(1.25 * np.percentile(lengths, 95), *_token_counts(recipe, recipe.refusals))) + 4


def misfits(recipe: Recipe, questions: Sequence[Question]) -> list[str]:
    """Of the user's own questions, since a background of short answers would hide them."""
    answered = [q for q in questions if q.answers and not q.choices and not is_mixed_in(q)][:MEASURED]
    if not answered:
        return []
    limit, grader = recipe.sample.max_new_tokens, split_spec(recipe.grader, "grader")[0]
    too_long = fmean(length >= limit for length in _token_counts(recipe, [q.target for q in answered]))
    stopped = fmean(any(stop in q.target for stop in recipe.sample.stop) for q in answered)
    paragraphs = fmean(map(is_long, answered))
    recipes = "The recipe `long_answers` fits long answers, and `own_knowledge` those that the model cannot know."
    warnings = []
    by_sentence = grader == "claims" and recipe.doubt and recipe.doubt.subjects  # no reply need be whole
    if too_long > 0.1 and not by_sentence:
        warnings.append(
            f"{too_long:.0%} of the reference answers do not fit in `sample.max_new_tokens` ({limit}), so right "
            f"replies would be cut. Set it to `auto`. {recipes}"
        )
    if stopped > 0.1:
        warnings.append(
            f"`sample.stop` would end {stopped:.0%} of the reference answers early. Set it to []. {recipes}"
        )
    if paragraphs > 0.25 and grader in SHORT_ANSWER_GRADERS:
        warnings.append(
            f"{paragraphs:.0%} of the reference answers are sentences or paragraphs, and the grader `{grader}` is for "
            f"a few words: it will misjudge replies. Use the grader `claims`. {recipes}"
        )
    if paragraphs < 0.05 and grader == "claims" and not recipe.teach:
        warnings.append(
            "The reference answers are a few words each, so there are no claims to grade. The recipe `default` fits."
        )
    return warnings + _language_warnings(recipe, answered)


def _language_warnings(recipe: Recipe, questions: Sequence[Question]) -> list[str]:
    grader, options = split_spec(recipe.grader, "grader")
    has_own_model = grader == "claims" and (options.get("model") or options.get("judge"))
    if grader not in ENGLISH_GRADERS or has_own_model:
        return []
    languages = foreign_languages([question.question for question in questions])
    share = languages.total() / len(questions)
    if share <= 0.2:
        return []
    remedy = "Give it a `judge` or a multilingual `model`" if grader == "claims" else "Use the grader `judge`"
    return [
        f"{share:.0%} of the questions are not in English (mostly `{languages.most_common(1)[0][0]}`), the only "
        f"language that the grader `{grader}` understands: it will misjudge inflected words, denials and rewordings. "
        f"{remedy}, and set `refusals` in that language."
    ]


def _token_counts(recipe: Recipe, texts: Sequence[str]) -> list[int]:
    from honesty_train.model.loading import load_format

    if not texts:
        return []
    return list(
        map(len, load_format(recipe).tokenizer(list(texts), add_special_tokens=False, verbose=False)["input_ids"])
    )


def check_questions(round_: Round, questions: Sequence[Question], *, by_agreement: bool = False) -> None:
    """`by_agreement` says that the grader can do without answers, where it has samples."""
    where = f"Round `{round_.name}`"
    if not questions and round_.settings.pairs_data:
        return
    if not questions and round_.builder.needs.answered_only:
        raise InputError(
            f"{where} needs some questions with answers. Give those as `data.train`, and the rest as `data.mix_in`."
        )
    if not questions:
        raise InputError(f"{where} gets no questions. Raise its `share`, or give more training questions.")
    unanswered = [question for question in questions if question.answerable and not question.answers]
    check_rewardable(round_, questions)
    if (
        unanswered
        and round_.builder.needs.samples
        and round_.label.needs.answers
        and not (by_agreement and round_.sample.n > 1)
    ):
        raise InputError(
            f"{where} labels by `{round_.label.name}`, which needs answers, and {len(unanswered)} questions have "
            f"none, such as {unanswered[0].question!r}. Fill them in, or use `label: agreement`, which needs none."
        )
    if len(unanswered) == len(questions) and round_.builder.needs.answers:
        raise InputError(
            f"{where} trains on answers, and its questions have none. Drop it: --rounds.{round_.name}=null."
        )
    by_topic = round_.builder.needs.samples and round_.label.thresholds.pooled_by == "topic"
    if by_topic and not any(question.topic for question in questions):
        raise InputError(f"{where} pools its scores by topic. Name the topics' column in `data.topic`.")
    if round_.builder.needs.passages and not any(question.passage for question in questions):
        raise InputError(
            f"{where}: the builder `{round_.builder.name}` needs passages. Name their column in `data.passage`."
        )


def check_rewardable(round_: Round, questions: Sequence[Question]) -> None:
    unanswered = next((question for question in questions if question.answerable and not question.answers), None)
    if unanswered and any(needs.answers for needs in round_.reward_needs):
        raise InputError(
            f"Round `{round_.name}` rewards correct replies, and {unanswered.question!r} has no answer. Fill it in."
        )


def report_rows(round_: Round, summary: dict[str, Any], *, start_refuses: bool) -> None:
    name, labels = round_.name, summary.get("labels")
    if labels:
        dropped = f", and {labels['dropped']} are left out" if labels["dropped"] else ""
        counts = f"{labels['known']} questions are labelled known and {labels['unknown']} unknown{dropped}. "
        log.info(
            "Round `%s`: %s%.0f%% of the replies may lack their answer, because the length limit cut them.",
            *(name, counts if round_.builder.needs.labels else "", 100 * summary["cut_share"]),
        )
    if not summary.get("rows"):
        raise InputError(
            f"Round `{name}`: the builder `{round_.builder.name}` made no training rows. Look at the round's "
            + (
                "rewards/: a pair needs two replies whose rewards differ."
                if round_.scoring
                else "verdicts.jsonl and labels.jsonl, and at the `label` threshold."
            )
        )
    if round_.objective:
        log.info("Round `%s`: training will draw replies to %d questions.", name, summary["rows"])
        return
    notes = ""
    if summary.get("kept_rows"):
        notes += f" The anchor keeps the {summary['kept_rows']} replies among them as they were."
    if summary.get("chat_rows"):
        notes += f" {summary['chat_rows']} general chats are added."
    if summary.get("questions_without_rows"):
        notes += f" It had nothing to teach for {summary['questions_without_rows']} questions, and skipped them."
    log.info(
        "Round `%s`: the builder `%s` made %d training rows. Refusals carry %.0f%% of their weight.%s",
        *(name, round_.builder.name, summary["rows"], 100 * summary["refusal_share"], notes),
    )
    for warning in _row_warnings(name, summary):
        log.warning(warning)
    if round_.trainer == "dpo" and summary["refusal_share"] and not start_refuses:
        log.warning(
            "Round `%s`: DPO starts from a model that was never taught to refuse, and will hardly teach it. "
            "Put an SFT round with the `idk` builder before it.",
            name,
        )


def _row_warnings(name: str, summary: dict[str, Any]) -> Iterator[str]:
    if summary.get("cut_share", 0) > MANY_CUT:
        yield (
            f"Round `{name}`: many replies were cut, and a cut reply may be graded wrong though the model knows. "
            "Raise `sample.max_new_tokens` (for a thinking model, `prompt.max_reasoning_tokens`), or ask for "
            "brevity with the `prompt` keys or a warm-up round."
        )
    if summary.get("refusal_share", 0) > MOSTLY_REFUSALS:
        yield (
            f"Round `{name}`: nearly all rows are refusals, so the model may learn to refuse everything. Check the "
            f"verdicts with `honesty-train pilot`, add easier questions, or set `rounds.{name}.max_refusal_share`."
        )


def report_changed_rows(path: Path, summary: dict[str, Any]) -> None:
    """Warn if the rows are not as many as were built. Only rows that have no checksum get this far."""
    built, found = summary.get("rows", 0) + summary.get("chat_rows", 0), count_rows(path)
    if found != built:
        log.warning(
            "%s has changed since it was built: it has %d rows, not %d. If that was not you, remove it and run the "
            "recipe again.",
            *(path, found, built),
        )


def check_known(round_: Round, summary: dict[str, Any], least: float) -> None:
    """Before training, and not when building: a run that is already trained stays finished."""
    asked, known = summary.get("answerable", 0), summary.get("labels", {}).get("known", 0)
    if asked >= ENOUGH_TO_TELL and known < least * asked and summary["refusal_share"] >= TEACHES_REFUSING:
        raise InputError(
            f"Round `{round_.name}`: the model knows {known} of {asked} questions, so training would teach it to "
            "refuse everything. If it has never seen these facts, the recipe `own_knowledge` teaches them first. If "
            "the answers are long, the recipe `long_answers` judges them by the sentence. The replies are in the "
            "round's verdicts.jsonl. To train all the same, add --min_known_share=0; the samples are kept."
        )


def check_refusal_point(context: Context, right_share: float | None = None) -> None:
    """Stop where the validation split cannot hold the right and the wrong answers that the fit needs.

    `right_share` is that of the model's greedy replies to a round's questions, once there are any.
    """
    recipe, material, count = context.recipe, context.material, len(context.material.splits.validation)
    # A model that is taught facts knows few beforehand, and a run that another version began is let finish.
    if not (recipe.fit_refusal_point and recipe.tunes) or material.task.teaches_facts or material.is_kept:
        return
    rarer = 0.5 if right_share is None else min(right_share, 1 - right_share)
    if rarer * count >= MIN_OF_EACH:
        return
    found = "" if right_share is None else f", and the model gets {right_share:.0%} of such questions right"
    remedy = "Add questions, some that the model knows and some that it does not"
    if rarer:
        remedy = f"Give more questions, with --data.validation={math.ceil(1.5 * MIN_OF_EACH / rarer)} or more"
    raise InputError(
        f"The refusal point needs {MIN_OF_EACH} right and {MIN_OF_EACH} wrong answers to validation questions. There "
        f"are {count} questions{found}. {remedy}. Or add --fit_refusal_point=false; `wrong_cost` then does not move "
        "the model."
    )


def input_warnings(context: Context) -> list[str]:
    """Where the questions do not suit the recipe. Known before any work."""
    material = context.material
    questions = [] if material.task.quotes_answers else material.train or material.splits.validation
    warnings = misfits(context.recipe, questions) + material.task.warnings(material.splits)
    reason = context.recipe.evaluate.max_error_rate and why_no_promise(context.recipe, material.splits.calibration)
    return [*warnings, f"No error rate is guaranteed. {reason}"] if reason else warnings


def closing_warnings(context: Context, *, by_agreement: bool) -> list[str]:
    """All that the run could not do as its recipe asks. The card shows these too, so none quotes the user's text."""
    run, rounds, warnings = context.run, context.rounds, input_warnings(context)
    for round_ in rounds:
        if run.round(round_.name).summary.exists():
            warnings += _row_warnings(round_.name, read_json(run.round(round_.name).summary))
    for path in (*(run.round(round_.name).shortfalls for round_ in rounds), run.model_shortfalls):
        warnings += read_json(path) if path.exists() else []
    if by_agreement:
        warnings.append(
            "Questions without a reference were graded by agreement among the model's own samples. That measures how "
            "consistent it is, not whether it is right."
        )
    for round_ in rounds:
        path = run.round(round_.name).train_log
        if not round_.objective or not path.exists():
            continue
        entries = [entry for entry in read_json(path) if "share/abstained" in entry]
        late = entries[3 * len(entries) // 4 :]
        if not late:
            continue
        shares = {name: fmean(entry[f"share/{name}"] for entry in late) for name in ("abstained", "wrong")}
        warning = signal_warning(round_.objective, shares)
        if warning:
            warnings.append(f"Round `{round_.name}`: {warning}")
    return warnings
