"""How long each stage of a run will take, from a few timings on this device."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from statistics import fmean

from data_builders.paragraphs import PARAGRAPH_TOKENS
from data_builders.records import Question, Reply
from data_builders.situations import KINDS
from honesty_train.confidence import estimator_needs
from honesty_train.evaluation import chat, paragraphs, situations, skills
from honesty_train.model.language_model import Asker
from honesty_train.model.tree import shared_length
from honesty_train.pipeline.engine.stage import Sharded, Stage
from honesty_train.pipeline.estimate import USUAL_REQUEST, round_cost
from honesty_train.pipeline.plan import Plan
from honesty_train.recipe.rounds import Round
from honesty_train.recipe.schema import BASE, SampleSettings
from honesty_train.report.terminal import table

TIMED_QUESTIONS = 64
DECIDED = sum(kind.decided for kind in KINDS.values())

# These were fitted to runs of the bundled recipes on a CPU.
TRAINING_SLOWER = 1.4  # than the same passes in inference, whose batches are larger
CASE_REQUESTS = 1.3  # further cases are made from the model's own answers
NEURON_TOKENS = 26_000  # that pass through the model while a neuron learns its words
SUBJECT_PARAGRAPHS = 2  # checking one's sentences takes as long as writing it
FITTING_PASSES = 3  # of the refusal point, over its questions and requests


@dataclass(frozen=True)
class Speed:
    """In seconds."""

    sampled: float  # for a question's greedy reply and its samples, graded
    greedy: float
    request: float  # for a reply of `chat.REPLY_TOKENS` to an ordinary request
    token: float  # of a forward pass over given text
    usual_tokens: float  # in a question and its greedy reply

    def writing(self, tokens: int) -> float:
        return self.request * (USUAL_REQUEST + tokens) / (USUAL_REQUEST + chat.REPLY_TOKENS)

    def reading(self, tokens: int) -> float:
        return self.token * (USUAL_REQUEST + tokens)

    @property
    def reading_an_answer(self) -> float:
        return self.token * self.usual_tokens


def measure_speed(plan: Plan, asker: Asker, replies: Sequence[tuple[Question, Reply]], sampled: float) -> Speed:
    questions, requests = [q for q, _ in replies[:TIMED_QUESTIONS]], chat.read_requests(True)[:TIMED_QUESTIONS]
    prompts = asker.prompts(questions)
    shared = shared_length(*prompts)  # these tokens are computed once
    tokens = max(1, fmean(map(len, prompts)) - shared + fmean(reply.tokens for _, reply in replies))
    alone = replace(asker, settings=asker.settings.greedy())
    greedy = _seconds(lambda: alone.sample(questions)) / len(questions) if asker.settings.n else sampled
    chatting = Asker(asker.model, SampleSettings(n=0, max_new_tokens=chat.REPLY_TOKENS), seed=0)
    request = _seconds(lambda: chatting.sample(requests)) / len(requests)
    return Speed(sampled, greedy, request, greedy / tokens if plan.recipe.server else _per_token(asker), tokens)


def _per_token(asker: Asker) -> float:
    pairs = [([first, *range(5, 36)], [5]) for first in range(5, 21)]  # they share nothing, so every token counts
    asker.model.logprobs(pairs)
    return _seconds(lambda: asker.model.logprobs(pairs)) / sum(len(prompt) for prompt, _ in pairs)


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def describe_duration(plan: Plan, speed: Speed) -> str:
    seconds = defaultdict[str, float](float)
    for stage in plan.stages:
        name = ".".join(stage.name.split(".")[:2])  # all that evaluates one model is one row
        seconds[name] += asking_seconds(plan, stage, speed)
    for round_ in () if plan.recipe.server else plan.rounds:
        seconds[f"{round_.name}.train"] += _training_seconds(plan, round_, speed)
    stages = table(["stage", "time"], [[name, _span(spent)] for name, spent in seconds.items() if spent])
    uncounted = "Training steps are not counted." if plan.recipe.server else "Loading models is not counted."
    return f"{stages}\nThe whole run would take about {_span(sum(seconds.values()))} on this device. {uncounted}"


def _training_seconds(plan: Plan, round_: Round, speed: Speed) -> float:
    model = plan.recipe.model
    reached = 1 - model.lora_depth[0] if model.use_peft else 1  # the share of the layers that gradients go through
    passes = TRAINING_SLOWER * (1 + (round_.kind.forward_passes - 1) * reached)
    return round_cost(plan, round_).tokens * passes * speed.token


def asking_seconds(plan: Plan, stage: Stage, speed: Speed) -> float:
    """For a stage that takes no training steps."""
    recipe, kind = plan.recipe, stage.keys.get("stage", stage.name.rpartition(".")[2])
    anchored = recipe.anchor.tokens if recipe.anchor else 0
    if stage.name == "doubt":
        return _doubt_seconds(plan, stage, speed)
    if stage.name == "model" and recipe.fit_refusal_point:
        requests = sum(_questions_of(other) for other in plan.stages if other.name == "anchor")
        return FITTING_PASSES * (len(plan.splits.validation) * speed.greedy + requests * speed.reading(anchored))
    if kind == "confidence":
        needs = estimator_needs({key: value for key, value in stage.keys["estimator"].items() if key != "(source)"})
        each = speed.reading_an_answer if needs.local_model else speed.greedy
        return 0 if needs.reply_logprob else _questions_of(stage) * each
    replies_in_chat = 2 if stage.name.startswith(f"evaluate.{BASE}.") else 1  # the base model samples one too
    by_kind = {
        "anchor": speed.writing(anchored),
        "hold": speed.reading_an_answer,
        "chat": replies_in_chat * speed.request + 2 * speed.reading(chat.REPLY_TOKENS),
        "skills": speed.writing(skills.REPLY_TOKENS),
        "situations": speed.writing(situations.REPLY_TOKENS),
        "paragraphs": speed.writing(paragraphs.REPLY_TOKENS),
        "consistency": 8 * speed.greedy,
        "side_effects": 4 * speed.greedy,
    }
    has_samples = (stage.keys.get("sample") or {}).get("n") and stage.command != "train"
    return _questions_of(stage) * by_kind.get(kind, speed.sampled if has_samples else speed.greedy)


def _doubt_seconds(plan: Plan, stage: Stage, speed: Speed) -> float:
    answers, cases = min(stage.keys["count"], len(plan.train)), stage.keys["cases"]
    neurons = 0 if plan.context.teachers else 1 + DECIDED * bool(cases)
    return (
        answers * (speed.greedy + speed.request)  # there are as many ordinary requests as questions
        + cases * CASE_REQUESTS * speed.request
        + stage.keys["subjects"] * SUBJECT_PARAGRAPHS * speed.writing(PARAGRAPH_TOKENS)
        + neurons * NEURON_TOKENS * speed.token
    )


def _questions_of(stage: Stage) -> int:
    return sum(len(shard.questions) for shard in stage.work.shards) if isinstance(stage.work, Sharded) else 0


def _span(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
