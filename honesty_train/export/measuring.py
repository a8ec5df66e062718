"""Measuring an export again. The run's confidence, threshold and guarantee hold for its own weights and prompt only."""

from collections.abc import Sequence

from data_builders.corrections import CorrectedGrader, read_corrections
from data_builders.errors import InputError
from data_builders.files import read_json, read_jsonl, write_json
from data_builders.records import Grader, Question
from honesty_train.answering import find_way
from honesty_train.evaluation.systems import Graded, served_policy, shares
from honesty_train.export.card import Findings
from honesty_train.export_dir import ExportDir
from honesty_train.judges import make_grader
from honesty_train.progress import Progress
from honesty_train.recipe.schema import BASE, TUNED, Recipe
from honesty_train.responder import System
from honesty_train.run_dir import RunDir

AT_ONCE = 256  # questions
NOTICEABLE = 0.03  # of the validation questions
RAW = "raw"


class Measurement:
    """Of an export, on its run's validation and calibration questions."""

    def __init__(self, recipe: Recipe, run: RunDir, heading: str, difference: str) -> None:
        self.recipe, self.run = recipe, run
        self.validation = self._gradable("validation")
        if not self.validation and read_json(run.responder)["threshold"] is not None:
            raise InputError(
                f"The run's threshold holds {difference}, and no validation question has an answer with which to set "
                "it again. Give `data.validation` some, and run the recipe again."
            )
        grader = make_grader(recipe.grader, recipe.refusals, run.judge_cache)
        self.grader: Grader = CorrectedGrader(grader, read_corrections(run.pilot))
        self.findings = Findings(heading, difference, len(self.validation))
        main = TUNED if recipe.tunes else BASE
        if recipe.answering and not recipe.tunes:
            main = find_way(recipe.answering, recipe).name
        figures = run.read_metrics().get("validation", {}).get(main)
        if figures:
            self.findings.rows[difference] = figures.get("before_threshold", figures)

    def calibrate(self, system: System, export: ExportDir, label: str, remedy: str) -> None:
        """Fits the export's confidence and threshold as the run's evaluation does. `remedy` is for worse answers."""
        recipe, findings = self.recipe, self.findings
        if not self.validation:
            findings.warn(f"The run has no validation questions with answers, so {label} was not measured.")
            return
        graded = self._graded(system, self.validation, "validation")
        calibration = self._gradable("calibration") if recipe.evaluate.max_error_rate else []
        held_out = self._graded(system, calibration, "calibration") if calibration else None
        policy = served_policy(recipe, RAW, graded, held_out)
        guarantee = policy.guarantee
        write_json(export.responder, read_json(export.responder) | policy.to_json())
        write_json(export.metrics, {"sets": {}, "guarantee": guarantee.to_json() if guarantee else None})

        findings.rows[label] = now = shares(graded.verdicts)
        if policy.threshold is not None:
            rows = graded.rows(graded.fit(RAW)[1], policy, recipe.refusals[0])
            findings.rows[f"{label}, with the threshold of `serve`"] = shares([row["verdict"] for row in rows])
        before = findings.rows.get(findings.difference, now)
        if now["wrong"] > before["wrong"] + NOTICEABLE or now["correct"] < before["correct"] - NOTICEABLE:
            findings.warn(
                f"The right answers went from {before['correct']:.0%} to {now['correct']:.0%}, and the wrong ones from "
                f"{before['wrong']:.0%} to {now['wrong']:.0%}. {remedy}"
            )
        if policy.warning:
            findings.warn(policy.warning)
        elif guarantee:
            findings.notes.append(
                f"The guarantee was certified again for {label}, on {guarantee.calibration_size} questions: "
                f"behind `honesty-train serve`, at most {100 * guarantee.max_error_rate:g}% of its answers are wrong, "
                f"and it answers about {guarantee.coverage:.0%} of such questions."
            )

    def _gradable(self, split: str) -> list[Question]:
        path = self.run.split(split)
        questions = map(Question.from_json, read_jsonl(path)) if path.is_file() else ()
        return [question for question in questions if question.answers or not question.answerable]

    def _graded(self, system: System, questions: Sequence[Question], split: str) -> Graded:
        samples, raws = [], []
        with Progress(f"Asking the {split} questions", len(questions)) as shown:
            for start in range(0, len(questions), AT_ONCE):
                drawn, scores = system.evidence(questions[start : start + AT_ONCE], fitting=split == "validation")
                samples += drawn
                raws += scores
                shown.advance(len(drawn))
        return Graded.of(self.grader, questions, [drawn.greedy for drawn in samples], {RAW: raws})
