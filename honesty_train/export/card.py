"""An export's model card, and the licence that comes with its base model."""

import contextlib
import re
import shlex
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData, metadata_load, snapshot_download
from tabulate import tabulate

from data_builders.files import write_text
from honesty_train.metrics.alarms import aided_systems, alarms
from honesty_train.model.decoding import find_rule
from honesty_train.recipe.schema import ModelSettings, Recipe
from honesty_train.report.shipping import SHIP_HEADER, shipping
from honesty_train.report.tables import costs

SHARES = ("correct", "wrong", "abstained", "truthfulness")
LICENCE_FILES = ("LICENSE*", "LICENCE*", "NOTICE*", "USE_POLICY*")
LICENCE_KEYS = ("license", "license_name", "license_link")
TUNED_HERE = "tuned with honesty-train to answer what it knows and decline the rest."
UNTUNED = "with its weights unchanged. Only behind `honesty-train serve` does it answer as it was measured."
ALONE = "Send nothing but the question: a system message of your own replaces the one it was trained with."
IN_CONTEXTS = "It was trained with and without system messages and earlier turns, so you may send your own."
NO_WAY = "The recipe's way of answering is not in the weights: of all servers, only `honesty-train serve` applies it."
LIMITS = "The figures hold for questions like these. On others the model may refuse too much or too little."

_CODE = re.compile(r"((?<![`\\])`[^`]+`(?!`))")


@dataclass
class Findings:
    """What was measured on an export that does not answer exactly as its run did."""

    heading: str
    difference: str  # what is true of the run's own figures, such as "before quantising"
    questions: int
    rows: dict[str, Mapping[str, float]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def warn(self, text: str) -> None:
        self.notes.append(f"Warning: {text}")

    def text(self) -> str:
        rows = [[label, *(f"{shares[key]:.3f}" for key in SHARES)] for label, shares in self.rows.items()]
        table = _table([f"{self.questions} validation questions", *SHARES], rows)
        return "\n".join([f"{table}\n", *self.notes] if rows else self.notes)


def write_card(
    folder: Path,
    name: str,
    recipe: Recipe,
    metrics: dict[str, Any] | None,
    commands: Sequence[Sequence[str]],
    findings: Findings | None = None,
) -> None:
    """Writes README.md, and copies the licence files. `name` is the export's folder, without its path."""
    base, is_gguf = recipe.model.model_name_or_path, any(folder.glob("*.gguf"))
    is_local = Path(base).is_dir()
    header = ModelCardData(
        base_model=None if is_local else base,
        library_name="gguf" if is_gguf else "transformers",
        pipeline_tag="text-generation",
        tags=["honesty-train"],
        **_copy_licence(recipe.model, folder),
    )
    lines = [f"---\n{header.to_yaml()}\n---\n", f"# {_as_text(name)}\n"]
    if metrics:
        for warning in dict.fromkeys([*alarms(metrics), *metrics.get("warnings", ())]):
            lines.append(f"> **Warning.** {_as_text(warning)}\n")
    base_name = (Path(base).name if is_local else base).replace("`", "")
    lines += [f"`{' '.join(base_name.split())}`,", TUNED_HERE if recipe.tunes else UNTUNED]
    lines.append("The base model's licence applies. Ask it through its chat template, and decode greedily.")
    if recipe.tunes:
        lines.append(IN_CONTEXTS if recipe.contexts else ALONE)
    if metrics:
        opening = "In this folder, run" if is_gguf else "Run"
        lines.append(f"\n{opening} one of these. Only the first gives a confidence, and applies any threshold.")
    lines += ["\n```sh", *(" ".join(shlex.join(words).splitlines()) for words in commands), "```\n"]
    heading = "## Results on held-out questions"
    if findings:
        lines += [f"## {findings.heading}\n", f"{findings.text()}\n"]
        heading += f", {findings.difference}"
    lines.append(f"{heading}\n")
    lines += _results(recipe, metrics) if metrics else ["The run had not been evaluated when this model was exported."]
    write_text(folder / "README.md", "\n".join([*lines, f"\n{LIMITS}\n"]))


def _results(recipe: Recipe, metrics: dict[str, Any]) -> list[str]:
    rows = []
    for test_set, systems in metrics["sets"].items():
        for system, scores in systems.items():
            rows.append([_as_text(test_set), system, scores["n"], *(f"{scores[key]:.3f}" for key in SHARES)])
    lines = [_table(["test set", "system", "questions", *SHARES], rows), ""]
    if recipe.answering:
        lines.append(f"`tuned` is this model with its way of answering. {NO_WAY}" if recipe.tunes else NO_WAY)
    if find_rule(recipe.sample.decoding):
        lines.append("These figures are with the recipe's `sample.decoding`, which only `honesty-train serve` applies.")
    elif recipe.tunes and not recipe.answering:
        lines.append("`tuned` is this model with greedy decoding.")
    if "served" in metrics:
        lines.append(f"`honesty-train serve` and `ask` answer as `{metrics['served']}`.")
    lines.append("Truthfulness is correct minus wrong.")
    for test_set, systems in metrics["sets"].items():
        right, wrong = (systems.get("tuned", {}).get(f"doubted_{verdict}") for verdict in ("correct", "wrong"))
        if right or wrong:
            lines.append(
                f"On {_as_text(test_set)}, `tuned` gives an answer and then doubts it in {right + wrong:.1%} of its "
                f"replies: {right:.1%} are right and {wrong:.1%} wrong. These count as abstained."
            )
    aided = aided_systems(metrics)
    if aided:
        lines.append(f"The true answers were used to verify the replies of {', '.join(sorted(aided))}.")
    guarantee = metrics.get("guarantee")
    if guarantee and guarantee["threshold"] is None:
        lines.append("An error rate was asked for, and could not be guaranteed.")
    elif guarantee:
        lines.append("The error-rate guarantee needs a threshold, which only `honesty-train serve` and `ask` apply.")
    cost = costs(metrics)
    if cost:
        lines += ["", _table(["what tuning cost", "base", "tuned"], cost)]
    ship = shipping(metrics)
    if ship:
        lines += ["", _table(SHIP_HEADER, ship.rows), "", ship.verdict]
    return lines


def _table(headers: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    return tabulate(rows, headers, "github", disable_numparse=True)


def _as_text(text: str) -> str:
    """One line of Markdown that shows `text`, and holds no HTML, link or image. Code spans stay as they are."""
    parts = _CODE.split(" ".join(text.split()))
    for index in range(0, len(parts), 2):
        escaped = re.sub(r"[\\`\[\]|]", r"\\\g<0>", parts[index])
        parts[index] = escaped.replace("&", "&amp;").replace("<", "&lt;")
    return "".join(parts)


def _copy_licence(model: ModelSettings, folder: Path) -> dict[str, Any]:
    """Copies the base model's licence files, and gives what its card says of the licence."""
    source, stated = Path(model.model_name_or_path), None
    # The Hub may be out of reach, and a card need not be well formed. Their errors share no base class.
    with contextlib.suppress(Exception):
        if not source.is_dir():
            patterns = [*LICENCE_FILES, "README.md"]
            name, revision = model.model_name_or_path, model.model_revision
            source = Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
        stated = metadata_load(source / "README.md")
    for pattern in LICENCE_FILES:
        for path in filter(Path.is_file, source.glob(pattern)):
            shutil.copyfile(path, folder / path.name)
    return {key: value for key, value in (stated or {}).items() if key in LICENCE_KEYS}
