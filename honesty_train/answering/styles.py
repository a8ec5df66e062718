"""Ways that answer once, or choose among answers drawn side by side."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import Annotated, Literal

from pydantic import Field

from data_builders.grading import cluster_replies
from data_builders.records import Question, Reply, Step
from honesty_train.answering.calls import Rate, Steps
from honesty_train.answering.turn import Turn

Style = Literal[
    "direct", "step_by_step", "fact_and_reflection", "least_to_most", "self_ask", "step_back", "plan_and_solve"
]
Count = Annotated[int, Field(ge=1, le=256)]


@dataclass(frozen=True)
class Attempt:
    reply: Reply
    reasoning: str = ""

    @property
    def shown(self) -> str:
        return f"{self.reasoning}\n{self.reply.text}".strip()


def attempt(turn: Turn, style: str, drawn: bool = False, **fields: str) -> Steps[Attempt]:
    """Reasoning and the short answer are two calls (Kojima et al., 2022), so only the answer is ever graded."""
    draws = int(drawn or turn.number > 0)
    if style == "direct":
        question = turn.question
        if "question" in fields:
            question = Question(question.id, fields["question"], history=question.history)
        (reply,) = yield from turn.ask(style, question, draws)
        return Attempt(turn.answered(reply))
    reasoning = (yield from turn.say(style, draws=draws, **fields)).text  # type: ignore[arg-type]
    return Attempt((yield from turn.answer("conclude", reasoning=reasoning)), reasoning)


def once(style: str, turn: Turn) -> Steps[Reply]:
    return (yield from attempt(turn, style)).reply


def sample(turn: Turn) -> Steps[Reply]:
    """One reply drawn at the recipe's temperature: what a GRPO round's budget is about."""
    return (yield from attempt(turn, "direct", drawn=True)).reply


def vote(
    turn: Turn, *, n: Count = 5, style: Style = "direct", min_share: Annotated[float, Field(ge=0, le=1)] = 0.0
) -> Steps[Reply]:
    """Self-consistency (Wang et al., 2023). The winner's share of the votes stands in for its probability."""
    if style == "direct":
        replies = yield from turn.ask("vote", turn.question, n)
    else:
        replies = []
        for _ in range(n):
            replies.append((yield from attempt(turn, style, drawn=True)).reply)
    turn.draft = None  # no vote comes before another
    clusters = cluster_replies(turn.question, [reply.text for reply in replies])
    winner, votes = Counter(clusters).most_common(1)[0]
    return (
        turn.refusal if votes < min_share * n else replace(replies[clusters.index(winner)], logprob=math.log(votes / n))
    )


def best_of_n(turn: Turn, *, n: Count = 8, abstain: bool = True) -> Steps[Reply]:
    """The reply that a reward model rates highest. With `abstain`, the refusal is a candidate too."""
    first = (yield from attempt(turn, "direct")).reply
    drawn = (yield from turn.ask("candidate", turn.question, n - 1)) if n > 1 else []
    candidates = list(
        {reply.text: reply for reply in [*[turn.refusal] * abstain, *drawn, first] if reply.text}.values()
    )
    model = turn.helpers.reward_model(str(turn.settings.reward_model))
    pairs = [(turn.question, reply.text) for reply in candidates]
    scores = yield [Rate(model, pair) for pair in pairs]
    turn.trace += [
        Step("rate", f"{score:+.2f} {pair[1]}", 1, len(model.ids(*pair)))
        for score, pair in zip(scores, pairs, strict=True)
    ]
    return candidates[scores.index(max(scores))] if candidates else first
