"""Ten samples and a greedy reply for each question. The peers draw eleven samples, which saves them a second call."""

import contextlib
import tempfile
from dataclasses import replace
from unittest import mock

import numpy as np
import torch
from transformers import ContinuousBatchingConfig, GenerationConfig

from benchmarks.speed import llama_cpp
from benchmarks.speed.measuring import Busy, Counter, Result, clock, peak_memory
from benchmarks.speed.workload import DEVICE, END, NEW_TOKENS, SAMPLES
from honesty_train.model import local, sampler
from honesty_train.model.loading.packing import pack_weights
from honesty_train.recipe.schema import SampleSettings

# Each peer tries all of its settings, and is then timed at the best.
SETTINGS = {
    "ours": [{}],
    "ours_no_graph": [{"graph": False}],
    "generate": [{"batch": size} for size in ((1, 4) if DEVICE == "cpu" else (16, 64))],
    "generate_batch": [
        {"page_size": page, "max_batch_tokens": tokens}
        for page, tokens in (
            ((16, 64), (16, 256), (4, 128)) if DEVICE == "cpu" else ((16, 8192), (32, 2048), (256, 8192))
        )
    ],
    "llama.cpp": llama_cpp.SETTINGS,
    "vllm": [{}],
}


def measure(workload, contender, kind, count, repeats):
    """Every run has questions of its own, so that no cache can remember one."""
    settings = SETTINGS[contender]
    items = workload.items(count * (len(settings) + repeats))
    lots = [items[start : start + count] for start in range(0, len(items), count)]
    timed, trials = lots[1 : repeats + 1], iter([lots[0], *lots[repeats + 1 :]])  # the same for tools of equal count
    model = None if contender in ("vllm", "llama.cpp") else workload.model().eval()
    sample, busy = TOOLS[contender](workload, model, kind), Busy()

    def rate(lot, setting):
        getattr(sample, "prepare", dict)(**setting)
        started = clock()
        with torch.no_grad():
            drawn = sample(lot, **setting)
        assert drawn == count * (SAMPLES + 1), f"{contender} returned {drawn} replies"
        return count / (clock() - started)

    def trial(setting):
        """Tokens are counted only here, since the counter's hooks keep a CUDA graph from being captured."""
        with Counter(*filter(None, [model])) as counter:
            return rate(next(trials), setting), counter, setting

    try:
        _, counter, best = max(map(trial, settings), key=lambda tried: tried[0])
        busy.start()
        rates = [rate(lot, best) for lot in timed]
    finally:
        getattr(sample, "close", dict)()
    setting = ", ".join(f"{key} {value}" for key, value in best.items())
    result = Result(rates, counter.tokens / count, counter.flops / count, peak_memory(), setting, busy.share())
    return result if model else replace(result, tokens=None, flops=None, memory=None)


def _ours(workload, model, kind):
    language_model, settings = workload.local(model), SampleSettings(n=SAMPLES, max_new_tokens=NEW_TOKENS[kind])
    pack_weights(model)  # as loading does

    def sample(items, graph=True):
        prompts, sampler.Stream.may_replay = [item.prompts[kind] for item in items], graph
        with _replaying(items, kind) if workload.shape else contextlib.nullcontext():
            drawn = language_model.generate(prompts, list(map(str, prompts)), settings, seed=0)
        return sum(1 + sum(reply.count for reply in samples.replies) for samples in drawn)

    return sample


def _replaying(items, kind):
    """Every draw is still made; the recorded token then takes its place."""
    recorded = {tuple(item.prompts[kind]): item.replies[kind] for item in items}

    class Replayed(sampler.DecodeState):
        def __init__(self, requests, *rest):
            super().__init__(requests, *rest)
            replies = [reply for prompt, _ in requests for reply in recorded[tuple(prompt)]]
            self.script = np.array([reply + [END] * (NEW_TOKENS[kind] - len(reply)) for reply in replies])

        def extend(self, samples, logits, rows, steps):
            super().extend(samples, logits, rows, steps)
            tokens = self.tokens[samples, steps] = self.script[samples, steps]
            self.ended[samples] = tokens == END
            return tokens

    return mock.patch.object(local, "DecodeState", Replayed)


def _config(workload, kind, **keys):
    """Random weights never stop by themselves: they get the recorded lengths."""
    end = -1 if workload.shape else END
    defaults = {"max_new_tokens": NEW_TOKENS[kind], "num_return_sequences": SAMPLES + 1, "eos_token_id": end}
    return GenerationConfig(do_sample=True, top_k=0, pad_token_id=0, **defaults | keys)


def _generate(workload, model, kind):
    tokenizer = workload.tokenizer()

    def sample(items, batch):
        items, drawn = sorted(items, key=lambda item: len(item.prompts[kind])), 0
        for start in range(0, len(items), batch):
            part = items[start : start + batch]
            rows = [{"input_ids": item.prompts[kind]} for item in part]
            inputs = tokenizer.pad(rows, padding_side="left", return_tensors="pt").to(DEVICE)
            config = _config(workload, kind)
            if workload.shape:
                config.max_new_tokens = max(len(reply) for item in part for reply in item.replies[kind])
            drawn += len(model.generate(**inputs, generation_config=config))
        return drawn

    return sample


def _generate_batch(workload, model, kind):
    def sample(items, **setting):
        # On a CPU it would otherwise set aside most of the machine's memory.
        room = {"num_blocks": 16384 // setting["page_size"]} if DEVICE == "cpu" else {}
        batching = ContinuousBatchingConfig(**setting, **room)
        if not workload.shape:
            results = model.generate_batch([item.prompts[kind] for item in items], _config(workload, kind), batching)
            return sum(result.error is None for result in results.values())
        config = _config(workload, kind, num_return_sequences=1)
        with model.continuous_batching_context_manager(config, continuous_batching_config=batching) as manager:
            requests = [manager.add_request(prompt, max_new_tokens=length) for prompt, length in _requests(items, kind)]
            results = [manager.get_result(timeout=600) for _ in requests]
        return sum(result is not None and result.error is None for result in results)

    return sample


def _vllm(workload, _model, kind):
    from vllm import LLM, SamplingParams

    with tempfile.TemporaryDirectory() as folder:
        workload.config().save_pretrained(folder)
        engine = LLM(folder, load_format="dummy", skip_tokenizer_init=True, enable_prefix_caching=True)

    def sample(items):
        requests = _requests(items, kind)
        prompts = [{"prompt_token_ids": prompt} for prompt, _ in requests]
        lengths = [SamplingParams(max_tokens=length, ignore_eos=True, detokenize=False) for _, length in requests]
        return len(engine.generate(prompts, lengths, use_tqdm=False))

    return sample


def _requests(items, kind):
    """A request for each sample. Each question's first comes early, so that the rest find its prompt cached."""
    return [(item.prompts[kind], len(item.replies[kind][index])) for index in range(SAMPLES + 1) for item in items]


TOOLS = {"ours": _ours, "generate": _generate, "generate_batch": _generate_batch, "vllm": _vllm}
TOOLS["ours_no_graph"] = _ours
TOOLS["llama.cpp"] = lambda _workload, _model, kind: llama_cpp.Sampler(kind)
