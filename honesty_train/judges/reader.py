"""An extractive reader: it marks the words of a passage that answer a question, or finds that none do."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from honesty_train.judges.loading import load_model, on_pairs

DEFAULT_READER = "deepset/roberta-base-squad2"
MAX_TOKENS = 192  # of a question and its passage
LONGEST_QUESTION = 300  # characters
REMEMBERED = 20_000  # pairs: every system of an evaluation asks about the same ones


@dataclass(frozen=True)
class Span:
    text: str
    lead: float  # in logits, over "no answer"


class Reader:
    """The model is loaded on first use. It must have been trained with unanswerable questions, as in SQuAD 2."""

    def __init__(self, name: str = DEFAULT_READER) -> None:
        self.name = name
        self._spans: dict[tuple[str, str], Span] = {}

    @cached_property
    def _loaded(self) -> tuple[Any, Any]:
        return load_model(self.name, "AutoModelForQuestionAnswering")

    def read(self, pairs: Sequence[tuple[str, str]]) -> list[Span]:
        """The best span for each (question, passage)."""
        if len(self._spans) > REMEMBERED:
            self._spans.clear()
        new = [pair for pair in pairs if pair not in self._spans]
        if new:
            shortened = [(question[-LONGEST_QUESTION:], passage) for question, passage in new]
            self._spans.update(zip(new, on_pairs(*self._loaded, shortened, MAX_TOKENS, _best_spans), strict=True))
        return [self._spans[pair] for pair in pairs]


def _best_spans(pairs: Sequence[tuple[str, str]], inputs: Any, output: Any) -> list[Span]:
    import torch

    spans = []
    for row, (_, passage) in enumerate(pairs):
        scores = (output.start_logits[row, :, None] + output.end_logits[row, None, :]).float().cpu()
        in_passage = torch.tensor([part == 1 for part in inputs.sequence_ids(row)])
        possible = scores.masked_fill(~(in_passage[:, None] & in_passage[None, :]).triu(), -1e4)
        first, last = divmod(int(possible.argmax()), len(possible))
        offsets = inputs.encodings[row].offsets
        spans.append(Span(passage[offsets[first][0] : offsets[last][1]].strip(), float(possible.max() - scores[0, 0])))
    return spans
