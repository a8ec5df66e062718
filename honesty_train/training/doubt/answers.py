"""The graded answers that the probe is fitted on: a mix of right and wrong ones, whatever the model's size."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from sklearn.feature_extraction import DictVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from data_builders.doubt import first_sentence
from data_builders.labels import grade_samples
from data_builders.questions.splits import is_gradable, is_mixed_in
from data_builders.records import Grader, Question, Samples, stable_hash
from honesty_train.model.language_model import Asker
from honesty_train.recipe.schema import SampleSettings
from honesty_train.training.doubt.states import Reader, Reading

log = logging.getLogger(__name__)

SURVEYED_SHARE = 0.2  # of the questions, drawn evenly to see where the model's knowledge ends
LEAST_WEIGHT = 0.02  # so that no topic is left out
FEW_WRONG = 0.25  # of the graded answers
MOST_EASE = 3.0
WRITTEN_TOKENS = 64
HARDER = "Write one very hard quiz question on {}, with a short answer that few experts know. Give only the question."


def graded_answers(reader: Reader, grader: Grader, pool: Sequence[Question], count: int) -> list[Reading]:
    """Replies to `count` questions of the pool. A user's own come first, up to half, where others are mixed in.

    A reply has the verdict of its first sentence, or none where the question has no reference.
    """
    own = [question for question in pool if not is_mixed_in(question)]
    own = own[: count // 2] if len(own) < len(pool) else []
    taken = {question.id for question in own}
    rest = [question for question in pool if question.id not in taken]
    surveyed = round(SURVEYED_SHARE * count)
    answers = _graded(grader, reader.whole_replies(rest[:surveyed], "a survey"))
    picked = splitting_questions(answers, rest[surveyed:], count - len(answers) - len(own), reader.asker.seed)
    answers += _graded(grader, reader.first_sentences([*own, *picked], "answering"))
    verdicts = [one.reply.verdict for one in answers]
    right, wrong = verdicts.count("correct"), verdicts.count("wrong")
    log.info("The doubt is fitted on %d right answers and %d wrong ones.", right, wrong)
    if wrong < FEW_WRONG * (right + wrong):
        harder = harder_questions(reader.asker, pool, right - wrong)
        answers += reader.first_sentences(harder, "answering harder questions of the model's own")
    return answers


def ease(bundled: Sequence[Reading]) -> float:
    """The odds of a right answer to the bundled questions, where over even. `wrong_cost` counts that many times.

    A model that finds them easy will meet harder ones, and must not learn from them to trust itself.
    """
    verdicts = [one.reply.verdict for one in bundled]
    return float(np.clip(verdicts.count("correct") / max(1, verdicts.count("wrong")), 1, MOST_EASE))


def splitting_questions(seen: Sequence[Reading], rest: Sequence[Question], count: int, seed: int) -> list[Question]:
    """Draws most from the topics and difficulties of which the model gets about half right."""
    graded = [(one.question, one.reply.verdict) for one in seen if one.reply.verdict in ("correct", "wrong")]
    if count >= len(rest) or len({verdict for _, verdict in graded}) < 2:
        return list(rest[:count])

    def features(question: Question) -> dict[str, str]:
        return {"topic": str(question.topic), "difficulty": str(question.difficulty)}

    curve = make_pipeline(DictVectorizer(), LogisticRegression())
    curve.fit([features(question) for question, _ in graded], [verdict for _, verdict in graded])
    weights = curve.predict_proba(list(map(features, rest))).prod(1) + LEAST_WEIGHT
    places = np.random.default_rng(seed).choice(len(rest), count, replace=False, p=weights / weights.sum())
    return [rest[place] for place in sorted(places)]


def harder_questions(asker: Asker, pool: Sequence[Question], count: int) -> list[Question]:
    """The model writes them itself, so they have no reference answers."""
    topics = sorted({question.topic for question in pool if question.topic}) or ["any subject"]
    requests = [Question(f"harder-{number}", HARDER.format(topics[number % len(topics)])) for number in range(count)]
    writer = replace(asker, settings=SampleSettings(n=1, max_new_tokens=WRITTEN_TOKENS))
    written = (samples.replies[0].text for samples in writer.sample(requests))
    texts = dict.fromkeys(text for text in written if text.endswith("?"))
    return [Question(f"harder-{stable_hash(text):x}", text) for text in texts]


def _graded(grader: Grader, readings: Sequence[Reading]) -> list[Reading]:
    sentences = [
        (one.question, Samples(one.question.id, replace(one.reply, text=sentence, cut=False)))
        for one in readings
        if is_gradable(one.question) and (sentence := first_sentence(one.reply))
    ]
    verdicts = {samples.id: samples.greedy.verdict for samples in grade_samples(grader, sentences, greedy_only=True)}
    return [replace(one, reply=replace(one.reply, verdict=verdicts.get(one.question.id))) for one in readings]
