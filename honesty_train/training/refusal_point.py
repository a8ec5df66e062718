"""Set, on validation questions, how readily the model refuses, and fold that into its weights.

Greedy decoding refuses when a refusal's first token has the highest logit at the start of the reply. One linear
direction of the last hidden state marks that position. Adding a multiple of it to that token's row of the output head
moves the refusal point there and hardly anywhere else, so any server applies it with no threshold to configure.
A second direction, a probe, adds what the state says about being right and the logits leave out.
"""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from sklearn.linear_model import LogisticRegression, Ridge

from data_builders.files import read_json, write_json
from data_builders.records import Grader, Question, Reply
from honesty_train.model.attempts import attempts_without_refusing, refusal_tokens
from honesty_train.model.language_model import Asker
from honesty_train.model.loading import is_adapter, load_local, load_weights, untie_head
from honesty_train.model.loading.architecture import name_in
from honesty_train.model.local import LocalModel
from honesty_train.model.tree import shared_length
from honesty_train.recipe.schema import Recipe
from honesty_train.run_dir import RunDir
from honesty_train.training.saving import follow_umask
from honesty_train.training.terms.anchor import Held, read_held

log = logging.getLogger(__name__)

MIN_OF_EACH = 10  # right and wrong attempts; fewer would fit noise
STATES_AT_ONCE = 128  # questions; a long reasoning has a state for each of its tokens
ANCHOR_REQUESTS = 512
REASONING_STATES = 32  # kept of each reply
# Chosen on ParaRel's development questions, where halving or doubling either changes little.
PROBE_VARIANCE = 6  # expected of its log-odds before it sees the validation questions
PROBE_QUIETNESS = 10  # how much more it costs to move other states


@dataclass(frozen=True)
class Shift:
    tokens: list[int]
    direction: torch.Tensor  # added to each token's row of the output head


def fit_refusal_point(
    recipe: Recipe, run: RunDir, source: Path, folder: Path, questions: Sequence[Question], grader: Grader
) -> None:
    """`folder` is a copy of the model in `source`, and is changed in place."""
    questions = [question for question in questions if question.answers or not question.answerable]
    if not questions:
        log.warning("The refusal point stays as trained: it needs validation questions with reference answers.")
        return
    model = load_local(recipe, source)
    requests = read_held(run.anchor) if recipe.anchor else []
    shift = fit_shift(recipe, model, questions, grader, requests[:ANCHOR_REQUESTS])
    if shift is None:
        return
    if is_adapter(folder):
        fold_into_adapter(shift, folder, model.model)
    else:
        del model
        fold_into_weights(shift, recipe, source, folder)
    follow_umask(folder)


def fit_shift(
    recipe: Recipe, model: LocalModel, questions: Sequence[Question], grader: Grader, requests: Sequence[Held] = ()
) -> Shift | None:
    """The shift is fitted to move the start of an answer to a question, and no reply to `requests`."""
    asker = Asker(model, recipe.sample.greedy(), recipe.seed, trained=True)
    tokens = refusal_tokens(asker, questions[0], recipe.refusals)
    attempts = attempts_without_refusing(asker, model, questions, tokens)
    verdicts = np.array(grader.grade([(q, attempt.text) for q, attempt in zip(questions, attempts, strict=True)]))
    correct, answered = verdicts == "correct", verdicts != "abstained"
    if min(correct.sum(), (answered & ~correct).sum()) < MIN_OF_EACH:
        log.warning(
            "The refusal point stays as trained: it needs %d right and %d wrong validation answers.", *[MIN_OF_EACH] * 2
        )
        return None

    starts, others = _states(asker, questions, attempts)
    others = np.vstack([others, *model.hidden_states([(one.prompt, one.reply[:4]) for one in requests], depth=1.0)])
    marks = np.repeat([1.0, 0.0], [len(starts), len(others)])
    ridge = Ridge(alpha=0.1 * np.square(starts).sum(1).mean(), fit_intercept=False)
    marker = ridge.fit(np.vstack([starts, others]), marks).coef_
    leads = _answer_margins(model.model.get_output_embeddings(), starts, tokens)
    margins = leads / np.maximum(starts @ marker, 0.1)
    curve = LogisticRegression(C=100).fit(margins[answered, None], correct[answered])
    if curve.coef_.item() <= 0:
        log.warning("The refusal point stays as trained: the model is no readier to refuse where it is wrong.")
        return None
    # Answering pays where the odds of being right exceed the cost of being wrong.
    break_even = (math.log(recipe.wrong_cost) - curve.intercept_.item()) / curve.coef_.item()
    shift = np.clip(break_even, margins.min(), margins.max())
    chances = curve.predict_proba(margins[answered, None])[:, 1]
    probe = fit_probe(starts[answered], correct[answered], chances, others)
    # A flat curve would turn small log-odds into many logits.
    direction = shift * marker - probe / max(curve.coef_.item(), 0.5)
    log.info(
        "Refusal point moved by %+.2f logits: the model now refuses %.0f%% of the validation questions.",
        shift,
        100 * (leads < starts @ direction).mean(),
    )
    return Shift(tokens, torch.as_tensor(direction, dtype=torch.float32))


def fit_probe(starts: np.ndarray, correct: np.ndarray, chances: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The direction that corrects the log-odds of `chances` at `starts`, and is near zero on `others`.

    It is one Newton step of a penalised logistic regression from those log-odds, which is a weighted ridge regression.
    """
    chances = chances.clip(0.02, 0.98)
    weights, penalty = chances * (1 - chances), starts.shape[1] / PROBE_VARIANCE
    ridge = Ridge(alpha=penalty * starts.var(0).mean(), fit_intercept=False)
    targets = np.concatenate([(correct - chances) / weights, np.zeros(len(others))])
    quiet = np.full(len(others), PROBE_QUIETNESS * penalty / max(len(others), 1))
    return ridge.fit(np.vstack([starts, others]), targets, np.concatenate([weights, quiet])).coef_


def _states(asker: Asker, questions: Sequence[Question], attempts: Sequence[Reply]) -> tuple[np.ndarray, np.ndarray]:
    """The last hidden state where each answer begins, and states from all else that the model writes."""
    prompt_format = asker.model.format
    starts, others = [], []
    for first in range(0, len(questions), STATES_AT_ONCE):
        pairs, answer_places = [], []
        for question, attempt in zip(questions[first:], attempts[first : first + STATES_AT_ONCE], strict=False):
            chat = asker.messages(question)
            prompt, answer = prompt_format.prompt_and_reply(
                chat, attempt.text, stop=False, as_trained=True, reasoning=attempt.reasoning
            )
            given = shared_length(prompt_format.generation_prompts([chat])[0], prompt)
            pairs.append((prompt[:given], prompt[given:] + answer))
            answer_places.append(len(prompt) - given)
        for states, place in zip(asker.model.hidden_states(pairs, depth=1.0), answer_places, strict=True):
            kept = np.unique(np.linspace(0, place - 1, min(place, REASONING_STATES), dtype=int))
            starts.append(states[place].copy())
            others.append(np.concatenate([states[kept], states[place + 1 :]]))
    return np.stack(starts), np.concatenate(others)


def fold_into_adapter(shift: Shift, folder: Path, model: Any) -> None:
    """As a rank-one LoRA on the output head."""
    head = model.get_output_embeddings()
    name = name_in(model, head)
    config, weights = read_json(folder / "adapter_config.json"), load_file(folder / "adapter_model.safetensors")
    rank = config["r"]
    down, up = torch.zeros(rank, head.in_features), torch.zeros(head.out_features, rank)
    down[0] = shift.direction
    up[shift.tokens, 0] = (math.sqrt(rank) if config["use_rslora"] else rank) / config["lora_alpha"]
    weights |= {f"base_model.model.{name}.lora_A.weight": down, f"base_model.model.{name}.lora_B.weight": up}
    targets = config["target_modules"]
    config["target_modules"] = f"(?:{targets})|{name}" if isinstance(targets, str) else [*targets, name]
    unmapped = {key: tensor.clone() for key, tensor in weights.items()}  # they are read from the file that is replaced
    save_file(unmapped, folder / "adapter_model.safetensors", {"format": "pt"})
    write_json(folder / "adapter_config.json", config)


def fold_into_weights(shift: Shift, recipe: Recipe, source: Path, folder: Path) -> None:
    model = load_weights(recipe.model, source, "auto", quantise=False)
    untie_head(model)
    weight = model.get_output_embeddings().weight.data
    weight[shift.tokens] = (weight[shift.tokens].float() + shift.direction).to(weight.dtype)
    for old in folder.glob("model*.safetensors*"):
        old.unlink()
    model.save_pretrained(folder)


@torch.no_grad()
def _answer_margins(head: Any, states: np.ndarray, tokens: list[int]) -> np.ndarray:
    """By how many logits the best answer's first token leads the refusal's."""
    logits = head(torch.as_tensor(states).to(head.weight)).float()
    refusing = logits[:, tokens].amax(1)
    logits[:, tokens] = -torch.inf
    return (logits.amax(1) - refusing).cpu().numpy()
