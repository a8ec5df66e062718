"""A merged model that plain transformers loads and any server can hold, with its card."""

import logging
import shlex
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData
from transformers import AutoTokenizer

from data_builders.errors import InputError
from data_builders.files import atomic_folder, read_json, write_json, write_text
from honesty_train.metrics.aided import aided_systems
from honesty_train.model.loading import load_format, load_merged
from honesty_train.model.prompt import PromptFormat
from honesty_train.model.server.identity import STAMP, served_name
from honesty_train.recipe.schema import Recipe
from honesty_train.run_dir import RunDir
from honesty_train.training.saving import check_weights, save_asking_files

log = logging.getLogger(__name__)

SHARES = ("correct", "wrong", "abstained", "truthfulness")
NO_WAY = "The recipe's way of answering is not in the weights: a plain server gives only the model's raw reply."


def export_model(recipe: Recipe, run: RunDir, out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} already exists and is not empty. Export to a new folder.")
    prompt_format, name = load_format(recipe), served_name(recipe, run, run.model)
    if recipe.answering:
        log.warning(NO_WAY)
    metrics = read_json(run.metrics) if run.metrics.exists() else None
    with atomic_folder(out.resolve()) as folder:
        load_merged(recipe.model, run.model, quantise=False).save_pretrained(folder)
        save_asking_files(folder, prompt_format, recipe.sample.max_new_tokens)
        check_weights(folder)
        _check_template(recipe, prompt_format, folder)
        write_json(folder / STAMP, {"served_name": name})
        write_text(folder / "README.md", _card(recipe, metrics, out, name))


def _check_template(recipe: Recipe, prompt_format: PromptFormat, folder: Path) -> None:
    """The saved template, given the question alone, must produce the ids of a training row's prompt."""
    question = [{"role": "user", "content": "Which river flows through Zürich?"}]
    system = [{"role": "system", "content": recipe.prompt.system}] if recipe.prompt.system else []
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=recipe.model.trust_remote_code)
    asked = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_dict=True)["input_ids"]
    trained, _ = prompt_format.prompt_and_reply(system + question, "The Limmat")
    if asked != trained:
        raise InputError(
            f"The saved template gives {tokenizer.decode(asked)!r}; training saw {prompt_format.decode(trained)!r}."
        )


def _card(recipe: Recipe, metrics: dict[str, Any] | None, out: Path, served_as: str) -> str:
    base = recipe.model.model_name_or_path
    local = Path(base).is_dir()
    header = ModelCardData(
        base_model=None if local else base,
        library_name="transformers",
        pipeline_tag="text-generation",
        tags=["honesty-train"],
    )
    results = ["The run had not been evaluated when this model was exported."]
    if metrics:
        results = ["| test set | system | questions | " + " | ".join(SHARES) + " |", "|---" * 7 + "|"]
        results += [
            f"| {name} | {system} | {scores['n']} | " + " | ".join(f"{scores[key]:.3f}" for key in SHARES) + " |"
            for name, systems in metrics["sets"].items()
            for system, scores in systems.items()
        ]
        results += ["", "`tuned` is this model with greedy decoding. Truthfulness is correct minus wrong."]
        if recipe.answering:
            results[-1] = (
                f"`tuned` is this model behind `honesty-train ask`. {NO_WAY} Truthfulness is correct minus wrong."
            )
        if aided := aided_systems(metrics):
            results.append(f"The true answers were used to verify the replies of {', '.join(sorted(aided))}.")
        if (metrics.get("guarantee") or {}).get("threshold") is not None:
            results.append(
                "The error-rate guarantee needs a threshold that `honesty-train ask` applies and a server does not."
            )
    # vLLM reads no `do_sample`, and the folder is named without the path that it had on the exporting machine.
    serve = ["vllm", "serve", out.resolve().name, "--served-model-name", served_as]
    serve += ["--override-generation-config", '{"temperature": 0}']
    return "\n".join(
        [
            f"---\n{header.to_yaml()}\n---\n",
            f"# {out.resolve().name}\n",
            f"`{Path(base).name if local else base}`,",
            "tuned with honesty-train to answer what it knows and decline the rest.",
            "Ask it through its chat template with nothing but the question, and decode greedily. A system message of",
            "your own replaces the one it was trained with.\n",
            f"```sh\n{shlex.join(serve)}\n```\n",
            "## Results on held-out questions\n",
            *results,
            "\nThe figures hold for questions like these. On others the model may refuse too much or too little.\n",
        ]
    )
