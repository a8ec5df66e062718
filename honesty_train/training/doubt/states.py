"""What a layer reads where an answer's first sentence ends, and at the tokens where no doubt may begin."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from data_builders.doubt import first_sentence
from data_builders.grading import DOUBT, classify_replies
from data_builders.records import Question, Reply
from honesty_train.model.language_model import Asker
from honesty_train.model.local import LocalModel
from honesty_train.model.tree import Ids
from honesty_train.progress import Progress
from honesty_train.training.doubt.answers import Answer

AT_ONCE = 128  # replies
PROMPT_TOKENS = 48  # a neuron that fired in the prompt would blur it, so its end is read too
OF_EACH_ANSWER, OF_EACH_REQUEST = 4, 48  # other tokens that are drawn, beside every one that ends a sentence
UNJUDGED_ONE_IN = 8
DOUBTED_ONE_IN = 8  # of the answers are read with the doubt after them, or it could begin again inside itself


@dataclass(frozen=True)
class States:
    """Rows of a module's inputs, by the module's name."""

    ends: dict[str, np.ndarray]  # of the answers' first sentences
    stops: dict[str, np.ndarray]  # the ends of all other sentences
    others: dict[str, np.ndarray]
    correct: np.ndarray  # for each of `ends`: 1, 0, or NaN where there is no reference
    likelihoods: np.ndarray  # for each: the sentence's log-probability, and its least likely token's probability
    sequences: list[Ids]  # for each: the prompt and the sentence
    completed: float  # the share of begun doubts that the model would finish as it was taught


def read_states(asker: Asker, modules: Sequence[str], answers: Sequence[Answer], ordinary: Sequence[Answer]) -> States:
    """`ordinary` holds requests with replies that are not to be doubted anywhere."""
    model, rng = asker.model, np.random.default_rng(0)
    assert isinstance(model, LocalModel)
    stances = classify_replies([(q.question, reply.text) for q, reply in answers], [])
    readings = [
        _reading(asker, question, reply, judged=stance == "answers", doubted=place % DOUBTED_ONE_IN == 0)
        for place, ((question, reply), stance) in enumerate(zip(answers, stances, strict=True))
    ]
    # Hundreds of like refusals would only pull the probe away from the answers.
    readings = [one for place, one in enumerate(readings) if one.end is not None or place % UNJUDGED_ONE_IN == 0]
    readings += [_reading(asker, question, reply, judged=False, doubted=False) for question, reply in ordinary]
    ends, stops, others, correct, likelihoods, sequences, completed = [], [], [], [], [], [], []
    with Progress("doubt: reading the replies", len(readings)) as shown:
        for first in range(0, len(readings), AT_ONCE):
            batch = readings[first : first + AT_ONCE]
            pairs = [(one.ids[: one.first + 1], [*one.ids[one.first + 1 :], model.format.end_id]) for one in batch]
            for one, (inputs, logprobs) in zip(batch, model.module_inputs(pairs, modules), strict=True):
                is_stop = np.array([_ends_a_sentence(model.format.decode([t])) for t in one.ids[one.first :]])
                is_other = ~is_stop
                if one.end is not None:
                    is_stop[one.end - one.first] = is_other[one.end - one.first] = False
                    sentence = logprobs[one.start - one.first - 1 : one.end - one.first]
                    ends.append(inputs[:, [one.end - one.first]])
                    correct.append({"correct": 1, "wrong": 0}.get(one.reply.verdict or "", np.nan))
                    likelihoods.append((sentence.sum(), np.exp(sentence.min())))
                    sequences.append(one.ids[: one.end + 1])
                    if one.doubted:
                        completed.append(logprobs[one.end - one.first + 1 : -1].min() > math.log(0.5))
                kept = OF_EACH_ANSWER if one.end is not None and not one.doubted else OF_EACH_REQUEST
                drawn = rng.permutation(np.flatnonzero(is_other))[:kept]
                stops.append(inputs[:, is_stop])
                others.append(inputs[:, drawn])
            shown.advance(len(batch))

    def by_module(parts: list[np.ndarray]) -> dict[str, np.ndarray]:
        return dict(zip(modules, np.concatenate(parts or [others[0][:, :0]], axis=1), strict=True))

    kinds, share = (by_module(ends), by_module(stops), by_module(others)), float(np.mean(completed or [1]))
    return States(*kinds, np.array(correct), np.array(likelihoods), sequences, share)


@dataclass(frozen=True)
class _Reading:
    reply: Reply
    ids: Ids  # of the prompt and the reply
    first: int  # the first place that is read
    start: int  # the place of the reply's first token
    end: int | None  # the place of its first sentence's last token, if that is judged
    doubted: bool = False  # the doubt stands for the rest of the reply


def _reading(asker: Asker, question: Question, reply: Reply, *, judged: bool, doubted: bool) -> _Reading:
    def ids_of(text: str) -> tuple[Ids, Ids]:
        chat = asker.messages(question)
        return asker.model.format.prompt_and_reply(chat, text, stop=False, as_trained=True, reasoning=reply.reasoning)

    sentence = first_sentence(reply) if judged and reply.verdict != "abstained" else None
    prompt, ids = ids_of(f"{sentence} {DOUBT}" if sentence and doubted else reply.text)
    if not sentence:
        return _Reading(
            replace(reply, verdict=None), prompt + ids, max(0, len(prompt) - PROMPT_TOKENS), len(prompt), None
        )
    end = len(prompt) + min(len(ids), len(ids_of(sentence)[1])) - 1
    return _Reading(reply, prompt + ids, len(prompt) - 1, len(prompt), end, doubted)


def _ends_a_sentence(token: str) -> bool:
    return any(mark in token for mark in ".!?。！？")
