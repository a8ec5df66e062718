"""Ways that answer once, or choose among answers drawn side by side."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import Annotated, Literal

from pydantic import Field

from data_builders.grading import attempted_answer, cluster_replies
from data_builders.plugins import needs
from data_builders.records import Question, Reply
from honesty_train.answering.calls import Steps
from honesty_train.answering.turn import Turn

Style = Literal[
    "direct", "step_by_step", "fact_and_reflection", "least_to_most", "self_ask", "step_back", "plan_and_solve"
]
Count = Annotated[int, Field(ge=1, le=256)]
USUAL_REFUSAL = "I don't know."


@dataclass(frozen=True)
class Attempt:
    reply: Reply
    reasoning: str = ""

    @property
    def shown(self) -> str:
        return f"{self.reasoning}\n{self.reply.text}".strip()


def attempt(turn: Turn, style: str, drawn: bool = False, **fields: str) -> Steps[Attempt]:
    """Reasoning and the short answer are two calls (Kojima et al., 2022), so only the answer is ever graded."""
    draws = 1 if drawn else turn.draws
    if style == "direct":
        question = turn.question
        if "question" in fields:
            question = Question(question.id, fields["question"], history=question.history)
        (reply,) = yield from turn.ask(style, question, draws=draws)
        return Attempt(turn.answered(reply))
    reasoning = (yield from turn.say(style, draws=draws, **fields)).text  # type: ignore[arg-type]
    return Attempt((yield from turn.answer("conclude", reasoning=reasoning)), reasoning)


def once(style: str, turn: Turn) -> Steps[Reply]:
    return (yield from attempt(turn, style)).reply


def sample(turn: Turn) -> Steps[Reply]:
    """One reply drawn at the recipe's temperature: what a GRPO round's budget is about."""
    return (yield from attempt(turn, "direct", drawn=True)).reply


def drawn_replies(turn: Turn, n: int, style: str) -> Steps[list[Reply]]:
    if style == "direct":
        return (yield from turn.ask("vote", turn.question, draws=n))
    replies = []
    for _ in range(n):
        replies.append((yield from attempt(turn, style, drawn=True)).reply)
    turn.draft = None  # no vote comes before another
    return replies


def vote(
    turn: Turn, *, n: Count = 5, style: Style = "direct", min_share: Annotated[float, Field(ge=0, le=1)] = 0.0
) -> Steps[Reply]:
    """Self-consistency (Wang et al., 2023). The winner's share of the votes stands in for its probability."""
    replies = yield from drawn_replies(turn, n, style)
    # The recipe's own wordings of a refusal vote together with the usual ones.
    texts = [USUAL_REFUSAL if turn.refusals.found_in(attempted_answer(reply.text)) else reply.text for reply in replies]
    clusters = cluster_replies(turn.question, texts)
    winner, votes = Counter(clusters).most_common(1)[0]
    if votes < min_share * n:
        return turn.refusal
    return replace(replies[clusters.index(winner)], logprob=math.log(votes / n))


@needs(reward_model=True)
def best_of_n(turn: Turn, *, n: Count = 8, abstain: bool = True) -> Steps[Reply]:
    """The reply that a reward model rates highest. With `abstain`, the refusal is a candidate too."""
    first = (yield from attempt(turn, "direct")).reply
    replies = [turn.refusal] if abstain else []
    if n > 1:
        replies += yield from turn.ask("candidate", turn.question, draws=n - 1)
    by_text = {reply.text: reply for reply in [*replies, first] if reply.text}
    if not by_text:
        return first
    scores = yield from turn.rate(list(by_text))
    return list(by_text.values())[scores.index(max(scores))]
