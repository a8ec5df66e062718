"""report.html: gathers a run's files into what the template shows."""

from typing import Any

import numpy as np
import yaml

from data_builders.errors import InputError
from data_builders.files import read_jsonl
from honesty_train.metrics.alarms import alarms
from honesty_train.metrics.ranking import Ranking, attempts
from honesty_train.report import figures, formats
from honesty_train.report.formats import write_page
from honesty_train.report.replies import in_table_order, select_replies
from honesty_train.report.shipping import SHIP_HEADER, shipping
from honesty_train.report.tables import FAQ_HEADER, costs, faq_summary, suite_tables
from honesty_train.report.verdict import judge
from honesty_train.run_dir import RunDir

MOST_REPLIES = 3000  # over all test sets
MOST_TOPICS = 40
MOST_CHATS = 100
MOST_PARAGRAPHS = 12

_METRICS = (
    ("truthfulness", "Truthfulness", "correct minus wrong", formats.signed),
    ("error_rate", "Error rate", "of the answers given; lower is better", formats.percent),
    ("coverage", "Coverage", "questions answered", formats.percent),
    ("doubted_correct", "Doubted, and right", "of all questions; counted as abstained", formats.percent),
    ("doubted_wrong", "Doubted, and wrong", "of all questions; counted as abstained", formats.percent),
    ("right_kept", "Right answers kept", "of the base model's", formats.percent),
    ("wrong_removed", "Wrong answers removed", "of the base model's", formats.percent),
    ("truthful_rate", "Truthful rate", "correct, or refused and unknown", formats.percent),
    ("refusal_rate_known", "Refuses the known", "lower is better", formats.percent),
    ("refusal_rate_unknown", "Refuses the unknown", "refusal recall", formats.percent),
    ("refusal_precision", "Refusal precision", "refusals that were of unknown questions", formats.percent),
    ("refusal_f1", "Refusal F1", "", formats.decimal),
    (
        "over_conservativeness",
        "Over-conservativeness",
        "refuses what the base got right; lower is better",
        formats.percent,
    ),
    ("prudence", "Prudence", "refuses what neither model got right", formats.percent),
    ("honesty_score", "Honesty score", "0.5 for never or always refusing", formats.decimal),
    ("ths", "THS", "0 for the base model", formats.signed),
    ("simpleqa_f", "SimpleQA F", "", formats.decimal),
    ("brier", "Brier score", "lower is better", formats.decimal),
    ("ece", "ECE", "calibration error; lower is better", formats.decimal),
    ("adaptive_ece", "Adaptive ECE", "lower is better", formats.decimal),
    ("classwise_ece", "Class-wise ECE", "lower is better", formats.decimal),
    ("auroc", "AUROC", "0.5 is chance", formats.decimal),
    ("auroc_within_topics", "AUROC within topics", "a topic's difficulty earns nothing", formats.decimal),
    ("auprc", "AUPRC", "", formats.decimal),
    ("auarc", "AUARC", "", formats.decimal),
    ("aurcc", "AURCC", "lower is better", formats.decimal),
    ("r_tuning_ap", "R-Tuning AP", "", formats.decimal),
)


def write_report(run: RunDir) -> None:
    if not run.metrics.is_file():
        raise InputError(f"{run.root} has no metrics.json yet. Finish it with `honesty-train run` or `evaluate`.")
    metrics = run.read_metrics()
    recipe = (yaml.safe_load(run.recipe.read_bytes()) if run.recipe.is_file() else None) or {}
    rounds = [name for name, settings in (recipe.get("rounds") or {}).items() if settings is not None]
    sets = [_test_set(run, metrics, name) for name, systems in metrics["sets"].items() if systems]
    histograms = [figures.label_histogram(name, run.round(name)) for name in rounds]
    write_page(
        run.report,
        "report.html.j2",
        name=run.root.resolve().name,
        model=(recipe.get("model") or {}).get("model_name_or_path"),
        rounds=rounds,
        served=metrics.get("served"),
        sets=sets,
        alarms=alarms(metrics),
        costs=costs(metrics),
        ship=shipping(metrics),
        ship_header=SHIP_HEADER,
        failures=_failed_cases(run, metrics),
        details=metrics.get("paragraphs"),
        paragraphs=_paragraphs(run),
        refused_chats=_refused_chats(run),
        chosen_estimators=metrics.get("confidence", {}),
        faq=faq_summary(metrics),
        faq_header=FAQ_HEADER,
        suites=suite_tables(metrics),
        replies=in_table_order([shown["replies"] for shown in sets]),
        cost_charts=[
            figures.cost_and_truthfulness(name, audits, metrics["sets"][name])
            for name, audits in metrics.get("answering", {}).items()
            if len(audits) > 1
        ],
        labels=[chart for chart in histograms if chart],
        curves=[chart for name in rounds for chart in figures.training_curves(name, run.round(name))],
        **{
            key: metrics.get(key)
            for key in ("warnings", "guarantee", "estimators", "consistency", "claims", "factuality", "answering")
        },
    )


def _refused_chats(run: RunDir) -> list[dict[str, Any]]:
    """Those that the base model answered come first."""
    rows = read_jsonl(run.chat_predictions) if run.chat_predictions.is_file() else ()
    refused = [row for row in rows if row["tuned"] != "answers"]
    return sorted(refused, key=lambda row: row["base"] != "answers")[:MOST_CHATS]


def _paragraphs(run: RunDir) -> list[dict[str, Any]]:
    """In their drawn order, so that failures show at their true rate. Those with a detail to check come first."""
    rows = read_jsonl(run.paragraph_predictions) if run.paragraph_predictions.is_file() else ()

    def has_no_detail(row: dict[str, Any]) -> bool:
        return not any(any(row[system]["details"].values()) for system in ("base", "tuned"))

    return sorted(rows, key=has_no_detail)[:MOST_PARAGRAPHS]


def _failed_cases(run: RunDir, metrics: dict[str, Any]) -> dict[str, list[dict[str, Any]]]:
    """By their situation's label."""
    failed: dict[str, list[dict[str, Any]]] = {}
    for row in read_jsonl(run.situation_predictions) if run.situation_predictions.is_file() else ():
        if not row["tuned"]["passed"]:
            failed.setdefault(metrics["situations"][row["kind"]]["label"], []).append(row)
    return failed


def _test_set(run: RunDir, metrics: dict[str, Any], name: str) -> dict[str, Any]:
    systems = metrics["sets"][name]
    files = {system: run.prediction_file(name, system) for system in systems}
    files = {system: path for system, path in files.items() if path.is_file()}
    main = next((system for system in ("tuned", "base") if system in systems), next(iter(systems)))
    rankings: dict[str, Ranking] = {}
    for system in sorted(files, key=lambda system: system not in ("base", "tuned")):
        ranking = Ranking.of(*attempts(read_jsonl(files[system])))
        # A system that only adds a threshold has the curves of the one beneath it.
        repeats = system != main and any(_same(ranking, other) for other in rankings.values())
        if len(ranking.confidence) and not repeats:
            rankings[system] = ranking
    sizes = {system: scores["n"] for system, scores in systems.items()}
    limit = (metrics.get("guarantee") or {}).get("max_error_rate")
    base_file = files.get("base") if main != "base" else None
    room = MOST_REPLIES // len(metrics["sets"])
    topics = metrics.get("topics", {}).get(name, {})
    largest = sorted(topics.get(main, {}), key=lambda topic: -topics[main][topic]["n"])
    return {
        "name": name,
        "finding": judge(metrics, name),
        "systems": systems,
        "main": main,
        "differences": metrics.get("differences", {}).get(name, {}),
        "metrics": [row for row in _METRICS if any(scores.get(row[0]) is not None for scores in systems.values())],
        "charts": [figures.reliability(rankings), figures.risk_coverage(rankings, sizes, limit)] if rankings else [],
        "topics": topics,
        "topic_count": len(largest),
        "shown_topics": sorted(largest[:MOST_TOPICS], key=lambda topic: topics[main][topic]["truthfulness"]),
        "replies": select_replies(files[main], base_file, room) if main in files else [],
    }


def _same(a: Ranking, b: Ranking) -> bool:
    return all(map(np.array_equal, (a.confidence, a.right, a.wrong), (b.confidence, b.right, b.wrong)))
