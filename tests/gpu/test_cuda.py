"""The CUDA paths, on tiny models made on the spot."""

import copy
import random
import re

import numpy as np
import pytest
import tiny
import torch
from datasets import Dataset
from launching import Command, assert_same_weights, launch, run_here, weights
from peft import AutoPeftModelForCausalLM
from torch.nn.utils import parameters_to_vector
from transformers import AutoModelForCausalLM
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

import honesty_train
from data_builders.files import read_json, read_jsonl, write_jsonl
from honesty_train.model.local import LocalModel
from honesty_train.model.prompt import PromptFormat
from honesty_train.model.sampler import Stream
from honesty_train.recipe.schema import PromptSettings, SampleSettings
from honesty_train.training.doubt import voices
from honesty_train.training.doubt.sites import find_sites
from honesty_train.training.terms.anchor import Anchor, AnchorMixin
from honesty_train.training.trainers import trainer_class

pytestmark = pytest.mark.gpu

DEVICE = "cuda"
rng = random.Random(0)
SYSTEM = [rng.randrange(10, 200) for _ in range(11)]
PROMPTS = [SYSTEM + [rng.randrange(10, 200) for _ in range(1 + index % 9)] for index in range(12)]
IDS = [f"q{index}" for index in range(len(PROMPTS))]
ROUNDS = ("warmup", "sft", "dpo")


def opened(network, tokenizer, token_tree=True):
    return LocalModel(network, PromptFormat(tokenizer, PromptSettings()), token_tree)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.bfloat16, 0.1)], ids=str)
@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_the_tree_scores_as_the_plain_pass_does(architecture, dtype, tolerance, tokenizer):
    network = tiny.make_model(architecture, tokenizer).to(DEVICE, dtype)
    pairs = [(prompt, reply) for prompt in PROMPTS for reply in ([20, 21, 22], [20, 30])]
    tree, plain = opened(network, tokenizer), opened(network, tokenizer, token_tree=False)
    assert tree.on_tree
    assert np.abs(np.concatenate(tree.logprobs(pairs)) - np.concatenate(plain.logprobs(pairs))).mean() < tolerance


@pytest.mark.parametrize("token_tree", [True, False])
@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "gpt2"])
def test_sampling_draws_what_it_draws_on_a_cpu(architecture, token_tree, tokenizer):
    def texts(network):
        settings = SampleSettings(n=6, max_new_tokens=6, top_p=0.9, temperature=0.7)
        drawn = opened(network, tokenizer, token_tree).generate(PROMPTS, IDS, settings, seed=0)
        return [(s.greedy.text, {reply.text: reply.count for reply in s.replies}) for s in drawn]

    network = tiny.make_model(architecture, tokenizer)
    on_cpu, on_gpu = texts(network), texts(copy.deepcopy(network).to(DEVICE))
    assert sum(ours != theirs for ours, theirs in zip(on_gpu, on_cpu, strict=True)) <= 1  # rounding may tip a near tie


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("architecture", ["llama", "qwen3", "gemma3_text", "gemma2"])
def test_a_cuda_graph_writes_and_records_what_the_plain_step_does(architecture, dtype, tokenizer, monkeypatch, caplog):
    model = opened(tiny.make_model(architecture, tokenizer).to(DEVICE, dtype), tokenizer)
    names, replays, replay = [find_sites(model.model)[0][0].gate], [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))

    def written():
        drawn = model.generate(PROMPTS, IDS, SampleSettings(n=6, max_new_tokens=80, temperature=0.2), seed=0)
        recorded = model.record(PROMPTS, names, 12, enough=lambda _: False)
        return {(own.id, reply.text) for own in drawn for reply in own.replies}, recorded

    replies, recorded = written()
    assert len(replays) > 40 and "CUDA graph" not in caplog.text
    monkeypatch.setattr(Stream, "may_replay", False)
    plain_replies, plain_recorded = written()
    same = [(ours, plain) for ours, plain in zip(recorded, plain_recorded, strict=True) if ours.ids == plain.ids]
    exact = dtype == torch.float32  # padding changes how 16 bits round, and a random model has many near ties
    assert len(same) >= (11 if exact else 6) and (len(replies & plain_replies) > 0.9 * len(replies) or not exact)
    assert all(np.abs(ours.states - plain.states).mean() < (1e-3 if exact else 0.05) for ours, plain in same)


def test_assistant_fits_its_neurons_and_exports_them(planted, tmp_path, monkeypatch):
    """The planted model with layers that add next to nothing, so that it is deep enough to need no round."""
    monkeypatch.setattr(voices, "GARBLED", 0)  # a toy cannot say the words, so this looks only at where the doubt fires
    monkeypatch.setattr(voices, "MOST_TRAININGS", 1)
    network = AutoModelForCausalLM.from_pretrained(planted, num_hidden_layers=24, initializer_range=0.002)
    deep = tiny.save(network, tiny.make_tokenizer(), tmp_path / "deep")
    questions = tiny.write_questions(tmp_path / "questions.csv", 400)
    keys = {"model.model_name_or_path": str(deep), "output_dir": str(tmp_path / "run"), "grader": "match"}
    keys |= {"data": None, "data.train": str(questions), "data.validation": 20, "data.test": 40, "contexts": 0}
    keys |= {"anchor.requests": str(questions), "doubt": {"questions": 300, "cases": 120, "subjects": 0}}
    keys |= {"evaluate": None, "evaluate.confidence": "doubt", "evaluate.max_new_tokens": 16}
    honesty_train.run("assistant", keys)
    base, tuned = (read_jsonl(tmp_path / f"run/predictions/test/{name}.jsonl") for name in ("base", "tuned"))
    fired = [(a["response"] != b["response"], a["verdict"] == "wrong") for a, b in zip(base, tuned, strict=True)]
    assert sum(changed == wrong for changed, wrong in fired) >= 35 and not (tmp_path / "run/rounds").exists()
    assert run_here(Command(["export", tmp_path / "run", tmp_path / "export"])).status == 0


@pytest.mark.parametrize("kind", ["sft", "dpo"])
def test_the_tree_gives_trls_own_loss_and_gradient(kind, tokenizer, tmp_path):
    rows = []
    for name in tiny.NAMES[:6]:
        answer, refusal = ([{"role": "assistant", "content": text}] for text in (tiny.FACTS[name], "I don't know."))
        replies = {"completion": answer} if kind == "sft" else {"chosen": answer, "rejected": refusal}
        rows.append({"prompt": [{"role": "user", "content": tiny.question(name)}], **replies})

    def step(cls):
        config = {"sft": SFTConfig, "dpo": DPOConfig}[kind](tmp_path, bf16=False, gradient_checkpointing=False)
        config._n_gpu = 1
        trainer = cls(
            model=tiny.make_model("llama", tokenizer),
            args=config,
            train_dataset=Dataset.from_list(rows),
            processing_class=tokenizer,
            **({"ref_model": tiny.make_model("llama", tokenizer)} if kind == "dpo" else {}),
        )
        batch = trainer._prepare_inputs(trainer.data_collator(list(trainer.train_dataset)))
        loss = trainer.compute_loss(trainer.model.train(), batch)
        loss.backward()
        assert loss.device.type == DEVICE
        return loss.detach(), torch.cat([parameter.grad.flatten() for parameter in trainer.model.parameters()])

    (loss, gradient), (stock_loss, stock_gradient) = map(
        step, (trainer_class(kind), {"sft": SFTTrainer, "dpo": DPOTrainer}[kind])
    )
    torch.testing.assert_close(loss, stock_loss, rtol=1e-3, atol=1e-4)
    assert (gradient - stock_gradient).norm() < 5e-3 * stock_gradient.norm()


@pytest.mark.parametrize(("bf16", "tolerance"), [(False, 5e-3), (True, 0.1)])
def test_the_anchor_gives_the_same_gradient_on_the_tree_as_in_trls_own_trainer(bf16, tolerance, tokenizer, tmp_path):
    rows = [{"input_ids": [*prompt, 20, 21], "labels": [-100] * len(prompt) + [20, 21]} for prompt in PROMPTS]
    other = tiny.make_model("llama", tokenizer, initializer_range=0.3).to(DEVICE)
    anchor = Anchor.record(other, tokenizer, map(tiny.question, tiny.NAMES[:12]), weight=10, tokens=3)

    class Stock(AnchorMixin, SFTTrainer): ...

    def gradient(cls, **keywords):
        config = SFTConfig(tmp_path, bf16=bf16, max_steps=1, optim="sgd", learning_rate=1, report_to="none")
        config._n_gpu = 1
        model, dataset = tiny.make_model("llama", tokenizer), Dataset.from_list(rows)
        trainer = cls(model=model, args=config, train_dataset=dataset, processing_class=tokenizer, **keywords)
        before = parameters_to_vector(trainer.model.parameters()).detach()
        trainer.train()
        assert before.device.type == DEVICE
        return before - parameters_to_vector(trainer.model.parameters()).detach()

    ours, stock = gradient(trainer_class("sft"), terms=[anchor]), gradient(Stock, anchor=anchor)
    assert (ours - stock).norm() < tolerance * stock.norm()


@pytest.mark.parametrize(
    "flags",
    [
        [],
        ["--model.use_peft=false", "--train.learning_rate=1e-3", "--train.gradient_checkpointing=true"],
        ["--model.load_in_4bit=true", "--train.optim=paged_adamw_8bit", "--train.neftune_noise_alpha=5"],
        ["--model.load_in_8bit=true", "--train.optim=adamw_8bit"],
    ],
    ids=["lora", "full", "4-bit", "8-bit"],
)
def test_a_whole_recipe_in_the_gpus_own_dtype_stops_resumes_and_learns(flags, planted, tmp_path):
    if "bit" in str(flags):
        pytest.importorskip("bitsandbytes")
    words = ["run", tiny.write_recipe(tmp_path, planted, 300), "--model.dtype=auto", *flags]
    assert run_here(Command(words, stop_at_step=2)).status == 75
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    outcome = run_here(Command(words))
    assert (outcome.status, outcome.models_alive) == (0, 0), outcome.log
    assert torch.cuda.max_memory_allocated() > before
    losses = [row["loss"] for row in read_json(tmp_path / "run/rounds/sft/train_log.json") if "loss" in row]
    assert np.mean(losses[-5:]) < np.mean(losses[:5])
    assert run_here(Command(["export", tmp_path / "run", tmp_path / "merged"])).status == 0
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "merged").num_parameters()


def logged(run, name, key):
    return [entry[key] for entry in read_json(run / "rounds" / name / "train_log.json") if key in entry]


def trained(folder, planted, rounds, *flags):
    """In the GPU's own dtype, stopped once and resumed."""
    sample = {"n": 6, "max_new_tokens": 6}
    words = ["run", tiny.write_recipe(folder, planted, 300, rounds=rounds, sample=sample), "--model.dtype=auto", *flags]
    assert run_here(Command(words, stop_at_step=2)).status == 75
    outcome = run_here(Command(words))
    assert (outcome.status, outcome.models_alive) == (0, 0), outcome.log
    return folder / "run"


@pytest.mark.parametrize("use_peft", ["true", "false"])
def test_kto_parts_good_replies_from_bad(use_peft, planted, tmp_path):
    rounds = {"kto": {"builder": "judged_replies", "train": {"learning_rate": 5e-4, "num_train_epochs": 1}}}
    run = trained(tmp_path, planted, rounds, f"--model.use_peft={use_peft}")
    assert logged(run, "kto", "loss")[0] == pytest.approx(0.5, abs=0.02)
    good, bad = (np.mean(logged(run, "kto", f"rewards/{side}")[-10:]) for side in ("chosen", "rejected"))
    assert good > bad + 0.1


def prefers_red(question, reply):
    return float(reply.text == "red")


@pytest.mark.parametrize("token_tree", ["true", "false"])
def test_grpo_raises_its_reward(token_tree, planted, tmp_path):
    train = {"learning_rate": 2e-3, "max_steps": 30, "per_device_train_batch_size": 64}
    rounds = {"rl": {"builder": "prompts", "reward": f"{__name__}:prefers_red", "train": train}}
    rewards = logged(trained(tmp_path, planted, rounds, f"--token_tree={token_tree}"), "rl", "reward")
    assert np.mean(rewards[-5:]) > np.mean(rewards[:5]) + 0.1


def test_a_reward_model_learns_its_pairs_and_rates_for_grpo(planted, tmp_path):
    others = zip(tiny.NAMES, tiny.COLOURS[1:] * 8, strict=False)
    pairs = [{"prompt": tiny.question(name), "chosen": "red", "rejected": other} for name, other in others]
    write_jsonl(tmp_path / "pairs.jsonl", pairs)
    rounds = {
        "rater": {"builder": "given_pairs", "pairs_data": str(tmp_path / "pairs.jsonl")},
        "rl": {"builder": "prompts", "reward": {"name": "model", "model": "rater"}, "train": {"max_steps": 2}},
    }
    run = trained(tmp_path, planted, rounds)
    assert np.mean(logged(run, "rater", "accuracy")[-5:]) > 0.9
    assert np.isfinite(logged(run, "rl", "reward")).all() and max(logged(run, "rl", "reward_std")) > 0


def test_check_passes_on_each_gpu_and_with_a_named_model(planted):
    outcome = run_here(Command(["check", planted]))
    assert outcome.status == 0, outcome.out
    passed = re.findall(r"^ok +(\S+(?: \S+)?) ", outcome.out, re.MULTILINE)
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    assert {*gpus, "GRPO", "resuming", "export", "forward pass"} <= set(passed)
    assert ("two GPUs" in passed) == (len(gpus) > 1)


@pytest.mark.cluster
@pytest.mark.parametrize(
    ("config", "wrapper"),
    [("fsdp2", "FSDP"), ("ddp", "DistributedDataParallel"), ("zero2", "DeepSpeed"), ("zero3", "DeepSpeed")],
)
def test_a_whole_recipe_under_a_launcher_equals_one_process(config, wrapper, planted, tmp_path):
    """On two GPUs where there are two. All but DDP also wrap the model on one."""
    ranks = min(2, torch.cuda.device_count())
    if config.startswith("zero"):
        pytest.importorskip("deepspeed")
    if config == "ddp" and ranks < 2:
        pytest.skip("needs two GPUs")
    train = {
        "optim": "sgd",
        "max_grad_norm": 0,
        "learning_rate": 0.01,
        "max_steps": 3,
        "per_device_train_batch_size": 8,
    }
    rounds = {"warmup": {"builder": "answers"}, "sft": {"builder": "idk"}, "dpo": {"builder": "idk_pairs"}}
    recipe, commands = tiny.write_recipe(tmp_path, planted, 150, train=train, rounds=rounds), {}
    for method, use_peft in (("lora", "true"), ("full", "false")):
        words = ["run", recipe, f"--model.use_peft={use_peft}"]
        assert run_here(Command([*words, "--output_dir", tmp_path / f"{method}-alone"])).status == 0
        words += [f"--train.per_device_train_batch_size={8 // ranks}", "--output_dir", tmp_path / method]
        commands |= {f"{method} stopped": Command(words, stop_at_step=1), method: Command(words)}
        commands[f"{method} 16-bit"] = Command([*words, "--model.dtype=auto", "--output_dir", tmp_path / f"{method}16"])
    outcomes = launch(config, tmp_path, commands | {"check": Command(["check"])}, ranks)

    for name, each_rank in outcomes.items():
        assert {outcome.status for outcome in each_rank} == {75 if "stopped" in name else 0}, each_rank[0]
    for method, loader in (("lora", AutoPeftModelForCausalLM), ("full", AutoModelForCausalLM)):
        ours, theirs = tmp_path / method, tmp_path / f"{method}-alone"
        assert outcomes[method][0].log.count(f"Training on {ranks} ranks ({wrapper}") == len(ROUNDS)
        assert list(read_jsonl(ours / "rounds/sft/labels.jsonl")) == list(
            read_jsonl(theirs / "rounds/sft/labels.jsonl")
        )
        assert_same_weights(ours / "model", theirs / "model", 1e-4)
        assert weights(tmp_path / f"{method}16/model").keys() == weights(ours / "model").keys()
        assert loader.from_pretrained(ours / "model").num_parameters()
