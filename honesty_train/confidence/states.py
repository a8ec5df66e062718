"""Estimators that read the model's hidden states, or a head that a round trained on them."""

from dataclasses import replace
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from data_builders.builders.explaining import WORDS, lead_in
from data_builders.doubt import first_sentence
from data_builders.errors import InputError
from data_builders.plugins import needs, split_spec
from data_builders.prompts import question_messages
from honesty_train.confidence.consensus import entropies
from honesty_train.confidence.evidence import Evidence, Raw, in_runs
from honesty_train.judges.entailment import DEFAULT_MODEL
from honesty_train.model.language_model import LanguageModel
from honesty_train.model.store import ModelStore
from honesty_train.recipe.schema import Recipe

Depth = Annotated[float, Field(ge=0, le=1)]  # as a share of the layers
Position = Literal["both", "question", "answer", "last"]

RIDGE = 0.001
ENTROPY_SAMPLES = 10

_probing = needs(local_model=True, features=True, before_answer=lambda options: options["position"] == "question")


@_probing
def probe(
    evidence: Evidence,
    *,
    depth: Depth = 0.8,
    position: Position = "both",
    classifier: Literal["logistic", "mlp", "mass_mean"] = "logistic",
) -> list[Raw]:
    """Features for a probe of correctness.

    At the `question` it is P(IK) (Kadavath et al., 2022) on frozen weights. `mlp` is SAPLMA (Azaria and Mitchell,
    2023) with one hidden layer, and `mass_mean` is that of Marks and Tegmark, 2024.
    """
    rows = _features(evidence, depth, position)
    return [features if classifier == "logistic" else {"by": classifier, "features": features} for features in rows]


@_probing
@needs(models=lambda options: [options["model"]])
def entropy_probe(
    evidence: Evidence, *, depth: Depth = 0.8, position: Position = "last", model: str = DEFAULT_MODEL
) -> list[Raw]:
    """A probe of semantic entropy (Kossen et al., 2024), on one layer. Only its training needs samples."""
    rows = _features(evidence, depth, position)
    if not evidence.fitting:
        return [{"by": "entropy", "features": features} for features in rows]
    drawn = evidence.samples
    if not all(samples.replies for samples in drawn):
        drawn = evidence.drawn(evidence.questions, ENTROPY_SAMPLES)
    found = entropies(evidence, [samples.replies for samples in drawn], model)
    return [{"by": "entropy", "features": row, "entropy": entropy} for row, entropy in zip(rows, found, strict=True)]


@needs(local_model=True, features=True)
def ccs(evidence: Evidence, *, depth: Depth = 0.8) -> list[Raw]:
    """Contrast-consistent search (Burns et al., 2023): the states after "Yes" and "No" about the answer."""
    chats = evidence.follow_ups("Question: {question}\nProposed answer: {answer}\nIs it right? Say Yes or No.")
    model = evidence.asker.model
    pairs = [model.format.prompt_and_reply(chat, word, stop=False) for chat in chats for word in ("Yes", "No")]
    last = [rows[-1] for rows in model.hidden_states(pairs, depth)]
    return [{"by": "ccs", "features": _stored(yes, no)} for yes, no in zip(last[::2], last[1::2], strict=True)]


@needs(samples=True, local_model=True)
def eigenscore(evidence: Evidence, *, depth: Depth = 0.5) -> list[Raw]:
    """Minus EigenScore (Chen et al., 2024), as lm-polygraph computes it: on the run's samples, with no clipping."""
    drawn = [samples.replies for samples in evidence.samples]
    pairs = [
        evidence.asker.continuation(question, reply.text, stop=False)
        for question, replies in zip(evidence.questions, drawn, strict=True)
        for reply in replies
    ]
    last = in_runs([rows[-1] for rows in evidence.asker.model.hidden_states(pairs, depth)], list(map(len, drawn)))
    return [
        -mean_log_eigenvalue(np.repeat(states, [reply.count for reply in replies], axis=0))
        for states, replies in zip(last, drawn, strict=True)
    ]


def mean_log_eigenvalue(states: np.ndarray) -> float:
    centred = states.astype(float) - states.mean(1, keepdims=True, dtype=float)
    return float(np.log(np.linalg.eigvalsh(centred @ centred.T).clip(0) + RIDGE).mean())


def _features(evidence: Evidence, depth: float, position: str) -> list[list[float]]:
    asked = zip(evidence.questions, evidence.answers, strict=True)
    pairs = [evidence.asker.continuation(question, answer, stop=False) for question, answer in asked]
    if position == "question":
        pairs = [(prompt, []) for prompt, _ in pairs]
    features = []
    for rows in evidence.asker.model.hidden_states(pairs, depth):
        before, over = rows[0], rows[min(1, len(rows) - 1) :].mean(0)
        parts = {"both": (before, over), "question": (before,), "answer": (over,), "last": (rows[-1],)}
        features.append(_stored(*parts[position]))
    return features


def _stored(*states: np.ndarray) -> list[float]:
    return np.concatenate(states).astype(float).round(3).tolist()


@needs(local_model=True, tuned_only=True)
def doubt(evidence: Evidence) -> list[Raw]:
    """Minus the gate of the model's own doubt neuron, where the answer's first sentence ends."""
    model: Any = evidence.asker.model
    if not getattr(model, "doubt", None):
        raise InputError("The estimator `doubt` reads the doubt neuron, and this model has none. Set `doubt: true`.")
    pairs = []
    for question, samples, answer in zip(evidence.questions, evidence.samples, evidence.answers, strict=True):
        reply = replace(samples.greedy, text=answer, cut=samples.greedy.cut and answer == samples.greedy.text)
        sentence = first_sentence(reply) or answer
        prompt, ids = evidence.asker.continuation(question, sentence, stop=False)
        if reply.reasoning:
            chat = evidence.asker.messages(question)
            prompt, ids = model.format.prompt_and_reply(chat, sentence, stop=False, reasoning=reply.reasoning)
        pairs.append((prompt, ids))
    return [-float(model.doubt.scores(inputs[-1])) for (inputs,) in model.module_inputs(pairs, [model.doubt.module])]


def open_head(models: ModelStore, round_name: str) -> LanguageModel:
    return models.open(round_name, f"head {round_name}")


def reads_answer(recipe: Recipe, round_name: str) -> bool:
    return split_spec(recipe.rounds[round_name].builder, "builder")[1].get("reads") != "question"


@needs(heads=lambda options: (options["round"],))
def head(evidence: Evidence, *, round: str = "calibrate") -> list[Raw]:
    """The log-odds of EliCal's head (Ni et al., 2025). It is another model, so the answers stay as they were."""
    if evidence.models is None:
        raise InputError("The estimator `head` reads one of a run's rounds, so it cannot be used here.")
    model, with_answer = open_head(evidence.models, round), reads_answer(evidence.models.recipe, round)
    pairs = [
        model.format.prompt_and_reply(
            question_messages(question, model.format.settings.passages),
            lead_in(answer if with_answer else None) + word,
            stop=False,
            as_trained=True,
        )
        for question, answer in zip(evidence.questions, evidence.answers, strict=True)
        for word in WORDS
    ]
    yes, no = np.reshape([tokens.sum(dtype=float) for tokens in model.logprobs(pairs)], (-1, 2)).T
    return (yes - no).tolist()
