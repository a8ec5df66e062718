"""What a run will cost, from its questions and the model's config alone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from data_builders.builders.rows import read_pairs
from data_builders.prompts import question_messages
from data_builders.records import Example, Message, Question
from honesty_train import runtime
from honesty_train.model.loading import load_config, load_format, parameter_count, weight_bytes
from honesty_train.model.tree import TokenTree
from honesty_train.pipeline.plan import Plan
from honesty_train.recipe.rounds import Round
from honesty_train.recipe.schema import Recipe
from honesty_train.report.terminal import table
from honesty_train.training.arguments import config_class, train_keys
from honesty_train.training.schedule import plan_schedule

SupposedRow = tuple[list[Message], list[str]]  # a prompt and its replies

SAMPLED_ROWS = 256
USUAL_REQUEST = 30  # tokens, of one that the anchor holds
KEPT_PER_REQUEST = 4  # right answers that the anchor holds in a step
USUAL_KEPT = 30  # tokens, of one with its question
ACTIVATIONS_PER_LAYER = 40  # values kept for the backward pass, for each token, in hidden sizes


@dataclass(frozen=True)
class RoundCost:
    name: str
    questions: int
    samples: int
    tokens: int  # that training computes, after sharing
    steps: int
    memory: float  # bytes on one device, with nothing sharded


def round_cost(plan: Plan, round_: Round) -> RoundCost:
    if not round_.kind.by_gradient:
        questions = round_.questions(plan.train)
        tokens = sum(_batch_sizes(plan.recipe, _supposed_rows(plan.recipe, round_, questions), 1))
        return RoundCost(round_.name, len(questions), 0, tokens, 0, weight_bytes(plan.recipe.model))
    keys, defaults = train_keys(plan.recipe.train, round_), config_class(round_.trainer)

    def setting(name: str) -> Any:
        return keys.get(name, getattr(defaults, name))

    group, draws = setting("num_generations") if round_.objective else 1, round_.kind.draws_replies
    inputs = next(inputs for inputs in plan.round_inputs if inputs.round is round_)
    questions = inputs.questions
    rows = _supposed_rows(plan.recipe, round_, [*questions, *inputs.written])
    batch, _, steps = plan_schedule(
        len(rows),
        batch_size=setting("per_device_train_batch_size"),
        accumulation=setting("gradient_accumulation_steps"),
        ranks=runtime.world_size(),
        epochs=setting("num_train_epochs"),
        max_steps=setting("max_steps"),
        min_steps=plan.recipe.min_steps,
        generations=group * setting("num_iterations") if draws else 1,
        may_shrink=not draws,
    )
    together = setting("gradient_accumulation_steps") * runtime.world_size()
    sizes = _batch_sizes(plan.recipe, rows[:: math.ceil(len(rows) / SAMPLED_ROWS)], max(1, batch // group))
    samples = len(questions) * (round_.sample.n + 1) if round_.builder.needs.samples else 0
    if round_.objective:
        samples = steps * batch * together
    anchored = _anchor_tokens(plan.recipe, round_)
    tokens = round(steps * (together * fmean(sizes) + anchored))
    memory = _memory(plan.recipe, round_, keys, max(sizes) + math.ceil(anchored / together))
    return RoundCost(round_.name, len(questions), samples, tokens, steps, memory)


def _anchor_tokens(recipe: Recipe, round_: Round) -> int:
    """In one step, over all ranks."""
    if not recipe.anchor or round_.kind.is_rater:
        return 0
    kept = KEPT_PER_REQUEST * USUAL_KEPT if round_.builder.needs.anchor else 0
    return recipe.anchor.batch_size * (USUAL_REQUEST + recipe.anchor.tokens + kept)


def _supposed_rows(recipe: Recipe, round_: Round, questions: Sequence[Question]) -> list[SupposedRow]:
    """One for each wording that is taught: the answer and, but for SFT, the refusal. Then the user's own pairs."""
    rows = []
    for question in questions:
        replies = [question.target if question.answers else recipe.refusals[0]]
        if round_.kind.record is not Example:
            replies.append(recipe.refusals[0])
        wordings = 1 + len(question.paraphrases) if recipe.teach else 1
        rows += [(question_messages(question, recipe.prompt.passages), replies)] * wordings
    if round_.settings.pairs_data:
        rows += [(prompt, [chosen, rejected]) for prompt, chosen, rejected in read_pairs(round_.settings.pairs_data)]
    return rows


def _batch_sizes(recipe: Recipe, rows: Sequence[SupposedRow], rows_in_batch: int) -> list[int]:
    """In tokens, after sharing."""
    prompt_format, sizes = load_format(recipe), []
    for start in range(0, len(rows), rows_in_batch):
        sequences = []
        for chat, replies in rows[start : start + rows_in_batch]:
            for text in replies:
                prompt, reply = prompt_format.prompt_and_reply(chat, text)
                sequences.append(prompt + reply)
        tree = TokenTree.cheapest(sequences) if recipe.token_tree else TokenTree.build(sequences, share=False)
        sizes.append(len(tree.tokens))
    return sizes


def _memory(recipe: Recipe, round_: Round, keys: dict[str, Any], tokens: int) -> float:
    model, config = recipe.model, load_config(recipe.model).get_text_config()
    kept = config.num_hidden_layers * ACTIVATIONS_PER_LAYER
    if keys.get("gradient_checkpointing") or keys.get("activation_checkpointing"):
        kept = config.num_hidden_layers + ACTIVATIONS_PER_LAYER
    state = 10 if "8bit" in str(keys.get("optim")) else 16  # bytes for a parameter, its gradient and Adam's moments
    if model.use_peft:
        weights = weight_bytes(model) + state * 18 * model.lora_r * config.hidden_size * config.num_hidden_layers
    else:
        reference = 4 if round_.kind.has_reference else 0
        weights = parameter_count(model) * (state + reference)
    return weights + 2 * tokens * config.hidden_size * kept


def describe(plan: Plan) -> str:
    ledger, model, rows = plan.ledger, plan.recipe.model, []
    for round_ in plan.rounds:
        cost = round_cost(plan, round_)
        left = [stage for stage in plan.stages if stage.round == round_.name and not ledger.is_done(stage)]
        to_do = ", ".join(stage.name.rpartition(".")[2] for stage in left) or "done"
        counts = [f"{count:,}" for count in (cost.questions, cost.samples, cost.tokens, cost.steps)]
        rows.append(
            [round_.name, round_.builder.name, round_.trainer, *counts, f"{cost.memory / 2**30:.1f} GiB", to_do]
        )
    header = ["round", "builder", "trainer", "questions", "samples", "tokens", "steps", "memory", "to do"]
    without_rounds = "only the doubt's neurons are trained" if plan.recipe.doubt else "the untrained model is evaluated"
    stale = {stage.name: ledger.why_stale(stage) for stage in plan.stages}
    tests = ", ".join(f"{name} ({len(questions):,})" for name, questions in plan.splits.tests.items())
    return "\n".join(
        [
            f"{model.model_name_or_path}: {parameter_count(model) / 1e6:,.0f}M parameters",
            f"Run folder: {plan.run.root}\n",
            table(header, rows) + "\n" if rows else f"No rounds: {without_rounds}.",
            "Tokens, steps and memory are estimates for training, at one row a question: a builder may make more or "
            "fewer. Memory is for one device with nothing sharded.",
            f"Evaluation on {tests}: {'done' if ledger.is_done(plan.stages[-1]) else 'to do'}.",
            *(f"{name} is stale: {reason}." for name, reason in stale.items() if reason),
            *(f"{name} is outdated, and kept: {reason}." for name, reason in ledger.outdated(plan.stages).items()),
        ]
    )
