"""Makes runs_9d8c21c.tar.xz: run folders and an export as that commit wrote them, finished and stopped half-way.

It uses that commit's internals, so run it with a checkout of it first on the path:

    PYTHONPATH=CHECKOUT python tests/released/make_runs_9d8c21c.py
"""

import contextlib
import os
import shutil
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

import yaml

import honesty_train
from honesty_train import runtime
from honesty_train.pipeline import commands
from honesty_train.pipeline.engine import runner

HERE = Path(__file__).resolve().parent
COMMON = {
    "model": {"model_name_or_path": "model", "dtype": "float32", "lora_r": 2, "lora_target_modules": ["v_proj"]},
    "data": {"train": "questions.csv", "test": 12, "validation": 8, "calibration": 0},
    "prompt": None,
    "sample": {"n": 4, "max_new_tokens": 6, "shard_size": 8},
    # With its usual epsilon, Adam would blow up another CPU's rounding in gradients near zero.
    "train": {"learning_rate": 5e-3, "adam_epsilon": 1e-4, "per_device_train_batch_size": 4},
    "evaluate": {"chat": "requests.csv", "side_effects": 0},
    "min_known_share": 0,
}
ANCHOR = {"anchor": {"requests": "requests.csv", "written": 0, "tokens": 4, "batch_size": 2}}
RECIPES = {
    "default": ANCHOR | {"data": {"train": "all_questions.csv", "max_train": 60, "max_test": 12}, "contexts": 0},
    "assistant": ANCHOR | {"grader": "match", "model": COMMON["model"] | {"lora_depth": [0, 1]}},
    "r_tuning": {},
    "say_i_dont_know": {"label": {"threshold": 0.5}},
    "kto": {},
    "untrained": {"evaluate": {"chat": False}},
}
STOPS = {"default": "sft.train", "assistant": "sft.hold"}


def stop_in(recipe, name):
    """As on a signal: after the stage's first shard, or its second training step."""
    run_stage = runner._run_stage

    def watched(ledger, lenders, stage, part):
        answers = iter([False, True])
        with mock.patch.object(runtime, "stop_requested", lambda: stage.name == name and next(answers)):
            run_stage(ledger, lenders, stage, part)

    with mock.patch.object(runner, "_run_stage", watched), contextlib.suppress(runtime.Stopped):
        honesty_train.run(f"{recipe}.yaml", {"output_dir": f"runs/stopped_in_{name}"})


def main():
    import tiny

    os.chdir(tempfile.mkdtemp())
    shutil.unpack_archive(HERE / "format_1.zip")
    shutil.rmtree("run")
    borrowed = set(Path().iterdir())
    tiny.write_questions("all_questions.csv")
    Path("requests.csv").write_text("question\nTell me a story.\nWhat is red?\nSay blue.\n", encoding="utf-8")
    for name, keys in RECIPES.items():
        text = yaml.safe_dump({"extends": name, "output_dir": f"runs/{name}"} | COMMON | keys, sort_keys=False)
        Path(f"{name}.yaml").write_text(text, encoding="utf-8")
        honesty_train.run(f"{name}.yaml")
    for recipe, stage in STOPS.items():
        stop_in(recipe, stage)
    commands.export("runs/default", "exported")
    with tarfile.open(HERE / "runs_9d8c21c.tar.xz", "w:xz") as archive:
        for path in sorted(set(Path().iterdir()) - borrowed):
            archive.add(path, filter=lambda member: member.replace(uid=0, gid=0, uname="", gname="", deep=False))


if __name__ == "__main__":
    main()
