"""Fit the weights of the grader `entailment`: python -m scripts.fit_equivalence JUDGED.jsonl... [--cache FILE]

Only the development half of each file is read. The figures printed are cross-validated by question.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold, cross_val_predict

from benchmarks.grading import judged_rows
from data_builders.files import read_json, write_json
from data_builders.grading.graders import ScreeningGrader
from data_builders.records import Question
from honesty_train.judges.entailment import EntailmentModel
from honesty_train.judges.equivalence import WEIGHTS_FILE, Doubt, by_rules, model_signals


class CachedEntailer:
    def __init__(self, path):
        self.path = path
        self.scores = read_json(path) if path and path.exists() else {}

    def entailment(self, pairs):
        new = [pair for pair in pairs if json.dumps(pair) not in self.scores]
        self.scores.update(zip(map(json.dumps, new), MODEL.entailment(new), strict=True))
        if self.path and new:
            write_json(self.path, self.scores)
        return [self.scores[json.dumps(pair)] for pair in pairs]


MODEL = EntailmentModel()


def outcome_of(row):
    """What the rules make of a reply; False for a refusal."""
    outcomes = []

    def record(attempts):
        outcomes.append(by_rules(*attempts[0]))
        return ["wrong"]

    ScreeningGrader(record).grade([(Question("q", row["question"], tuple(row["answers"])), row["response"])])
    return outcomes[0] if outcomes else False


def fit(signals, rows):
    """The weights, and each row's probability from a fit that did not see its question."""
    features = np.array([list(each.values()) for each in signals])
    labels, questions = [row["judged_correct"] for row in rows], [row["question"] for row in rows]
    classifier = LogisticRegression(max_iter=1000)
    chances = cross_val_predict(classifier, features, labels, groups=questions, cv=GroupKFold(), method="predict_proba")
    classifier.fit(features, labels)
    weights = dict(zip(signals[0], classifier.coef_[0].round(3).tolist(), strict=True))
    return {"intercept": round(float(classifier.intercept_[0]), 3), **weights}, chances[:, 1]


def report(title, rows, accepted):
    judged, files = np.array([row["judged_correct"] for row in rows]), np.array([row["file"] for row in rows])
    figures = []
    for file in dict.fromkeys(files):
        agreement, lenience = (accepted == judged)[files == file].mean(), accepted[(files == file) & ~judged].mean()
        figures.append(f"{file} {agreement:.1%} / {lenience:.1%}")
    print(f"{title}: {', '.join(figures)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--cache", type=Path, help="keeps the entailment model's outputs between runs")
    parser.add_argument("--between", type=float, nargs=2, default=(0.3, 0.85), help="chances that go to the model")
    parser.add_argument("--accept_above", type=float, default=0.6)
    arguments = parser.parse_args()
    low, high = arguments.between

    rows = [row | {"file": path.stem} for path in arguments.files for row in judged_rows(path, "development")]
    outcomes = [outcome_of(row) for row in rows]
    accepted = np.array([outcome is True for outcome in outcomes])
    report("Agreement / wrong answers accepted, by the rules", rows, accepted)

    doubts = np.flatnonzero([isinstance(outcome, Doubt) for outcome in outcomes])
    words, chances = fit([outcomes[place].signals for place in doubts], [rows[place] for place in doubts])
    accepted[doubts] = chances > arguments.accept_above
    report("With word overlap", rows, accepted)

    accepted[doubts] = chances > high
    asked = doubts[(low <= chances) & (chances <= high)]
    heard = model_signals(CachedEntailer(arguments.cache), [outcomes[place] for place in asked], words)
    model, chances = fit(heard, [rows[place] for place in asked])
    for threshold in sorted({0.4, 0.5, 0.6, 0.7, arguments.accept_above}):
        accepted[asked] = chances > threshold
        report(f"With the model on {len(asked) / len(rows):.1%} of replies, above {threshold}", rows, accepted)

    fitted = {"words": words, "ask_model_between": [low, high], "model": model, "accept_above": arguments.accept_above}
    WEIGHTS_FILE.write_text(json.dumps(fitted, indent=2) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
