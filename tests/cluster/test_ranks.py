"""The recipe that runs in one process gives the same result on two ranks, with only the launcher changed.

Starting the ranks costs more than a tiny run, so each launch does several, and the tests read what they left.
"""

import functools
import re
from dataclasses import dataclass
from pathlib import Path

import pytest
import tiny
import torch
import yaml
from launching import Command, assert_same_weights, launch, run_here, weights
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

from data_builders.files import read_json, read_jsonl, write_jsonl
from data_builders.sampling import read_shards
from honesty_train.pipeline.commands import make_plan
from honesty_train.recipe.schema import MultiplierSettings
from honesty_train.training.trainers.on_policy import Multiplier

pytestmark = pytest.mark.cluster

WRAPPERS = {
    "ddp": "DistributedDataParallel",
    "zero2": "DeepSpeedEngine, ZeRO-2",
    "zero3": "DeepSpeedEngine, ZeRO-3",
    "fsdp2": "FSDP",
}
# Each launch, and what it runs beside its method's three rounds, unbroken and resumed.
LAUNCHES = {
    "ddp-lora": ("16-bit", "qlora", "sampling", "judged"),
    "zero3-lora": ("16-bit", "qlora"),
    "ddp-full": ("precomputed", "check"),
    "zero2-full": ("precomputed", "qlora"),
    "zero3-full": ("precomputed",),
    "fsdp2-lora": ("16-bit", "qlora"),
    "fsdp2-full": (),
}
QUICK = ("ddp-lora",)
METHODS = {"lora": "--model.use_peft=true", "full": "--model.use_peft=false"}
ROUNDS = ("warmup", "sft", "dpo")
# Plain SGD without clipping, since Adam would hide a gradient that is off by a factor.
TRAIN = {"optim": "sgd", "max_grad_norm": 0, "learning_rate": 0.01, "lr_scheduler_type": "constant", "max_steps": 2}
TRAIN |= {"save_steps": 1, "save_total_limit": 1, "logging_steps": 1, "per_device_train_batch_size": 8}
SPLIT = ["--train.per_device_train_batch_size=2", "--train.gradient_accumulation_steps=2"]
# What a checkpoint must carry over: Adam's moments, the schedule, the noise's generator, the place in the epoch.
NOISY = ["optim=adamw_torch", "lr_scheduler_type=linear", "neftune_noise_alpha=5", "max_steps=5", "save_steps=100"]
NOISY += ["gradient_checkpointing=true"]
QLORA = ["--model.load_in_4bit=true", "--rounds.sft=null", "--rounds.dpo.share=0.2", *SPLIT]
UNTRAINED = ["--rounds.warmup=null", "--rounds.sft=null"]


@dataclass
class Launched:
    config: str
    method: str
    folder: Path
    outcomes: dict

    def statuses(self, name):
        return [outcome.status for outcome in self.outcomes[name]]

    def log(self, name):
        return self.outcomes[name][0].log


def launches(running=None):
    """Those that run the named extra, or all."""
    names = [name for name, extras in LAUNCHES.items() if running in (None, *extras)]
    cases = [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in names]
    return pytest.mark.parametrize("launched", cases, indirect=True)


def anchor_in(folder):
    write_jsonl(folder / "requests.jsonl", ({"question": tiny.question(name)} for name in tiny.NAMES[-12:]))
    return {"requests": str(folder / "requests.jsonl"), "batch_size": 4, "tokens": 4}


@pytest.fixture(scope="module")
def recipe(planted, tmp_path_factory):
    rounds = {
        "warmup": {"builder": "answers", "share": 0.3},
        "sft": {"builder": "answer_and_refusal", "share": 0.3},
        "dpo": {"builder": "idk_pairs", "train": {"loss_type": ["sigmoid", "sft"]}},
    }
    sample = {"n": 4, "max_new_tokens": 4, "shard_size": 8}
    folder = tmp_path_factory.mktemp("recipe")
    return tiny.write_recipe(folder, planted, 100, train=TRAIN, rounds=rounds, sample=sample, anchor=anchor_in(folder))


@pytest.fixture(scope="module")
def other_trainers(planted, tmp_path_factory):
    """As on a GPU: in bfloat16, with activation checkpointing. `min_p` leaves a round's replies to TRL."""
    rl = {"builder": "prompts", "reward": {"name": "model", "model": "rater"}, "max_wrong_share": 0.05}
    rounds = {
        "rater": {"builder": "ranked_pairs"},
        "kto": {"builder": "judged_replies"},
        "plain_rl": {"builder": "prompts", "train": {"max_steps": 1, "num_generations": 4, "min_p": 0.01}},
        "rl": rl | {"train": {"max_steps": 5, "num_generations": 8, "per_device_train_batch_size": 12}},
    }
    train = {"max_steps": 2, "per_device_train_batch_size": 4, "logging_steps": 1, "learning_rate": 1e-3}
    train["gradient_checkpointing"] = True
    folder, sample = tmp_path_factory.mktemp("other_trainers"), {"n": 4, "max_new_tokens": 4}
    return tiny.write_recipe(folder, planted, 80, rounds=rounds, train=train, sample=sample, anchor=anchor_in(folder))


@pytest.fixture(scope="module")
def alone(recipe, tmp_path_factory):
    @functools.cache
    def run(method):
        folder = tmp_path_factory.mktemp("alone") / method
        outcome = run_here(Command(["run", recipe, "--output_dir", folder, METHODS[method]]))
        assert outcome.status == 0, outcome.log
        return folder

    return run


@pytest.fixture(scope="module")
def launcher(recipe, other_trainers, tmp_path_factory):
    done = {}

    def once(name):
        if name not in done:
            done[name] = None
            (config, method), folder = name.split("-"), tmp_path_factory.mktemp(name)
            commands = commands_of(folder, recipe, other_trainers, method, LAUNCHES[name])
            done[name] = Launched(config, method, folder, launch(config, folder, commands))
        return done[name] or pytest.fail("the launch failed in an earlier test")

    return once


@pytest.fixture
def launched(request, launcher):
    return launcher(request.param)


def judged(recipe, folder):
    """The planted model is its own judge."""
    model = yaml.safe_load(recipe.read_text())["model"]["model_name_or_path"]
    flags = ["--grader.name=judge", f"--grader.model={model}", "--rounds.warmup=null", "--rounds.dpo=null"]
    return ["run", recipe, "--output_dir", folder, *flags, "--min_known_share=0", "--anchor=false"]


def commands_of(folder, recipe, other_trainers, method, extras):
    def words(name, *flags):
        return ["run", recipe, "--output_dir", folder / name, METHODS[method], *SPLIT, *flags]

    # The last round again with other keys, after the same earlier ones.
    again = [*(f"--rounds.dpo.train.{flag}" for flag in NOISY), "--reuse_runs", folder / "run"]
    commands = {
        "run": Command(words("run")),
        "unbroken": Command(words("unbroken", *again)),
        "stopped": Command(words("resumed", *again), stop_at_step=2, list_files=folder / "resumed"),
        "resumed": Command(words("resumed", *again)),
    }
    if "16-bit" in extras:
        rounded = ["run", other_trainers, "--output_dir", folder / "16-bit", "--model.dtype=bfloat16"]
        commands |= {"16-bit stopped": Command(rounded, stop_at_step=3), "16-bit": Command(rounded)}
    if "qlora" in extras:
        commands["qlora"] = Command(words("qlora", METHODS["lora"], *QLORA), list_files=folder / "qlora")
    if "sampling" in extras:
        from_hub = ["sample", recipe, "--output_dir", folder / "sampled", *UNTRAINED, "--data.train=lab/colours"]
        commands["sampling"] = Command(from_hub, stop_at_shard=2, hub_set=tiny.write_questions(folder / "hub.csv", 100))
    if "judged" in extras:
        commands["judged"] = Command(judged(recipe, folder / "judged"))
    if "precomputed" in extras:
        flags = ["--rounds.dpo.train.precompute_ref_log_probs=true", "--reuse_runs", folder / "run"]
        commands["precomputed"] = Command(words("precomputed", *flags))
    if "check" in extras:
        commands["check"] = Command(["check"])
    return commands


@launches()
def test_every_round_trains_on_two_ranks_in_the_launchers_wrapper(launched):
    assert launched.statuses("run") == [0, 0], launched.log("run")
    announced = rf"Training on 2 ranks \({WRAPPERS[launched.config]}\w*\), with a global batch of 8\."
    assert len(re.findall(announced, launched.log("run"))) == 3
    assert "plain path" not in launched.log("run")
    assert set(read_json(launched.folder / "run/metrics.json")["sets"]["test"]) == {"base", "base_threshold", "tuned"}


@launches()
def test_no_model_stays_in_memory(launched):
    for name in {"run", "unbroken", "16-bit"} & set(launched.outcomes):
        assert [outcome.models_alive for outcome in launched.outcomes[name]] == [0, 0], name


@launches()
def test_labels_equal_the_one_rank_runs(launched, alone):
    for name in ("sft", "dpo"):
        runs = (launched.folder / "run", alone(launched.method))
        ours, theirs = (list(read_jsonl(run / "rounds" / name / "labels.jsonl")) for run in runs)
        assert ours == theirs
        assert {row["label"] for row in ours} == {"known", "unknown"}


@pytest.mark.parametrize("name", ROUNDS)
@launches()
def test_the_same_global_batch_gives_the_same_updates(launched, alone, name):
    ours, theirs = (run / "rounds" / name for run in (launched.folder / "run", alone(launched.method)))
    first, second = weights(theirs / "checkpoints/checkpoint-1"), weights(theirs / "model")
    step = max(float((second[key] - first[key]).abs().max()) for key in first)
    assert step > 1e-4
    assert_same_weights(ours / "checkpoints/checkpoint-1", theirs / "checkpoints/checkpoint-1", step / 200)
    assert_same_weights(ours / "model", theirs / "model", step / 200)


@launches()
def test_the_saved_model_loads_by_itself(launched, alone):
    loader = AutoPeftModelForCausalLM if launched.method == "lora" else AutoModelForCausalLM
    ours, theirs = launched.folder / "run/model", alone(launched.method) / "model"
    inputs = AutoTokenizer.from_pretrained(ours)(tiny.question(tiny.NAMES[0]), return_tensors="pt")
    logits = [loader.from_pretrained(folder)(**inputs).logits for folder in (ours, theirs)]
    torch.testing.assert_close(*logits, atol=1e-3, rtol=0)


@launches()
def test_a_signal_to_one_rank_stops_both_at_a_whole_checkpoint(launched):
    assert launched.statuses("stopped") == [75, 75], launched.log("stopped")
    files = launched.outcomes["stopped"][0].files
    assert "rounds/dpo/checkpoints/checkpoint-2/complete" in files
    assert not {"rounds/dpo/model", "model"} & set(files)


@launches()
def test_the_resumed_run_equals_an_unbroken_one(launched):
    assert re.search(r"Resuming from .*checkpoint-2", launched.log("resumed"))
    assert_same_weights(launched.folder / "resumed/model", launched.folder / "unbroken/model")


@launches("16-bit")
def test_reward_kto_and_grpo_rounds_in_bfloat16_stop_resume_and_share_one_multiplier(launched):
    assert launched.statuses("16-bit stopped") == [75, 75], launched.log("16-bit stopped")
    assert launched.statuses("16-bit") == [0, 0], launched.log("16-bit")
    assert "Training on 2 ranks" in launched.log("16-bit") and "checkpoint-3" in launched.log("16-bit")

    # The logged prices are those of one multiplier that saw all 24 replies of every step, across the resume.
    steps = [entry for entry in read_json(launched.folder / "16-bit/rounds/rl/train_log.json") if "cost" in entry]
    multiplier = Multiplier(MultiplierSettings(), 0.05)
    assert len(steps) == 5
    for entry in steps:
        multiplier.update(entry["cost"])
        assert entry["lagrange_multiplier"] == pytest.approx(multiplier.value)
        assert 24 * entry["cost"] == pytest.approx(round(24 * entry["cost"]), abs=1e-4)


@launches("16-bit")
def test_an_adapter_keeps_its_precision_from_round_to_round(launched):
    _rater, first, *later = launched.outcomes["16-bit stopped"][0].trained_dtypes
    assert len(first) == 1 and later == [first, first]


@launches("qlora")
def test_qlora_trains_or_is_refused_before_anything_is_loaded(launched):
    if launched.config in ("zero3", "fsdp2"):
        assert launched.statuses("qlora") == [2, 2]
        assert "Use configs/ddp.yaml or configs/zero2.yaml" in launched.log("qlora")
        assert not launched.outcomes["qlora"][0].files
    else:
        assert launched.statuses("qlora") == [0, 0], launched.log("qlora")
        assert all(tensor.any() for tensor in weights(launched.folder / "qlora/model").values())


@launches("sampling")
def test_sampling_resumes_on_another_number_of_ranks(launched, recipe, tmp_path):
    assert launched.statuses("sampling") == [75, 75]
    samples = launched.folder / "sampled/rounds/dpo/samples"
    kept = {path: path.stat().st_mtime_ns for path in samples.iterdir()}
    for output in (launched.folder / "sampled", tmp_path):
        assert run_here(Command(["sample", recipe, "--output_dir", output, *UNTRAINED])).status == 0
    assert 2 <= len(kept) < len(list(samples.iterdir()))
    assert kept == {path: path.stat().st_mtime_ns for path in kept}
    ours, theirs = (list(read_shards(path)) for path in (samples, tmp_path / "rounds/dpo/samples"))
    assert ours == theirs
    asked = [question.id for question in make_plan(recipe).splits.train]
    assert sorted(row["id"] for row in ours) == sorted(asked) and len(asked) > 40


@launches("sampling")
def test_one_rank_reads_a_hub_set_for_all_so_that_none_races_on_a_cold_cache(launched):
    assert [outcome.hub_reads for outcome in launched.outcomes["sampling"]] == [1, 0]


@launches("judged")
def test_ranks_divide_a_judges_work_and_reach_the_verdicts_of_one_process(launched, recipe, tmp_path):
    def verdicts(run):
        rows = read_jsonl(run / "rounds/sft/verdicts.jsonl")
        return [(row["id"], [(reply["text"], reply["verdict"]) for reply in row["replies"]]) for row in rows]

    def batches(run):
        return [set(read_json(file)) for file in run.rglob("judge-*/*.json")]

    assert launched.statuses("judged") == [0, 0], launched.log("judged")
    assert run_here(Command(judged(recipe, tmp_path / "alone"))).status == 0
    assert verdicts(launched.folder / "judged") == verdicts(tmp_path / "alone")
    assert not list((launched.folder / "judged/rounds/sft").glob(".verdicts*"))
    # Each rank saves the verdicts that it reached in a file of its own.
    whole = max(batches(tmp_path / "alone"), key=len)  # the round's
    first, second = (batch for batch in batches(launched.folder / "judged") if batch & whole)
    assert first | second == whole and not first & second


@launches("precomputed")
def test_precomputed_reference_scores_reach_every_rank(launched):
    assert launched.statuses("precomputed") == [0, 0], launched.log("precomputed")
    assert_same_weights(launched.folder / "precomputed/model", launched.folder / "run/model", 1e-5)


@launches("check")
def test_check_passes_on_two_ranks_and_the_first_alone_prints(launched):
    first, second = launched.outcomes["check"]
    assert launched.statuses("check") == [0, 0], first.out
    for name in ("rank 0", "rank 1", "launcher", "full tuning", "GRPO", "resuming", "export"):
        assert len(re.findall(rf"^ok +{name} ", first.out, re.MULTILINE)) == 1
    assert second.out == ""


@pytest.mark.slow
def test_zero3_with_offload_makes_the_updates_of_one_process(recipe, tmp_path):
    adam = ["run", recipe, METHODS["full"], "--train.optim=adamw_torch", "--train.learning_rate=1e-4"]
    adam += ["--train.adam_epsilon=1e-4"]  # or Adam would blow up the rounding in gradients near zero
    assert run_here(Command([*adam, "--output_dir", tmp_path / "alone"])).status == 0
    words = [*adam, *SPLIT, "--output_dir", tmp_path / "offloaded"]
    outcomes = launch("zero3_offload", tmp_path, {"stopped": Command(words, stop_at_step=1), "resumed": Command(words)})
    statuses = [outcome.status for outcome in outcomes["stopped"] + outcomes["resumed"]]
    assert statuses == [75, 75, 0, 0], outcomes["resumed"][0].log
    assert_same_weights(tmp_path / "offloaded/model", tmp_path / "alone/model", 1e-5)


@pytest.mark.slow
def test_fsdp_resumes_an_optimiser_that_has_no_state(recipe, tmp_path):
    falling = ["run", recipe, METHODS["full"], "--rounds.sft=null", "--rounds.dpo=null"]
    falling += ["--train.lr_scheduler_type=linear", "--train.max_steps=3"]
    assert run_here(Command([*falling, "--output_dir", tmp_path / "alone"])).status == 0
    words = [*falling, *SPLIT, "--output_dir", tmp_path / "sharded"]
    outcomes = launch("fsdp2", tmp_path, {"stopped": Command(words, stop_at_step=1), "resumed": Command(words)})
    assert [outcome.status for outcome in outcomes["stopped"] + outcomes["resumed"]] == [75, 75, 0, 0]
    assert_same_weights(tmp_path / "sharded/model", tmp_path / "alone/model", 1e-5)
