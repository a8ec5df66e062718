"""How well a model's states tell its right answers from its wrong ones, judged before any training."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from data_builders.questions.identity import group_of
from data_builders.records import Question, Reply
from honesty_train.confidence.heads import FOLDS
from honesty_train.metrics.ranking import Ranking
from honesty_train.model.language_model import Asker

DEPTH = 2 / 3
PENALTY = 3  # times the number of features


@dataclass(frozen=True)
class AnswerScores:
    """Two ways to rank a model's answers. Each is higher where the answer is likelier to be right."""

    probe: np.ndarray
    sequence_probability: np.ndarray


def answer_scores(asker: Asker, answers: Sequence[tuple[Question, Reply]]) -> AnswerScores:
    """The probe reads the state at the end of a reply and the mean over it, and never saw the answer that it scores."""
    pairs = [asker.continuation(question, reply.text or ".", stop=False) for question, reply in answers]
    states = [np.concatenate([rows[-1], rows[1:].mean(0)]) for rows in asker.model.hidden_states(pairs, DEPTH)]
    logprobs = asker.model.logprobs(pairs)
    whole = np.array([reply.logprob for _, reply in answers], dtype=float)
    correct = np.array([reply.verdict == "correct" for _, reply in answers], dtype=float)
    lowest = np.exp([tokens.min() for tokens in logprobs])
    # The model's own probabilities say how near each answer came to being another, which a label does not.
    targets = _standardised(correct) + (_standardised(whole) + _standardised(lowest)) / 2
    groups = [group_of(question) for question, _ in answers]
    return AnswerScores(cross_fitted_ridge(np.array(states, dtype=float), targets, groups), whole)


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
