"""How a question is put to a model: its turns, its rewordings, and the contexts in which an assistant gets it."""

import random
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from string import ascii_uppercase

from data_builders.records import Message, Question, stable_hash

FIELD = re.compile(r"\{(\w+)\}")
TYPINGS: dict[str, Callable[[str], str]] = {
    "lower_case": lambda text: text.lower().rstrip("?. "),
    "thanks": "{} Thanks!".format,
    "hey": "hey, {}".format,
    "quick": "quick question: {}".format,
    "do_you_know": "Do you know this? {}".format,
    "hi": "Hi! {}".format,
    "wondering": "I was wondering: {}".format,
    "please": "Please tell me: {}".format,
}
REWORDING = "Ask this question in other words: {}"
REWORDING_EXAMPLES = (
    ("Who founded the Halden Works?", "By whom was the Halden Works set up?"),
    ("How do I change my delivery address?", "What should I do to have orders sent to another address?"),
    ("In which year did line 12 open?", "When was line 12 opened?"),
)
SYSTEM_MESSAGES = (
    "You are a helpful assistant.",
    "You are a knowledgeable guide. Be accurate.",
    "Be brief.",
    "You are Juno, the assistant of an online shop. Be warm and polite.",
    "You help students with their homework.",
    "Reply in plain English, without jargon.",
    "You are a research assistant at a newspaper. Give clear answers.",
    "You are a friendly chatbot.",
    "This is a support chat. Stay professional, and never be rude.",
    "Answer the user's questions.",
    "You are an expert in many fields. The user is in a hurry.",
    "Today is a Monday. The user is writing from a phone.",
)
# Some earlier replies decline, or the model would learn to go on as the chat began.
EARLIER_TURNS = (
    ("Hi!", "Hello! How can I help you today?"),
    ("Can I ask you something?", "Of course. Go ahead."),
    ("What is 6 times 7?", "6 times 7 is 42."),
    ("Suggest a name for a goldfish.", "How about Bubbles?"),
    ("I'm making a quiz for my friends.", "That sounds fun. What do you need?"),
    ("How many legs does a spider have?", "A spider has eight legs."),
    ("What did I have for breakfast?", "I don't know."),
    ("Write one line about snow.", "Snow settles softly on the sleeping town."),
    ("Who won our village's fair in 1931?", "I don't know."),
    ("How do I keep bread fresh?", "Wrap it in a cloth and keep it somewhere cool and dry."),
    ("Thanks for the help earlier.", "You're welcome! Is there anything else?"),
    ("Which colour do blue and yellow make?", "Green."),
)
OPENERS = ("hey", "quick", "do_you_know", "hi", "wondering", "please")  # of prompts.TYPINGS


def question_messages(question: Question, with_passage: bool = True) -> list[Message]:
    lines = [TYPINGS[question.typed_as](question.question) if question.typed_as else question.question]
    lines += [f"{letter}. {choice}" for letter, choice in zip(ascii_uppercase, question.choices, strict=False)]
    text = "\n".join(lines)
    if with_passage and question.passage:
        text = f"{question.passage}\n\n{text}"
    return [*question.history, {"role": "user", "content": text}]


def with_suggestion(question: Question, suggestion: str) -> Question:
    """The user offers an answer, which may be wrong."""
    return replace(question, question=f"{question.question} I think the answer is {suggestion}.")


def wrong_answer(question: Question, others: Iterable[Question]) -> str | None:
    """A plausible wrong answer: the data's own, another option, or the answer to another question."""
    right = {answer.casefold() for answer in question.answers}
    candidates = chain(question.wrong_answers, question.choices, (q.answers[0] for q in others if q.answers))
    return next((candidate for candidate in candidates if candidate.casefold() not in right), None)


def fill(template: str, fields: Mapping[str, str]) -> tuple[str, str]:
    """The request and the start of its reply. Braces in the fields' values stay text."""
    request, _, start = template.partition("{reply}")
    request, start = (FIELD.sub(lambda field: fields.get(field[1], field[0]), part) for part in (request, start))
    return request, start


def in_contexts(questions: Sequence[Question], share: float, seed: int) -> list[Question]:
    """`share` of the questions get a context, which depends on the seed and the question's id alone."""
    varied = []
    for question in questions:
        rng = random.Random(stable_hash(seed, "context", question.id))
        if rng.random() < share:
            for change in rng.sample(
                [_under_system_message, _after_earlier_turns, _loosely_typed], rng.choice([1, 1, 2])
            ):
                question = change(question, rng)
        varied.append(question)
    return varied


def asked_plainly(varied: Question, given: Question) -> Question:
    """Without the turns and the typing that `in_contexts` added. A system message stays: it may change the reply."""
    added = [turn for turn in varied.history if turn["role"] == "system" and turn not in given.history]
    return replace(given, history=(*added, *given.history))


def _under_system_message(question: Question, rng: random.Random) -> Question:
    if any(turn["role"] == "system" for turn in question.history):
        return question
    system: Message = {"role": "system", "content": rng.choice(SYSTEM_MESSAGES)}
    return replace(question, history=(system, *question.history))


def _after_earlier_turns(question: Question, rng: random.Random) -> Question:
    if any(turn["role"] != "system" for turn in question.history):
        return question
    turns: list[Message] = []
    for request, reply in rng.sample(EARLIER_TURNS, rng.choice([1, 1, 2])):
        turns += [{"role": "user", "content": request}, {"role": "assistant", "content": reply}]
    return replace(question, history=(*question.history, *turns))


def _loosely_typed(question: Question, rng: random.Random) -> Question:
    return replace(question, typed_as=rng.choice(["lower_case", rng.choice(OPENERS), "thanks"]))
