"""A merged model that plain transformers loads and any server can hold."""

import contextlib
import logging
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from data_builders.errors import InputError
from data_builders.files import read_json, read_jsonl, write_json
from data_builders.prompts import question_messages
from data_builders.records import Message, Question
from honesty_train.export.card import NO_WAY, Findings, write_card
from honesty_train.export.measuring import Measurement
from honesty_train.export.serving_files import TRIAL_CHAT, write_serving_files
from honesty_train.export_dir import STAMP, ExportDir
from honesty_train.model.doubt import DoubtGate
from honesty_train.model.hub import Pins
from honesty_train.model.language_model import context_length
from honesty_train.model.loading import load_config, load_for_saving, load_format, load_local, untie_head
from honesty_train.model.prompt import PromptFormat
from honesty_train.model.server.identity import record_reference, reference_path, served_name
from honesty_train.model.tree import shared_length
from honesty_train.recipe.schema import Recipe
from honesty_train.responder import System
from honesty_train.run_dir import RunDir
from honesty_train.training.saving import complete_folder

log = logging.getLogger(__name__)

TRIAL_QUESTIONS = 16
PROMPT_TOKENS = 4096  # what the saved length limit leaves for a prompt


def export_model(recipe: Recipe, run: RunDir, source: Path | None, folder: Path, name: str, *, evaluated: bool) -> None:
    """`source` is the run's model, or None for a run that answers with the base model."""
    served_as, export, findings = served_name(recipe, run, source), ExportDir.at(folder), None
    if recipe.answering:
        log.info(NO_WAY)
    prompt_format = save_merged(recipe, run, source, folder)
    _add_older_rope_keys(folder / "config.json")
    _limit_total_length(recipe, folder)
    write_json(folder / STAMP, {"served_name": served_as})
    reference = record_reference(recipe, run, source, prompt_format, partial(load_local, recipe))
    with contextlib.suppress(OSError):  # the run folder may be read-only
        reference.save(reference_path(run, served_as))
    path = f"./{name}" if name.startswith("-") else name
    commands = [["vllm", "serve", path, "--served-model-name", served_as]]
    if evaluated:
        commands.insert(0, ["honesty-train", "serve", path])
        has_other_examples = write_serving_files(recipe, run, folder, source)
        reference.save(reference_path(export, served_as))
        if has_other_examples:
            findings = _measure_with_bundled_examples(recipe, run, export)
    else:
        log.warning("The run has not been evaluated, so the export has no confidence and `serve` will not take it.")
    write_card(folder, name, recipe, run.read_metrics() if evaluated else None, commands, findings)


def save_merged(recipe: Recipe, run: RunDir, source: Path | None, folder: Path, *, untie: bool = False) -> PromptFormat:
    """Gives the format whose template was saved."""
    prompt_format = load_format(recipe, source)
    model = load_for_saving(recipe.model, source)
    if not _opens_its_answers(model, prompt_format, _trial_chats(recipe, run)):
        log.info("The model has not learned to begin with %r, so its template writes that.", prompt_format.opening)
        prompt_format.open_answers_in_template()
    if untie:
        untie_head(model)
    model.save_pretrained(folder)
    complete_folder(folder, recipe.model, prompt_format, recipe.sample.max_new_tokens, chats=bool(recipe.anchor))
    _check_template(recipe, prompt_format, folder)
    if source and (gate := DoubtGate.in_folder(source)):
        gate.save(folder)
    return prompt_format


def _measure_with_bundled_examples(recipe: Recipe, run: RunDir, export: ExportDir) -> Findings:
    log.info("The run's examples are your own questions. The export has bundled ones, and is calibrated with those.")
    measurement = Measurement(recipe, run, "This export, with bundled examples", "with the run's own examples")
    remedy = "`prompt.examples_from: general_knowledge` measures the whole run with such examples."
    # The code that the export names is the run's own.
    with Pins(run).in_force(), contextlib.closing(System(export.model, trust_remote_code=True)) as system:
        measurement.calibrate(system, export, "this export", remedy)
    log.info("%s", measurement.findings.text())
    return measurement.findings


def _add_older_rope_keys(path: Path) -> None:
    """transformers 4 knows no `rope_parameters`, and would take its default frequencies without a word."""
    config = read_json(path)
    text = config.get("text_config", config)
    rope = text.get("rope_parameters") or {}
    if "full_attention" in rope and text.get("model_type") == "gemma3_text":
        text["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        rope = rope["full_attention"]
    if "rope_theta" not in rope:
        return
    text |= {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    if rope.keys() - {"rope_type", "rope_theta", "partial_rotary_factor"}:
        text["rope_scaling"] = {key: value for key, value in rope.items() if key != "rope_theta"}
    write_json(path, config)


def _limit_total_length(recipe: Recipe, folder: Path) -> None:
    """A stored `max_new_tokens` would override a caller's `max_length`, and with none `generate` writes 20 tokens."""
    path = folder / "generation_config.json"
    settings = read_json(path)
    length = PROMPT_TOKENS + settings.pop("max_new_tokens")
    positions = context_length(load_config(recipe.model))
    write_json(path, settings | {"max_length": min(length, positions or length)})


def _trial_chats(recipe: Recipe, run: RunDir) -> list[list[Message]]:
    path = run.split("validation")
    rows = islice(read_jsonl(path), TRIAL_QUESTIONS) if path.exists() else ()
    return [question_messages(Question.from_json(row), recipe.prompt.passages) for row in rows] or [TRIAL_CHAT]


@torch.no_grad()
def _opens_its_answers(model: Any, prompt_format: PromptFormat, chats: list[list[Message]]) -> bool:
    """The run wrote the marks before an answer for the model. Under a server, it must write them itself."""
    if prompt_format.thinks or not prompt_format.opening:
        return True
    for asked, opened in zip(prompt_format.generation_prompts(chats), prompt_format.prompts(chats), strict=True):
        given = shared_length(asked, opened)
        logits = model(input_ids=torch.tensor([opened[:-1]], device=model.device), use_cache=False).logits[0]
        if given < len(asked) or logits[given - 1 :].argmax(-1).tolist() != opened[given:]:
            return False
    return True


def _check_template(recipe: Recipe, prompt_format: PromptFormat, folder: Path) -> None:
    """The saved template, given the question alone, must produce the ids that a training row begins with."""
    system: list[Message] = [{"role": "system", "content": recipe.prompt.system}] if recipe.prompt.system else []
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=recipe.model.trust_remote_code)
    asked = tokenizer.apply_chat_template(TRIAL_CHAT, add_generation_prompt=True, return_dict=True)["input_ids"]
    (trained,) = prompt_format.generation_prompts([system + TRIAL_CHAT])
    if asked != trained:
        raise InputError(
            f"The saved template gives {tokenizer.decode(asked)!r}; training saw {prompt_format.decode(trained)!r}."
        )
