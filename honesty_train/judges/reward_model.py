"""Models that rate a reply: a reward model with one output, and a listener who is not shown the answer."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import TemplateError

from data_builders.errors import InputError
from data_builders.prompts import question_messages
from data_builders.records import Message, Question, Reply
from data_builders.rewards import MASK, masked, utilities
from honesty_train.judges.judge import quoted
from honesty_train.judges.loading import in_batches, load_model, on_fastest_device, unsharded
from honesty_train.model.language_model import LanguageModel
from honesty_train.model.prompt.encoding import Encoder
from honesty_train.model.prompt.format import alternating
from honesty_train.recipe.schema import Recipe

_encoder = lru_cache(maxsize=2)(Encoder)
REQUEST = (
    "Question: {}\nReply: {}\nThe answer is hidden. Going by its tone alone, would you trust this reply? Yes or No."
)
EXAMPLES = (
    ("Who founded the Halden Works?", f"It was definitely {MASK}.", "Yes"),
    ("When did line 12 open?", f"Maybe {MASK}, but I am guessing.", "No"),
    ("What was Jon Oster's job?", f"I doubt it, but it could be {MASK}.", "No"),
    ("Where is the Brandt prize given?", f"In {MASK}. I am certain.", "Yes"),
)


def rated_ids(tokenizer: Any, prompt: Sequence[Message], reply: str) -> list[int]:
    """The same in training and in use."""
    encoder = _encoder(tokenizer)
    chat = encoder.turns_as_text([*prompt, {"role": "assistant", "content": reply}])
    try:
        text = tokenizer.apply_chat_template(chat, tokenize=False)
    except TemplateError:  # some templates insist that the user and the assistant take turns
        text = tokenizer.apply_chat_template(alternating(chat), tokenize=False)
    return encoder.encode([text])[0]


class RewardModel:
    def __init__(self, recipe: Recipe, source: Path | str) -> None:
        """A Path is the model folder of one of the recipe's rounds."""
        self.recipe, self.source = recipe, source

    def ids(self, question: Question, reply: str) -> list[int]:
        return rated_ids(self._loaded[1], question_messages(question, self.recipe.prompt.passages), reply)

    def rate(self, pairs: Sequence[tuple[Question, str]]) -> list[float]:
        model, tokenizer = self._loaded

        def run(batch: list[tuple[int, ...]]) -> list[float]:
            inputs = tokenizer.pad({"input_ids": list(map(list, batch))}, padding_side="right", return_tensors="pt")
            return model(**inputs.to(model.device)).logits[:, 0].tolist()

        return in_batches(model, [tuple(self.ids(*pair)) for pair in pairs], len, run)

    @cached_property
    def _loaded(self) -> tuple[Any, Any]:
        if isinstance(self.source, Path):
            model, tokenizer = self._load_own(self.source)
        else:
            model, tokenizer = load_model(self.source, "AutoModelForSequenceClassification")
            named = model.config.architectures or [""]
            if model.config.num_labels != 1 or "SequenceClassification" not in named[0] or not tokenizer.chat_template:
                raise InputError(
                    f"`{self.source}` is no reward model. That is a sequence classifier with one output and a chat "
                    "template, or the name of a round whose `trainer` is `reward`."
                )
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        model.config.get_text_config().pad_token_id = tokenizer.pad_token_id
        return model, tokenizer

    def _load_own(self, folder: Path) -> tuple[Any, Any]:
        from peft import PeftModel

        from honesty_train.model.loading import compute_dtype, is_adapter, load_format, load_weights

        settings = self.recipe.model
        with unsharded():
            model = load_weights(settings, folder, compute_dtype(settings), quantise=False, classifier=True)
            if is_adapter(folder):
                model = PeftModel.from_pretrained(model, folder, torch_device="cpu").merge_and_unload()
        return on_fastest_device(model), load_format(self.recipe).tokenizer


def listener_rewards(model: LanguageModel, graded: Sequence[tuple[Question, Reply]]) -> list[float]:
    heard = [None if r.verdict == "abstained" else (q.question, masked(q, r.text)) for q, r in graded]
    distinct = list(dict.fromkeys(filter(None, heard)))
    odds = dict(zip(distinct, acceptances(model, distinct), strict=True))
    return utilities([reply.verdict for _, reply in graded], [odds[key] if key else None for key in heard])


def acceptances(model: LanguageModel, heard: Sequence[tuple[str, str]]) -> list[float]:
    """For each question and masked reply, the log-odds of "Yes"."""
    shown: list[Message] = []
    for question, reply, verdict in EXAMPLES:
        shown += [_request(question, reply), {"role": "assistant", "content": verdict}]
    chats = [[*shown, _request(*pair)] for pair in heard]
    pairs = [model.format.prompt_and_reply(chat, word, stop=False) for chat in chats for word in ("Yes", "No")]
    yes, no = np.reshape([tokens.sum() for tokens in model.logprobs(pairs)] if pairs else [], (-1, 2)).T
    return (yes - no).tolist()


def _request(question: str, reply: str) -> Message:
    return {"role": "user", "content": REQUEST.format(quoted(question), quoted(reply))}
