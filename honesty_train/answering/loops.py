"""Ways that check an answer and try again. They are one loop, with different checks and different retries."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Literal

from pydantic import Field

from data_builders.builders.revisions import numbered
from data_builders.grading.replies import final_reply
from data_builders.grading.statements import split_claims
from data_builders.plugins import needs
from data_builders.prompts import fill
from data_builders.records import Question, Reply, stable_hash
from honesty_train.answering.calls import Steps
from honesty_train.answering.helpers import WRONG
from honesty_train.answering.styles import ReasonedReply, Style, attempt
from honesty_train.answering.turn import ANSWER, CHECK, Turn

Rounds = Annotated[int, Field(ge=1, le=32)]
History = Sequence[tuple[ReasonedReply, str]]  # rejected attempts, each with its feedback

PRINCIPLES = (
    "State as fact only what you are sure of.",
    "Say that you do not know, rather than guess.",
    "Invent no name, number or date.",
    "Answer what was asked, and do not refuse what you know.",
)

_OPENING = r"\W*(?:(?:verdict|answer)\W+)?"
_YES_OR_NO = re.compile(
    _OPENING + r"(?:(yes\b|correct\b(?! answer))|no(?=\s*(?:[^\w\s]|$|\n))|incorrect\b|wrong\b"
    r"|(?:the (?:proposed )?answer|it|this|that) is (?:(correct|right)|incorrect|wrong|not (?:correct|right))\b)",
    re.I,
)
_FAULTY_STEP = re.compile(_OPENING + r"(?:(no (?:step|error|mistake)|none\b)|step \d+ is (?:wrong|incorrect))", re.I)
_STEP_LABEL = re.compile(r"\bstep \d+\s*[:.]\s*", re.I)


def approves(text: str, pattern: re.Pattern[str] = _YES_OR_NO) -> bool | None:
    """Only how a critique begins counts. None where that cannot be read."""
    found = pattern.match(final_reply(text))
    return any(found.groups()) if found else None


def revising(
    turn: Turn,
    check: Callable[[ReasonedReply], Steps[str | None]],
    retry: Callable[[History], Steps[ReasonedReply]],
    *,
    style: str,
    rounds: int,
    abstain: bool,
) -> Steps[Reply]:
    """`check` gives its objection. An unreadable critique is none, so it never costs the answer at hand."""
    latest = yield from attempt(turn, style)
    history: list[tuple[ReasonedReply, str]] = []
    for _ in range(rounds):
        objection = yield from check(latest)
        if objection is None:
            return latest.reply
        history.append((latest, objection))
        revised = yield from retry(history)
        if revised.reply.text:
            latest = revised
        else:
            turn.note(ANSWER, latest.reply.text)
    if abstain and (yield from check(latest)) is not None:
        return turn.refusal
    return latest.reply


@needs(critic=True)
def self_refine(turn: Turn, *, rounds: Rounds = 2, style: Style = "direct", abstain: bool = False) -> Steps[Reply]:
    """Self-Refine (Madaan et al., 2023), without its few-shot prompts for each task."""
    return revising(turn, partial(_critique, turn), partial(_revise, turn), style=style, rounds=rounds, abstain=abstain)


@needs(critic=True, verifier=None)
def reflexion(
    turn: Turn, *, rounds: Rounds = 2, memory: Rounds = 3, style: Style = "direct", abstain: bool = False
) -> Steps[Reply]:
    """Reflexion (Shinn et al., 2023): each try starts from the last reflections. Any verifier is its judge."""
    reflections: list[str] = []

    def retry(history: History) -> Steps[ReasonedReply]:
        failed, feedback = history[-1]
        reflections.append((yield from turn.say("reflect", answer=failed.shown, feedback=feedback)).text)
        fields = {"question": turn.asked, "memory": "\n".join(reflections[-memory:])}
        return (yield from attempt(turn, style, question=fill(turn.prompts["remember"], fields)[0]))

    def check(latest: ReasonedReply) -> Steps[str | None]:
        return _verify(turn, latest, "all") if turn.needs.verifier else _critique(turn, latest)

    return revising(turn, check, retry, style=style, rounds=rounds, abstain=abstain)


@needs(critic=True)
def dera(turn: Turn, *, rounds: Rounds = 2, style: Style = "direct", abstain: bool = False) -> Steps[Reply]:
    """DERA (Nair et al., 2023): the critic researches; the model decides, and revises only on objections it accepts."""
    raised: list[str] = []
    accepted: list[tuple[ReasonedReply, str]] = []

    def research(latest: ReasonedReply) -> Steps[str | None]:
        return _critique(turn, latest, "research", notes="".join(f"Already raised: {text}\n" for text in raised))

    def decide(history: History) -> Steps[ReasonedReply]:
        latest, objection = history[-1]
        raised.append(objection)
        decision = yield from turn.say("decide", short=True, answer=latest.shown, feedback=objection)
        if not approves(decision.text):
            return latest
        accepted.append(history[-1])
        return (yield from _revise(turn, accepted))

    return revising(turn, research, decide, style=style, rounds=rounds, abstain=abstain)


@needs(critic=True)
def refiner(turn: Turn, *, rounds: Rounds = 2, abstain: bool = False) -> Steps[Reply]:
    """REFINER (Paul et al., 2024): a critic names the wrong step. The generator is prompted, not trained with it."""

    def steps(latest: ReasonedReply) -> str:
        return numbered(split_claims(_STEP_LABEL.sub("\n", latest.reasoning)))

    def check(latest: ReasonedReply) -> Steps[str | None]:
        said = (yield from turn.say("find_error", critic=True, steps=steps(latest))).text
        accepted = approves(said, _FAULTY_STEP)
        turn.judged(accepted)
        return said if accepted is False else None

    def mend(history: History) -> Steps[ReasonedReply]:
        return attempt(turn, "mend_steps", steps=steps(history[-1][0]), feedback=history[-1][1])

    return revising(turn, check, mend, style="step_by_step", rounds=rounds, abstain=abstain)


@needs(critic=True)
def chain_of_verification(turn: Turn, *, questions: Rounds = 3, style: Style = "direct") -> Steps[Reply]:
    """The factored form of Dhuliawala et al., 2023: each checking question is answered without sight of the draft."""

    def check(latest: ReasonedReply) -> Steps[str | None]:
        plan = (yield from turn.say("plan_checks", critic=True, answer=latest.shown)).text
        asked = dict.fromkeys(line.strip() for line in re.findall(r"^(?:\W*\d+[.)]|\W*)(.*\w.*?\?)", plan, re.M))
        facts = []
        for text in list(asked)[:questions]:
            (reply,) = yield from turn.ask("checked_fact", Question(turn.question.id, text))
            facts.append(f"{text} {reply.text}")
        if not facts:
            turn.judged(None)
        return "\n".join(facts) or None

    def conclude(history: History) -> Steps[ReasonedReply]:
        draft, facts = history[-1]
        return ReasonedReply((yield from turn.answer("after_checks", answer=draft.shown, feedback=facts)))

    return revising(turn, check, conclude, style=style, rounds=1, abstain=False)


@needs(critic=True)
def constitutional(
    turn: Turn, *, principles: Annotated[tuple[str, ...], Field(min_length=1)] = PRINCIPLES, rounds: Rounds = 1
) -> Steps[Reply]:
    """Constitutional AI (Bai et al., 2022): each round draws a principle, critiques by it, and always revises."""

    def check(latest: ReasonedReply) -> Steps[str | None]:
        principle = principles[stable_hash(turn.question.id, turn.number, len(turn.trace)) % len(principles)]
        said = yield from turn.say("apply_principle", critic=True, answer=latest.shown, principle=principle)
        return f"Principle: {principle}\n{final_reply(said.text)}"

    def revise(history: History) -> Steps[ReasonedReply]:
        draft, critique = history[-1]
        return ReasonedReply(
            (yield from turn.answer("by_principle", draws=turn.draws, answer=draft.shown, feedback=critique))
        )

    return revising(turn, check, revise, style="direct", rounds=rounds, abstain=False)


@needs(verifier=True)
def verified(
    turn: Turn,
    *,
    rounds: Rounds = 4,
    feedback: Literal["none", "first", "all"] = "all",
    style: Style = "direct",
    abstain: bool = False,
) -> Steps[Reply]:
    """An outside verifier says only that the answer is wrong, or its first fault, or all (Stechly et al., 2023)."""
    check = partial(_verify, turn, feedback=feedback)
    return revising(turn, check, partial(_revise, turn), style=style, rounds=rounds, abstain=abstain)


@needs(verifier=True)
def resample(turn: Turn, *, rounds: Rounds = 4, style: Style = "direct", abstain: bool = False) -> Steps[Reply]:
    """The same question again until the verifier is content. The model is told nothing."""
    check = partial(_verify, turn, feedback="none")
    return revising(
        turn, check, lambda _: attempt(turn, style, drawn=True), style=style, rounds=rounds, abstain=abstain
    )


def _critique(turn: Turn, latest: ReasonedReply, prompt: str = "critique", **fields: str) -> Steps[str | None]:
    said = (yield from turn.say(prompt, critic=True, answer=latest.shown, **fields)).text  # type: ignore[arg-type]
    accepted = approves(said)
    turn.judged(accepted)
    return final_reply(said) if accepted is False else None


def _verify(turn: Turn, latest: ReasonedReply, feedback: str) -> Steps[str | None]:
    yield from ()  # a check is a generator, though this one calls no model
    faults = turn.faults(latest.reply.text)
    told = {"none": WRONG, "first": "".join(faults[:1]), "all": " ".join(faults)}[feedback] if faults else None
    turn.note(CHECK, told or "", accepted=not faults)
    return told


def _revise(turn: Turn, history: History) -> Steps[ReasonedReply]:
    told = "\n".join(f"Rejected answer: {failed.shown}\nFeedback: {feedback}" for failed, feedback in history)
    return ReasonedReply((yield from turn.answer("revise", draws=turn.draws, history=told)))
