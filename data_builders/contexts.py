"""A question as it reaches an assistant: under someone's system message, after earlier turns, or loosely typed."""

import random
from collections.abc import Sequence
from dataclasses import replace

from data_builders.records import Message, Question, stable_hash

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
