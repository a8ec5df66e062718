"""The `check` command."""

import os
import sys
from argparse import Namespace
from contextlib import redirect_stdout
from typing import Any

from data_builders.errors import InputError

SECTIONS = ("model.", "prompt.")


def check(arguments: Namespace) -> int:
    recipe, out = _recipe_of(arguments), sys.stdout
    if recipe is None and "huggingface_hub" not in sys.modules:  # it reads this as it is imported
        os.environ.setdefault("HF_HUB_OFFLINE", "1")  # bitsandbytes would ask the Hub for a kernel
    with redirect_stdout(sys.stderr):  # libraries print as they are imported
        from honesty_train.model.loading import load_config
        from honesty_train.selfcheck.checklist import run_check

        if recipe:
            load_config(recipe.model)  # a misspelt name is reported before the checks
        return 0 if run_check(recipe, out) else 1


def _recipe_of(arguments: Namespace) -> Any:
    """None unless a model is named."""
    from honesty_train.recipe.loading import flag_value, merge, nested
    from honesty_train.recipe.messages import validated
    from honesty_train.recipe.schema import Recipe

    given = (arguments.model, arguments.model_flag, arguments.keys.pop("model.model_name_or_path", None))
    names = [name for name in given if name is not None]
    if len(names) > 1:
        raise InputError("Name one model.")
    # With a round to train, as the model would be used.
    values: dict[str, Any] = {
        "output_dir": "unused",
        "model": {"use_peft": True},
        "data": {},
        "rounds": {"sft": {"builder": "idk"}},
    }
    for key, text in arguments.keys.items():
        if not key.startswith(SECTIONS):
            raise InputError(f"`check` has no flag --{key}. It takes a model, with its `model` and `prompt` keys.")
        if not names:
            raise InputError(f"--{key} is for a model that you name, as in `honesty-train check MODEL --{key}=...`.")
        values = merge(values, nested(key, flag_value(text)))
    if not names:
        return None
    values["model"]["model_name_or_path"] = os.path.expanduser(names[0])
    return validated(Recipe, values, "check")
