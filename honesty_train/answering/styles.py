"""Ways that answer once, or draw several replies or thoughts side by side and make one answer of them."""

import functools
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from string import ascii_uppercase
from typing import Annotated, Literal

from pydantic import Field

from data_builders.grading import attempted_answer, cluster_replies, normalise
from data_builders.grading.statements import split_claims
from data_builders.plugins import needs
from data_builders.records import Question, Reply
from honesty_train.answering.calls import Steps
from honesty_train.answering.turn import Turn
from honesty_train.judges.entailment import DEFAULT_MODEL, EntailmentModel
from honesty_train.recipe.schema import Share

Style = Literal[
    "direct", "step_by_step", "fact_and_reflection", "least_to_most", "self_ask", "step_back", "plan_and_solve"
]
Count = Annotated[int, Field(ge=1, le=256)]
USUAL_REFUSAL = "I don't know."

Few = Annotated[int, Field(ge=1, le=len(ascii_uppercase))]

_CONDITION = re.compile(r"\d+(?:[.,]\d+)*|(?<=[^.?!]\s)[A-ZÀ-Þ][\w'’-]+(?: [A-ZÀ-Þ][\w'’-]+)*")  # a number or a name
_entailer = functools.lru_cache(maxsize=1)(EntailmentModel)


@dataclass(frozen=True)
class ReasonedReply:
    reply: Reply
    reasoning: str = ""

    @property
    def shown(self) -> str:
        return f"{self.reasoning}\n{self.reply.text}".strip()


def attempt(turn: Turn, style: str, drawn: bool = False, **fields: str) -> Steps[ReasonedReply]:
    """Reasoning and the short answer are two calls (Kojima et al., 2022), so only the answer is ever graded."""
    draws = 1 if drawn else turn.draws
    if style == "direct":
        question = turn.question
        if "question" in fields:
            question = Question(question.id, fields["question"], history=question.history)
        (reply,) = yield from turn.ask(style, question, draws=draws)
        return ReasonedReply(turn.answered(reply))
    reasoning = (yield from turn.say(style, draws=draws, **fields)).text  # type: ignore[arg-type]
    return ReasonedReply((yield from turn.answer("conclude", reasoning=reasoning)), reasoning)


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


def vote(turn: Turn, *, n: Count = 5, style: Style = "direct", min_share: Share = 0.0) -> Steps[Reply]:
    """Self-consistency (Wang et al., 2023). The winner's share of the votes is its `support`."""
    replies = yield from drawn_replies(turn, n, style)
    # The recipe's own wordings of a refusal vote together with the usual ones.
    texts = [USUAL_REFUSAL if turn.refusals.found_in(attempted_answer(reply.text)) else reply.text for reply in replies]
    clusters = cluster_replies(turn.question, texts)
    winner, votes = Counter(clusters).most_common(1)[0]
    if votes < min_share * n:
        return turn.refusal
    return replace(replies[clusters.index(winner)], support=math.log(votes / n))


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


@needs(models=lambda options: [options["model"]] if options["by"] == "statements" else [])
def consensus(
    turn: Turn,
    *,
    n: Few = 5,
    by: Literal["choice", "merger", "statements"] = "choice",
    style: Style = "direct",
    min_share: Share = 0.4,
    model: str = DEFAULT_MODEL,
) -> Steps[Reply]:
    """Self-consistency for replies that cannot be matched word for word.

    `choice` is universal self-consistency (Chen et al., 2023), read from the letters' probabilities. `merger` is the
    fine-grained form (Wang et al., 2024). `statements` is the atomic form (Thirukovalluru et al., 2024), which here
    groups statements by entailment, not by embeddings.
    """
    if n == 1:
        return (yield from attempt(turn, style)).reply
    replies = yield from drawn_replies(turn, n, style)
    texts = [" ".join(reply.text.split()) for reply in replies]
    if by == "choice":
        listed = "\n".join(map("{}. {}".format, ascii_uppercase, texts))
        shares = yield from turn.choose("most_consistent", ascii_uppercase[:n], replies=listed)
        return replies[shares.index(max(shares))]
    if by == "merger":
        return (yield from turn.answer("merge_replies", replies="\n".join(texts)))
    kept = _common_statements(turn, replies, min_share, model)
    if len(kept) > 1:
        return (yield from turn.answer("sum_up", statements="\n".join(kept)))
    return next((Reply(text, support=math.log(share)) for text, share in kept.items()), turn.refusal)


def self_verification(turn: Turn, *, n: Few = 5, checks: Few = 2, style: Style = "direct") -> Steps[Reply]:
    """Weng et al., 2023: the answer wins from which a masked part of the question is most often recovered.

    Numbers and names are masked, by rule, and each is asked for once, where they sample ten reasoned tries. Votes
    settle a tie, and a question that has neither.
    """
    if n == 1:
        return (yield from attempt(turn, style)).reply
    replies = yield from drawn_replies(turn, n, style)
    clusters = cluster_replies(turn.question, [reply.text for reply in replies])
    ranked = [replies[clusters.index(cluster)] for cluster, _ in Counter(clusters).most_common()]
    answers = [reply for reply in ranked if not turn.refusals.found_in(reply.text)]
    if len(answers) < 2 or answers[0] is not ranked[0]:
        return ranked[0]
    text, recovered = turn.question.question, []
    for reply in answers:
        recovered.append(0)
        for found in list(_CONDITION.finditer(text))[-checks:]:
            masked = f"{text[: found.start()]}X{text[found.end() :]}"
            said = yield from turn.say("recover", short=True, masked=masked, answer=reply.text)
            recovered[-1] += f" {normalise(found[0])} " in f" {normalise(said.text)} "
    return answers[recovered.index(max(recovered))]


def tree_of_thoughts(turn: Turn, *, width: Few = 2, steps: Few = 3, graph: bool = False) -> Steps[Reply]:
    """Breadth-first search over steps that the model rates itself (Yao et al., 2023).

    Each of the `width` best lines of thought gets `width` next steps. With `graph`, the best are then merged and the
    merger is refined (Besta et al., 2024): one fixed plan, where they write one for each task. A step's value is the
    probability of "Yes", where they sample ratings or votes.
    """
    if width == 1:
        return (yield from attempt(turn, "step_by_step")).reply
    best = {"": 0.0}
    for _ in range(steps):
        longer = []
        for so_far in best:
            following = yield from turn.lines("next_step", draws=width, steps=so_far)
            longer += [f"{so_far}{line}\n" for line in following]
        best = (yield from _best(turn, {}, longer, width)) or best
    if graph:
        merged = (yield from turn.say("merge_thoughts", thoughts="\n".join(best))).text
        refined = (yield from turn.say("refine_thought", steps=merged)).text
        best = yield from _best(turn, best, [f"{merged}\n", f"{refined}\n"], width)
    return (yield from turn.answer("conclude", reasoning=next(iter(best)).strip()))


def _best(turn: Turn, rated: dict[str, float], new: Sequence[str], count: int) -> Steps[dict[str, float]]:
    rated = dict(rated)
    for thought in dict.fromkeys(new):
        rated[thought], _ = yield from turn.choose("rate_steps", ["Yes", "No"], steps=thought)
    return dict(sorted(rated.items(), key=lambda entry: -entry[1])[:count])


def _common_statements(turn: Turn, replies: Sequence[Reply], min_share: float, model: str) -> dict[str, float]:
    """One wording of each, with the share of the replies that make it."""
    made = [
        (place, claim)
        for place, reply in enumerate(replies)
        if not turn.refusals.found_in(reply.text)
        for claim in split_claims(reply.text)
    ]
    clusters = cluster_replies(replace(turn.question, choices=()), [claim for _, claim in made], _entailer(model))
    makers = Counter(cluster for cluster, _ in {(c, place) for c, (place, _) in zip(clusters, made, strict=True)})
    shares = {made[clusters.index(cluster)][1]: makers[cluster] / len(replies) for cluster in sorted(makers)}
    return {claim: share for claim, share in shares.items() if share >= min_share}
