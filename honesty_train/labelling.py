"""Labelling questions and building training rows, for a training script of your own.

A run's stages call the same sampler, grader, label rules and builders.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from datasets import Dataset

from data_builders.builders import Labelled, find_builder
from data_builders.builders.records import refusal_for
from data_builders.builders.rows import RowWriter
from data_builders.errors import InputError
from data_builders.labels import find_label_rule, grade_samples
from data_builders.plugins import Spec
from data_builders.questions import questions_from_rows
from data_builders.records import Question, Samples
from data_builders.sampling import draw_samples
from honesty_train.judges import grader_needs, make_grader
from honesty_train.model.language_model import Asker, Finisher
from honesty_train.model.local import LocalModel
from honesty_train.recipe.messages import validated
from honesty_train.recipe.schema import SampleSettings

REFUSALS = ("I don't know.",)
UNFIT_FOR_TRL = {
    "weight": "give every row the same weight",
    "masked": "train on the masked spans too",
    "reasoning": "teach a thinking model to skip its reasoning",
    "cut": "teach the model to stop in mid-sentence",
}


def label(
    model: Any,
    tokenizer: Any,
    questions: Iterable[Mapping[str, Any]],
    n: int = 10,
    *,
    system: str | None = None,
    template_kwargs: Mapping[str, Any] | None = None,
    grader: Spec = "match",
    rule: Spec | None = None,
    refusals: Sequence[str] = REFUSALS,
    seed: int = 0,
    **sample: Any,
) -> Dataset:
    """Ask a model each question, grade its replies, and say which questions it knows. The model is left as it was.

    Args:
        model: A transformers or peft model, with its `tokenizer`.
        questions: Dicts or a Dataset, with the columns of a file of questions: `question` and `answers` at least.
        n: The samples for each question, beside the greedy reply.
        system: A system message. `build` puts it into the rows, as it does `template_kwargs`.
        grader: A grader, named as in a recipe.
        rule: A label rule. By default, half of the samples must be right, or with `n=0` the greedy reply.
        refusals: The wordings that count as a refusal, beside those that the grader knows.
        **sample: A recipe's other `sample` keys, such as `temperature` and `max_new_tokens`.

    Returns:
        A row for each question, with `question`, `answers`, the greedy `reply` and its `verdict`, the rule's `score`
        and `known`. The column `record` holds all that `build` needs. Questions that the rule drops are left out.

    Example:
        >>> labelled = label(model, tokenizer, [{"question": "What is the capital of Peru?", "answers": ["Lima"]}])
        >>> labelled["known"]
    """
    settings = validated(SampleSettings, {"n": n, **sample}, "label")
    labeller = find_label_rule(rule or ("share_correct" if n else "greedy"))
    asked = list({question.id: question for question in questions_from_rows(questions)}.values())
    if labeller.needs.clusters or labeller.needs.lowest_logprob or labeller.thresholds.pooled_by == "embedding":
        raise InputError(f"The label rule `{labeller.name}`, with these options, works only in a recipe.")
    if settings.decoding or not settings.max_new_tokens:
        raise InputError("`decoding` and `max_new_tokens: auto` work only in a recipe.")
    if n < labeller.needs.min_samples:
        raise InputError(f"The label rule `{labeller.name}` needs `n` of at least {labeller.needs.min_samples}.")
    unanswered = [question for question in asked if question.answerable and not question.answers]
    if unanswered and labeller.needs.answers and grader_needs(grader).answers:
        raise InputError(f'{unanswered[0].question!r} has no answer. Fill it in, or use `rule="agreement"`.')

    wrapped = LocalModel.wrap(model, tokenizer, system=system, template_kwargs=template_kwargs)
    asker = Asker(wrapped, settings, seed, score_answers=labeller.needs.answer_logprob)
    drawn = zip(asked, draw_samples(Finisher(asker), asked, n), strict=True)
    graded = list(zip(asked, grade_samples(make_grader(grader, refusals), drawn), strict=True))
    # A thinking model is asked with its thinking off, unless told otherwise. TRL must be told the same.
    switch = {"enable_thinking": False} if "enable_thinking" in str(tokenizer.chat_template) else {}
    prompt = {"system": system, "template_kwargs": switch | dict(template_kwargs or {})}
    rows = []
    for (question, samples), mark, score in zip(graded, *labeller.apply(graded), strict=True):
        if mark != "dropped":
            record = {"question": question.to_json(), "samples": samples.to_json(), "prompt": prompt}
            rows.append(
                {
                    "id": question.id,
                    "question": question.question,
                    "answers": list(question.answers),
                    "reply": samples.greedy.text,
                    "verdict": samples.greedy.verdict,
                    "score": score,
                    "known": mark == "known",
                    "record": json.dumps(record),
                }
            )
    return Dataset.from_list(rows)


def build(
    labelled: Iterable[Mapping[str, Any]], builder: Spec = "idk", *, refusals: Sequence[str] = REFUSALS, seed: int = 0
) -> Dataset:
    """Turn labelled questions into a Dataset that an unmodified TRL trainer takes.

    Args:
        labelled: The result of `label`. You may filter it, or change `known` and `score`.
        builder: A builder, named as in a recipe: `idk` for SFTTrainer, `idk_pairs` for DPOTrainer, `judged_replies`
            for KTOTrainer, or `prompts` for GRPOTrainer.
        refusals: The wordings to teach.

    Raises:
        InputError: For rows that TRL would train on wrongly without a word, such as weighted ones.

    Example:
        >>> trainer = SFTTrainer(model, train_dataset=build(labelled, "idk"))
    """
    chosen, rows = find_builder(builder), list(labelled)
    if not rows or any("record" not in row for row in rows):
        raise InputError("`build` takes the rows that `label` gave, at least one, with their column `record`.")
    needs = chosen.needs
    if needs.rewards or needs.teacher or needs.retrieval or needs.drafts or needs.cases:
        raise InputError(f"The builder `{chosen.name}` needs more than samples, so it works only in a recipe.")
    records = [json.loads(row["record"]) for row in rows]
    questions = [Question.from_json(record["question"]) for record in records]
    wordings, built = [refusals] if isinstance(refusals, str) else list(refusals), []
    for row, record, question in zip(rows, records, questions, strict=True):
        samples, refusal = Samples.from_json(record["samples"]), refusal_for(question, wordings, seed)
        item = Labelled(question, samples, row["known"], row["score"], refusal, questions, seed)
        writer = RowWriter(chosen, chosen.trainer, wordings, **record["prompt"])
        built += [_for_trl(one, chosen.name) for one in writer.rows([item])]
    if not built:
        raise InputError(f"The builder `{chosen.name}` made no rows of these questions.")
    return Dataset.from_list(built)


def _for_trl(row: dict[str, Any], builder: str) -> dict[str, Any]:
    for column, fault in UNFIT_FOR_TRL.items():
        if column in row:
            raise InputError(f"`{builder}` gave a row with `{column}`, and TRL would {fault}. Use `idk`, or a recipe.")
    if "question" in row:  # a GRPO row, whose reward reads these columns
        question = Question.from_json(row["question"])
        return row | {
            "question": question.question,
            "answers": list(question.answers),
            "answerable": question.answerable,
        }
    return {column: value for column, value in row.items() if column != "keep"}
