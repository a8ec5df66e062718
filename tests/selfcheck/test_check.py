"""`honesty-train check` passes on a sound installation, and each of its lines fails on a fault planted for it."""

import io
import re
import shutil
import tempfile
from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer
from peft import PeftModel
from simulated_gpus import SimulatedGpus
from transformers import LlamaForCausalLM, Trainer

from honesty_train import runtime
from honesty_train.model.tree import attention, support
from honesty_train.model.tree.cache import Branches
from honesty_train.model.tree.step import StepBlocks
from honesty_train.selfcheck import checklist, forward
from honesty_train.selfcheck.lines import run_lines
from honesty_train.training import forward as training_forward
from honesty_train.training import train
from honesty_train.training.rewarding import Rewarder

TRAINING = ["full tuning", "SFT", "bfloat16", "DPO", "KTO", "GRPO", "QLoRA", "NEFTune", "resuming", "export"]


def results(lines):
    return {line.name: result for line, result in run_lines(lines, io.StringIO())}


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sound")
    return folder, results(checklist.checklist(folder))


@pytest.fixture
def only(monkeypatch, tmp_path):
    """Cuts the command down to the named lines."""
    whole = checklist.checklist
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))

    def keep(*names):
        monkeypatch.setattr(checklist, "checklist", lambda *args: [line for line in whole(*args) if line.name in names])

    return keep


def test_every_line_passes_or_says_what_the_machine_lacks(sound):
    _, found = sound
    pytest.importorskip("bitsandbytes")
    assert {name: found[name] for name in TRAINING if found[name].status != "ok"} == {}
    assert found["cpu"].status == found["token tree"].status == "ok"
    assert found["launcher"].status == "skipped" and "accelerate launch" in found["launcher"].detail
    assert ("GPU" in found) != ("cuda:0" in found)


def wrap(patch, owner, name, replacement):
    """The replacement is given the original first."""
    original = getattr(owner, name)
    patch.setattr(owner, name, lambda *args, **kwargs: replacement(original, *args, **kwargs))


def a_wrong_kernel(patch):
    wrap(patch, torch.nn.functional, "silu", lambda silu, x, **_: silu(x if x.dtype == torch.float64 else 1.1 * x))


def no_sliding_window(patch):
    wrap(patch, attention, "window_of", lambda window, layer: window(layer) and 4 * window(layer))


def a_cache_that_loses_new_values(patch):
    def attend(stock, self, layer, query, key, value, *rest):
        return stock(self, layer, query, key, 0 * value, *rest)

    wrap(patch, StepBlocks, "attend", attend)


def a_cache_that_does_not_follow_forks(patch):
    def advance(stock, self, tokens, running):
        before = self.lane_slots
        stock(self, tokens, running)
        self.lane_slots = before[np.arange(self.count) % len(before)]

    wrap(patch, Branches, "advance", advance)


def a_gradient_off_by_a_factor(patch):
    wrap(patch, Accelerator, "backward", lambda backward, self, loss, **keys: backward(self, 2 * loss, **keys))


def an_idle_optimiser(patch):
    patch.setattr(AcceleratedOptimizer, "step", lambda *_: None)


def an_upturned_loss(patch):
    wrap(patch, Accelerator, "backward", lambda backward, self, loss, **keys: backward(self, -loss, **keys))


def attention_that_is_wrong_in_bfloat16(patch):
    def attend(stock, queries, *rest, **keys):
        return stock(0 * queries if queries.dtype == torch.bfloat16 else queries, *rest, **keys)

    wrap(patch, attention, "scaled_dot_product_attention", attend)


def rewards_for_the_wrong_replies(patch):
    wrap(patch, Rewarder, "__call__", lambda reward, self, drawn: reward(self, drawn)[::-1])


def no_noise(patch):
    wrap(patch, training_forward, "noise", lambda noise, embeddings, _, lengths: noise(embeddings, 0, lengths))


def a_lost_optimiser(patch):
    patch.setattr(Trainer, "_load_optimizer_and_scheduler", lambda *_: None)


def a_lost_generator(patch):
    patch.setattr(Trainer, "_load_rng_state", lambda *_: None)


def unseen_checkpoints(patch):
    patch.setattr(train, "resume_point", lambda folder: shutil.rmtree(folder, ignore_errors=True))


def an_unheard_stop(patch):
    patch.setattr(runtime, "stop_requested", lambda: False)


def an_export_of_the_base_model(patch):
    def save_base(save, model, *args, **kwargs):
        model.load_state_dict(type(model).from_pretrained(model.name_or_path).state_dict())
        return save(model, *args, **kwargs)

    wrap(patch, LlamaForCausalLM, "save_pretrained", save_base)


def a_merge_that_drops_the_adapter(patch):
    patch.setattr(PeftModel, "merge_and_unload", lambda self: self.unload(), raising=False)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "plant", "finding"),
    [
        ("cpu", a_wrong_kernel, "from its value in float64"),
        ("token tree", no_sliding_window, "from those of a plain pass"),
        ("token tree", a_cache_that_loses_new_values, "a trial decode step"),
        ("token tree", a_cache_that_does_not_follow_forks, "that `generate` draws"),
        ("full tuning", a_gradient_off_by_a_factor, "from the one that plain PyTorch takes"),
        ("SFT", an_idle_optimiser, "50% of the replies are honest"),
        ("NEFTune", no_noise, "none was added"),
        ("resuming", a_lost_optimiser, "from the unbroken run's"),
        ("export", an_export_of_the_base_model, "the run replied \"I don't know.\", and its export 'grey'"),
        slow("bfloat16", attention_that_is_wrong_in_bfloat16, "plain pa"),
        slow("DPO", an_upturned_loss, "of the replies are honest"),
        slow("KTO", an_upturned_loss, "of the replies are honest"),
        slow("GRPO", rewards_for_the_wrong_replies, "of the replies are honest"),
        slow("QLoRA", an_idle_optimiser, "of the replies are honest"),
        slow("resuming", a_lost_generator, "from the unbroken run's"),
        slow("resuming", unseen_checkpoints, "began again from its first step"),
        slow("resuming", an_unheard_stop, "did not stop"),
        slow("export", a_merge_that_drops_the_adapter, "no longer gives its own log-probabilities"),
    ],
)
def test_a_planted_fault_fails_its_line(name, plant, finding, sound, tmp_path, monkeypatch):
    (line,) = (line for line in checklist.checklist(tmp_path) if line.name == name)
    shutil.copy(sound[0] / "recipe.yaml", tmp_path)
    for earlier in ["toy", *(need.lower() for need in line.needs if need in TRAINING)]:
        shutil.copytree(sound[0] / earlier, tmp_path / earlier)
    plant(monkeypatch)
    result = results([replace(line, needs=())])[name]
    assert result.status == "FAILED" and finding in result.detail, result


def test_a_model_spread_over_two_simulated_gpus_passes_unless_its_index_is_moved(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (8 << 30, 8 << 30))
    with SimulatedGpus():
        assert "over cuda:0 and cuda:1" in forward.check_spread()

        def as_tensor(run, model, tokens, depths, blocks, wanted):
            return run(model, tokens, depths, blocks, torch.as_tensor(wanted))

        wrap(monkeypatch, support, "tree_pass", as_tensor)
        with pytest.raises(RuntimeError, match="index on cuda:0 cannot be used on cuda:1"):
            forward.check_spread()


def test_a_pass_exits_0_and_leaves_nothing(cli, only, tmp_path):
    only("cpu", "launcher", "export")
    status, out, errors = cli("check")
    assert (status, errors) == (0, "")
    assert [line.split()[:2] for line in out.splitlines()[:3]] == [
        ["ok", "cpu"],
        ["skipped", "launcher"],
        ["skipped", "export"],
    ]
    assert out.endswith("\n1 passed, 0 failed, 2 skipped.\n")
    assert not list((tmp_path / "temporary").iterdir())


def test_a_failure_exits_1_with_its_remedy_and_keeps_the_traceback(cli, only, tmp_path, monkeypatch):
    def no_kernel(*_, **__):
        raise RuntimeError("no kernel image")

    only("token tree", "cpu")
    monkeypatch.setattr(attention, "scaled_dot_product_attention", no_kernel)
    status, out, errors = cli("check")
    assert status == 1
    assert re.search(r"^ok +cpu .*\nFAILED +token tree +RuntimeError: no kernel image\n +Set `token_tree: false`", out)
    (log,) = tmp_path.glob("temporary/*/rank0.log")
    assert str(log.parent) in errors and "in no_kernel" in log.read_text()


@pytest.mark.parametrize(("architecture", "path"), [("qwen3", "on the token tree"), ("bloom", "on the plain path")])
def test_a_named_models_template_and_forward_pass_are_checked(architecture, path, cli, only, tokenizer, tmp_path):
    only("template", "forward pass")
    model = tiny.save(tiny.make_model(architecture, tokenizer), tokenizer, tmp_path / "model")
    status, out, _ = cli("check", model, "--model.dtype=float32", "--prompt.system", "Be brief.")
    assert status == 0, out
    assert "training is on 'Paris<|end|>'" in out and path in out


def test_a_named_model_with_a_broken_template_or_broken_weights_fails(cli, only, tokenizer, tmp_path):
    only("template", "forward pass")
    network = tiny.make_model("llama", tokenizer)
    network.model.norm.weight.data[0] = torch.nan
    status, out, _ = cli("check", "--model", tiny.save(network, tokenizer, tmp_path / "weights"))
    assert status == 1 and re.search(r"^ok +template .*\nFAILED +forward pass", out), out

    tokenizer.chat_template = "{{ raise_exception('Roles must alternate') }}"
    status, out, _ = cli("check", tiny.save(network, tokenizer, tmp_path / "template"))
    assert status == 1 and re.search(r"^FAILED +template .*Roles must alternate", out), out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["./no/such/model"], "Cannot load the model"),
        (["one", "--model", "two"], "Name one model"),
        (["--model.dtype=float32"], "a model that you name"),
        (["any", "--train.learning_rate=1"], "has no flag"),
        (["any", "--model.dtyp=float32"], "Did you mean"),
    ],
)
def test_a_mistake_in_the_command_is_refused_before_any_check(cli, words, message):
    status, out, errors = cli("check", *words)
    assert (status, out) == (2, "") and message in errors
