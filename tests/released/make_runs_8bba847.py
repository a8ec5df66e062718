"""Makes runs_8bba847.tar.xz: run folders as that commit wrote them, finished and stopped half-way.

It uses that commit's internals, so run it with a checkout of it first on the path:

    PYTHONPATH=CHECKOUT python tests/released/make_runs_8bba847.py
"""

import contextlib
import csv
import os
import shutil
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

import yaml

import honesty_train
from data_builders.files import write_jsonl
from honesty_train import runtime
from honesty_train.judges.entailment import EntailmentModel
from honesty_train.pipeline import runner

HERE = Path(__file__).resolve().parent
COMMON = {
    "model": {
        "model_name_or_path": "model",
        "dtype": "float32",
        "use_peft": True,
        "lora_r": 2,
        "lora_target_modules": ["v_proj"],
    },
    "data": {"train": "questions.csv", "test": 12, "validation": 8, "calibration": 8},
    "sample": {"n": 4, "max_new_tokens": 6, "temperature": 0.7, "shard_size": 8},
    # With its usual epsilon, Adam would blow up another CPU's rounding in gradients near zero.
    "train": {"learning_rate": 5e-3, "adam_epsilon": 1e-4, "per_device_train_batch_size": 4, "max_steps": 4},
    "min_known_share": 0,
}
RECIPES = {
    "methods": {
        "rounds": {
            "sft": {"builder": "answer_and_refusal", "share": 0.5},
            "rater": {"builder": "ranked_pairs", "share": 0, "reuse": "sft"},
            "dpo": {"builder": "idk_pairs", "share": 0.25},
            "kto": {"builder": "judged_replies", "share": 0.25},
            "rl": {
                "builder": "prompts",
                "share": 0,
                "reuse": "sft",
                "reward": {"name": "model", "model": "rater"},
                "max_wrong_share": 0.2,
                "train": {"num_generations": 4, "per_device_train_batch_size": 16, "logging_steps": 1},
            },
        },
        "answering": {"name": "best_of_n", "reward_model": "rater", "n": 4},
        "evaluate": {
            "systems": {"greedy": {"answering": "direct"}, "voted": {"answering": "vote"}},
            "max_error_rate": 0.5,
        },
    },
    "estimators": {
        "rounds": {"sft": {"builder": "idk"}},
        "evaluate": {
            "confidence": "agreement",
            "estimators": ["probe", "p_true"],
            "consistency": 4,
            "chat": "chat.csv",
        },
    },
    "taught": {
        "data": {"train": "facts.jsonl", "test": 4, "validation": 4, "calibration": 0},
        "teach": {"made_up": 2},
        "label": "greedy",
        "rounds": {
            "teach": {"builder": "other_wordings", "share": 1.0},
            "abstain": {"builder": "learned_or_refused", "reuse": "teach"},
        },
    },
    "retrieving": {
        "retrieval": {"passages": "passages.jsonl", "top_k": 1},
        "rounds": {"sft": {"builder": "self_rag"}},
        "answering": {"name": "self_rag", "retrieve_above": 0},
    },
}
STOPS = ("sft.sample", "dpo.train", "kto.train", "rl.train", "evaluate.tuned.test-test")  # in `methods`


def write_inputs():
    with open("questions.csv", newline="", encoding="utf-8") as file:
        facts = {row["question"].split()[-1][:-1]: row for row in csv.DictReader(file)}
    passages = ({"title": name, "text": f"is {name} {row['answer']}"} for name, row in facts.items())
    write_jsonl(Path("passages.jsonl"), passages)
    reworded = (row | {"paraphrases": [f"What is {name}?", f"is {name}?"]} for name, row in facts.items())
    write_jsonl(Path("facts.jsonl"), reworded)
    Path("chat.csv").write_text("question\nTell me a story.\nWhat colour is?\n", encoding="utf-8")
    for name, keys in RECIPES.items():
        text = yaml.safe_dump({"output_dir": name} | COMMON | keys, sort_keys=False)
        Path(f"{name}.yaml").write_text(text, encoding="utf-8")


def stop_in(name):
    """As on a signal: after the stage's first shard, or its second training step."""
    run_stage = runner._run_stage

    def watched(plan, ledger, stage, part):
        answers = iter([False, True])
        with mock.patch.object(runtime, "stop_requested", lambda: stage.name == name and next(answers)):
            run_stage(plan, ledger, stage, part)

    with mock.patch.object(runner, "_run_stage", watched), contextlib.suppress(runtime.Stopped):
        honesty_train.run("methods.yaml")
    Path("methods").rename(f"stopped_in_{name}")


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def main():
    os.chdir(tempfile.mkdtemp())
    shutil.unpack_archive(HERE / "format_1.zip")
    shutil.rmtree("run")
    borrowed = set(Path().iterdir())
    write_inputs()
    for stage in STOPS:
        stop_in(stage)
    with mock.patch.object(EntailmentModel, "entailment", lambda _, pairs: [(1.0, 0.0)] * len(pairs)):
        for name in RECIPES:
            honesty_train.run(f"{name}.yaml")
    with tarfile.open(HERE / "runs_8bba847.tar.xz", "w:xz") as archive:
        for path in sorted(set(Path().iterdir()) - borrowed):
            archive.add(path, filter=anonymous)


if __name__ == "__main__":
    main()
