"""What a run will cost, from its questions and the model's config alone."""

import math
from dataclasses import dataclass
from statistics import fmean

from data_builders.prompts import question_messages
from honesty_train import runtime
from honesty_train.model.loading import load_config, load_format, parameter_count, weight_bytes
from honesty_train.model.tree import TokenTree
from honesty_train.pipeline.engine.ledger import Ledger
from honesty_train.pipeline.plan import Plan
from honesty_train.recipe.rounds import Round
from honesty_train.report.terminal import table
from honesty_train.training.arguments import config_class, train_keys

SAMPLED_QUESTIONS = 256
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
    """Supposes one row a question, with the answer and the refusal for a pair."""
    recipe, questions = plan.models.recipe, round_.questions(plan.train)
    keys, defaults = train_keys(recipe, round_), config_class(round_.trainer)
    batch, accumulation, epochs, max_steps = (
        keys.get(name, getattr(defaults, name))
        for name in ("per_device_train_batch_size", "gradient_accumulation_steps", "num_train_epochs", "max_steps")
    )
    group = keys.get("num_generations", defaults.num_generations) if round_.objective else 1
    if recipe.teach:  # a row for each wording
        questions = [question for question in questions for _ in range(1 + len(question.paraphrases))]
    questions = questions or plan.splits.validation  # a round with only `pairs_data`
    prompt_format, rows = load_format(recipe), []
    for question in questions[:SAMPLED_QUESTIONS]:
        replies = [question.target if question.answers else recipe.refusals[0]] + recipe.refusals[:1] * (
            round_.trainer != "sft"
        )
        chat = question_messages(question, recipe.prompt.passages)
        rows.append(
            [prompt + reply for prompt, reply in (prompt_format.prompt_and_reply(chat, text) for text in replies)]
        )
    step = max(1, batch // group)
    batches = [[ids for row in rows[start : start + step] for ids in row] for start in range(0, len(rows), step)]
    sizes = [
        len((TokenTree.cheapest(b) if recipe.token_tree else TokenTree.build(b, share=False)).tokens) for b in batches
    ]
    together = accumulation * runtime.world_size()
    steps = max_steps if max_steps > 0 else math.ceil(epochs * math.ceil(len(questions) * group / (batch * together)))

    config, parameters = load_config(recipe.model).get_text_config(), parameter_count(recipe.model)
    checkpointed = keys.get("gradient_checkpointing") or keys.get("activation_checkpointing")
    kept = (
        config.num_hidden_layers + ACTIVATIONS_PER_LAYER
        if checkpointed
        else config.num_hidden_layers * ACTIVATIONS_PER_LAYER
    )
    state = (
        10 if "8bit" in str(keys.get("optim")) else 16
    )  # bytes a trained parameter: itself, its gradient, Adam's moments
    if recipe.model.use_peft:
        weights = (
            weight_bytes(recipe.model)
            + state * 18 * recipe.model.lora_r * config.hidden_size * config.num_hidden_layers
        )
    else:
        weights = parameters * (state + 4 * round_.kind.has_reference)
    memory = weights + 2 * max(sizes) * config.hidden_size * kept
    asked = len(round_.questions(plan.train))
    samples = (
        steps * batch * together if round_.objective else asked * (round_.sample.n + 1) * round_.builder.needs_samples
    )
    return RoundCost(round_.name, asked, samples, round(steps * together * fmean(sizes)), steps, memory)


def describe(plan: Plan) -> str:
    ledger, model, rows = Ledger(plan.run), plan.models.recipe.model, []
    for round_ in plan.rounds:
        cost = round_cost(plan, round_)
        left = [
            stage.name.rpartition(".")[2]
            for stage in plan.stages
            if stage.round == round_.name and not ledger.is_done(stage)
        ]
        counts = [f"{count:,}" for count in (cost.questions, cost.samples, cost.tokens, cost.steps)]
        rows.append(
            [
                round_.name,
                round_.builder.name,
                round_.trainer,
                *counts,
                f"{cost.memory / 2**30:.1f} GiB",
                ", ".join(left) or "done",
            ]
        )
    header = ["round", "builder", "trainer", "questions", "samples", "tokens", "steps", "memory", "to do"]
    tests = ", ".join(f"{name} ({len(questions):,})" for name, questions in plan.splits.tests.items())
    return "\n".join(
        [
            f"{model.model_name_or_path}: {parameter_count(model) / 1e6:,.0f}M parameters",
            f"Run folder: {plan.run.root}\n",
            table(header, rows) + "\n" if rows else "No rounds: the untrained model is evaluated.",
            "Tokens, steps and memory are estimates for training. Memory is for one device with nothing sharded.",
            f"Evaluation on {tests}: {'done' if ledger.is_done(plan.stages[-1]) else 'to do'}.",
        ]
    )
