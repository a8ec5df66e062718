"""Random draws that depend on a sample's key and step alone, whatever else is in the batch.

Gumbel-max keeps its choice when logits move by a rounding error, which inverse-CDF sampling does not. Drawing a
bucket of the vocabulary and then a token in it is exact, and needs a few hundred random numbers, not one per token.
"""

import numpy as np
import torch
from torch import Tensor
from transformers import TopKLogitsWarper, TopPLogitsWarper

from honesty_train.recipe.schema import SampleSettings

GREEDY = -1  # the key of the sample that takes the likeliest token
BUCKET = 256
FLOAT32_ROWS = 1024  # of logits, copied at a time


def draw(
    logits: Tensor, rows: np.ndarray, keys: np.ndarray, steps: np.ndarray | int, settings: SampleSettings
) -> tuple[np.ndarray, np.ndarray]:
    """Sample i draws from `logits[rows[i]]`. Returns the tokens and their log-probabilities at temperature 1."""
    device = logits.device
    row, key, step = torch.from_numpy(np.stack(np.broadcast_arrays(rows, keys, steps))).to(device, non_blocking=True)
    logits = _in_buckets(logits)
    parts = logits.split(FLOAT32_ROWS)
    peaks, masses, warped_masses, floors = (
        torch.cat(part) for part in zip(*(_summarise(p, settings) for p in parts), strict=True)
    )

    buckets = logits.shape[1]
    greedy = (key == GREEDY)[:, None]
    noise = _gumbel(key, step, buckets + BUCKET)
    bucket = torch.where(greedy, peaks[row], warped_masses[row] + noise[:, :buckets]).argmax(1)
    within = logits[row, bucket].float()
    kept = within.masked_fill(within < floors[row, None], -torch.inf)
    offset = torch.where(greedy, within, kept / (settings.temperature or 1.0) + noise[:, buckets:]).argmax(1)
    logprobs = within.gather(1, offset[:, None])[:, 0] - masses.logsumexp(1)[row]
    # As one tensor, so that the host waits once. float32 holds every token's number exactly.
    drawn = torch.stack([(bucket * BUCKET + offset).float(), logprobs]).cpu().numpy()
    return drawn[0].astype(np.int64), drawn[1]


def _in_buckets(logits: Tensor) -> Tensor:
    missing = -logits.shape[1] % BUCKET
    if missing:
        logits = torch.nn.functional.pad(logits, (0, missing), value=-torch.inf)
    return logits.unflatten(1, (-1, BUCKET))


def _summarise(logits: Tensor, settings: SampleSettings) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each bucket's highest logit, log-mass, and log-mass at the sampling settings; each row's lowest kept logit."""
    logits = logits.to(torch.float32, copy=True)
    peaks = logits.amax(2)
    floors = torch.full_like(peaks[:, 0], -torch.inf)
    temperature = settings.temperature or 1.0
    warped = None
    if settings.n and (temperature != 1 or settings.top_k or settings.top_p < 1):
        scores = logits.flatten(1) / temperature
        if settings.top_k:
            scores = TopKLogitsWarper(settings.top_k)(None, scores)
        if settings.top_p < 1:
            scores = TopPLogitsWarper(settings.top_p)(None, scores)
        floors = logits.flatten(1).masked_fill(scores.isinf(), torch.inf).amin(1)
        warped = scores.view_as(logits).logsumexp(2)
    top = peaks.amax(1, keepdim=True)
    # The softmax kernel is several times faster than exp on a CPU.
    shares = logits.flatten(1).softmax(1).view_as(logits)
    masses = shares.sum(2).log() - shares.amax((1, 2))[:, None].log() + top
    return peaks, masses, masses if warped is None else warped, floors


def _gumbel(keys: Tensor, steps: Tensor, count: int) -> Tensor:
    """SplitMix64 over (key, step, column), in signed 64-bit arithmetic."""
    counters = steps[:, None] * count + torch.arange(1, count + 1, device=keys.device)
    bits = keys[:, None] + counters * -0x61C8864680B583EB
    bits = (bits ^ _shifted(bits, 30)) * -0x40A7B892E31B1A47
    bits = (bits ^ _shifted(bits, 27)) * -0x6B2FB644ECCEEE15
    uniform = (_shifted(bits, 41).float() + 0.5) / 2**23
    return -torch.log(-torch.log(uniform))


def _shifted(bits: Tensor, places: int) -> Tensor:
    return (bits >> places) & ((1 << (64 - places)) - 1)
