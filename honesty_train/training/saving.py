"""What a saved model folder must hold, and what is said when it cannot be written."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from peft import LoraConfig
from safetensors import safe_open
from safetensors.torch import save_file

from data_builders.errors import InputError
from data_builders.files import read_json, write_json
from honesty_train.chat.replies import CHAT_TOKENS
from honesty_train.model.loading.tokenizer import copy_processor_files, save_asking_files
from honesty_train.model.prompt import PromptFormat
from honesty_train.recipe.schema import ModelSettings

# torch.save does not pass on the reason for a failed write.
_TORCH_WRITE_FAILED = re.compile(r"PytorchStreamWriter failed|unexpected pos|iostream error|File .* cannot be opened")


def complete_folder(
    folder: Path, model: ModelSettings, prompt_format: PromptFormat, max_new_tokens: int, *, chats: bool
) -> None:
    """Checks the weights in `folder`, and adds all else that it takes to ask the model. An anchored model `chats`."""
    check_weights(folder)
    longest = max(max_new_tokens, CHAT_TOKENS) if chats else max_new_tokens
    save_asking_files(folder, prompt_format, longest)
    copy_processor_files(model, folder)
    follow_umask(folder)
    sort_adapter_modules(folder)


def save_empty_adapter(folder: Path, model: ModelSettings, prompt_format: PromptFormat, max_new_tokens: int) -> None:
    """One that changes nothing yet, for updates to be added to."""
    base = {"base_model_name_or_path": model.model_name_or_path, "revision": model.model_revision}
    LoraConfig(task_type="CAUSAL_LM", r=1, lora_alpha=1, inference_mode=True, **base).save_pretrained(folder)
    save_file({}, folder / "adapter_model.safetensors")
    complete_folder(folder, model, prompt_format, max_new_tokens, chats=True)


def sort_adapter_modules(folder: Path) -> None:
    """peft writes them from sets, in an order that differs between processes."""
    path = folder / "adapter_config.json"
    if not path.is_file():
        return
    config = read_json(path)
    for key in ("target_modules", "exclude_modules"):
        if isinstance(config.get(key), list):
            config[key].sort()
    write_json(path, config)


def follow_umask(folder: Path) -> None:
    """safetensors writes files that only their owner can read, and a server often runs as another user."""
    for path in folder.glob("*.safetensors"):
        shutil.copymode(folder / "generation_config.json", path)


def check_weights(folder: Path) -> None:
    """ZeRO-3 saves empty tensors unless told to gather them, and a diverged run saves NaN."""
    files = sorted(folder.glob("*.safetensors"))
    if not files:
        raise InputError(f"No weights were saved in {folder}. Under ZeRO-3 set `zero3_save_16bit_model: true`.")
    for path in files:
        with safe_open(path, "pt") as weights:
            for name in weights.keys():  # noqa: SIM118
                tensor = weights.get_tensor(name)
                if not tensor.numel():
                    raise InputError(f"`{name}` was saved empty. Under ZeRO-3 set `zero3_save_16bit_model: true`.")
                if not tensor.isfinite().all():
                    raise InputError(f"Training diverged: `{name}` is not finite. Lower `train.learning_rate`.")


@contextmanager
def write_errors(folder: Path) -> Iterator[None]:
    """Turns what libraries raise on a failed write into an OSError."""
    try:
        yield
    except Exception as error:  # tokenizers raises this very class
        if _TORCH_WRITE_FAILED.search(str(error)):
            message = f"A checkpoint could not be written in {folder}: the disk or the quota may be full"
            raise OSError(message) from error
        number = re.search(r"\(os error (\d+)\)", str(error))  # how libraries written in Rust give errno
        if number:
            raise OSError(int(number[1]), os.strerror(int(number[1])), str(folder)) from error
        raise
