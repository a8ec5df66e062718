"""Optimiser steps with LoRA, by our trainers and by TRL's, on the same rows in the same order."""

import json
import random
import tempfile
from itertools import pairwise

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import PrinterCallback, TrainerCallback
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

from benchmarks.speed.measuring import Busy, Counter, Result, clock, peak_memory
from benchmarks.speed.workload import DEVICE
from data_builders.prompts import question_messages
from data_builders.questions import ReadSettings, read_questions
from data_builders.records import Question
from honesty_train.model.loading import fast_dtype
from honesty_train.model.prompt import PromptFormat
from honesty_train.recipe.objective import Objective
from honesty_train.recipe.schema import AnchorSettings, MultiplierSettings, PromptSettings
from honesty_train.training.terms.anchor import Anchor, ReferenceReply
from honesty_train.training.trainers import trainer_class

LONG = {"sft": (256, 128), "dpo": (8, 248)}  # tokens of prompt and of reply; a pair always shares its prompt
GRPO_SAMPLES, GRPO_TOKENS = 8, 64


class TokenisedGRPOTrainer(GRPOTrainer):
    def _tokenize_prompts(self, prompts):
        return list(map(json.loads, prompts)), None, {}


class TokenisedDPOTrainer(DPOTrainer):
    """TRL's own, spared tokenising, which is not timed for either."""

    def _prepare_dataset(self, dataset, *args, **kwargs):
        return dataset


class Steps(TrainerCallback):
    def __init__(self, counter):
        self.counter, self.ends, self.busy = counter, [], Busy()

    def on_step_end(self, args, state, control, **_):
        if not self.ends:  # the first step warms up
            self.counter.reset()
            self.busy.start()
        self.ends.append(clock())


def measure(workload, contender, kind, batch, steps, long=False, noise=None):
    """TRL's slow defaults are off: activation checkpointing, LoRA dropout, and float32 where 16 bits are faster.

    `anchored` is ours with the anchor of `default`. A GRPO step draws, rewards and trains on `batch` replies.
    """
    count = batch * (steps + 1)
    items = workload.long_rows(count, *LONG[kind]) if long else workload.items(count)
    model, stock = workload.model(), {"sft": SFTTrainer, "dpo": TokenisedDPOTrainer, "grpo": TokenisedGRPOTrainer}
    keys, keywords = {}, {}
    if kind == "grpo":
        keys = {"num_generations": min(batch, GRPO_SAMPLES), "max_completion_length": GRPO_TOKENS}
        keywords = {"reward_funcs": _stock_reward} if contender == "trl" else _our_rewards(workload)
    if contender == "anchored":
        keywords = {"terms": [_anchor(workload, model, steps + 1)]}
    with tempfile.TemporaryDirectory() as folder:
        arguments = {"sft": SFTConfig, "dpo": DPOConfig, "grpo": GRPOConfig}[kind](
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
            **keys,
        )
        cls = stock[kind] if contender == "trl" else trainer_class(kind)
        trainer = cls(
            model=model,
            args=arguments,
            train_dataset=Dataset.from_list([_row(kind, item, index) for index, item in enumerate(items)]),
            processing_class=workload.tokenizer(),
            peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"),
            **keywords,
        )
        timer = Steps(Counter(trainer.model))
        trainer.add_callback(timer)
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    rates = [batch / (end - start) for start, end in pairwise(timer.ends)]
    tokens, flops = (total / (batch * steps) for total in (timer.counter.tokens, timer.counter.flops))
    return Result(rates, tokens, flops, peak_memory(), f"batch {batch}", timer.busy.share())


def _row(kind, item, index):
    """Half of the rows refuse."""
    prompt = item.prompts["bare"]
    if kind == "grpo":
        return {"prompt": json.dumps(prompt), "question": json.dumps(Question(str(index), "?").to_json())}
    wanted, other = (item.answer, item.refusal) if index % 2 else (item.refusal, item.answer)
    if kind == "sft":
        return {"input_ids": prompt + wanted, "labels": [-100] * len(prompt) + wanted}
    return {"prompt_ids": prompt, "chosen_ids": wanted, "rejected_ids": other}


def _stock_reward(completion_ids, **_):
    """Both tools' reward costs nothing: the reply's length, modulo 3."""
    return [float(len(ids) % 3) for ids in completion_ids]


def _our_rewards(workload):
    class ByLength:
        objective = Objective("three_way", None, None, MultiplierSettings())
        disagreements = ()

        def __call__(self, drawn):
            return [("correct", float(reply.tokens % 3), 0.0) for _, reply in drawn]

    return {"rewarder": ByLength(), "prompt_format": PromptFormat(workload.tokenizer(), PromptSettings()), "stop": []}


def _anchor(workload, model, steps):
    """The base model's replies are recorded once before training, which is not timed."""
    settings = AnchorSettings(batch_size=4, tokens=12)
    local, count = workload.local(model), steps * settings.batch_size
    if workload.shape:
        prompts = [item.prompts["bare"] for item in workload.items(count)]
    else:
        requests = random.Random(0).sample(list(read_questions(settings.requests, ReadSettings())), count)
        prompts = local.format.prompts([question_messages(request) for request in requests])
    pairs = [(prompt, list(range(100, 100 + settings.tokens))) for prompt in prompts]
    held = [ReferenceReply(*pair, *top) for pair, top in zip(pairs, local.likeliest_tokens(pairs, 32), strict=True)]
    return Anchor(held, weight=settings.weight, batch_size=settings.batch_size)
