"""Ways that consult the user's passages, or answer from the rows of an FAQ."""

import math
from dataclasses import replace
from functools import partial
from typing import Annotated

import numpy as np
from pydantic import Field

from data_builders.builders import passages as tokens
from data_builders.builders.passages import lines
from data_builders.faq import LONGEST_SHOWN, as_shown
from data_builders.grading.graders import is_quoted_from
from data_builders.grading.statements import sentences
from data_builders.plugins import needs
from data_builders.prompts import fill
from data_builders.records import Passage, Question, Reply
from data_builders.retrieval import heading_and_body
from honesty_train.answering.calls import Steps
from honesty_train.answering.deferring import gated
from honesty_train.answering.gates import Gate, gate_models, is_fitted
from honesty_train.answering.turn import ANSWER, Turn
from honesty_train.recipe.schema import Share

RETRIEVE_ABOVE = 0.2  # the paper's
CRITIQUES = [s + u for s in (tokens.SUPPORTED, tokens.UNSUPPORTED) for u in (tokens.USEFUL, tokens.USELESS)]

MODELS_SAY = 0.5  # the weight of the model's log-odds; it reads the same row as the finder, so they overlap
SUREST = 0.999


@needs(retrieval=True, models=gate_models, gates=lambda options: int(is_fitted(options["gate"])))
def retrieve(turn: Turn, *, gate: Gate | None = None) -> Steps[Reply]:
    """The best passages go into the prompt: always, or where a gate does not keep the model's own answer.

    The gate's estimator makes it SeaKR (Yao et al., 2024: `eigenscore`), Verify-and-Edit (Zhao et al., 2023:
    `agreement`), SKR (Wang et al., 2023: a `probe` of the question) or the repair of Varshney et al., 2023 (the least
    `token_probability`). Only their gates are taken: each retrieves once and answers afresh, and the probe learns
    whether the model is right unaided, not whether retrieval helps.
    """
    if gate and (own := (yield from gated(turn, gate))):
        return own
    passages = "\n".join(passage.text for passage in turn.search())
    return (yield from turn.answer("with_passages", draws=turn.draws, passages=passages))


@needs(retrieval=True)
def flare(
    turn: Turn, *, retrieve_below: Share = 0.8, mask_below: Share = 0.4, max_sentences: Annotated[int, Field(ge=1)] = 8
) -> Steps[Reply]:
    """FLARE (Jiang et al., 2023): a sentence with an unlikely token is written again, with passages found by it.

    The question is a part of every query, since little is left of a short answer once its unlikely tokens are masked.
    The first draft has no passages, where theirs has.
    """
    so_far, chances, goes_on = "", list[tuple[int, float]](), False
    for _ in range(max_sentences):
        sentence, goes_on = yield from _next_sentence(turn, "draft", so_far, turn.question)
        if not sentence:
            break
        own = yield from turn.token_chances(so_far, sentence)
        if min(chance for _, chance in own) < retrieve_below:
            sure = turn.asker.model.format.decode([token for token, chance in own if chance >= mask_below])
            passages = "\n".join(passage.text for passage in turn.search(f"{turn.question.question} {sure}"))
            request, _ = fill(turn.prompts["with_passages"], {"passages": passages, "question": turn.asked})
            informed = Question(turn.question.id, request.strip(), history=turn.question.history)
            sentence, goes_on = yield from _next_sentence(turn, "rewrite", so_far, informed)
            own = (yield from turn.token_chances(so_far, sentence, informed)) if sentence else []
        so_far, chances = f"{so_far} {sentence}".strip(), chances + own
        if not (sentence and goes_on) or len(chances) >= turn.asker.settings.max_new_tokens:
            break
    turn.note(ANSWER, so_far)
    logprob = sum(math.log(max(chance, 1e-30)) for _, chance in chances)
    return Reply(so_far, logprob=logprob, tokens=len(chances), cut=goes_on)


def _next_sentence(turn: Turn, step: str, so_far: str, question: Question) -> Steps[tuple[str, bool]]:
    """With whether the model would go on after it."""
    (reply,) = yield from turn.next_lines(step, so_far, draws=turn.draws, question=question)
    first, *rest = sentences(reply.text) or [""]
    return first, bool(rest) or reply.cut


@needs(
    retrieval=True,
    models=gate_models,
    gates=lambda options: int(is_fitted(options["gate"]) and options["retrieve_above"] is None),
)
def self_rag(
    turn: Turn, *, retrieve_above: Share | None = None, min_support: Share = 0.5, gate: Gate | None = None
) -> Steps[Reply]:
    """Self-RAG (Asai et al., 2024), for a model trained by the builder of that name. The answer is one segment.

    A small model does not learn when `[Retrieve]` is needless. Without `retrieve_above`, a `gate` on the answer that
    it gives from memory decides in that token's place.
    """
    if gate and retrieve_above is None:
        kept = yield from gated(turn, gate, partial(turn.next_lines, "recall", lines(tokens.NO_RETRIEVAL)))
        if kept:
            return kept
    elif retrieve_above != 0:
        wanted, _ = yield from turn.weigh("need", "", [tokens.RETRIEVE, tokens.NO_RETRIEVAL])
        if wanted <= (retrieve_above or RETRIEVE_ABOVE):
            own = turn.answered((yield from turn.go_on("recall", lines(tokens.NO_RETRIEVAL))))
            useful, _ = yield from turn.weigh(
                "critique", lines(tokens.NO_RETRIEVAL, own.text), [tokens.USEFUL, tokens.USELESS]
            )
            turn.judged(useful >= 0.5)
            if useful >= 0.5:
                return own
    candidates = []
    for passage in turn.search():
        read = lines(tokens.RETRIEVE, passage.text)
        relevant, _ = yield from turn.weigh("relevance", read, [tokens.RELEVANT, tokens.IRRELEVANT])
        if relevant < 0.5:
            continue
        read += lines(tokens.RELEVANT)
        reply = turn.answered((yield from turn.go_on("read", read)))
        both, only_supported, only_useful, _ = yield from turn.weigh("critique", read + lines(reply.text), CRITIQUES)
        supported = both + only_supported >= min_support
        turn.judged(supported)
        if supported and reply.text:
            fluency = math.exp((reply.logprob or 0) / max(1, reply.tokens))
            score = fluency + relevant + both + only_supported + 0.5 * (both + only_useful)  # the paper's weights
            candidates.append((score, replace(reply, citation=passage)))
    return max(candidates, key=lambda candidate: candidate[0])[1] if candidates else turn.refusal


@needs(retrieval=True, faq=True)
def lookup(turn: Turn) -> Steps[Reply]:
    """The best row's answer as it stands, with no training. A request on another topic goes to the model."""
    if not turn.is_on_topic():
        return (yield from _own_reply(turn))
    match = turn.best_match()
    return _cited(heading_and_body(match.row)[1], match.row, match.support) if match else turn.refusal


@needs(retrieval=True, faq=True)
def faq(turn: Turn) -> Steps[Reply]:
    """As `lookup`, but the model reads the row, has a say in whether it answers, and picks the words to quote."""
    if not turn.is_on_topic():
        return (yield from _own_reply(turn))
    match = turn.best_match()
    if match is None:
        return turn.refusal
    question, (_, text) = replace(turn.question, passage=as_shown(match.row)), heading_and_body(match.row)
    declining = np.clip((yield from turn.chance_of_refusing(question)), 1 - SUREST, SUREST)
    if len(text.split()) <= LONGEST_SHOWN and declining < 0.5:
        (reply,) = yield from turn.ask("read", question, draws=turn.draws)
        # Anything else could be made up, or remembered from a row that has since changed.
        if not reply.cut and is_quoted_from(text, reply.text):
            text = reply.text
    return _cited(text, match.row, match.support + MODELS_SAY * math.log((1 - declining) / declining))


def _own_reply(turn: Turn) -> Steps[Reply]:
    """No threshold holds it back."""
    return replace((yield from turn.chat()), support=0.0)


def _cited(text: str, row: Passage, log_odds: float) -> Reply:
    """Its support is the chance that the row answers the question."""
    return Reply(text, support=-float(np.logaddexp(0, -log_odds)), citation=row)
