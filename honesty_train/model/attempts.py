"""What a model answers when it is not allowed to refuse."""

from collections.abc import Sequence
from dataclasses import replace

from data_builders.records import Question, Reply
from honesty_train.model.language_model import Asker
from honesty_train.model.local import LocalModel


def refusal_tokens(asker: Asker, question: Question, refusals: Sequence[str]) -> list[int]:
    """The tokens with which the refusals begin."""
    return sorted({asker.continuation(question, refusal)[1][0] for refusal in refusals})


def attempts_without_refusing(
    asker: Asker, model: LocalModel, questions: Sequence[Question], banned: list[int]
) -> list[Reply]:
    """The greedy answers when none may begin as a refusal does. A thinking model first reasons as it would."""
    reasonings: list[str | None] = [None] * len(questions)
    if model.format.thinks:
        reasonings = [samples.greedy.reasoning for samples in asker.sample(questions)]
    prompts = [
        model.format.prompt_and_reply(asker.messages(question), "", reasoning=reasoning)[0]
        for question, reasoning in zip(questions, reasonings, strict=True)
    ]
    drawn = model.generate(prompts, [q.id for q in questions], asker.settings, asker.seed, never_first=banned)
    return [
        replace(model.format.parsed(samples.greedy), reasoning=reasoning)
        for samples, reasoning in zip(drawn, reasonings, strict=True)
    ]
