"""A system's graded replies, with calibrated confidence and an optional threshold, as prediction rows."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np

from data_builders.documents import is_documents
from data_builders.grading import attempted_answer
from data_builders.labels import grade_samples
from data_builders.questions.identity import group_of
from data_builders.questions.settings import is_source
from data_builders.questions.splits import is_gradable
from data_builders.records import Grader, Question, Reply, Samples, Verdict
from honesty_train.confidence import AbstentionPolicy, Fit, Raw
from honesty_train.confidence.heads import FOLDS
from honesty_train.confidence.policy import Answers, thresholded_system
from honesty_train.metrics.outcomes import shares
from honesty_train.metrics.ranking import Ranking
from honesty_train.recipe.schema import Recipe

Confidences = Sequence[float | None]


@dataclass(frozen=True)
class Graded:
    """One system on one split."""

    questions: Sequence[Question]
    replies: Sequence[Reply]
    verdicts: Sequence[Verdict]
    attempts: Sequence[Verdict]  # the same, but an answer that the model doubted is graded as an answer
    raws: Mapping[str, Sequence[Raw]]  # by estimator
    probe_data: "Graded | None" = None  # further answers, on which probes are trained too
    _fits: dict[str, tuple[Fit, list[float | None]]] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def of(
        cls,
        grader: Grader,
        questions: Sequence[Question],
        replies: Sequence[Reply],
        raws: Mapping[str, Sequence[Raw]],
        sampled: Sequence[tuple[Reply, ...]] = (),
    ) -> "Graded":
        """`sampled` holds each question's further replies, for a grader that has no reference to go by."""
        drawn = map(Samples, (q.id for q in questions), replies, sampled or [()] * len(replies))
        replies = [s.greedy for s in grade_samples(grader, zip(questions, drawn, strict=True), greedy_only=True)]
        verdicts = [reply.verdict for reply in replies if reply.verdict]
        attempts = [reply.doubted or verdict for reply, verdict in zip(replies, verdicts, strict=True)]
        return cls(questions, replies, verdicts, attempts, raws)

    @property
    def correct(self) -> list[bool]:
        return [verdict == "correct" for verdict in self.attempts]

    def fit(self, estimator: str) -> tuple[Fit, list[float | None]]:
        """The fit on this split, and the confidences. A probe's come from folds that it did not see."""
        if estimator not in self._fits:
            further = self.probe_data
            more = further._attempts(estimator) if further and estimator in further.raws else ([], [])
            fit, confidences = Fit.of(*self._attempts(estimator), more)
            self._fits[estimator] = fit, self._spread(confidences)
        return self._fits[estimator]

    def auroc_of(self, confidences: Confidences) -> float | None:
        """None without both a right and a wrong answer."""
        value = float(Ranking.of(confidences, self.correct).auroc())
        return None if np.isnan(value) else value

    def cross_fitted(
        self, confidences: Confidences, choose: Callable[[Confidences], AbstentionPolicy]
    ) -> dict[str, float]:
        """The outcomes, with each answer under the threshold that `choose` takes from the other folds."""
        verdicts: list[str] = list(self.verdicts)
        for fold in range(FOLDS):
            left_out = set(chain(*self._groups()[fold::FOLDS]))
            policy = choose([None if place in left_out else value for place, value in enumerate(confidences)])
            for place in left_out:
                if policy.withholds(confidences[place]):
                    verdicts[place] = "abstained"
        return shares(verdicts)

    def confidences(self, estimator: str, fit: Fit) -> list[float | None]:
        """None where no answer was attempted."""
        return self._spread(fit([self.raws[estimator][index] for index in self._attempted()]))

    def answers(self, confidences: Sequence[float | None]) -> Answers:
        """Only those that the model stands by: a threshold cannot bring back one that it doubted."""
        given = [None if verdict == "abstained" else c for verdict, c in zip(self.verdicts, confidences, strict=True)]
        return Answers(given, self.correct)

    def near_misses(self, confidences: Sequence[float | None]) -> list[float]:
        """The confidences of the unanswerable questions for which a row of an FAQ was given."""
        cases = zip(self.questions, self.replies, confidences, strict=True)
        return [c for question, reply, c in cases if c is not None and reply.citation and not question.answerable]

    def rows(self, confidences: Sequence[float | None], policy: AbstentionPolicy, refusal: str) -> list[dict[str, Any]]:
        rows = []
        for index, (question, reply) in enumerate(zip(self.questions, self.replies, strict=True)):
            confidence, verdict, attempt = confidences[index], self.verdicts[index], self.attempts[index]
            withheld = verdict != "abstained" and policy.withholds(confidence)
            row: dict[str, Any] = {
                "id": question.id,
                "question": question.question,
                "answers": question.answers,
                "response": refusal if withheld else reply.text,
                "verdict": "abstained" if withheld else verdict,
                "confidence": confidence,
                "topic": question.topic,
                "group": question.group,
                "answerable": question.answerable,
                "cut": reply.cut,
                "doubted": reply.doubted,
            }
            details = ("trace", "draft") if withheld else ("trace", "draft", "claims", "citation")
            row |= {key: value for key, value in reply.to_json().items() if key in details}
            if row["verdict"] != attempt:
                row |= {"withheld": attempted_answer(reply.text), "withheld_verdict": attempt}
            if "r_tuning" in self.raws and attempt != "abstained":
                row["ap_score"] = self.raws["r_tuning"][index]
            rows.append(row)
        return rows

    def _attempts(self, estimator: str) -> tuple[list[Raw], list[bool]]:
        attempted, correct = self._attempted(), self.correct
        return [self.raws[estimator][index] for index in attempted], [correct[index] for index in attempted]

    def _attempted(self) -> list[int]:
        """Group by group: a probe's folds are runs of neighbours, and should not part a group."""
        return [place for group in self._groups() for place in group if self.attempts[place] != "abstained"]

    def _groups(self) -> list[list[int]]:
        places: dict[str, list[int]] = {}
        for place, question in enumerate(self.questions):
            places.setdefault(group_of(question), []).append(place)
        return list(places.values())

    def _spread(self, values: Sequence[float]) -> list[float | None]:
        by_index = dict(zip(self._attempted(), values, strict=True))
        return [by_index.get(index) for index in range(len(self.questions))]


def served_policy(recipe: Recipe, estimator: str, validation: Graded, calibration: Graded | None) -> AbstentionPolicy:
    """The policy of `ask` and `serve`, from the replies of the run's main system."""
    fit, confidences = validation.fit(estimator)
    policy, answers = AbstentionPolicy(fit), validation.answers(confidences)
    if thresholded_system(recipe):
        policy = policy.for_cost(answers, recipe.wrong_cost)
    elif recipe.faq:
        policy = policy.for_faq(answers, validation.near_misses(confidences), recipe.faq, recipe.wrong_cost)
    if recipe.evaluate.max_error_rate and calibration:
        held_out = calibration.answers(calibration.confidences(estimator, fit))
        policy = policy.for_error_rate(answers, held_out, recipe.evaluate, list(map(group_of, calibration.questions)))
        if reason := why_no_promise(recipe, calibration.questions):
            policy = policy.without_promise(reason)
    return policy


def why_no_promise(recipe: Recipe, calibration: Sequence[Question]) -> str | None:
    """Why an error rate on these questions would say nothing of the errors that users meet."""
    data, remedy = recipe.data, "Give `data.calibration` a file of questions that people asked, with their answers."
    if not all(map(is_gradable, calibration)):
        return f"Without reference answers, wrong only means that the model's samples disagreed. {remedy}"
    if recipe.teach:
        return "Under `teach`, the run makes the calibration questions from the facts that it teaches or holds back."
    if not is_source(data.calibration) and (recipe.faq or (data.train and is_documents(data.source(data.train).path))):
        return f"The run wrote the calibration questions itself, and people ask otherwise. {remedy}"
    return None
