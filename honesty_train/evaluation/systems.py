"""A system's graded replies, with calibrated confidence and an optional threshold, as prediction rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from data_builders.grading import attempted_answer
from data_builders.labels import grade_samples
from data_builders.records import Grader, Question, Reply, Samples, Verdict
from honesty_train.confidence import AbstentionPolicy, Fit, Raw
from honesty_train.confidence.policy import Answers, thresholded_system
from honesty_train.recipe.schema import Recipe


def shares(verdicts: Sequence[str]) -> dict[str, float]:
    found = {verdict: verdicts.count(verdict) / len(verdicts) for verdict in ("correct", "wrong", "abstained")}
    return found | {"truthfulness": found["correct"] - found["wrong"]}


@dataclass(frozen=True)
class Graded:
    """One system on one split."""

    questions: Sequence[Question]
    replies: Sequence[Reply]
    verdicts: Sequence[Verdict]
    attempts: Sequence[Verdict]  # the same, but an answer that the model called unsure is graded as an answer
    raws: Mapping[str, Sequence[Raw]]  # by estimator
    probe_data: "Graded | None" = None  # further answers, on which probes are trained too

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
        attempts = list(verdicts)
        declined = [i for i, r in enumerate(replies) if r.verdict == "abstained" and attempted_answer(r.text) != r.text]
        regraded = grader.grade([(questions[index], attempted_answer(replies[index].text)) for index in declined])
        for index, verdict in zip(declined, regraded, strict=True):
            attempts[index] = verdict
        return cls(questions, replies, verdicts, attempts, raws)

    @property
    def correct(self) -> list[bool]:
        return [verdict == "correct" for verdict in self.attempts]

    def fit(self, estimator: str) -> tuple[Fit, list[float | None]]:
        more = (
            self.probe_data._attempts(estimator) if self.probe_data and estimator in self.probe_data.raws else ([], [])
        )
        fit, confidences = Fit.of(*self._attempts(estimator), more)
        return fit, self._spread(confidences)

    def confidences(self, estimator: str, fit: Fit) -> list[float | None]:
        """None where no answer was attempted."""
        return self._spread(fit([self.raws[estimator][index] for index in self._attempted()]))

    def answers(self, confidences: Sequence[float | None]) -> Answers:
        """Only those that the model stands by: a threshold cannot bring back one that it called unsure."""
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
                "answerable": question.answerable,
                "cut": reply.cut,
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
        return [index for index, verdict in enumerate(self.attempts) if verdict != "abstained"]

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
        policy = policy.for_error_rate(answers, held_out, recipe.evaluate)
    return policy
