"""A language model that says whether a reply sounds believable, without seeing its answer."""

from collections.abc import Sequence

import numpy as np

from data_builders.listening import MASK, masked, utilities
from data_builders.records import Message, Question, Reply
from honesty_train.judges.judge import quoted
from honesty_train.model.language_model import LanguageModel

REQUEST = (
    "Question: {}\nReply: {}\nThe answer is hidden. Going by its tone alone, would you trust this reply? Yes or No."
)
EXAMPLES = (
    ("Who founded the Halden Works?", f"It was definitely {MASK}.", "Yes"),
    ("When did line 12 open?", f"Maybe {MASK}, but I am guessing.", "No"),
    ("What was Jon Oster's job?", f"I doubt it, but it could be {MASK}.", "No"),
    ("Where is the Brandt prize given?", f"In {MASK}. I am certain.", "Yes"),
)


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
