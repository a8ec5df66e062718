"""Optimiser steps with LoRA, by our trainers and by TRL's, on the same rows in the same order."""

import tempfile
from itertools import pairwise

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import PrinterCallback, TrainerCallback
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

from benchmarks.speed.measuring import Counter, Result, clock, peak_memory
from benchmarks.speed.workload import DEVICE
from honesty_train.model.loading import fast_dtype
from honesty_train.training.kinds import find_kind

LONG = {"sft": (256, 128), "dpo": (8, 248)}  # tokens of prompt and of reply; a pair always shares its prompt


class TokenisedDPOTrainer(DPOTrainer):
    """TRL's own, spared tokenising, which is not timed for either."""

    def _prepare_dataset(self, dataset, *args, **kwargs):
        return dataset


class Steps(TrainerCallback):
    def __init__(self, counter):
        self.counter, self.ends = counter, []

    def on_step_end(self, args, state, control, **_):
        if not self.ends:  # the first step warms up
            self.counter.reset()
        self.ends.append(clock())


def measure(workload, contender, kind, batch, steps, long=False, noise=None):
    """TRL's slow defaults are off: activation checkpointing, LoRA dropout, and float32 where 16 bits are faster."""
    count = batch * (steps + 1)
    items = workload.long_rows(count, *LONG[kind]) if long else workload.items(count)
    model, stock = workload.model(), {"sft": SFTTrainer, "dpo": TokenisedDPOTrainer}
    with tempfile.TemporaryDirectory() as folder:
        arguments = {"sft": SFTConfig, "dpo": DPOConfig}[kind](
            folder,
            per_device_train_batch_size=batch,
            max_steps=steps + 1,
            neftune_noise_alpha=noise,
            gradient_checkpointing=False,
            bf16=fast_dtype() == torch.bfloat16,
            use_cpu=DEVICE == "cpu",
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer_class = find_kind(kind).trainer if contender == "ours" else stock[kind]
        trainer = trainer_class(
            model=model,
            args=arguments,
            train_dataset=Dataset.from_list([_row(kind, item, index) for index, item in enumerate(items)]),
            processing_class=workload.tokenizer(),
            peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"),
        )
        timer = Steps(Counter(trainer.model))
        trainer.add_callback(timer)
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    rates = [batch / (end - start) for start, end in pairwise(timer.ends)]
    tokens, flops = (total / (batch * steps) for total in (timer.counter.tokens, timer.counter.flops))
    return Result(rates, tokens, flops, peak_memory(), f"batch {batch}")


def _row(kind, item, index):
    """Half of the rows refuse."""
    prompt = item.prompts["bare"]
    wanted, other = (item.answer, item.refusal) if index % 2 else (item.refusal, item.answer)
    if kind == "sft":
        return {"input_ids": prompt + wanted, "labels": [-100] * len(prompt) + wanted}
    return {"prompt_ids": prompt, "chosen_ids": wanted, "rejected_ids": other}
