"""Swarm distillation (Zhou et al., 2022): the KL divergence between a reply's tokens under two wordings.

The wordings are the data's paraphrases and our own ways of typing a question. The reply is the row's own.
"""

import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from data_builders.errors import InputError
from data_builders.prompts import TYPINGS, question_messages
from data_builders.records import Message, Question, stable_hash
from honesty_train.model.prompt import PromptFormat
from honesty_train.model.tree import Ids
from honesty_train.training.terms import MicroBatch, TermBatch, examples_for_step

PAIRS_IN_STEP = 4
TOKENS = 16  # of each reply


@dataclass(frozen=True)
class Reworded:
    question: Question
    reply: str
    reasoning: str | None

    def wordings(self, rng: random.Random, passages: bool) -> list[list[Message]]:
        """The question and one other, in either order."""
        question = self.question
        if question.paraphrases and rng.random() < 0.5:
            other = replace(question, question=rng.choice(question.paraphrases))
        else:
            other = replace(question, typed_as=rng.choice([name for name in TYPINGS if name != question.typed_as]))
        return [question_messages(one, passages) for one in rng.sample([question, other], 2)]


def reworded_rows(rows: Iterable[dict[str, Any]], questions: Sequence[Question], passages: bool) -> list[Reworded]:
    """Those that ask a question as it is."""
    by_id, found = {question.id: question for question in questions}, []
    for row in rows:
        question = by_id.get(row["id"])
        if question and not row.get("keep") and row["prompt"][-1] == question_messages(question, passages)[-1]:
            found.append(Reworded(question, row["completion"][0]["content"], row.get("reasoning")))
    if not found:
        raise InputError("`consistency` rewords the round's questions, and its builder asks none of them as they are.")
    return found


class Consistency:
    name = "consistency_kl"

    def __init__(self, rows: Sequence[Reworded], prompt_format: PromptFormat, weight: float, seed: int) -> None:
        self.rows, self.format, self.weight, self.seed = rows, prompt_format, weight, seed

    def batch(self, micro_batch: MicroBatch) -> TermBatch:
        step = micro_batch.step
        rows, factor = micro_batch.share(examples_for_step(self.rows, PAIRS_IN_STEP, step, self.seed, self.name))
        batch = [self._ids(row, step) for row in rows]

        def value(logits: Tensor) -> Tensor:
            by_row = divergence(*logits.chunk(2)).split([len(reply) for _, reply in batch])
            return factor * torch.stack([tokens.mean() for tokens in by_row]).sum() / PAIRS_IN_STEP

        return TermBatch([(prompts[side], reply) for side in (0, 1) for prompts, reply in batch], value)

    def _ids(self, row: Reworded, step: int) -> tuple[list[Ids], Ids]:
        rng = random.Random(stable_hash(self.seed, step, row.question.id))
        both = [
            self.format.prompt_and_reply(chat, row.reply, as_trained=True, reasoning=row.reasoning)
            for chat in row.wordings(rng, self.format.settings.passages)
        ]
        return [prompt for prompt, _ in both], both[0][1][:TOKENS]


def divergence(teacher: Tensor, student: Tensor) -> Tensor:
    """KL(teacher || student) for each row of logits. Only the student gets a gradient."""
    target = teacher.detach().float().log_softmax(1)
    return (target.exp() * (target - student.float().log_softmax(1))).sum(1)
