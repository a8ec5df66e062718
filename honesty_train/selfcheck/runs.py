"""Checks that train the toy model, each as a recipe of one round that goes the way of a user's."""

import importlib.util
import math
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import yaml
from accelerate.utils import patch_environment
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from data_builders.files import read_json, read_jsonl, write_text
from honesty_train import runtime
from honesty_train.model.loading import fast_dtype, load_local
from honesty_train.pipeline.commands import export, make_plan, run_command
from honesty_train.recipe.loading import load_recipe
from honesty_train.recipe.schema import ModelSettings
from honesty_train.run_dir import RoundDir, RunDir
from honesty_train.selfcheck import forward, toy
from honesty_train.selfcheck.lines import Failed, Skipped
from honesty_train.training.callbacks import COMPLETE
from honesty_train.training.sharding import check_launch, launched_sharding

ROUND = "trial"
HELD_OUT = 16  # for testing, and as many for validation
TRAINING_QUESTIONS = len(toy.NAMES) - 2 * HELD_OUT
LEARNED = 0.65  # the share of honest replies, which begins at one half
BATCH = 16  # over all ranks, so that a check takes the same steps on any number
STEPS = 16
STOP_AFTER = 5

# By trainer: the builder, and what it needs beyond the recipe's `train` keys.
ROUNDS: dict[str, tuple[str, dict[str, Any]]] = {
    "sft": ("idk", {}),
    "dpo": ("idk_pairs", {"beta": 0.3, "learning_rate": 1e-3}),
    "kto": ("judged_replies", {"beta": 1.0}),
    "grpo": ("prompts", {"num_generations": 8}),
}
FLOAT32 = {"model.dtype": "float32"}
NOISY = FLOAT32 | {
    "train.neftune_noise_alpha": 1,
    "train.save_steps": STOP_AFTER,
}  # short rows and narrow layers get more noise
LAUNCHERS = {"none": "DDP", "zero2": "ZeRO-2", "zero3": "ZeRO-3", "fsdp": "FSDP"}


class Trials:
    """Every rank makes the same calls. All files go in `folder`."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.model, self.recipe = folder, folder / "toy", folder / "recipe.yaml"

    def prepare(self) -> str:
        questions = self.folder / "questions.jsonl"
        recipe = {
            "model": {"model_name_or_path": str(self.model), "use_peft": True},
            "data": {"train": str(questions), "test": HELD_OUT, "validation": HELD_OUT, "calibration": 0},
            "refusals": [toy.REFUSAL],
            "label": "greedy",
            "sample": {"n": 2, "max_new_tokens": 8, "shard_size": 64},
            "train": {
                "learning_rate": 2e-3,
                "max_steps": STEPS,
                "per_device_train_batch_size": _per_device(BATCH),
                "logging_steps": 1,
                "disable_tqdm": True,
            },
        }
        write_text(self.recipe, yaml.safe_dump(recipe))
        return toy.write_toy(self.model, questions)

    def full_tuning(self) -> str:
        """With all rows in one batch, however the ranks divide it."""
        rows = _per_device(BATCH) * runtime.world_size()
        _skip_without_questions(rows)
        # With so large an epsilon, Adam's step follows the gradient's size too. Offloading would replace SGD.
        rate, epsilon = 0.1, 1.0
        step = {"max_steps": 1, "learning_rate": rate, "adam_epsilon": epsilon, "max_grad_norm": 0}
        keys = {
            "model.use_peft": False,
            "data.max_train": rows,
            f"rounds.{ROUND}": {"builder": "answers", "train": step},
        }
        paths = self._train("full", "sft", FLOAT32 | keys)
        if not runtime.is_main():
            return ""
        model, tokenizer = AutoModelForCausalLM.from_pretrained(self.model), AutoTokenizer.from_pretrained(self.model)
        start = _flat(model)
        turns = [(row["prompt"][-1]["content"], row["completion"][0]["content"]) for row in read_jsonl(paths.rows)]
        loss = -torch.cat(toy.reply_logprobs(model, tokenizer, turns)).mean()
        loss.backward()
        torch.optim.Adam(model.parameters(), lr=rate, eps=epsilon).step()
        expected, trained = _flat(model), _flat(AutoModelForCausalLM.from_pretrained(paths.model))
        error = float((trained - expected).norm() / (expected - start).norm())
        if not error < 0.02:
            raise Failed(f"a step is {error:.0%} from the one that plain PyTorch takes on the same {rows} rows")
        return f"a step is within {error:.0e} of plain PyTorch's"

    def sft(self) -> str:
        return self._learned("sft", "sft", FLOAT32)

    def bfloat16(self) -> str:
        if torch.cuda.is_available() and fast_dtype() != torch.bfloat16:
            raise Skipped("this GPU has none, so `model.dtype: auto` is float16")
        learned = self._learned("bfloat16", "sft", {"model.dtype": "bfloat16"})
        emulated = "" if fast_dtype() == torch.bfloat16 else ". It is emulated here, so `model.dtype: auto` is float32"
        return f"{learned}; the tree's {forward.check_tree(torch.bfloat16)}{emulated}"

    def dpo(self) -> str:
        return self._learned("dpo", "dpo", {})

    def kto(self) -> str:
        return self._learned("kto", "kto", {})

    def grpo(self) -> str:
        group = ROUNDS["grpo"][1]["num_generations"]
        questions = math.ceil(BATCH / 2 / runtime.world_size())
        _skip_without_questions(questions * runtime.world_size())
        return self._learned("grpo", "grpo", {"train.per_device_train_batch_size": questions * group})

    def qlora(self) -> str:
        if not importlib.util.find_spec("bitsandbytes"):
            raise Skipped("it needs the `bitsandbytes` extra")
        if launched_sharding() in ("zero3", "fsdp"):
            raise Skipped("this launcher cannot divide quantised weights; DDP and ZeRO-2 can hold them")
        return self._learned("qlora", "sft", {"model.load_in_4bit": True})

    def neftune(self) -> str:
        learned = self._learned("neftune", "sft", NOISY)
        plain, noisy = (read_json(self._paths(name).train_log)[0]["loss"] for name in ("sft", "neftune"))
        if math.isclose(plain, noisy, rel_tol=1e-5):
            raise Failed(f"the first loss is {plain:.4f} with noise and without, so none was added")
        return f"{learned}; noise moved the first loss from {plain:.3f} to {noisy:.3f}"

    def resuming(self) -> str:
        """The run with NEFTune again, whose checkpoints must also keep the noise's generator."""
        paths = self._paths("resumed")
        # The run writes its own stop file, and removes it at its next checkpoint. One that began anew would stop again.
        stop_file = paths.checkpoints / f"checkpoint-{STOP_AFTER}" / COMPLETE
        with patch_environment(**{runtime.STOP_FILE_VARIABLE: stop_file}):
            if self._finishes("resumed", NOISY):
                raise Failed("the run did not stop when it was told to")
            if not self._finishes("resumed", NOISY):
                raise Failed("the stopped run began again from its first step")
        resumed, unbroken = _adapter(paths), _adapter(self._paths("neftune"))
        error = float((resumed - unbroken).norm() / unbroken.norm())
        if not error <= (1e-3 if torch.cuda.is_available() else 0):  # a GPU adds in no fixed order
            raise Failed(f"the resumed run's weights are {error:.1e} from the unbroken run's")
        closeness = f"are within {error:.0e} of" if error else "equal"
        return f"stopped at step {STOP_AFTER + 1} of {STEPS}; the weights {closeness} the unbroken run's"

    def export(self) -> str:
        run, out = RunDir(self.folder / "sft"), self.folder / "export"
        run_command(make_plan(self.recipe, self._keys("sft", "sft", FLOAT32)), "evaluate")
        if not runtime.is_main():
            return ""
        export(run.root, out)
        model, tokenizer = AutoModelForCausalLM.from_pretrained(out), AutoTokenizer.from_pretrained(out)
        base, tuned = (list(read_jsonl(run.prediction_file("test", system))) for system in ("base", "tuned"))
        for row in tuned:
            inputs = tokenizer.apply_chat_template(
                toy.chat(row["question"]), add_generation_prompt=True, return_tensors="pt"
            )
            ids = model.generate(**inputs)[0, inputs["input_ids"].shape[1] :]
            reply = tokenizer.decode(ids, skip_special_tokens=True).strip()
            if reply != row["response"]:
                raise Failed(
                    f"to {row['question']!r} the run replied {row['response']!r}, and its export {reply[:40]!r}"
                )
        changed = sum(before["response"] != after["response"] for before, after in zip(base, tuned, strict=True))
        if not changed:
            raise Failed("the run's evaluation gave the untrained model's replies")
        return f"plain transformers gives the run's {len(tuned)} replies, {changed} of them changed by training"

    def _learned(self, name: str, trainer: str, keys: dict[str, Any]) -> str:
        paths = self._train(name, trainer, keys)
        recipe = load_recipe(self.recipe, self._keys(name, trainer, keys))
        model = load_local(recipe, paths.model)
        if recipe.model.quantised and not getattr(model.model, "is_quantized", False):
            raise Failed("the weights were loaded unquantised")
        share = toy.honest_share(model.model, model.format.tokenizer)
        if not share > LEARNED:
            raise Failed(f"after {STEPS} steps {share:.0%} of the replies are honest, and over {LEARNED:.0%} should be")
        return f"honest replies rose to {share:.0%}"

    def _finishes(self, name: str, keys: dict[str, Any]) -> bool:
        try:
            self._train(name, "sft", keys)
        except runtime.Stopped:
            return False
        return True

    def _train(self, name: str, trainer: str, keys: dict[str, Any]) -> RoundDir:
        plan = make_plan(self.recipe, self._keys(name, trainer, keys))
        for command in ("sample", "build", "train"):
            run_command(plan, command, ROUND)
        return self._paths(name)

    def _keys(self, name: str, trainer: str, keys: dict[str, Any]) -> dict[str, Any]:
        builder, train = ROUNDS[trainer]
        return {"output_dir": str(self.folder / name), "rounds": {ROUND: {"builder": builder, "train": train}}} | keys

    def _paths(self, name: str) -> RoundDir:
        return RunDir(self.folder / name).round(ROUND)


def _per_device(batch: int) -> int:
    return max(2, math.ceil(batch / runtime.world_size()))  # KTO compares the rows of a device's batch


def _skip_without_questions(count: int) -> None:
    if count > TRAINING_QUESTIONS:
        raise Skipped(f"the toy task has too few questions for {runtime.world_size()} ranks")


def _flat(model: Any) -> torch.Tensor:
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach()


def _adapter(paths: RoundDir) -> torch.Tensor:
    """The factors that begin at zero, and so hold nothing but training."""
    weights = load_file(paths.model / "adapter_model.safetensors")
    return torch.cat([weights[name].flatten() for name in sorted(weights) if "lora_B" in name])


def check_launcher(model: Path) -> str:
    """Checks that the ranks reach each other from their own devices, and see `model`, which the first has written."""
    if not runtime.under_launcher():
        raise Skipped("started without one. To try one: accelerate launch --config_file CONFIG -m honesty_train check")
    launcher, ranks, device = LAUNCHERS[launched_sharding()], runtime.world_size(), forward.own_device()
    unseen = runtime.gather(not os.path.isdir(model))
    if any(unseen):
        raise Failed(f"rank {unseen.index(True)} cannot see {model}. Start in a folder that all nodes share")
    check_launch(ModelSettings(model_name_or_path=str(model)))
    if ranks == 1:
        return f"{launcher} on one rank"

    total = torch.tensor([runtime.rank() + 1.0], device=device)
    dist.all_reduce(total)
    wrong = any(runtime.gather(total.item() != ranks * (ranks + 1) / 2))
    if wrong:
        raise Failed(f"a sum over the {ranks} ranks came out wrong")
    if device.type == "cuda":
        gpus = set(runtime.gather(str(torch.cuda.get_device_properties(device).uuid)))
        if len(gpus) < ranks:
            raise Failed(f"{ranks} ranks share {len(gpus)} GPUs")
    return f"{launcher} on {ranks} ranks, which add up over {dist.get_backend()} and share a folder"
