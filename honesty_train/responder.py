"""A finished run's model, its calibrated confidence and its threshold: what `honesty-train ask` uses."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from data_builders.errors import InputError
from data_builders.files import read_json, read_jsonl
from data_builders.grading import attempted_answer, is_refusal
from data_builders.plugins import Needs, Spec
from data_builders.questions.identity import question_id
from data_builders.records import Passage, Question, Reply, Sampler, Samples, Step
from honesty_train import integrity, runtime
from honesty_train.answering import Answerer, Helpers, Way, find_way
from honesty_train.confidence import Evidence, Fit, estimator_needs, find_estimator
from honesty_train.judges import make_grader
from honesty_train.model.language_model import Asker
from honesty_train.model.store import ModelStore
from honesty_train.recipe.loading import load_run_recipe
from honesty_train.recipe.rounds import check_role, resolve_rounds
from honesty_train.recipe.schema import BASE, TUNED, SampleSettings
from honesty_train.run_dir import RunDir

log = logging.getLogger(__name__)

SAVED_KEYS = ("tuned", "fit", "threshold", "warning", "estimator", "sample", "examples", "reply_prefix")


@dataclass(frozen=True)
class Answer:
    text: str
    abstained: bool
    confidence: float | None  # that the attempted answer is right; None without an attempt, or without an estimate
    citation: Passage | None = None
    trace: tuple[Step, ...] = ()  # of the way of answering, if there is one


class Responder:
    """Answers as the run's evaluation did. `server` takes the keys of a recipe's `server` section.

    `answering` replaces the run's way of answering. The run's confidences and threshold then do not apply.
    """

    def __init__(
        self, run_dir: str | Path, *, server: Mapping[str, Any] | None = None, answering: Spec | None = None
    ) -> None:
        runtime.share_the_cores()
        run = RunDir.open(run_dir)
        if not run.responder.is_file():
            raise InputError(f"{run_dir} has not been evaluated yet. Finish it with `honesty-train run {run_dir}`.")
        recipe, saved = load_run_recipe(run, server), read_json(run.responder, keys=SAVED_KEYS)
        if saved["warning"]:
            log.warning(saved["warning"])
        self._refusals, self._threshold = recipe.refusals, saved["threshold"]
        self._estimator, self._fit = find_estimator(saved["estimator"]), Fit.from_json(saved["fit"])
        self._needs_logprobs = estimator_needs(saved["estimator"]).reply_logprob
        self._warned, self._calibrated = False, answering in (None, recipe.answering)
        if not self._calibrated:
            log.warning("The run did not measure this way of answering: it has no confidence, threshold or guarantee.")
        spec = answering or recipe.answering
        way = find_way(spec, recipe) if spec else None
        self._models = ModelStore(recipe, run)
        if way and answering:
            for name in filter(self._models.is_own, way.models):
                check_role(resolve_rounds(recipe), name, rating=way.needs.reward_model)
        policy = TUNED if saved["tuned"] else BASE
        _check_folders(self._models, [policy, *way.models] if way else [policy])
        self._helpers = _helpers_of(way, self._models)
        model = self._models.policy(policy)
        examples = [Question.from_json(row) for row in saved["examples"]]
        settings = SampleSettings(**saved["sample"])
        self._asker = Asker(model, settings, recipe.seed, examples, saved["reply_prefix"], trained=saved["tuned"])
        self._sampler: Sampler = Answerer(way, self._asker, self._helpers) if way else self._asker

    def ask(self, question: str) -> Answer:
        return self.ask_many([question])[0]

    def ask_many(self, questions: Sequence[str]) -> list[Answer]:
        if isinstance(questions, str):
            raise InputError("`ask_many` takes a list of questions. For one, use `ask`.")
        asked = [_question(text) for text in questions]
        if not asked:
            return []
        with self._models.pins.in_force():
            samples = self._sampler.sample(asked)
            confidences = self._confidences(asked, samples) if self._calibrated else [None] * len(asked)
        return [self._traced(drawn.greedy, confidence) for drawn, confidence in zip(samples, confidences, strict=True)]

    def close(self) -> None:
        self._helpers.close()
        self._models.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _confidences(self, asked: Sequence[Question], samples: Sequence[Samples]) -> list[float | None]:
        fitted = self._fit(self._estimator(Evidence(asked, samples, self._refusals, lambda: self._asker)))
        blind = [self._lacks_logprob(drawn.greedy) for drawn in samples]
        if any(blind) and not self._warned:
            self._warned = True
            lost = ", and the run's threshold and any error-rate guarantee do not apply" if self._threshold else ""
            log.warning("The server gives no log-probabilities, so answers have no confidence%s.", lost)
        return [None if unknown else confidence for unknown, confidence in zip(blind, fitted, strict=True)]

    def _lacks_logprob(self, reply: Reply) -> bool:
        """Only a server leaves an answer without it."""
        answers = bool(reply.text) and not is_refusal(reply.text, self._refusals)
        return self._needs_logprobs and answers and reply.logprob is None

    def _traced(self, reply: Reply, confidence: float | None) -> Answer:
        answer = self._answer(reply.text, confidence)
        return replace(answer, citation=None if answer.abstained else reply.citation, trace=reply.trace)

    def _answer(self, reply: str, confidence: float | None) -> Answer:
        attempt = attempted_answer(reply)
        if not attempt or is_refusal(attempt, self._refusals):
            return Answer(reply, abstained=True, confidence=None)
        if is_refusal(reply, self._refusals):  # an answer that the model itself calls unsure
            return Answer(reply, abstained=True, confidence=confidence)
        if self._threshold is not None and confidence is not None and confidence < self._threshold:
            return Answer(self._refusals[0], abstained=True, confidence=confidence)
        return Answer(reply, abstained=False, confidence=confidence)


def _check_folders(models: ModelStore, names: Sequence[str]) -> None:
    for folder in filter(None, map(models.folder, names)):
        if not folder.is_dir():
            raise InputError(f"{folder} is missing. Restore it, or make it with `honesty-train run {models.run.root}`.")
        integrity.check_files(models.run, [folder])


def _helpers_of(way: Way | None, models: ModelStore) -> Helpers:
    """Only those that the way needs: the rest of a recipe's may be out of reach where the model is used."""
    recipe, needs = models.recipe, way.needs if way else Needs()
    passages = []
    if needs.retrieval:
        integrity.check_files(models.run, [models.run.questions])
        passages = [Passage(**row) for row in read_jsonl(models.run.passages)]
    used = recipe if needs.verifier else recipe.model_copy(update={"verifier": None})
    helpers = Helpers(used, models, passages, lambda: make_grader(recipe.grader, recipe.refusals))
    if helpers.verifier and helpers.verifier.sees_answers:
        raise InputError("The run's verifier needs the true answers, and `ask` has none. Try --answering=direct.")
    return helpers


def _question(text: str) -> Question:
    if not isinstance(text, str) or not text.strip():
        raise InputError("A question must be text, and not empty.")
    if any("\ud800" <= character <= "\udfff" for character in text):  # what Python makes of undecodable bytes
        raise InputError("The question is not valid UTF-8.")
    return Question(question_id(text, None, (), ()), text.strip())  # the id seeds the draws, as in evaluation
