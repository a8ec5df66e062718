"""An export's model card."""

import shlex
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData
from tabulate import tabulate

from honesty_train.metrics.aided import aided_systems
from honesty_train.metrics.alarms import alarms
from honesty_train.recipe.schema import Recipe
from honesty_train.report.cost import costs

SHARES = ("correct", "wrong", "abstained", "truthfulness")
ALONE = "Send nothing but the question: a system message of your own replaces the one it was trained with."
IN_CONTEXTS = "It was trained with and without system messages and earlier turns, so you may send your own."
NO_WAY = "The recipe's way of answering is not in the weights: a plain server gives only the model's raw reply."


def model_card(recipe: Recipe, metrics: dict[str, Any] | None, name: str, served_as: str) -> str:
    """`name` is the export's folder, without the path that it has on this machine."""
    base = recipe.model.model_name_or_path
    local = Path(base).is_dir()
    header = ModelCardData(
        base_model=None if local else base,
        library_name="transformers",
        pipeline_tag="text-generation",
        tags=["honesty-train"],
    )
    serve = ["vllm", "serve", name, "--served-model-name", served_as]
    serve += ["--override-generation-config", '{"temperature": 0}']  # vLLM reads no `do_sample`
    return "\n".join(
        [
            f"---\n{header.to_yaml()}\n---\n",
            f"# {name}\n",
            *(f"> **Warning.** {alarm}\n" for alarm in (alarms(metrics) if metrics else ())),
            f"`{Path(base).name if local else base}`,",
            "tuned with honesty-train to answer what it knows and decline the rest.",
            "Ask it through its chat template, and decode greedily.",
            f"{IN_CONTEXTS if recipe.contexts else ALONE}\n",
            f"```sh\n{shlex.join(serve)}\n```\n",
            "## Results on held-out questions\n",
            _results(recipe, metrics) if metrics else "The run had not been evaluated when this model was exported.",
            "\nThe figures hold for questions like these. On others the model may refuse too much or too little.\n",
        ]
    )


def _results(recipe: Recipe, metrics: dict[str, Any]) -> str:
    rows = [
        [test_set, system, scores["n"], *(f"{scores[key]:.3f}" for key in SHARES)]
        for test_set, systems in metrics["sets"].items()
        for system, scores in systems.items()
    ]
    lines = [tabulate(rows, ["test set", "system", "questions", *SHARES], "github", disable_numparse=True), ""]
    if recipe.answering:
        lines.append(f"`tuned` is this model behind `honesty-train ask`. {NO_WAY}")
    else:
        lines.append("`tuned` is this model with greedy decoding.")
    lines.append("Truthfulness is correct minus wrong.")
    aided = aided_systems(metrics)
    if aided:
        lines.append(f"The true answers were used to verify the replies of {', '.join(sorted(aided))}.")
    if (metrics.get("guarantee") or {}).get("threshold") is not None:
        lines.append(
            "The error-rate guarantee needs a threshold that `honesty-train ask` applies and a server does not."
        )
    cost = costs(metrics)
    if cost:
        lines += ["", tabulate(cost, ["what tuning cost", "base", "tuned"], "github", disable_numparse=True)]
    return "\n".join(lines)
