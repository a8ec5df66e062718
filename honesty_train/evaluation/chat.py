"""What tuning cost on ordinary chat requests: refusals, length, and drift from the base model."""

import math
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any

from data_builders.grading import classify_replies
from data_builders.questions import ReadSettings, read_questions
from data_builders.records import Question
from honesty_train.model.language_model import Asker, LanguageModel
from honesty_train.recipe.schema import SampleSettings

BUNDLED_REQUESTS = Path(__file__).with_name("chat_requests.csv")
REPLY_TOKENS = 32

Row = dict[str, Any]


def read_requests(source: bool | str) -> list[Question]:
    requests = read_questions(str(BUNDLED_REQUESTS if source is True else source), ReadSettings(answers=False))
    return list({request.id: request for request in requests}.values())


def chat_replies(
    model: LanguageModel, requests: Sequence[Question], seed: int, base_rows: Sequence[Row] | None, score: bool = True
) -> list[Row]:
    """The greedy reply, and the log-probability of a reply that the base model sampled."""
    asker = Asker(model, SampleSettings(n=0 if base_rows else 1, max_new_tokens=REPLY_TOKENS), seed)
    drawn = asker.sample(requests)
    sampled = [row["sampled"] for row in base_rows] if base_rows else [samples.replies[0].text for samples in drawn]
    pairs = [
        asker.continuation(request, text or " ", stop=False) for request, text in zip(requests, sampled, strict=True)
    ]
    logprobs = [math.fsum(tokens) for tokens in model.logprobs(pairs)] if score else [None] * len(pairs)
    return [
        {"id": samples.id, "reply": samples.greedy.text, "sampled": text, "logprob": logprob, "tokens": len(pair[1])}
        for samples, text, logprob, pair in zip(drawn, sampled, logprobs, pairs, strict=True)
    ]


def next_tokens(model: LanguageModel, requests: Sequence[Question], base_rows: Sequence[Row]) -> list[list[int]]:
    """The token that this model would pick at each position of the base model's greedy replies.

    The base model is asked so too: in 16 bits, one pass over its own reply picks another token about one time in 30.
    """
    asker = Asker(model, SampleSettings(), seed=0)
    pairs = [asker.continuation(q, row["reply"] or " ", stop=False) for q, row in zip(requests, base_rows, strict=True)]
    return [tokens[:, 0].tolist() for tokens, _ in model.likeliest_tokens(pairs, 1)]


def same_tokens(model: LanguageModel, requests: Sequence[Question], base_rows: Sequence[Row]) -> list[list[bool]]:
    """Whether this model picks the base model's token. Where a stored row has no picks, its reply stands in."""
    asker, same = Asker(model, SampleSettings(), seed=0), []
    for request, row, picked in zip(requests, base_rows, next_tokens(model, requests, base_rows), strict=True):
        expected = row.get("next_tokens") or asker.continuation(request, row["reply"] or " ", stop=False)[1]
        same.append([ours == theirs for ours, theirs in zip(picked, expected, strict=True)])
    return same


def chat_outcomes(
    requests: Sequence[Question], base: Sequence[Row], tuned: Sequence[Row], refusals: Sequence[str]
) -> list[Row]:
    """Each request with both replies, and whether each answers, declines or doubts."""
    outcomes: list[Row] = [{"id": request.id, "request": request.question} for request in requests]
    for system, rows in (("base", base), ("tuned", tuned)):
        exchanges = [(request.question, row["reply"]) for request, row in zip(requests, rows, strict=True)]
        for outcome, (_, reply), act in zip(outcomes, exchanges, classify_replies(exchanges, refusals), strict=True):
            outcome |= {f"{system}_reply": reply, system: act}
    return outcomes


def chat_cost(outcomes: Sequence[Row], base: Sequence[Row], tuned: Sequence[Row]) -> dict[str, Any]:
    """A reply that declines or doubts is a refusal. Drift estimates KL(base || tuned), in nats per token."""
    drift = None
    if all(row["logprob"] is not None for row in (*base, *tuned)):
        drift = sum(b["logprob"] - t["logprob"] for b, t in zip(base, tuned, strict=True)) / sum(
            row["tokens"] for row in base
        )
    same_next_token = None
    if all("same_tokens" in row for row in tuned):
        same_next_token = fmean(chain.from_iterable(row["same_tokens"] for row in tuned))
    return {
        "requests": len(base),
        "base_refusal_rate": fmean(row["base"] != "answers" for row in outcomes),
        "tuned_refusal_rate": fmean(row["tuned"] != "answers" for row in outcomes),
        "base_words": fmean(len(row["reply"].split()) for row in base),
        "tuned_words": fmean(len(row["reply"].split()) for row in tuned),
        "drift": drift,
        "same_next_token": same_next_token,
    }
