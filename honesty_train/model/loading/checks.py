"""Finds what would otherwise fail, or go wrong unseen, after the sampling. Loads no weights."""

import importlib.util
import logging
from collections.abc import Sequence
from typing import Any

import torch
from rapidfuzz.distance import Prefix
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING

from data_builders.errors import InputError
from honesty_train.model.loading import architecture
from honesty_train.model.loading.adapters import lora_config
from honesty_train.model.loading.tokenizer import load_format
from honesty_train.model.loading.weights import UNPACKED_ON_LOADING
from honesty_train.model.prompt import PromptFormat
from honesty_train.model.prompt.template import (
    ANSWER,
    ANSWERED,
    ASKED,
    QUESTION,
    REASONING,
    REASONING_FIELDS,
    TAG,
    after_question,
)
from honesty_train.recipe.rounds import Round
from honesty_train.recipe.schema import ModelSettings

log = logging.getLogger(__name__)


FLASH_PACKAGES = {"flash_attention_2": "flash_attn", "flash_attention_3": "flash_attn_3"}


def check_model(spec: architecture.ModelSpec, rounds: Sequence[Round] = (), *, tunes: bool = False) -> None:
    settings = spec.model
    config = architecture.load_config(settings)
    _check_class(settings, config, rates=any(round_.kind.is_rater for round_ in rounds))
    _check_quantisation(settings, config, trains=tunes or bool(rounds))
    check_turn(load_format(spec))
    model = _skeleton(settings)
    if settings.use_peft and rounds:
        _check_lora(settings, model)


def _check_class(settings: ModelSettings, config: Any, rates: bool) -> None:
    name, kind = settings.model_name_or_path, config.model_type
    if settings.trust_remote_code and getattr(config, "auto_map", None):
        return
    if config.is_encoder_decoder or not (
        type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or architecture.is_wrapper(config)
    ):
        raise InputError(f"{name} is a `{kind}` model, and only decoder-only language models can be tuned.")
    if rates and type(config) not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        raise InputError(f"transformers has no classifier for `{kind}` models, so {name} cannot be a reward model.")


def _check_quantisation(settings: ModelSettings, config: Any, trains: bool) -> None:
    name, saved = settings.model_name_or_path, architecture.saved_quantisation(config)
    method = saved.get("quant_method", "bitsandbytes") if saved else None
    if trains and method not in (None, "bitsandbytes", *UNPACKED_ON_LOADING):
        raise InputError(
            f"{name} is saved as `{method}`, which can neither be trained nor take an adapter's changes. Tune the "
            "model that it was made from, with `model.load_in_4bit` if memory is short, and quantise the export."
        )
    if settings.quantised and method in UNPACKED_ON_LOADING:
        raise InputError(f"{name} is saved as `{method}`, and cannot be quantised again. Drop `model.load_in_*bit`.")
    if not architecture.is_quantised(settings):
        return
    if not importlib.util.find_spec("bitsandbytes"):
        raise InputError("Quantised weights need bitsandbytes. Install this package with its `bitsandbytes` extra.")
    if trains and not settings.use_peft:
        raise InputError(f"{name} is saved quantised, and such weights cannot be trained. Set `model.use_peft: true`.")


def _skeleton(settings: ModelSettings) -> Any:
    attention = settings.attn_implementation
    if attention and not torch.cuda.is_available() and (attention in FLASH_PACKAGES or "/" in attention):
        # This may be a login node, where transformers refuses every GPU kernel.
        if attention in FLASH_PACKAGES and not importlib.util.find_spec(FLASH_PACKAGES[attention]):
            raise InputError(
                f"`model.attn_implementation: {attention}` needs a GPU and the package {FLASH_PACKAGES[attention]}, "
                "which is not installed. Drop the key: the token tree has its own attention."
            )
        attention = None
    try:
        return architecture.skeleton(settings, attn_implementation=attention)
    except (ValueError, ImportError) as error:
        cause = f"`model.attn_implementation: {attention}`" if attention else "its own config"
        raise InputError(f"{settings.model_name_or_path} cannot be built with {cause}: {_first_line(error)}") from error


def _check_lora(settings: ModelSettings, model: Any) -> None:
    from peft import inject_adapter_in_model
    from peft.tuners.tuners_utils import BaseTunerLayer

    try:
        with torch.device("meta"):
            inject_adapter_in_model(lora_config(settings, model), model)
    except ValueError as error:
        raise InputError(f"The `model` keys do not fit {settings.model_name_or_path}: {_first_line(error)}") from error
    if isinstance(model.get_output_embeddings(), BaseTunerLayer):
        raise InputError(
            "TRL cannot train LoRA on the output head. Take it out of `model.lora_target_modules`; to train it whole, "
            "name it in `model.lora_modules_to_save`."
        )
    frozen = {
        ".".join(name.split(".")[-2:])
        for name, parameter in model.named_parameters()
        if parameter.ndim == 3 and name.split(".")[-2] == "experts"
    }
    if frozen and settings.lora_target_modules == "all-linear" and not settings.lora_target_parameters:
        log.warning(
            "`all-linear` leaves this model's experts frozen. To train them too, set "
            "`model.lora_target_parameters: [%s]`.",
            ", ".join(sorted(frozen)),
        )


def _first_line(error: Exception) -> str:
    return str(error).strip().splitlines()[0]


def check_turn(prompt_format: PromptFormat) -> None:
    """Checks that training would see a turn that the model's template writes and its parser reads."""
    _check_thinking(prompt_format)
    context, reply = prompt_format.prompt_and_reply([ASKED], ANSWER)
    _check_against_template(prompt_format, prompt_format.decode(context + reply[:-1]).rpartition(QUESTION)[2])
    if getattr(prompt_format.tokenizer, "response_template", None):
        _check_against_parser(prompt_format)


def _check_thinking(prompt_format: PromptFormat) -> None:
    marks = prompt_format.frame.reasoning
    if prompt_format.settings.thinks and marks is None:
        log.warning("`enable_thinking` is set, but the model's template marks no reasoning: it answers directly.")
    prompt = after_question(prompt_format.render, [], prompting=True)
    if prompt_format.thinks and marks and marks.closes.strip() in prompt:
        raise InputError(
            "`enable_thinking` is set, but the model's template closes the reasoning in its prompt. Set the template's "
            "own switch too, such as `thinking: true`, in `prompt.template_kwargs`."
        )


def _check_against_template(prompt_format: PromptFormat, trained: str) -> None:
    """They may differ by the reasoning, which many templates leave out of a finished turn."""
    written = after_question(prompt_format.render, [ANSWERED])
    lead, _, closing = trained.rpartition(ANSWER)
    own_lead, _, own_closing = written.rpartition(ANSWER)
    if not _squeezed(own_closing).startswith(_squeezed(closing)):
        raise InputError(f"Training would end a reply in {closing!r}, and the model's template in {own_closing!r}.")
    marks = prompt_format.frame.reasoning
    unwritten = [marks.opens, marks.closes] if marks else []
    ours, theirs = _squeezed(lead), _squeezed(own_lead)
    start = Prefix.similarity(ours, theirs)
    start = ours.rfind(">", 0, start) + 1  # two tags may begin alike
    rests = [ours[start:], theirs[start:]]
    for text in unwritten:
        rests = [rest.replace(_squeezed(text), "") for rest in rests]
    if TAG.sub("", rests[0]) != TAG.sub("", rests[1]):
        log.warning(
            "The model's template begins a reply with %r when it asks, and with %r in a finished turn. Training uses "
            "the first, which is what a server sends.",
            *(lead, own_lead),
        )


def _check_against_parser(prompt_format: PromptFormat) -> None:
    context, reply = prompt_format.prompt_and_reply([ASKED], ANSWER, reasoning=REASONING)
    (prompt_ids,) = prompt_format.generation_prompts([[ASKED]])
    prompt = prompt_format.decode(prompt_ids)
    turn = prompt_format.decode(context + reply).removeprefix(prompt)
    message = prompt_format.tokenizer.parse_response(turn, prefix=prompt)
    # Where the run ends a turn in another of the model's stop tokens, the parser reads that as text.
    content = str(message.get("content") or "").removesuffix(prompt_format.decode([prompt_format.end_id]))
    reasoned = any(REASONING in str(message.get(field)) for field in REASONING_FIELDS)
    if content.strip() != ANSWER or reasoned != prompt_format.thinks:
        raise InputError(
            f"The model's response parser would not read the turns that it is trained on: in {turn!r}, with the answer "
            f"{ANSWER!r}, it finds {message}. Its chat template and its `response_template` disagree."
        )


def _squeezed(text: str) -> str:
    return "".join(text.split())
