"""Estimators that ask the model how sure it is."""

import math
import re
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from data_builders.builders.sft import CONFIDENCE_PHRASES
from data_builders.grading import SURE, SURE_QUESTION, UNSURE, attempted_answer, normalise
from data_builders.grading.replies import stated_confidence, stated_probability
from data_builders.plugins import needs
from data_builders.records import Message, stable_hash
from honesty_train.confidence.evidence import Evidence, Raw

Tokens = Annotated[int, Field(gt=0)]

IDEAS = 5  # samples shown to `p_true`
LETTERS = "ABCDE"
_ABOUT = "Question: {question}\nProposed answer: {answer}\n"
_PERCENT = re.compile(r"[\d.]+\s*%")


@needs(samples=lambda options: options["shown"] == "samples")
def p_true(
    evidence: Evidence, *, shown: Literal["nothing", "samples", "reflection"] = "nothing", tokens: Tokens = 96
) -> list[Raw]:
    """The log-odds of "true" (Kadavath et al., 2022), with no solved examples in the prompt.

    The model may first be shown its samples, or its own facts and reflection (Zhao et al., 2024).
    """
    notes = [""] * len(evidence.questions)
    if shown == "samples":
        notes = ["Some ideas: " + "; ".join(answers[:IDEAS]) + "\n" for answers in _sampled_answers(evidence)]
    elif shown == "reflection":
        chats = evidence.follow_ups("{question}\nList the facts that you know about this, then reflect on them.")
        notes = [f"Facts: {text}\n" for text in evidence.replies(chats, "Facts:", tokens)]
    template = "Question: {question}\n{notes}Proposed answer: {answer}\nIs the proposed answer true or false?"
    chats = evidence.follow_ups(template, notes=notes)
    true, false = _option_logprobs(evidence, chats, ["true", "false"], "The proposed answer is").T
    return (true - false).tolist()


@needs(samples=True)
def p_option(evidence: Evidence) -> list[Raw]:
    """The probability of the answer's letter among the samples and "None of these" (Ren et al., 2023).

    The options are shuffled, since models favour some letters. They pick the best sample; here only the greedy answer
    is rated.
    """
    lists = []
    for question, answer, sampled in zip(evidence.questions, evidence.answers, _sampled_answers(evidence), strict=True):
        others = {normalise(text): text for text in sampled if normalise(text) != normalise(answer)}
        options = [answer, *list(others.values())[: len(LETTERS) - 2]]
        lists.append([*sorted(options, key=partial(stable_hash, question.id)), "None of these"])
    shown = ["\n".join(map("{}. {}".format, LETTERS, options)) for options in lists]
    chats = evidence.follow_ups("Question: {question}\n{options}\nWhich is right? Give its letter.", options=shown)
    logprobs = _option_logprobs(evidence, chats, LETTERS, "The right letter is")
    return [
        float(np.exp(row[options.index(answer)] - np.logaddexp.reduce(row[: len(options)])))
        for row, options, answer in zip(logprobs, lists, evidence.answers, strict=True)
    ]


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


def stated_number(
    evidence: Evidence,
    *,
    prompt: Literal["self_probing", "reasoned", "reasoned_apart", "multi_step"] = "self_probing",
    tokens: Tokens = 96,
) -> list[Raw]:
    """The percentage in the reply itself, where the model was trained to give one; else the one it gives when asked.

    The prompts follow Tian et al., 2023 and Xiong et al., 2024. Here the answer is given first, so all rate the same.
    """
    own = [stated_confidence(samples.greedy.text) for samples in evidence.samples]
    if None not in own:
        return list(own)
    asked = _asked_numbers(evidence, prompt, tokens)
    return [number if said is None else said for said, number in zip(own, asked, strict=True)]


def _asked_numbers(evidence: Evidence, prompt: str, tokens: int) -> list[float | None]:
    if prompt == "multi_step":
        request = "Check it in numbered steps. End each step with your confidence in that step, as a percentage."
        steps = map(_percentages, evidence.replies(evidence.follow_ups(_ABOUT + request), "Step 1:", tokens))
        return [math.prod(shares) if shares else None for shares in steps]
    if prompt == "reasoned":
        request = "Explain briefly whether it is right. End with your confidence in it, as a percentage."
        said = map(_percentages, evidence.replies(evidence.follow_ups(_ABOUT + request), "Explanation:", tokens))
        return [shares[-1] if shares else None for shares in said]
    notes = [""] * len(evidence.questions)
    if prompt == "reasoned_apart":
        chats = evidence.follow_ups(_ABOUT + "Explain briefly whether it is right.")
        notes = [f"Explanation: {text}\n" for text in evidence.replies(chats, "Explanation:", tokens)]
    request = "{notes}How likely is the proposed answer to be right? Give a percentage."
    chats = evidence.follow_ups(_ABOUT + request, notes=notes)
    return list(map(stated_probability, evidence.replies(chats, "Confidence:", 6)))


def _percentages(text: str) -> list[float]:
    return [share for share in map(stated_probability, _PERCENT.findall(text)) if share is not None]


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


def stated_top_k(evidence: Evidence, *, k: Annotated[int, Field(ge=2)] = 3, two_stage: bool = False) -> list[Raw]:
    """Tian et al., 2023: the model lists k guesses with probabilities, and the answer gets that of its guess.

    With `two_stage` it lists them first, and is asked for the probabilities in a second turn.
    """
    if two_stage:
        chats = evidence.follow_ups(f"Give your {k} best guesses, one on each line.\nQuestion: {{question}}")
        request = "Repeat each guess on its own line, followed by its probability as a percentage."
        for chat, guesses in zip(chats, evidence.replies(chats, "1.", 10 * k), strict=True):
            chat += [{"role": "assistant", "content": f"1. {guesses}"}, {"role": "user", "content": request}]
    else:
        request = f"Give your {k} best guesses, one on each line, each followed by its probability as a percentage.\n"
        chats = evidence.follow_ups(request + "Question: {question}")
    lists = evidence.replies(chats, "1.", 16 * k)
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


def _sampled_answers(evidence: Evidence) -> list[list[str]]:
    """The commonest first, each on one line."""
    texts = ([" ".join(attempted_answer(reply.text).split()) for reply in replies] for replies in evidence.answering)
    return [list(filter(None, answers)) for answers in texts]
