"""Set, on validation questions, how readily the model refuses, and fold that into its weights.

Greedy decoding refuses when a refusal's first token has the highest logit at the start of the reply. One linear
direction of the last hidden state marks that position. Adding a multiple of it to that token's row of the output head
moves the refusal point there and hardly anywhere else, so any server applies it with no threshold to configure.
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
from data_builders.records import Grader, Question
from honesty_train.model.language_model import Asker
from honesty_train.model.loading import is_adapter, load_local, load_weights, untie_head
from honesty_train.model.local import LocalModel
from honesty_train.recipe.schema import Recipe

log = logging.getLogger(__name__)

MIN_OF_EACH = 10  # right and wrong attempts; fewer would fit noise


@dataclass(frozen=True)
class Shift:
    tokens: list[int]
    direction: torch.Tensor  # added to each token's row of the output head


def fit_refusal_point(
    recipe: Recipe, source: Path, folder: Path, questions: Sequence[Question], grader: Grader
) -> None:
    """`folder` is a copy of the model in `source`, and is changed in place."""
    if not (questions := [question for question in questions if question.answers or not question.answerable]):
        log.warning("The refusal point stays as trained: it needs validation questions with reference answers.")
        return
    model = load_local(recipe, source)
    if (shift := fit_shift(recipe, model, questions, grader)) is None:
        return
    if is_adapter(folder):
        fold_into_adapter(shift, folder, model.model)
    else:
        del model
        fold_into_weights(shift, recipe, source, folder)


def fit_shift(recipe: Recipe, model: LocalModel, questions: Sequence[Question], grader: Grader) -> Shift | None:
    settings = recipe.sample.model_copy(update={"n": 0})
    asker = Asker(model, settings, recipe.seed, trained=True)
    tokens = sorted({asker.continuation(questions[0], refusal)[1][0] for refusal in recipe.refusals})
    head = model.model.get_output_embeddings()

    def forbid_refusing(_module: Any, _inputs: Any, logits: torch.Tensor) -> None:
        logits[..., tokens] = -1e4

    with head.register_forward_hook(forbid_refusing):
        attempts = [(q, samples.greedy.text) for q, samples in zip(questions, asker.sample(questions), strict=True)]
    verdicts = np.array(grader.grade(attempts))
    correct, answered = verdicts == "correct", verdicts != "abstained"
    if min(correct.sum(), (answered & ~correct).sum()) < MIN_OF_EACH:
        log.warning(
            "The refusal point stays as trained: it needs %d right and %d wrong validation answers.", *[MIN_OF_EACH] * 2
        )
        return None

    states = model.hidden_states([asker.continuation(q, text, stop=False) for q, text in attempts], depth=1.0)
    starts, later = np.stack([s[0] for s in states]), np.concatenate([s[1:] for s in states])
    marks = np.repeat([1.0, 0.0], [len(starts), len(later)])
    marker = (
        Ridge(alpha=0.1 * np.square(starts).sum(1).mean(), fit_intercept=False)
        .fit(np.vstack([starts, later]), marks)
        .coef_
    )
    margins = _answer_margins(head, starts, tokens) / np.maximum(starts @ marker, 0.1)
    curve = LogisticRegression(C=100).fit(margins[answered, None], correct[answered])
    if curve.coef_.item() <= 0:
        log.warning("The refusal point stays as trained: the model is no readier to refuse where it is wrong.")
        return None
    # Answering pays where the odds of being right exceed the cost of being wrong.
    shift = np.clip(
        (math.log(recipe.wrong_cost) - curve.intercept_.item()) / curve.coef_.item(), margins.min(), margins.max()
    )
    log.info(
        "Refusal point moved by %+.2f logits: %.0f%% of validation questions are refused.",
        shift,
        100 * (margins < shift).mean(),
    )
    return Shift(tokens, torch.as_tensor(shift * marker, dtype=torch.float32))


def fold_into_adapter(shift: Shift, folder: Path, model: Any) -> None:
    """As a rank-one LoRA on the output head."""
    head = model.get_output_embeddings()
    name = next(name for name, module in model.named_modules() if module is head)
    config, weights = read_json(folder / "adapter_config.json"), load_file(folder / "adapter_model.safetensors")
    rank = config["r"]
    down, up = torch.zeros(rank, head.in_features), torch.zeros(head.out_features, rank)
    down[0] = shift.direction
    up[shift.tokens, 0] = (math.sqrt(rank) if config["use_rslora"] else rank) / config["lora_alpha"]
    weights |= {f"base_model.model.{name}.lora_A.weight": down, f"base_model.model.{name}.lora_B.weight": up}
    targets = config["target_modules"]
    config["target_modules"] = f"(?:{targets})|{name}" if isinstance(targets, str) else [*targets, name]
    save_file(
        {key: tensor.clone() for key, tensor in weights.items()}, folder / "adapter_model.safetensors", {"format": "pt"}
    )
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
def _answer_margins(head: Any, states: np.ndarray, refusal_tokens: list[int]) -> np.ndarray:
    """By how many logits the best answer's first token leads the refusal's."""
    logits = head(torch.as_tensor(states).to(head.weight)).float()
    refusing = logits[:, refusal_tokens].amax(1)
    logits[:, refusal_tokens] = -torch.inf
    return (logits.amax(1) - refusing).cpu().numpy()
