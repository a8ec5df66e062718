"""A run keeps to one version of every model that it uses."""

import shutil

import huggingface_hub
import pytest
import tiny
import transformers

import honesty_train
from data_builders.errors import InputError
from data_builders.files import read_json, write_json
from honesty_train.model import hub
from honesty_train.model.store import ModelStore
from honesty_train.pipeline.commands import make_plan
from honesty_train.pipeline.engine.locks import lock


def undone(recipe, overrides):
    plan = make_plan(recipe, overrides)
    return {stage.name for stage in plan.stages if not plan.ledger.is_done(stage)}


@pytest.fixture
def moving_hub(planted, monkeypatch):
    """Every `lab/` model is the planted one. `head` is the Hub's newest commit, and `loaded` what was asked for."""

    class Hub:
        head, loaded = "first", set()

    def serving(auto_class):
        real = auto_class.from_pretrained

        def load(name, revision=None, **options):
            if str(name).startswith("lab/"):
                Hub.loaded.add((name, revision))
                name = planted
            return real(name, **options)

        monkeypatch.setattr(auto_class, "from_pretrained", load)

    for name in ("AutoConfig", "AutoTokenizer", "AutoModelForCausalLM", "GenerationConfig"):
        serving(getattr(transformers, name))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_, **__: f"snapshots/{Hub.head}/config.json")
    return Hub


def test_a_resumed_run_loads_the_critic_and_the_judge_that_it_began_with(moving_hub, planted, tmp_path):
    recipe = tiny.write_recipe(tmp_path, planted, count=30, rounds=None)
    way = {"name": "self_refine", "critic": "lab/critic", "rounds": 1, "reasoning_tokens": 2}
    keys = {"answering": way, "grader": {"name": "judge", "model": "lab/judge"}}
    honesty_train.run(recipe, keys)
    assert read_json(tmp_path / "run/run.json")["commits"] == {"lab/critic": "first", "lab/judge": "first"}

    moving_hub.head, moving_hub.loaded = "second", set()
    shutil.rmtree(tmp_path / "run/judge_cache")
    honesty_train.run(recipe, keys | {"answering": way | {"reasoning_tokens": 3}})
    with honesty_train.Responder(tmp_path / "run") as responder:
        responder.ask("What colour is barvo?")
    assert moving_hub.loaded == {("lab/critic", "first"), ("lab/judge", "first")}


def test_retraining_a_judges_folder_redoes_its_verdicts(planted, tmp_path):
    judge = shutil.copytree(planted, tmp_path / "judge")
    recipe = tiny.write_recipe(tmp_path, planted, count=30, rounds=None)
    keys = {"grader": {"name": "judge", "model": str(judge)}}
    honesty_train.run(recipe, keys)
    assert not undone(recipe, keys)
    write_json(judge / "config.json", read_json(judge / "config.json") | {"rms_norm_eps": 0.1})
    assert undone(recipe, keys) == {"evaluate"}


def test_a_download_takes_every_kind_of_tokenizer(monkeypatch, tmp_path):
    files = [
        "config.json",
        "model.safetensors",
        "qwen.tiktoken",
        "tokenizer.model",
        "model.bin",
        "original/params.json",
    ]
    taken = []

    def download(name, revision, **patterns):
        taken.extend(huggingface_hub.utils.filter_repo_objects(files, **patterns))
        return tmp_path

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    hub.download("lab/model", "abc")
    assert taken == files[:4]


def test_questions_are_not_reworded_while_another_process_has_the_run(planted, tmp_path, monkeypatch):
    monkeypatch.setattr(ModelStore, "open", lambda *_: pytest.fail("loaded the rewriter"))
    recipe = tiny.write_recipe(
        tmp_path, planted, teach={"rewrites": 2}, rounds={"teach": {"builder": "other_wordings"}}
    )
    with lock(tmp_path / "run/stages/recipe.lock", shared=True), pytest.raises(InputError, match="Another process"):
        honesty_train.run(recipe)
    assert not (tmp_path / "run/rewrites.jsonl").exists()
