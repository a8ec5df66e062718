"""An export answers by itself, with its run and its base model gone."""

import shutil
import tarfile
from pathlib import Path

import pytest
import tiny
import yaml
from serving.front import in_a_thread

import honesty_train
from data_builders.files import read_jsonl, write_jsonl
from honesty_train import InputError, Reply, Responder, needs
from honesty_train.pipeline.commands import export

RELEASED = Path(__file__).parents[1] / "released"


@needs(retrieval=True)
def quoting(turn):
    found = turn.search()
    return Reply(found[0].text.split()[0], logprob=-0.1, citation=found[0]) if found else turn.refusal


@pytest.fixture
def old_runs(tmp_path, monkeypatch):
    folder = tmp_path / "old"
    shutil.unpack_archive(RELEASED / "format_1.zip", folder)
    with tarfile.open(RELEASED / "runs_8bba847.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    monkeypatch.chdir(folder)
    return folder


def assert_answers_alike(run, out, gone, monkeypatch):
    questions = [row["question"] for row in read_jsonl(run / "questions/test/test.jsonl")][:6]
    with Responder(run) as responder:
        expected = responder.ask_many(questions)
    export(run, out)
    monkeypatch.chdir(out.parent)
    shutil.rmtree(gone)
    with Responder(out) as responder:
        answers = responder.ask_many(questions)
    assert [(a.text, a.citation, a.trace) for a in answers] == [(a.text, a.citation, a.trace) for a in expected]
    assert [a.confidence for a in answers] == pytest.approx([a.confidence for a in expected], abs=1e-3)
    assert not any(str(gone).encode() in path.read_bytes() for path in out.rglob("*") if path.is_file())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["methods", "retrieving", "estimators", "run"])
def test_with_a_reward_model_passages_or_an_estimator_from_the_last_release(name, old_runs, tmp_path, monkeypatch):
    honesty_train.run(name, {"model.model_name_or_path": "model"})  # the new place of its base model
    assert_answers_alike(old_runs / name, tmp_path / "out", old_runs, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("critic", ["base", "folder"])
def test_with_a_critic(planted, tmp_path, monkeypatch, critic):
    work = tmp_path / "work"
    model = shutil.copytree(planted, work / "model")
    way = {"name": "self_refine", "reasoning_tokens": 4, "critic": str(model) if critic == "folder" else critic}
    honesty_train.run(tiny.write_recipe(work, model, 40, answering=way, rounds={"sft": {"builder": "answers"}}))
    assert_answers_alike(work / "run", tmp_path / "out", work, monkeypatch)


def test_citations_are_served_from_the_export_of_a_run_without_rounds(planted, tmp_path, cli):
    work, out, name = tmp_path / "work", tmp_path / "out", tiny.NAMES[3]
    write_jsonl(work / "p.jsonl", ({"title": name, "text": f"{tiny.FACTS[name]} {name}"} for name in tiny.NAMES))
    keys = {"retrieval": {"passages": str(work / "p.jsonl")}, "answering": f"{__name__}:quoting", "rounds": None}
    honesty_train.run(tiny.write_recipe(work, planted, 40, **keys))
    status, _, error = cli("export", work / "run", out)
    assert status == 0 and "--trust_remote_code" in error and "weights unchanged" in (out / "README.md").read_text()
    shutil.rmtree(work)
    with pytest.raises(InputError, match=r"quoting`\. If you trust it"):
        Responder(out)
    with in_a_thread(out, trust_remote_code=True) as front:
        whole, (text, last) = front.whole(tiny.question(name)), front.streamed(tiny.question(name))
    assert whole.message.content == text == tiny.FACTS[name]
    assert whole.honesty["citation"] == last.honesty["citation"] == {"id": name, "text": f"{text} {name}"}


def test_an_export_holds_no_question_and_no_path_of_its_run(certified, planted):
    stored = b"".join(path.read_bytes() for path in (certified.parent / "export").rglob("*") if path.is_file())
    for private in (certified.parent, planted, "What colour is"):
        assert str(private).encode() not in stored


@pytest.mark.parametrize(
    "keys",
    [
        {"model": {"trust_remote_code": True}},
        {"verifier": "nowhere:function"},
        {"answering": {"name": "self_refine", "critic": "x", "critic_server": {"url": "http://127.0.0.1:1/v1"}}},
    ],
)
def test_code_or_a_server_that_an_export_names_needs_trust(certified, tmp_path, cli, keys):
    out = shutil.copytree(certified.parent / "export", tmp_path / "out")
    recipe = out / "serving/recipe.yaml"
    recipe.write_text(yaml.safe_dump(yaml.safe_load(recipe.read_text()) | keys))
    status, _, error = cli("ask", out, "Why?")
    assert status == 2 and "--trust_remote_code" in error


def test_a_server_command_in_an_export_is_never_run(certified, tmp_path, cli):
    out, ran = shutil.copytree(certified.parent / "export", tmp_path / "out"), tmp_path / "ran"
    with (out / "serving/recipe.yaml").open("a") as recipe:
        recipe.write(f"server: {{url: 'http://127.0.0.1:1/v1', command: 'touch {ran} {{model}}'}}\n")
    assert cli("ask", out, "Why?")[0] == 0 and not ran.exists()


def test_an_earlier_export_is_told_to_be_exported_again(certified, tmp_path, cli):
    out = shutil.copytree(certified.parent / "export", tmp_path / "out", ignore=shutil.ignore_patterns("serving"))
    for words in (["ask", out, "Why?"], ["serve", out]):
        status, _, error = cli(*words)
        assert status == 2 and "export it again" in error
