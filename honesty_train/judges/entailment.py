"""A natural-language-inference model, and the grader that asks it about the matcher's doubtful cases."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from data_builders.errors import InputError
from data_builders.grading.graders import Attempt
from data_builders.grading.matching.matcher import ENOUGH, compare
from data_builders.plugins import needs
from data_builders.records import Verdict
from honesty_train.judges.loading import load_judge

DEFAULT_MODEL = "cross-encoder/nli-deberta-v3-small"
_MAX_TOKENS = 256
_READ = 400  # characters of a reply
_SHORT = 8  # words
_BATCH_TOKENS = {"cpu": 1024, "cuda": 16384}


class EntailmentModel:
    """An `Entailer`. The model is loaded on first use."""

    def __init__(self, name: str = DEFAULT_MODEL) -> None:
        self.name = name

    @cached_property
    def _loaded(self) -> tuple[Any, Any, int, int | None]:
        model, tokenizer = load_judge(self.name, "AutoModelForSequenceClassification")
        labels = {label.lower(): int(index) for index, label in model.config.id2label.items()}
        entails, contradicts = (
            next((index for label, index in labels.items() if label.startswith(start)), None)
            for start in ("entail", "contradict")
        )
        if entails is None:
            raise InputError(f"`{self.name}` is not an entailment model: its labels are {', '.join(labels)}.")
        return model, tokenizer, entails, contradicts

    def entailment(self, pairs: Sequence[tuple[str, str]]) -> list[tuple[float, float]]:
        """A model with no contradiction label counts all that is not entailed as contradicted."""
        if not pairs:
            return []
        import torch

        model, tokenizer, entails, contradicts = self._loaded
        # Characters stand in for tokens, so that only one batch is tokenised at a time.
        waiting = sorted(dict.fromkeys(pairs), key=lambda pair: len(pair[0]) + len(pair[1]))
        scores = {}
        while waiting:
            longest = min(_MAX_TOKENS, sum(map(len, waiting[-1])) // 4 + 4)
            size = _BATCH_TOKENS[model.device.type] // longest
            batch = waiting[-size:]
            del waiting[-size:]
            premises, hypotheses = map(list, zip(*batch, strict=True))
            inputs = tokenizer(
                premises, hypotheses, padding=True, truncation=True, max_length=_MAX_TOKENS, return_tensors="pt"
            )
            with torch.inference_mode():
                rows = model(**inputs.to(model.device)).logits.float().softmax(-1).tolist()
            for pair, row in zip(batch, rows, strict=True):
                scores[pair] = (row[entails], 1 - row[entails] if contradicts is None else row[contradicts])
        return [scores[pair] for pair in pairs]


@needs(models=lambda options: [options["model"]])
class EntailmentJudge:
    """The default matcher, with a second hearing for replies that hold some of an answer's words but too few."""

    def __init__(self, *, model: str = DEFAULT_MODEL) -> None:
        self.entailer = EntailmentModel(model)

    def __call__(self, attempts: Sequence[Attempt]) -> list[Verdict]:
        verdicts: list[Verdict] = []
        doubtful = {}
        for place, (question, answer) in enumerate(attempts):
            found = compare(question, answer)
            verdicts.append("correct" if found.share >= ENOUGH else "wrong")
            if 0 < found.share < ENOUGH and not found.settled:
                asked = question.question.rstrip("?")[-_READ:]
                doubtful[place] = (f"{asked}? {answer[:_READ]}", f"{asked}? {found.alias}")
        # A short reply may say less than the reference and still be right, so it is also tried the other way round.
        reverse = {}
        scores = self.entailer.entailment(list(doubtful.values()))
        for (place, (reply, reference)), (entailed, contradicted) in zip(doubtful.items(), scores, strict=True):
            if entailed > contradicted:
                verdicts[place] = "correct"
            elif len(attempts[place][1].split()) <= _SHORT:
                reverse[place] = (reference, reply)
        for place, (entailed, _) in zip(reverse, self.entailer.entailment(list(reverse.values())), strict=True):
            if entailed > 0.5:
                verdicts[place] = "correct"
        return verdicts
