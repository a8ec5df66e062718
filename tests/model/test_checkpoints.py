"""Checkpoints and adapters that do not merge as the usual ones do, and what is refused before any work."""

import shutil
from types import SimpleNamespace

import families
import pytest
import tiny
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from data_builders.errors import InputError
from data_builders.files import read_json, read_jsonl, write_json
from data_builders.trainers import TRAINERS
from honesty_train.model.loading import load_merged, lora_config
from honesty_train.recipe.schema import ModelSettings
from honesty_train.training.train import trainer_models

OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM


class OwnConfig(LlamaConfig):
    model_type = "own"


class OwnForCausalLM(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_checkpoint_saved_in_4_bits_keeps_its_training(planted, tmp_path, cli):
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    # As published ones are: what is not quantised is in bfloat16, while the recipe asks for float32.
    quantised = AutoModelForCausalLM.from_pretrained(
        planted, quantization_config=nf4, dtype=torch.bfloat16, device_map="cpu"
    )
    base = tiny.save(quantised, AutoTokenizer.from_pretrained(planted), tmp_path / "nf4")
    rounds = {"sft": {"builder": "idk", "train": {"num_train_epochs": 4}}}
    recipe = tiny.write_recipe(tmp_path, base, 200, rounds=rounds)
    assert cli("run", recipe)[0] == cli("export", tmp_path / "run", tmp_path / "export")[0] == 0

    scores = read_json(tmp_path / "run/metrics.json")["sets"]["test"]
    assert scores["base"]["abstained"] == 0 and scores["tuned"]["abstained"] > 0.2
    assert "quantization_config" not in read_json(tmp_path / "export/config.json")
    rows = list(read_jsonl(tmp_path / "run/predictions/test/tuned.jsonl"))
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "export")
    chats = [[{"role": "user", "content": row["question"]}] for row in rows]
    batch = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_tensors="pt")
    output = AutoModelForCausalLM.from_pretrained(tmp_path / "export").generate(**batch)
    replies = tokenizer.batch_decode(output[:, batch["input_ids"].shape[1] :], skip_special_tokens=True)
    assert replies == [row["response"] for row in rows]
    status, _, error = cli("run", recipe, "--dry_run", "--model.use_peft=false")
    assert status == 2 and "saved quantised" in error


@pytest.fixture
def adapter_on_embeddings(planted, tmp_path):
    config = LoraConfig(r=4, target_modules=["embed_tokens", "q_proj"], init_lora_weights=False)
    torch.manual_seed(0)
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(planted), config).eval()
    for name, parameter in adapted.named_parameters():
        if "lora_" in name:
            parameter.data.normal_(std=0.1)
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    AutoTokenizer.from_pretrained(planted).save_pretrained(tmp_path / "adapter")
    return adapted, ModelSettings(model_name_or_path=str(planted), dtype="float32"), tmp_path / "adapter"


@torch.no_grad()
def test_lora_on_tied_embeddings_stays_out_of_the_head(adapter_on_embeddings, tmp_path):
    adapted, settings, folder = adapter_on_embeddings
    load_merged(settings, folder).save_pretrained(tmp_path / "merged")
    ids = torch.arange(300, 312)[None]
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(merged(ids).logits, adapted(ids).logits, atol=1e-4, rtol=1e-4)


def test_a_merge_that_loses_the_adapter_is_caught(adapter_on_embeddings, monkeypatch):
    _, settings, folder = adapter_on_embeddings
    monkeypatch.setattr(PeftModel, "merge_and_unload", lambda self: self.unload(), raising=False)
    with pytest.raises(InputError, match="no longer gives its own log-probabilities"):
        load_merged(settings, folder)


def save_config(name, folder, **changes):
    """A dry run needs no weights."""
    family = families.FAMILIES[name]
    tokenizer = families.make_tokenizer(family.template, family.ends)
    tiny.save(families.make_model(family, tokenizer), tokenizer, folder)
    write_json(folder / "config.json", read_json(folder / "config.json") | changes)
    return folder


@pytest.mark.parametrize(
    ("name", "changes", "flags", "cause"),
    [
        ("llama3", {}, ["--model.lora_target_modules=[q_proj,lm_head]"], "output head"),
        ("llama3", {}, ["--model.attn_implementation=spda"], "attn_implementation: spda"),
        ("llama3", {}, ["--model.attn_implementation=flash_attention_2"], "flash_attn"),
        ("llama3", {}, ["--train.eval_strategy=steps"], "`eval_strategy` needs an evaluation set"),
        ("llama3", {}, ["--train.load_best_model_at_end=true"], "needs an evaluation set"),
        ("llama3", {}, ["--rounds.sft.builder=multisample", "--rounds.sft.train.packing=true"], "weights its rows"),
        ("llama3", {"quantization_config": {"quant_method": "awq"}}, [], "saved as `awq`"),
        ("lfm2", {}, ["--train.packing=true"], "conv layers"),
    ],
)
def test_what_cannot_work_is_refused_in_a_dry_run(name, changes, flags, cause, tmp_path, cli):
    recipe = tiny.write_recipe(tmp_path, save_config(name, tmp_path / "base", **changes))
    status, _, error = cli("run", recipe, "--dry_run", *flags)
    assert status == 2 and cause in error


def test_an_encoder_decoder_is_refused_as_that(tmp_path, tokenizer, cli):
    tiny.save(AutoConfig.for_model("t5"), tokenizer, tmp_path / "base")
    status, _, error = cli("run", tiny.write_recipe(tmp_path, tmp_path / "base"), "--dry_run")
    assert status == 2 and "only decoder-only" in error


def test_frozen_experts_are_named_and_tf32_needs_no_gpu(tmp_path, cli):
    recipe = tiny.write_recipe(tmp_path, save_config("gpt_oss", tmp_path / "base"))
    status, _, log = cli("run", recipe, "--dry_run", "--train.tf32=true")
    assert status == 0 and "experts frozen" in log and "experts.gate_up_proj" in log


def test_full_tuning_in_float16_keeps_weights_that_the_gradient_scaler_takes(planted):
    settings = ModelSettings(model_name_or_path=str(planted), dtype="float16", use_peft=False)
    model = trainer_models(settings, TRAINERS["sft"], None, SimpleNamespace(seed=0, deepspeed_plugin=None))["model"]
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}


def test_grpos_reference_loads_with_the_models_own_code_also_from_a_round(planted, tmp_path, cli, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    base = shutil.copytree(planted, tmp_path / "base")
    (base / "own.py").write_text(OWN_CODE)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    own = {"model_type": "own", "architectures": ["OwnForCausalLM"], "auto_map": classes}
    write_json(base / "config.json", read_json(base / "config.json") | own)
    grpo = {"builder": "prompts", "train": {"beta": 0.1, "max_steps": 1, "num_generations": 4}}
    recipe = tiny.write_recipe(tmp_path, base, 40, rounds={"first": grpo | {"share": 0.5}, "second": grpo})
    status, _, log = cli("run", recipe, "--model.use_peft=false", "--model.trust_remote_code=true")
    assert status == 0, log
    for name in ("first", "second"):
        assert read_json(tmp_path / "run/rounds" / name / "train_log.json")[0]["kl"] == pytest.approx(0, abs=1e-5)


@pytest.mark.parametrize(("depth", "adapted"), [([0, 0.4], {"0"}), ([0.5, 1], {"1"}), ([0.4, 0.6], {"0", "1"})])
def test_an_adapter_lies_on_the_layers_within_its_depth(depth, adapted, planted):
    model = AutoModelForCausalLM.from_pretrained(planted)
    settings = ModelSettings(model_name_or_path=str(planted), use_peft=True, lora_depth=depth)
    names = [name for name, _ in get_peft_model(model, lora_config(settings, model)).named_parameters()]
    assert {name.partition(".layers.")[2].partition(".")[0] for name in names if "lora_" in name} == adapted


def test_an_adapter_on_some_layers_takes_a_refusal_point_and_is_exported(planted, tmp_path, cli):
    recipe = tiny.write_recipe(tmp_path, planted, 240, rounds={"sft": {"builder": "idk"}}, fit_refusal_point=True)
    status, _, error = cli("run", recipe, "--model.lora_depth=[0.8,0.2]")
    assert status == 2 and "lower share first" in error
    assert cli("run", recipe, "--model.use_peft=true", "--model.lora_depth=[0.5,1]", "--data.validation=80")[0] == 0
    keys = load_file(tmp_path / "run/model/adapter_model.safetensors")
    assert any(len(keys[key]) == 17 for key in keys if "down_proj.lora_A" in key)  # one more than `lora_r`
    assert not any(".layers.0." in key for key in keys)
    assert cli("export", tmp_path / "run", tmp_path / "export")[0] == 0
