"""Whether the length limit and the grader fit the questions and their reference answers."""

import math
from collections.abc import Sequence
from statistics import fmean

import numpy as np

from data_builders.grading.claims import is_long
from data_builders.grading.text import foreign_languages
from data_builders.plugins import split_spec
from data_builders.records import Question
from honesty_train.recipe.schema import Recipe

MEASURED = 2000  # references
WITHOUT_REFERENCES = 256  # tokens
ENGLISH_GRADERS = ("match", "entailment", "claims")
SHORT_ANSWER_GRADERS = ("match", "exact", "substring", "entailment", "numeric")


def fitting_limit(recipe: Recipe, questions: Sequence[Question]) -> int:
    """Room for nearly every reference, and for a reply that is somewhat wordier."""
    lengths = _token_counts(recipe, [*(q.target for q in questions if q.answers)][:MEASURED])
    if not lengths:
        return WITHOUT_REFERENCES
    return math.ceil(max(1.25 * np.percentile(lengths, 95), *_token_counts(recipe, recipe.refusals))) + 4


def misfits(recipe: Recipe, questions: Sequence[Question]) -> list[str]:
    answered = [question for question in questions if question.answers and not question.choices][:MEASURED]
    if not answered:
        return []
    limit, grader = recipe.sample.max_new_tokens, split_spec(recipe.grader, "grader")[0]
    too_long = fmean(length >= limit for length in _token_counts(recipe, [q.target for q in answered]))
    stopped = fmean(any(stop in q.target for stop in recipe.sample.stop) for q in answered)
    paragraphs = fmean(map(is_long, answered))
    recipes = "The recipe `long_answers` fits long answers, and `own_knowledge` those that the model cannot know."
    warnings = []
    if too_long > 0.1:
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
