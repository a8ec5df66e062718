import threading

import pytest
import tiny
from huggingface_hub import constants
from serving.mock_hub import TOKEN, MockHub

from honesty_train.export import exporting as pushing
from honesty_train.export import merged


@pytest.fixture
def hub(monkeypatch, tmp_path):
    server = MockHub()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no token"))
    monkeypatch.delenv("HUGGING_FACE_HUB_TOKEN", raising=False)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert pushing.HfApi().endpoint == server.url
    yield server
    server.shutdown()
    server.server_close()


def test_what_is_pushed_is_private_and_answers_as_the_run(hub, certified, tmp_path, cli):
    (tmp_path / "out/lost+found").mkdir(parents=True)
    (tmp_path / "out/lost+found/mine").write_text("not for the Hub")
    status, _, error = cli("export", certified, tmp_path / "out", "--push_to_hub=honest")
    assert status == 0 and f"{hub.url}/ada/honest" in error
    repository = hub.repositories["ada/honest"]
    assert repository["private"] and "lost+found/mine" not in repository["files"]
    for name, content in repository["files"].items():
        (tmp_path / "fetched" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "fetched" / name).write_bytes(content)
    question = tiny.question(min(tiny.KNOWN))
    assert cli("ask", tmp_path / "fetched", question)[:2] == cli("ask", certified, question)[:2]


def test_pushing_again_replaces_the_earlier_export_and_nothing_else(hub, certified, tmp_path, cli):
    stale = ["serving/questions/passages.jsonl", "model-00001-of-00002.safetensors", "model.safetensors.index.json"]
    files = dict.fromkeys(["honesty_train.json", "LICENSE", *stale], b"old")
    hub.repositories["team/honest"] = {"private": True, "files": files}
    status, _, error = cli("export", certified, tmp_path / "out", "--push_to_hub=team/honest")
    assert status == 0, error
    assert [name for name, content in files.items() if content == b"old"] == ["LICENSE"]


@pytest.mark.parametrize(
    ("name", "token", "remedy"),
    [
        ("a/b/c", TOKEN, "USER/MODEL"),
        ("", TOKEN, "USER/MODEL"),
        ("honest", "", "hf auth login"),
        ("honest", "hf_wrong", "hf auth login"),
        ("ada/open", TOKEN, "is public"),
        ("ada/thesis", TOKEN, "something other than an export"),
    ],
)
def test_a_mistake_is_named_before_the_export(hub, certified, tmp_path, cli, monkeypatch, name, token, remedy):
    hub.repositories["ada/thesis"] = {"private": True, "files": {"model.safetensors": b"years of work"}}
    hub.repositories["ada/open"] = {"private": False, "files": {"honesty_train.json": b"old"}}
    monkeypatch.setenv("HF_TOKEN", token)
    monkeypatch.setattr(merged, "load_for_saving", lambda *_, **__: pytest.fail("the model was loaded"))
    status, _, error = cli("export", certified, tmp_path / "out", f"--push_to_hub={name}")
    assert status == 2 and remedy in error and "hf_wrong" not in error and not (tmp_path / "out").exists()


def test_a_failed_upload_keeps_the_export(hub, certified, tmp_path, cli):
    hub.refuses_commits = True
    status, _, error = cli("export", certified, tmp_path / "out", "--push_to_hub=honest")
    assert status == 2 and "Storage limit" in error and f"hf upload ada/honest {tmp_path / 'out'}" in error
    assert (tmp_path / "out/model.safetensors").is_file()
