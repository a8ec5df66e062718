"""The run as a plain script would make it. Its stages, graders and fits are ours, so that the work is the same.

Replies come from transformers' `generate_batch`, and their states from a second pass. TRL trains on padded batches.
"""

from contextlib import nullcontext

import numpy as np
import torch
from transformers import ContinuousBatchingConfig, GenerationConfig

from data_builders.records import Reply
from honesty_train.model import local, sampler, scorer
from honesty_train.model.draws import GREEDY
from honesty_train.model.recording import Recording

# On a CPU, this was the fastest of five settings. Without `num_blocks` it sets aside most of the memory.
BATCHING = {"page_size": 16, "max_batch_tokens": 8192}
if not torch.cuda.is_available():
    BATCHING = {"page_size": 16, "max_batch_tokens": 512, "num_blocks": 1024}


def install():
    """Gives the keys that the recipe then needs."""
    local.sample_plainly, local.LocalModel.record = _sample, _record
    local.LocalModel._sampling_cost = lambda *_: 1  # `generate_batch` schedules all requests itself
    scorer.FixedLayers.computed_once = lambda _: nullcontext()
    return ["--token_tree=false"]


def generate(model, prompts, stop_ids, tokens, **sampling):
    config = GenerationConfig(max_new_tokens=tokens, eos_token_id=list(stop_ids), pad_token_id=0, **sampling)
    results = list(
        model.generate_batch(prompts, config, ContinuousBatchingConfig(**BATCHING, return_logprobs=True)).values()
    )
    assert len(results) == len(prompts) and not any(result.error for result in results)
    return [(result.generated_tokens, result.logprobs) for result in results]


def _sample(model, requests, state):
    settings = state.settings
    if state.never_first or settings.stop:  # which only `generate` can do
        sampler.sample_plainly(model, requests, state)
        return
    drawing = {"do_sample": True, "temperature": settings.temperature, "top_p": settings.top_p, "top_k": 0}
    for is_chosen, sampling in ((state.keys == GREEDY, {}), (state.keys != GREEDY, drawing)):
        if len(samples := np.flatnonzero(is_chosen)):
            prompts = [requests[request][0] for request in state.request[samples]]
            replies = generate(model, prompts, state.format.stop_ids, settings.max_new_tokens, **sampling)
            for sample, (ids, logprobs) in zip(samples, replies, strict=True):
                state.tokens[sample, : len(ids)], state.lengths[sample] = ids, len(ids)
                state.logprobs[sample], state.ended[sample] = sum(logprobs), ids[-1] in state.format.stop_ids


def _record(self, prompts, names, max_new_tokens, enough, likeliest=0):
    if not prompts:
        return []
    decode, stop_ids = self.format.decode, self.format.stop_ids
    if max_new_tokens == 1:  # only the states are wanted, and any token will do
        replies = [([self.format.end_id], [0.0])] * len(prompts)
    else:
        replies = generate(self.model, list(prompts), stop_ids, max_new_tokens)
    ends = [next((end for end in range(1, len(ids)) if enough(decode(ids[:end]))), len(ids)) for ids, _ in replies]
    logprobs = [np.array(own[:end]) for (_, own), end in zip(replies, ends, strict=True)]
    replies = [ids[:end] for (ids, _), end in zip(replies, ends, strict=True)]
    pairs, recordings = list(zip(prompts, replies, strict=True)), []
    if likeliest:
        tops = self.likeliest_tokens(pairs, likeliest)
        return [Recording(None, ids, None, None, top) for ids, top in zip(replies, tops, strict=True)]
    read = self.module_inputs([(prompt, ids[:-1]) for prompt, ids in pairs], names, torch.float16)
    for ids, own, states in zip(replies, logprobs, read, strict=True):
        text, cut = self.format.reply_text(ids, ()), ids[-1] not in stop_ids
        reply = Reply(text, logprob=float(own.sum()), tokens=len(ids), cut=cut)
        recordings.append(Recording(reply, ids, own, np.stack(states, 1)))
    return recordings
