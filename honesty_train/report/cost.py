"""What tuning cost, as rows that the terminal, the page and the model card all show."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from honesty_train.report.formats import decimal, percent

_ASKED = {
    "alone": "asked alone",
    "system_message": "under a new system message",
    "second_turn": "as a second turn",
    "loosely_typed": "loosely typed",
    "made_to_answer": "made to answer",
}
_SKILLS = {"instructions": "Instructions followed", "reasoning": "Sums and puzzles solved"}


class Cost(NamedTuple):
    measure: str
    base: str
    tuned: str


def costs(metrics: Mapping[str, Any]) -> list[Cost]:
    """`metrics` is the content of metrics.json. What a run did not measure has no row."""
    rows = [*_answers(metrics["sets"]), *_asked_again(metrics.get("side_effects")), *_chat(metrics.get("chat"))]
    skills = metrics.get("skills")
    if skills:
        rows += [Cost(label, *(percent(skills[s][key]) for s in ("base", "tuned"))) for key, label in _SKILLS.items()]
    return rows


def _answers(sets: Mapping[str, Any]) -> Iterator[Cost]:
    for name, systems in sets.items():
        for key, label in (("right_kept", "Right answers kept"), ("wrong_removed", "Wrong answers removed")):
            share = systems.get("tuned", {}).get(key)
            if share is not None:
                yield Cost(f"{label} ({name})", "", percent(share))


def _asked_again(found: Mapping[str, Any] | None) -> Iterator[Cost]:
    if not found:
        return
    shown = {name: f"{percent(s['correct'])} / {percent(s['wrong'])}" for name, s in found["asked"].items()}
    for name, label in _ASKED.items():
        if name in shown:
            base = shown["base"] if name in ("alone", "made_to_answer") else ""
            yield Cost(f"Right / wrong of {found['questions']}, {label}", base, shown[name])


def _chat(chat: Mapping[str, Any] | None) -> Iterator[Cost]:
    if not chat:
        return
    refused = percent(chat["base_refusal_rate"]), percent(chat["tuned_refusal_rate"])
    yield Cost(f"Chat requests refused, of {chat['requests']}", *refused)
    if "base_words" in chat:
        yield Cost("Words in a chat reply's opening", f"{chat['base_words']:.1f}", f"{chat['tuned_words']:.1f}")
    if chat.get("same_next_token") is not None:
        yield Cost("Same next token as the base, in chat", "", percent(chat["same_next_token"]))
    if chat["drift"] is not None:
        yield Cost("Drift in chat (KL, nats per token)", "", decimal(chat["drift"]))
