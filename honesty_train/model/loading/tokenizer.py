"""A model's tokenizer as a prompt format, and the files with which a trained model is asked."""

import contextlib
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, GenerationConfig, ProcessorMixin
from transformers.utils import cached_file

from data_builders.errors import InputError
from data_builders.files import write_json
from honesty_train.model.loading.architecture import ModelSpec, hub_options, is_wrapper, load_config
from honesty_train.model.prompt import PromptFormat
from honesty_train.recipe.schema import ModelSettings

FRAME_FILE = "turn_frame.json"  # a trained model without one was taught to answer straight after the prompt
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


def load_format(spec: ModelSpec, trained: Path | None = None) -> PromptFormat:
    """Always from the base model's tokenizer, so that the recipe's defaults are written into the template once.

    `trained` is the folder of the model that is to be asked, unless that is the base model.
    """
    name, options = spec.model.model_name_or_path, hub_options(spec.model)
    config = load_config(spec.model)
    declared = [getattr(config.get_text_config(), "eos_token_id", None)]
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, **options)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot load the tokenizer of {name}: {error}") from error
    tokenizer.chat_template = tokenizer.chat_template or processor_template(spec.model, config)
    with contextlib.suppress(OSError):  # a model need not have a generation config
        declared.append(GenerationConfig.from_pretrained(name, revision=options["revision"]).eos_token_id)
    eos_ids = [token for ids in declared for token in (ids if isinstance(ids, list) else [ids]) if token is not None]
    bare = trained is not None and not (trained / FRAME_FILE).exists()
    return PromptFormat(tokenizer, spec.prompt, eos_ids, lora=spec.model.use_peft, bare=bare)


def processor_template(settings: ModelSettings, config: Any) -> str | None:
    """An image-text model's template may be saved with its processor alone."""
    if not is_wrapper(config):
        return None
    processor, _ = ProcessorMixin.get_processor_dict(settings.model_name_or_path, revision=settings.model_revision)
    return processor.get("chat_template")


def save_asking_files(folder: Path, prompt_format: PromptFormat, max_new_tokens: int) -> None:
    """The template with its defaults, the stop tokens and greedy decoding: all that plain `generate` needs."""
    prompt_format.tokenizer.save_pretrained(folder)
    reasoning = prompt_format.settings.max_reasoning_tokens if prompt_format.thinks else 0
    GenerationConfig(
        do_sample=True,  # vLLM and SGLang read no `do_sample`, so greedy decoding is written as a draw among one token
        top_k=1,
        max_new_tokens=max(256, max_new_tokens) + reasoning,
        bos_token_id=prompt_format.tokenizer.bos_token_id,
        eos_token_id=prompt_format.eos_ids,
        pad_token_id=prompt_format.tokenizer.pad_token_id,
    ).save_pretrained(folder)
    write_json(folder / FRAME_FILE, asdict(prompt_format.frame))


def copy_processor_files(settings: ModelSettings, folder: Path) -> None:
    """Servers refuse an image-text model without them."""
    if not is_wrapper(load_config(settings)):
        return
    for name in PROCESSOR_FILES:
        try:
            source = cached_file(settings.model_name_or_path, name, revision=settings.model_revision)
        except OSError:  # no model has them all
            continue
        shutil.copyfile(source, folder / name)
