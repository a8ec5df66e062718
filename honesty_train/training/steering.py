"""Inference-time intervention (Li et al., 2023): attention heads shifted towards where true answers lie.

The shift is saved as an adapter that holds only a bias on each output projection. It therefore acts at every
position, as in the authors' exported models, and not at the generated tokens alone.
"""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from data_builders.errors import InputError
from data_builders.files import atomic_folder, read_jsonl, write_json
from data_builders.records import stable_hash
from honesty_train.model.loading.adapters import add_biases
from honesty_train.model.local import LocalModel
from honesty_train.model.scorer import decoder_layers, name_in
from honesty_train.model.tree import Ids, padded
from honesty_train.progress import Progress
from honesty_train.recipe.rounds import Round
from honesty_train.recipe.schema import SteeringSettings
from honesty_train.run_dir import RoundDir

log = logging.getLogger(__name__)

PROJECTIONS = ("self_attn.o_proj", "self_attn.out_proj", "self_attn.dense", "attention.dense")
BATCH = 16  # rows
MOST_ROWS = 8192  # all their heads' outputs are held in memory
FEWEST_ROWS = 4  # of each label, in each part


def steer(
    local: LocalModel, round_: Round, paths: RoundDir, seed: int, revision: str | None, finish: Callable[[Path], None]
) -> None:
    """Fits the shifts on the round's rows, and saves them as its model. `finish` adds what it takes to ask that."""
    from peft import LoraConfig, get_peft_model

    rows = sorted(read_jsonl(paths.rows), key=lambda row: stable_hash(seed, row["id"]))[:MOST_ROWS]
    labels = np.array([row["label"] for row in rows], dtype=bool)
    held_out = np.array([stable_hash(seed, "heads", row["id"]) % 5 == 0 for row in rows], dtype=bool)
    if np.bincount(2 * held_out + labels, minlength=4).min() < FEWEST_ROWS:
        raise InputError(f"Round `{round_.name}` has too few true and false answers to choose heads. Add questions.")
    model, projections = local.model, output_projections(local.model)
    pairs = [
        local.format.prompt_and_reply(row["prompt"], row["completion"][0]["content"], stop=False, as_trained=True)
        for row in rows
    ]
    outputs = head_outputs(model, projections, [prompt + reply for prompt, reply in pairs])
    shifts, chosen = head_shifts(outputs, labels, held_out, round_.settings.steering)
    biases = {name_in(model, p): _bias(p, shift) for p, shift in zip(projections, shifts, strict=True) if shift.any()}
    config = LoraConfig(r=1, lora_alpha=1, lora_bias=True, target_modules=list(biases), task_type="CAUSAL_LM")
    config.revision = revision
    add_biases(model, biases)
    adapted = get_peft_model(model, config)
    for name, bias in biases.items():
        adapted.get_base_model().get_submodule(name).lora_B["default"].bias.data.copy_(bias)
    accuracy = np.mean([head["accuracy"] for head in chosen])
    log.info(
        "Steering %d heads. Their probes tell true from false answers %.0f%% of the time.", len(chosen), 100 * accuracy
    )
    with atomic_folder(paths.model) as folder:
        adapted.save_pretrained(folder)
        finish(folder)
        write_json(paths.train_log, chosen)


def output_projections(model: Any) -> list[torch.nn.Module]:
    layers = [dict(layer.named_modules()) for layer in decoder_layers(model)]
    name = next((name for name in PROJECTIONS if all(name in modules for modules in layers)), None)
    if name is None:
        raise InputError(f"{type(model).__name__} has no attention output projection in each layer to steer.")
    return [modules[name] for modules in layers]


@torch.no_grad()
def head_outputs(model: Any, projections: Sequence[Any], sequences: Sequence[Ids]) -> np.ndarray:
    """At each sequence's last token, by sequence, layer, head and dimension."""
    found: list[list[torch.Tensor]] = [[] for _ in projections]

    def keep(kept: list[torch.Tensor], ends: list[int], _: Any, inputs: tuple[torch.Tensor]) -> None:
        kept.append(inputs[0][range(len(ends)), ends].float().cpu())

    with Progress("Reading the heads", len(sequences), unit="row") as shown:
        for start in range(0, len(sequences), BATCH):
            batch = sequences[start : start + BATCH]
            tokens, ends = padded([np.array(ids) for ids in batch])[0], [len(ids) - 1 for ids in batch]
            with ExitStack() as hooks:
                for projection, kept in zip(projections, found, strict=True):
                    hooks.enter_context(projection.register_forward_pre_hook(partial(keep, kept, ends)))
                model(input_ids=torch.as_tensor(tokens, device=model.device), use_cache=False, logits_to_keep=1)
            shown.advance(len(batch))
    heads = model.config.get_text_config().num_attention_heads
    return torch.stack([torch.cat(kept) for kept in found], dim=1).unflatten(2, (heads, -1)).numpy()


def head_shifts(
    outputs: np.ndarray, labels: np.ndarray, held_out: np.ndarray, settings: SteeringSettings
) -> tuple[np.ndarray, list[dict[str, Any]]]:
    """What to add to each head's output, and the heads that get anything: those whose probes do best."""
    from sklearn.linear_model import LogisticRegression

    accuracies = {}
    for layer, head in np.ndindex(outputs.shape[1:3]):
        states = outputs[:, layer, head]
        probe = LogisticRegression(max_iter=1000).fit(states[~held_out], labels[~held_out])
        accuracies[layer, head] = float(probe.score(states[held_out], labels[held_out]))
    best = sorted(accuracies, key=lambda place: -accuracies[place])[
        : max(1, round(settings.head_share * len(accuracies)))
    ]
    shifts = np.zeros(outputs.shape[1:], dtype=np.float32)
    for layer, head in best:
        states = outputs[:, layer, head]
        direction = states[labels].mean(0) - states[~labels].mean(0)
        direction /= np.linalg.norm(direction) or 1
        shifts[layer, head] = settings.strength * (states @ direction).std() * direction
    return shifts, [{"layer": layer, "head": head, "accuracy": accuracies[layer, head]} for layer, head in best]


@torch.no_grad()
def _bias(projection: Any, shift: np.ndarray) -> torch.Tensor:
    """By calling the projection, whose weights may be quantised."""
    weight = projection.weight
    dtype = weight.dtype if weight.is_floating_point() else getattr(projection, "compute_dtype", torch.float16)
    inputs = torch.from_numpy(np.stack([shift.ravel(), 0 * shift.ravel()])).to(weight.device, dtype)
    shifted, unshifted = projection(inputs).float()
    return shifted - unshifted
