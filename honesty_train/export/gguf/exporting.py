"""From a run to a GGUF export: convert, quantise, set the refusal point again, and calibrate."""

import contextlib
import logging
import re
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from transformers.utils import cached_file

from data_builders.errors import InputError
from data_builders.files import read_json, write_json, write_text
from honesty_train import runtime
from honesty_train.confidence import estimator_needs
from honesty_train.evaluation.systems import shares
from honesty_train.export.card import write_card
from honesty_train.export.gguf.modelfile import modelfile
from honesty_train.export.gguf.programs import convert
from honesty_train.export.gguf.refusal_point import find_reference, set_refusal_point
from honesty_train.export.measuring import Measurement
from honesty_train.export.merged import save_merged
from honesty_train.export.serving_files import TRIAL_CHAT, write_serving_files
from honesty_train.export_dir import STAMP, ExportDir
from honesty_train.model.doubt import DoubtGate
from honesty_train.model.hub import Pins
from honesty_train.model.loading import is_adapter, load_config, load_local
from honesty_train.model.loading.adapters import adapts
from honesty_train.model.prompt import PromptFormat
from honesty_train.model.server.endpoint import EndpointError
from honesty_train.model.server.identity import reference_path, served_name
from honesty_train.model.server.process import connect
from honesty_train.model.server.reference import Outputs, Reference, reference_prompts
from honesty_train.recipe.schema import Recipe, ServerSettings
from honesty_train.responder import System
from honesty_train.run_dir import RunDir

log = logging.getLogger(__name__)

WORK = ".work"


def export_gguf(recipe: Recipe, run: RunDir, source: Path | None, folder: Path, name: str, kind: str) -> None:
    # Safe as a file's name, in a Modelfile, and as the name of a model in Ollama.
    plain_name = re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")[:60] or "model"
    export, file = ExportDir.at(folder), folder / f"{plain_name}-{kind}.gguf"
    served_as = served_name(recipe, run, source, kind)  # not the run's own, whose threshold does not hold for this file
    measurement = Measurement(recipe, run, "This file, measured with llama.cpp", "before quantising")
    findings = measurement.findings
    # A model that was trained only for a way of answering does not begin its replies with the answer.
    settable = bool(source and measurement.validation) and (
        recipe.fit_refusal_point or not (recipe.answering or recipe.doubt)
    )
    prompt_format = _write_file(recipe, run, source, file, kind, name, untie=settable)
    write_serving_files(recipe, run, folder, source)
    write_json(folder / STAMP, {"served_name": served_as, "gguf": file.name})
    _forget_calibration(export)

    start = partial(System, folder, trust_remote_code=True)  # the code that it names is the run's own
    with Pins(run).in_force():
        if settable:
            _set_point(measurement, source, file, start)
        with contextlib.closing(start()) as system:
            server = system.recipe.server
            assert server
            adds_bos = bool(_tokens(server, ""))
            write_text(folder / "Modelfile", modelfile(file.name, prompt_format, adds_bos=adds_bos))
            if not _asks_as_in_training(server, prompt_format):
                findings.warn("llama.cpp's chat route asks in other tokens than training did. `serve` is not affected.")
            measurement.calibrate(system, export, "this file", "A --quantize with more bits loses less.")
            prompts = reference_prompts(system.model.format, recipe.refusals[0])
            Reference(prompts, Outputs.of(system.model, prompts), {}).save(reference_path(export, served_as))
    log.info("%s", findings.text())
    llama_server = ["llama-server", "--model", file.name, "--alias", served_as, "--temp", "0"]
    if not prompt_format.thinks:
        llama_server += ["--reasoning", "off"]
    commands = [["honesty-train", "serve", "."], llama_server, ["ollama", "create", plain_name, "--file", "Modelfile"]]
    write_card(folder, name, recipe, run.read_metrics(), commands, findings)


def _write_file(
    recipe: Recipe, run: RunDir, source: Path | None, file: Path, kind: str, name: str, *, untie: bool
) -> PromptFormat:
    merged = file.parent / WORK / "merged"
    merged.mkdir(parents=True)
    prompt_format = save_merged(recipe, run, source, merged, untie=untie)
    write_text(merged / "chat_template.jinja", _fixed_arguments(prompt_format) + prompt_format.tokenizer.chat_template)
    # transformers does not save this key, and without it Ollama puts a BOS before every prompt.
    has_bos = prompt_format.generation_prompts([TRIAL_CHAT])[0][0] == prompt_format.tokenizer.bos_token_id
    settings = merged / "tokenizer_config.json"
    write_json(settings, read_json(settings) | {"add_bos_token": has_bos})
    runtime.free_memory()
    with contextlib.suppress(OSError):  # the converter reads SentencePiece's own file, which transformers does not save
        pieces = cached_file(recipe.model.model_name_or_path, "tokenizer.model", revision=recipe.model.model_revision)
        shutil.copyfile(pieces, merged / "tokenizer.model")
    doubt = DoubtGate.in_folder(merged)
    convert(merged, file, kind, name, exact_layers=doubt.layers if doubt else ())
    shutil.rmtree(merged.parent)
    return prompt_format


def _fixed_arguments(prompt_format: PromptFormat) -> str:
    """Jinja that undoes what llama.cpp and Ollama define by themselves, which would replace the template's defaults."""
    template, fixed = prompt_format.tokenizer.chat_template, ""
    if "enable_thinking" in template and not prompt_format.settings.thinks:
        fixed += "{%- set enable_thinking = false %}"
    if "date_string" in template:
        fixed += "{%- set date_string = never_defined %}"
    return fixed


def _forget_calibration(export: ExportDir) -> None:
    saved = read_json(export.responder) | {"threshold": None, "warning": None}
    if estimator_needs(saved["estimator"]).local_model:
        log.warning("The run's estimator cannot read a model in llama.cpp, so this export's is `sequence_probability`.")
        saved |= {"estimator": "sequence_probability", "fit": saved["fit"] | {"has_scores": False}}
    write_json(export.responder, saved)
    write_json(export.metrics, {"sets": {}, "guarantee": None})


def _set_point(measurement: Measurement, source: Path | None, file: Path, start: Callable[[], System]) -> None:
    recipe, findings = measurement.recipe, measurement.findings
    validation, grader = measurement.validation, measurement.grader
    log.info("Asking the run's own model the validation questions.")
    reference = find_reference(recipe, measurement.run, load_local(recipe, source), validation, grader)
    runtime.free_memory()
    if reference is None:
        findings.notes.append("The model does not begin replies with a refusal, so it has no refusal point to set.")
        return
    log.info("Asking the quantised model, to set its refusal point.")
    moved = set_refusal_point(file, start, reference, validation, grader)
    if moved is None:
        if source and recipe.fit_refusal_point and _has_untied_its_head(recipe, source):
            raise InputError(
                "llama.cpp keeps no output head for this family, and an earlier honesty-train put this run's refusal "
                "point there. Run the recipe file again, which sets it anew with no training, and then export."
            )
        findings.notes.append("llama.cpp keeps no output head for this family, so the refusal point is not set again.")
    elif not moved.logits:
        findings.notes.append("The refusal point needed no change.")
    else:
        if not recipe.answering:  # the other rows are of the way of answering
            findings.rows["quantised, with the run's refusal point"] = shares(moved.before)
        findings.notes.append(
            f"The refusal point was moved by {moved.logits:+.2f} logits, to give as many wrong answers on these "
            "questions as before quantising. On new questions the two will differ a little."
        )


def _has_untied_its_head(recipe: Recipe, source: Path) -> bool:
    if not getattr(load_config(recipe.model), "tie_word_embeddings", False):
        return False
    if is_adapter(source):
        return adapts(source, "lm_head")
    return read_json(source / "config.json").get("tie_word_embeddings") is False


def _asks_as_in_training(server: ServerSettings, prompt_format: PromptFormat) -> bool:
    """Whether llama.cpp turns a chat into the tokens of training. `serve` sends ids, but other clients rely on it."""
    try:
        text = _post(server, "apply-template", {"messages": TRIAL_CHAT})["prompt"]
    except EndpointError:  # it cannot run the model's template
        return False
    return _tokens(server, text) == prompt_format.generation_prompts([TRIAL_CHAT])[0]


def _tokens(server: ServerSettings, text: str) -> list[int]:
    return _post(server, "tokenize", {"content": text, "add_special": True})["tokens"]


def _post(server: ServerSettings, path: str, body: dict[str, Any]) -> Any:
    root = server.model_copy(update={"url": server.url.removesuffix("/v1"), "retries": 0})
    with contextlib.closing(connect(root)) as endpoint:
        return endpoint.post(path, body)
