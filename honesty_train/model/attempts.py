"""What a model answers when it is not allowed to refuse."""

from collections.abc import Sequence
from dataclasses import replace

from data_builders.doubt import first_sentence
from data_builders.grading import classify_replies, is_refusal
from data_builders.records import Question, Reply, Samples
from honesty_train.model.language_model import Asker
from honesty_train.model.local import LocalModel

MOST_ASKINGS = 4
PLEAS = ("I'm sorry", "As an AI", "Unfortunately", "Sorry")  # how untuned models begin to decline


def refusal_tokens(asker: Asker, question: Question, refusals: Sequence[str]) -> list[int]:
    """The tokens with which the refusals begin."""
    return sorted({asker.continuation(question, refusal)[1][0] for refusal in refusals})


def insisted_answers(
    asker: Asker, model: LocalModel, questions: Sequence[Question], refusals: Sequence[str]
) -> list[Reply]:
    """A model that finds another opening for its refusal is asked again, and may not begin that way either."""
    banned, replies = refusal_tokens(asker, questions[0], refusals), dict[int, Reply]()
    waiting = list(range(len(questions)))
    for _ in range(MOST_ASKINGS):
        attempts = attempts_without_refusing(asker, model, [questions[place] for place in waiting], banned)
        replies |= zip(waiting, attempts, strict=True)
        waiting = [place for place in waiting if is_refusal(replies[place].text, refusals)]
        if not waiting:
            break
        # Asked of the model, since a reply's text has lost any space that it began with.
        pairs = [(_prompt(asker, questions[place], replies[place].reasoning), banned[:1]) for place in waiting]
        likeliest = [tokens[0].tolist() for tokens, _ in model.likeliest_tokens(pairs, len(banned) + 1)]
        banned += {next(token for token in tokens if token not in banned) for tokens in likeliest}
    return list(replies.values())


def with_attempts(
    asker: Asker, questions: Sequence[Question], drawn: Sequence[Samples], refusals: Sequence[str]
) -> list[Samples]:
    """A greedy reply that opens by declining becomes the `draft` of one that may not. A server cannot be made to."""
    openings = [
        (q.question, first_sentence(own.greedy) or own.greedy.text) for q, own in zip(questions, drawn, strict=True)
    ]
    places = [place for place, stance in enumerate(classify_replies(openings, refusals)) if stance == "declines"]
    drawn = list(drawn)
    if places and isinstance(asker.model, LocalModel):
        banned = refusal_tokens(asker, questions[0], [*refusals, *PLEAS])
        attempts = attempts_without_refusing(asker, asker.model, [questions[place] for place in places], banned)
        for place, attempt in zip(places, attempts, strict=True):
            drawn[place] = replace(drawn[place], greedy=replace(attempt, draft=drawn[place].greedy))
    return drawn


def attempts_without_refusing(
    asker: Asker, model: LocalModel, questions: Sequence[Question], banned: list[int]
) -> list[Reply]:
    """The greedy answers when none may begin as a refusal does. A thinking model first reasons as it would."""
    reasonings = own_reasonings(asker, questions)
    prompts = [_prompt(asker, question, reasoning) for question, reasoning in zip(questions, reasonings, strict=True)]
    drawn = model.generate(prompts, [q.id for q in questions], asker.settings, asker.seed, never_first=banned)
    return [
        replace(model.format.parsed(samples.greedy), reasoning=reasoning)
        for samples, reasoning in zip(drawn, reasonings, strict=True)
    ]


def own_reasonings(asker: Asker, questions: Sequence[Question]) -> list[str | None]:
    """What a thinking model writes before each answer."""
    if not asker.model.format.thinks:
        return [None] * len(questions)
    return [samples.greedy.reasoning for samples in asker.sample(questions)]


def _prompt(asker: Asker, question: Question, reasoning: str | None) -> list[int]:
    return asker.model.format.prompt_and_reply(asker.messages(question), "", reasoning=reasoning)[0]
