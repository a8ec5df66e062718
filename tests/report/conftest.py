import json
import random

import pytest
import yaml

from data_builders.files import write_json, write_jsonl
from honesty_train.confidence import certify
from honesty_train.metrics import summarise
from honesty_train.run_dir import RunDir


def simulated(n, threshold=0.0, skill=1.0, seed=0):
    """A system that is right as often as its confidence says, and abstains under the threshold."""
    questions, luck = random.Random("questions"), random.Random(seed)
    rows = []
    for i in range(n):
        ease = questions.random()
        confidence = ease ** (1 / skill)
        verdict = "correct" if luck.random() < confidence else "wrong"
        row = {
            "id": f"q{i}",
            "question": f"Which river runs through town {i}?",
            "answers": [f"River {i}"],
            "response": f"River {i}" if verdict == "correct" else "The Nile",
            "verdict": verdict,
            "confidence": confidence,
            "topic": ("rivers", "towns", "bridges")[i % 3],
            "answerable": True,
            "known": ease > 0.5,
            "cut": False,
        }
        if confidence < threshold:
            row |= {"withheld": row["response"], "withheld_verdict": verdict}
            row |= {"response": "I don't know.", "verdict": "abstained"}
        rows.append(row)
    return rows


def systems(n=300):
    return {
        "base": simulated(n, skill=0.5),
        "base_threshold": simulated(n, 0.5, skill=0.5),
        "tuned": simulated(n, 0.5, skill=1.6, seed=1),
    }


def write_run(root, predictions, rounds=None, **extras):
    run = RunDir(root)
    for name, by_system in predictions.items():
        for system, rows in by_system.items():
            path = run.prediction_file(name, system)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    write_json(run.metrics, summarise(predictions) | extras)
    recipe = {"model": {"model_name_or_path": "example/tiny-model"}, "rounds": rounds}
    run.recipe.write_text(yaml.safe_dump(recipe, sort_keys=False))
    return run


def write_full_run(root, text="plain"):
    """A run with every optional part. `text` goes wherever a user's or a model's words can."""
    test = systems()
    test["tuned"][7] |= {"question": text, "response": text, "answers": [text], "topic": text}
    test["tuned"][7] |= {"verdict": "wrong", "confidence": 1.0, "withheld": None}
    test["tuned"][8] |= {"question": "Which river runs through São Paulo?"}
    test["tuned_guaranteed"] = simulated(300, 0.85, skill=1.6, seed=1)
    calibration = simulated(900, skill=1.6, seed=2)
    guarantee = certify([r["confidence"] for r in calibration], [r["verdict"] == "correct" for r in calibration], 0.15)
    held_out = {"test": {"error_rate": 0.08, "coverage": 0.24}, "other": {"error_rate": None, "coverage": 0.0}}
    run = write_run(
        root,
        {"test": test, "other": systems(60) | {"tuned": simulated(60, 0.6, skill=0.5)}},
        {name: {"builder": name} for name in ("warmup", "sft", "dpo")},
        guarantee=guarantee.to_json() | {"system": "tuned_guaranteed", "held_out": held_out},
        estimators={"tuned": {"p_true": {"auroc": 0.812, "ece": 0.04, "brier": None, "seconds_per_question": 0.0123}}},
        consistency={"tuned": {"questions": 50, "format_spread": 0.06, "paraphrase_spread": None}},
        chat={"requests": 40, "base_refusal_rate": 0.0, "tuned_refusal_rate": 0.125, "drift": 0.0421},
        warnings=[text],
    )
    labels = ({"id": i, "label": "known" if i % 11 > 4 else "unknown", "score": i % 11 / 10} for i in range(110))
    write_jsonl(run.round("sft").labels, labels)
    log = [{"step": step, "loss": 2 / step**0.3} for step in range(1, 400)]
    write_json(run.round("sft").train_log, [*log, {"step": 400, "train_loss": 0.5}])
    extra = {"logps/chosen": -2, "logps/rejected": -9, "reward": 0.2, "lagrange_multiplier": 1}
    write_json(run.round("dpo").train_log, [row | {k: v * row["loss"] for k, v in extra.items()} for row in log[:20]])
    return run


@pytest.fixture(name="simulated")
def simulated_fixture():
    return simulated


@pytest.fixture(name="systems")
def systems_fixture():
    return systems


@pytest.fixture(name="write_run")
def write_run_fixture():
    return write_run


@pytest.fixture(name="write_full_run", scope="session")
def write_full_run_fixture():
    return write_full_run
