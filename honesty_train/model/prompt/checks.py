"""Whether the text that training would see is a turn that the model's template writes and its parser reads."""

import logging

from rapidfuzz.distance import Prefix

from data_builders.errors import InputError
from honesty_train.model.prompt.format import PromptFormat
from honesty_train.model.prompt.frame import (
    ANSWER,
    ANSWERED,
    ASKED,
    QUESTION,
    REASONING,
    REASONING_FIELDS,
    TAG,
    after_question,
)

log = logging.getLogger(__name__)


def check_turn(prompt_format: PromptFormat) -> None:
    _check_thinking(prompt_format)
    context, reply = prompt_format.prompt_and_reply([ASKED], ANSWER)
    _check_against_template(prompt_format, prompt_format.decode(context + reply[:-1]).rpartition(QUESTION)[2])
    if getattr(prompt_format.tokenizer, "response_template", None):
        _check_against_parser(prompt_format)


def _check_thinking(prompt_format: PromptFormat) -> None:
    marks = prompt_format.frame.reasoning
    if prompt_format.settings.thinks and marks is None:
        log.warning("`enable_thinking` is set, but the model's template marks no reasoning: it answers directly.")
    prompt = after_question(prompt_format.render, [], prompting=True)
    if prompt_format.thinks and marks and marks.closes.strip() in prompt:
        raise InputError(
            "`enable_thinking` is set, but the model's template closes the reasoning in its prompt. Set the template's "
            "own switch too, such as `thinking: true`, in `prompt.template_kwargs`."
        )


def _check_against_template(prompt_format: PromptFormat, trained: str) -> None:
    """They may differ by the reasoning, which many templates leave out of a finished turn."""
    written = after_question(prompt_format.render, [ANSWERED])
    lead, _, closing = trained.rpartition(ANSWER)
    own_lead, _, own_closing = written.rpartition(ANSWER)
    if not _squeezed(own_closing).startswith(_squeezed(closing)):
        raise InputError(f"Training would end a reply in {closing!r}, and the model's template in {own_closing!r}.")
    marks = prompt_format.frame.reasoning
    unwritten = [marks.opens, marks.closes] if marks else []
    ours, theirs = _squeezed(lead), _squeezed(own_lead)
    start = Prefix.similarity(ours, theirs)
    start = ours.rfind(">", 0, start) + 1  # two tags may begin alike
    rests = [ours[start:], theirs[start:]]
    for text in unwritten:
        rests = [rest.replace(_squeezed(text), "") for rest in rests]
    if TAG.sub("", rests[0]) != TAG.sub("", rests[1]):
        log.warning(
            "The model's template begins a reply with %r when it asks, and with %r in a finished turn. Training uses "
            "the first, which is what a server sends.",
            *(lead, own_lead),
        )


def _check_against_parser(prompt_format: PromptFormat) -> None:
    context, reply = prompt_format.prompt_and_reply([ASKED], ANSWER, reasoning=REASONING)
    (prompt_ids,) = prompt_format.generation_prompts([[ASKED]])
    prompt = prompt_format.decode(prompt_ids)
    turn = prompt_format.decode(context + reply).removeprefix(prompt)
    message = prompt_format.tokenizer.parse_response(turn, prefix=prompt)
    # Where the run ends a turn in another of the model's stop tokens, the parser reads that as text.
    content = str(message.get("content") or "").removesuffix(prompt_format.decode([prompt_format.end_id]))
    reasoned = any(REASONING in str(message.get(field)) for field in REASONING_FIELDS)
    if content.strip() != ANSWER or reasoned != prompt_format.thinks:
        raise InputError(
            f"The model's response parser would not read the turns that it is trained on: in {turn!r}, with the answer "
            f"{ANSWER!r}, it finds {message}. Its chat template and its `response_template` disagree."
        )


def _squeezed(text: str) -> str:
    return "".join(text.split())
