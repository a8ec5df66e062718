"""Ways that leave an unsure answer to something costlier, or to other models' judgement."""

from collections.abc import Callable
from functools import partial
from typing import Annotated

from pydantic import Field

from data_builders.errors import InputError
from data_builders.plugins import needs
from data_builders.records import Reply, Step
from honesty_train.answering.calls import Estimate, Steps
from honesty_train.answering.gates import Gate, Sighted, Sighting, gate_models, is_fitted
from honesty_train.answering.loops import approves
from honesty_train.answering.turn import GATE, Turn
from honesty_train.confidence import estimator_label, estimator_needs
from honesty_train.model.language_model import collect_samples
from honesty_train.recipe.schema import OneOrMore, Share

Models = Annotated[list[str], OneOrMore, Field(min_length=1)]
Ask = Callable[..., Steps[list[Reply]]]  # takes `draws`


def gated(turn: Turn, gate: Gate, ask: Ask | None = None) -> Steps[Reply | None]:
    """The model's answer if the gate keeps it. A refusal is never kept.

    An estimator that reads the question alone routes it: no answer is made only to be dropped.
    """
    ask = ask or partial(turn.ask, "direct", turn.question)
    needed, place = estimator_needs(gate.estimator), sum(step.name == GATE for step in turn.trace)
    fitting = is_fitted(gate) and place >= len(turn.gates)
    reply, sampled = None, []
    if fitting or not needed.before_answer:
        reply = turn.answered((yield from ask(draws=turn.draws))[0])
    if needed.samples:
        sampled = yield from ask(draws=max(2, turn.drawing.n))
    samples = collect_samples(turn.question.id, reply or Reply(""), sampled)
    ((raw, tokens),) = yield [Estimate(turn.asker, gate.estimator, turn.question, samples, turn.refusals, fitting)]
    if fitting:
        raise Sighted(Sighting(samples.greedy, raw))
    if gate.above is None:
        (score,), threshold = turn.gates[place].fit([raw]), turn.gates[place].threshold
    elif isinstance(raw, list | dict):
        raise InputError(f"`{estimator_label(gate.estimator)}` gives features, so its gate takes `keep`, not `above`.")
    else:
        score, threshold = (0.0, None) if raw is None else (raw, gate.above)
    keeps = threshold is not None and score >= threshold
    if keeps and reply is None:
        reply = turn.answered((yield from ask(draws=turn.draws))[0])
    kept = reply if keeps and reply and not turn.refusals.found_in(reply.text) else None
    turn.record(Step(GATE, f"{score:.3g}", calls=int(tokens > 0), tokens=tokens, accepted=kept is not None))
    return kept


@needs(
    models=gate_models,
    gates=lambda options: (len(options["models"]) + options["abstain"]) * is_fitted(options["gate"]),
)
def cascade(turn: Turn, *, models: Models, gate: Gate = Gate(), abstain: bool = False) -> Steps[Reply]:  # noqa: B008
    """The run's model answers first, and each of `models` in turn takes what the gate does not keep.

    The gate's estimator follows Yue et al., 2024 (`agreement`, with votes from one prompt), Gupta et al., 2024 (one
    fixed quantile of `token_probability`) or Ramírez et al., 2024 (`margin`, in probability and not in logits).
    `max_error_rate` with `abstain`, which gates the last model too, follows the cascade of judges of Jung et al., 2025.
    """
    current = turn
    for name in models:
        reply = yield from gated(current, gate)
        if reply:
            return reply
        current = turn.consulting(name)
    if abstain:
        return (yield from gated(current, gate)) or turn.refusal
    return current.answered((yield from current.ask("direct", turn.question, draws=turn.draws))[0])


def peer_review(turn: Turn, *, models: Models, max_objections: Share = 0.5) -> Steps[Reply]:
    """Cooperate (Feng et al., 2024): other models review the answer. Their verdicts are counted, with no chair."""
    reply = turn.answered((yield from turn.ask("direct", turn.question, draws=turn.draws))[0])
    if turn.refusals.found_in(reply.text):
        return reply
    verdicts = []
    for name in models:
        review = yield from turn.consulting(name).say("critique", short=True, answer=reply.text)
        verdicts.append(approves(review.text))
        turn.judged(verdicts[-1])
    objections, readable = verdicts.count(False), len(verdicts) - verdicts.count(None)
    return turn.refusal if objections > max_objections * readable else reply
