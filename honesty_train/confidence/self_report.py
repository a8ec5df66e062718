"""Estimators that ask the model how sure it is."""

import math
import re
from collections.abc import Sequence
from typing import Annotated

import numpy as np
from pydantic import Field

from data_builders.builders.sft import CONFIDENCE_PHRASES
from data_builders.grading import SURE, SURE_QUESTION, UNSURE, normalise
from data_builders.grading.confidence import stated_confidence, stated_probability
from data_builders.records import Message
from honesty_train.confidence.evidence import Evidence, Raw
from honesty_train.recipe.schema import SampleSettings

_ABOUT = "Question: {question}\nProposed answer: {answer}\n"
_PERCENT = re.compile(r"[\d.]+\s*%")


def p_true(evidence: Evidence) -> list[Raw]:
    """Kadavath et al., 2022, without their brainstormed samples in the prompt. The log-odds of "True"."""
    chats = evidence.follow_ups(_ABOUT + "Is the proposed answer true or false?")
    true, false = _option_logprobs(evidence, chats, ["true", "false"], "The proposed answer is").T
    return (true - false).tolist()


def p_sure(evidence: Evidence) -> list[Raw]:
    """R-Tuning: the share of "sure" in "sure" and "unsure", after the answer and its are-you-sure question."""
    pairs = [
        evidence.asker.continuation(question, f"{answer.rstrip('.')}. {SURE_QUESTION} {ending}", stop=False)
        for question, answer in zip(evidence.questions, evidence.answers, strict=True)
        for ending in (SURE, UNSURE)
    ]
    sure, unsure = np.reshape(evidence.logprobs(pairs), (-1, 2)).T
    return np.exp(sure - np.logaddexp(sure, unsure)).tolist()


def r_tuning(evidence: Evidence) -> list[Raw]:
    """R-Tuning's score for AP: the mean of P(sure) and the answer's geometric-mean token probability."""
    answers = [answer.rstrip(".") or "." for answer in evidence.answers]
    pairs = [evidence.asker.continuation(q, a, stop=False) for q, a in zip(evidence.questions, answers, strict=True)]
    probabilities = [math.exp(tokens.mean()) for tokens in evidence.asker.model.logprobs(pairs)]
    return ((np.array(probabilities) + np.array(p_sure(evidence))) / 2).tolist()


def stated_number(evidence: Evidence) -> list[Raw]:
    """The percentage in the reply itself, where the model was trained to give one; else the one it gives when asked."""
    own = [stated_confidence(samples.greedy.text) for samples in evidence.samples]
    if None not in own:
        return list(own)
    chats = evidence.follow_ups(_ABOUT + "How likely is the proposed answer to be right? Give a percentage.")
    asked = _replies(evidence, chats, "Confidence:", 6)
    return [stated_probability(text) if said is None else said for said, text in zip(own, asked, strict=True)]


def stated_phrase(evidence: Evidence) -> list[Raw]:
    """The phrase in the reply itself; else the expected value over five phrases that the model is offered."""
    values = np.linspace(0.1, 0.9, len(CONFIDENCE_PHRASES))
    chats = evidence.follow_ups(_ABOUT + "How sure are you of it? Say one of: " + " ".join(CONFIDENCE_PHRASES))
    logprobs = _option_logprobs(evidence, chats, CONFIDENCE_PHRASES, "")
    expected = np.exp(logprobs - np.logaddexp.reduce(logprobs, axis=1, keepdims=True)) @ values
    raws: list[Raw] = []
    for samples, asked in zip(evidence.samples, expected, strict=True):
        said = [
            value for value, phrase in zip(values, CONFIDENCE_PHRASES, strict=True) if phrase in samples.greedy.text
        ]
        raws.append(float(said[0] if said else asked))
    return raws


def stated_top_k(evidence: Evidence, *, k: Annotated[int, Field(ge=2)] = 3) -> list[Raw]:
    """Tian et al., 2023: the model lists k guesses with probabilities, and the answer gets that of its guess."""
    request = f"Give your {k} best guesses, one on each line, each followed by its probability as a percentage.\n"
    lists = _replies(evidence, evidence.follow_ups(request + "Question: {question}"), "1.", 16 * k)
    return [guess_probability(answer, listed) for answer, listed in zip(evidence.answers, lists, strict=True)]


def guess_probability(answer: str, listed: str) -> float | None:
    guesses = [line for line in listed.splitlines() if _PERCENT.search(line)]
    for line in guesses:
        if f" {normalise(answer)} " in f" {normalise(line)} ":
            return stated_probability(_PERCENT.findall(line)[-1])
    return 0.0 if guesses else None


def _option_logprobs(
    evidence: Evidence, chats: Sequence[list[Message]], options: Sequence[str], prefix: str
) -> np.ndarray:
    prompt_and_reply = evidence.asker.model.format.prompt_and_reply
    pairs = [prompt_and_reply(chat, option, prefix, stop=False) for chat in chats for option in options]
    return np.reshape(evidence.logprobs(pairs), (len(chats), len(options)))


def _replies(evidence: Evidence, chats: Sequence[list[Message]], prefix: str, tokens: int) -> list[str]:
    model, ids = evidence.asker.model, [question.id for question in evidence.questions]
    drawn = model.generate(model.format.prompts(chats, prefix), ids, SampleSettings(n=0, max_new_tokens=tokens), 0)
    return [samples.greedy.text for samples in drawn]
