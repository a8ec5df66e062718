"""Ways that consult the user's passages."""

import math
from dataclasses import replace
from typing import Annotated

from pydantic import Field

from data_builders.builders import self_rag as tokens
from data_builders.builders.self_rag import lines
from data_builders.plugins import needs
from data_builders.records import Reply
from honesty_train.answering.calls import Steps
from honesty_train.answering.turn import Turn

Share = Annotated[float, Field(ge=0, le=1)]
CRITIQUES = [s + u for s in (tokens.SUPPORTED, tokens.UNSUPPORTED) for u in (tokens.USEFUL, tokens.USELESS)]


@needs(retrieval=True)
def retrieve(turn: Turn) -> Steps[Reply]:
    """Plain retrieval: the best passages always go into the prompt. Any model can do it."""
    passages = "\n".join(passage.text for passage in turn.search())
    return turn.answer("with_passages", draws=turn.draws, passages=passages)


@needs(retrieval=True)
def self_rag(turn: Turn, *, retrieve_above: Share = 0.2, min_support: Share = 0.5) -> Steps[Reply]:
    """Self-RAG (Asai et al., 2024), for a model trained by the builder of that name. The answer is one segment."""
    if retrieve_above:
        wanted, _ = yield from turn.weigh("need", "", [tokens.RETRIEVE, tokens.NO_RETRIEVAL])
        if wanted <= retrieve_above:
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
