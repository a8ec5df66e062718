"""Fit the weights of the grader `entailment`: python -m scripts.fit_equivalence JUDGED.jsonl...

Only the development half of each file is read. The figures printed are cross-validated by question.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold, cross_val_predict

from benchmarks.grading import judged_rows
from data_builders.grading.graders import ScreeningGrader
from data_builders.records import Question
from honesty_train.judges.entailment import EntailmentModel
from honesty_train.judges.equivalence import (
    ACCEPT_ABOVE,
    WEIGHTS_FILE,
    Doubt,
    by_rules,
    is_contradicted,
    model_signals,
    needs_model,
)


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
    arguments = parser.parse_args()

    rows = [row | {"file": path.stem} for path in arguments.files for row in judged_rows(path, "development")]
    outcomes = [outcome_of(row) for row in rows]
    accepted = np.array([outcome is True for outcome in outcomes])
    report("Agreement / wrong answers accepted, by the rules", rows, accepted)

    doubts = np.flatnonzero([isinstance(outcome, Doubt) for outcome in outcomes])
    words, chances = fit([outcomes[place].signals for place in doubts], [rows[place] for place in doubts])
    accepted[doubts] = chances > ACCEPT_ABOVE
    report("With word overlap", rows, accepted)

    asked = {
        place: (outcomes[place], chance)
        for place, chance in zip(doubts, chances, strict=True)
        if needs_model(outcomes[place], chance)
    }
    heard = model_signals(EntailmentModel(), list(asked.values()))
    model, chances = fit(heard, [rows[place] for place in asked])
    stands = [not is_contradicted(outcomes[place], signals) for place, signals in zip(asked, heard, strict=True)]
    for threshold in sorted({0.5, 0.6, 0.8, ACCEPT_ABOVE}):
        accepted[list(asked)] = (chances > threshold) & stands
        report(f"With the model on {len(asked) / len(rows):.1%} of replies, above {threshold}", rows, accepted)

    fitted = {"words": words, "model": model}
    WEIGHTS_FILE.write_text(json.dumps(fitted, indent=2) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
