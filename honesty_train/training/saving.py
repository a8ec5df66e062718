"""What a saved model folder must hold."""

import shutil
from pathlib import Path

from safetensors import safe_open

from data_builders.errors import InputError
from honesty_train.chat.replies import CHAT_TOKENS
from honesty_train.model.loading.tokenizer import copy_processor_files, save_asking_files
from honesty_train.model.prompt import PromptFormat
from honesty_train.recipe.schema import Recipe


def complete_folder(folder: Path, recipe: Recipe, prompt_format: PromptFormat) -> None:
    """Checks the weights in `folder`, and adds all else that it takes to ask the model."""
    check_weights(folder)
    longest = max(recipe.sample.max_new_tokens, CHAT_TOKENS) if recipe.anchor else recipe.sample.max_new_tokens
    save_asking_files(folder, prompt_format, longest)
    copy_processor_files(recipe.model, folder)
    follow_umask(folder)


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
