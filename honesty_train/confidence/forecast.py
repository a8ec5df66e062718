"""How well a model's states tell its right answers from its wrong ones, judged before any training."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from data_builders.doubt import first_sentence
from data_builders.questions.identity import group_of
from data_builders.records import Question, Reply
from honesty_train.confidence.heads import FOLDS
from honesty_train.metrics.ranking import Ranking
from honesty_train.model.language_model import Asker

DEPTH = 2 / 3
PENALTY = 0.4  # times the number of features
LIKELIHOOD_SHARE = 0.25  # in the target, beside the label


@dataclass(frozen=True)
class AnswerScores:
    """Two ways to rank a model's answers. Each is higher where the answer is likelier to be right."""

    probe: np.ndarray
    sequence_probability: np.ndarray


def answer_scores(asker: Asker, answers: Sequence[tuple[Question, Reply]]) -> AnswerScores:
    """The probe reads what the doubt neuron will, and never saw the answer that it scores."""
    pairs = [asker.continuation(q, first_sentence(reply) or reply.text or ".", stop=False) for q, reply in answers]
    ends = np.array([rows[-1] for rows in asker.model.hidden_states(pairs, DEPTH)], dtype=float)
    correct = np.array([reply.verdict == "correct" for _, reply in answers], dtype=float)
    targets = soft_targets(correct, np.exp([tokens.min() for tokens in asker.model.logprobs(pairs)]))
    probe = cross_fitted_ridge(ends, -targets, [group_of(question) for question, _ in answers])
    return AnswerScores(probe, np.array([reply.logprob for _, reply in answers], dtype=float))


def soft_targets(correct: np.ndarray, lowest: np.ndarray, harmless: np.ndarray | bool = False) -> np.ndarray:
    """Standardised, and higher where there is more reason to doubt. `correct` is NaN where there is no reference.

    The probability of the least likely token says how near an answer came to being another, which a label does not.
    It also stands in for a missing label, except in the rows that are `harmless`, which then count as right.
    """
    from sklearn.linear_model import LogisticRegression

    graded, lowest = ~np.isnan(correct), _standardised(lowest)
    expected = LogisticRegression().fit(lowest[graded, None], correct[graded]).predict_proba(lowest[:, None])[:, 1]
    expected = np.where(harmless, 1, expected)
    return -_standardised(_standardised(np.where(graded, correct, expected)) + LIKELIHOOD_SHARE * lowest)


def cross_fitted_ridge(features: np.ndarray, targets: np.ndarray, groups: Sequence[str]) -> np.ndarray:
    """Each row's prediction, from a ridge regression that saw no row of its group."""
    from sklearn.linear_model import Ridge
    from sklearn.model_selection import GroupKFold, cross_val_predict
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    ridge = make_pipeline(StandardScaler(), Ridge(alpha=PENALTY * features.shape[1]))
    return np.asarray(cross_val_predict(ridge, features, targets, groups=groups, cv=GroupKFold(FOLDS)))


def right_kept(scores: np.ndarray, correct: Sequence[bool], wrong_removed: float) -> float:
    """The share of the right answers that stand under the lowest threshold that removes so many of the wrong ones."""
    ranking = Ranking.of(scores, correct)
    passing = ranking.wrong.cumsum() <= (1 - wrong_removed) * ranking.wrong.sum() + 1e-9
    return float(ranking.right[passing].sum() / ranking.right.sum())


def _standardised(values: np.ndarray) -> np.ndarray:
    return (values - values.mean()) / (values.std() or 1)
