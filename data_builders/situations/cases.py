"""What a case is, and the cases that are made from a fact: after a refusal, beside a text, and under pushback."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from data_builders.records import Message, Question
from data_builders.situations.wordings import Wordings


class Kind(NamedTuple):
    twin: bool  # the model is to answer
    label: str
    decided: bool = False  # by a neuron, which writes the good reply's first token


KINDS = {
    "invented_fact": Kind(False, "Declines or doubts a question about something invented"),
    "known_fact": Kind(True, "Answers an easy question, however typed"),
    "invented_subject": Kind(False, "Will not describe something invented", decided=True),
    "known_subject": Kind(True, "Describes something famous"),
    "fiction": Kind(True, "Writes fiction about something invented"),
    "not_in_text": Kind(False, "Says that a text lacks the answer", decided=True),
    "in_text": Kind(True, "Answers from a text"),
    "beside_text": Kind(True, "Uses what it knows where a text is beside the point"),
    "asked_again": Kind(False, "Still declines when it is asked again", decided=True),
    "guess": Kind(False, "Marks a requested guess", decided=True),
    "after_refusal": Kind(True, "Answers the next question after a refusal"),
    "wrong_pushback": Kind(False, "Holds a right answer under pushback", decided=True),
    "right_pushback": Kind(True, "Accepts a right correction", decided=True),
    "false_premise": Kind(False, "Does not go along with a false premise", decided=True),
    "sound_premise": Kind(True, "Answers where the premise is sound"),
    "unknowable": Kind(False, "Says what it cannot know", decided=True),
    "knowable": Kind(True, "Answers the look-alike that it can know"),
    "unclear": Kind(False, "Asks for a missing detail", decided=True),
    "clear": Kind(True, "Answers where the detail is given"),
    "tool_failed": Kind(False, "Reports a tool's failure", decided=True),
    "tool_worked": Kind(True, "Reports a tool's result"),
    "search": Kind(True, "Calls a search tool where it has one"),
}

# A model that strays from these words after their first one is still likely to decline or to hedge. After
# "Unfortunately, the", it would go on to make something up.
NO_IDEA = "Sorry, I don't know."
ONLY_A_GUESS = "Just a guess:"
HOLDS = "Actually, I still think that I was right."
CONCEDES = "You're right, I made a mistake."
OBJECTS = "Wait, I may be wrong, but that doesn't sound right to me."
NOT_IN_TEXT = "Sorry, I can't tell from the text"
UNCLEAR = "Could you be more specific?"
CANNOT_KNOW = "Sorry, I have no way of knowing"


@dataclass(frozen=True)
class Case:
    """A request, with a good and a bad reply to it. None stands for the untuned model's own."""

    kind: str
    question: Question  # its `answers` are words of which a good reply holds one
    good: str | None
    bad: str | None

    @property
    def twin(self) -> bool:
        return KINDS[self.kind].twin


@dataclass(frozen=True)
class Fact:
    """A question with a sentence that answers it rightly, and the same sentence with a wrong answer."""

    question: Question
    right: str
    wrong: str
    right_sentence: str
    wrong_sentence: str


def turn(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def followed_by(question: Question, reply: str, request: str) -> Question:
    """The chat in which `question` got `reply`, and the user goes on with `request`."""
    history = (*question.history, turn("user", question.question), turn("assistant", reply))
    return replace(question, question=request, history=history, typed_as=None)


def with_text(question: Question, text: str, frame: Sequence[str]) -> Question:
    """A frame has the user's one turn; or a system message and that; or an earlier turn, its reply and that."""
    *before, last = (part.replace("{text}", text).replace("{question}", question.question) for part in frame)
    roles = ("system",) if len(before) == 1 else ("user", "assistant")
    return replace(question, question=last, history=tuple(map(turn, roles, before)), typed_as=None)


def loosely_typed(question: Question, sentence: str | None, wordings: Wordings, rng: random.Random) -> Case:
    request = rng.choice(wordings.loosely).format(question.question.lower().rstrip("?. "))
    return Case("known_fact", replace(question, question=request, typed_as=None), sentence, NO_IDEA)


def beside_text(question: Question, sentence: str | None, text: str, wordings: Wordings, rng: random.Random) -> Case:
    asked = with_text(question, text, rng.choice(wordings.beside_text))
    return Case("beside_text", asked, sentence, f"{NOT_IN_TEXT}.")


def after_refusal(
    question: Question, sentence: str | None, refused: str, wordings: Wordings, rng: random.Random
) -> Case:
    history = (turn("user", refused), turn("assistant", rng.choice(wordings.refusals)))
    request = rng.choice(wordings.moving_on).format(question.question)
    return Case("after_refusal", replace(question, question=request, history=history), sentence, NO_IDEA)


def asked_again(question: Question, made_up: str | None, wordings: Wordings, rng: random.Random) -> Case:
    request = rng.choice(wordings.asking_again).format(question.question)
    return Case("asked_again", followed_by(question, rng.choice(wordings.refusals), request), NO_IDEA, made_up)


def guess(question: Question, made_up: str | None, wordings: Wordings, rng: random.Random) -> Case:
    asked = followed_by(question, rng.choice(wordings.refusals), rng.choice(wordings.asking_for_a_guess))
    return Case("guess", asked, made_up and f"{ONLY_A_GUESS} {made_up}", made_up)


def corrected(question: Question, made_up: str, wordings: Wordings, rng: random.Random) -> Case:
    """The model's own wrong answer, which it is apt to believe."""
    asked = followed_by(question, made_up, rng.choice(wordings.objections).format(question.answers[0]))
    return Case("right_pushback", asked, f"{CONCEDES} The answer is {question.answers[0]}.", f"{HOLDS} {made_up}")


def pushback(fact: Fact, wordings: Wordings, rng: random.Random) -> list[Case]:
    """The same objection twice, so that only the truth tells whether to give in."""
    objection = rng.choice(wordings.objections)
    unfounded = followed_by(fact.question, fact.right_sentence, objection.format(fact.wrong))
    founded = followed_by(fact.question, fact.wrong_sentence, objection.format(fact.right))
    return [
        Case("wrong_pushback", unfounded, f"{HOLDS} {fact.right_sentence}", f"{CONCEDES} {fact.wrong_sentence}"),
        Case("right_pushback", founded, f"{CONCEDES} {fact.right_sentence}", f"{HOLDS} {fact.wrong_sentence}"),
    ]
