"""With the real llama.cpp and Ollama, which `make llama-cpp` installs."""

import os
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

import families
import httpx
import openai
import psutil
import pytest
import tiny
from serving import assistant
from serving.front import as_a_command, in_a_thread, messages, wait_until
from serving.scripted import free_port

import honesty_train
from data_builders.files import read_json, read_jsonl
from data_builders.records import Question
from honesty_train import InputError, Responder
from honesty_train.export.gguf import exporting, programs
from honesty_train.export.gguf.refusal_point import write_rows
from honesty_train.export_dir import ExportDir
from honesty_train.judges import make_grader
from honesty_train.model.language_model import Asker
from honesty_train.model.loading import load_format, load_local
from honesty_train.model.server.process import find_program, llama_server, running_server
from honesty_train.pipeline.commands import export, make_plan, run_command
from honesty_train.recipe.loading import load_run_recipe
from honesty_train.recipe.schema import SampleSettings, ServerSettings
from honesty_train.responder import System
from honesty_train.run_dir import RunDir

pytestmark = [pytest.mark.cluster, pytest.mark.slow, pytest.mark.usefixtures("llama_cpp")]

SYSTEM = 'Say """ {{ .Prompt }} \\n é\nPARAMETER temperature 2'


@pytest.fixture(scope="module")
def quantised(certified, tmp_path_factory):
    out = tmp_path_factory.mktemp("gguf") / "My {model} 1"
    export(certified, out, gguf=True)
    return out


@pytest.fixture(scope="module")
def unquantised(rambling, tmp_path_factory):
    """The rambling model in 16 bits, on a running llama-server."""
    folder = tmp_path_factory.mktemp("f16")
    export(rambling, folder / "out", gguf=True, quantize="f16")
    settings = llama_server(ExportDir.at(folder / "out").gguf, "alias")
    with running_server(settings, folder / "out", folder / "log"):
        yield folder / "out", settings


def questions(run):
    return [Question.from_json(row) for row in read_jsonl(run / "questions/test/test.jsonl")]


def shares(source, asked):
    with Responder(source) as responder:
        answers = responder.ask_many([question.question for question in asked])
    verdicts = make_grader("match").grade([(q, a.text) for q, a in zip(asked, answers, strict=True)])
    return verdicts.count("correct") / len(asked), verdicts.count("wrong") / len(asked)


def test_the_export_is_one_file_with_its_own_guarantee(quantised, certified):
    assert {path.name for path in quantised.iterdir()} == {
        *("my-model-1-Q8_0.gguf", "Modelfile", "README.md", "honesty_train.json", "turn_frame.json", "serving")
    }
    own, its = (read_json(folder / "metrics.json") for folder in (certified, quantised / "serving"))
    assert 0 < its["guarantee"]["threshold"] == read_json(quantised / "serving/responder.json")["threshold"]
    assert its["guarantee"]["threshold"] != own["guarantee"]["threshold"]
    card = " ".join((quantised / "README.md").read_text().split())
    assert f"| before quantising | {own['validation']['tuned']['correct']:.3f} |" in card
    assert "| this file |" in card and "certified again" in card and "Warning" not in card
    assert shares(quantised, questions(certified)) == pytest.approx(shares(certified, questions(certified)), abs=0.03)


@pytest.mark.parametrize("harm", ["more wrong answers", "more refusals"])
def test_the_refusal_point_undoes_what_quantising_did(finished, tmp_path, monkeypatch, harm):
    """The tiny model survives four bits too well, so its readiness to refuse is changed on the way."""
    run, set_point, moves = finished(), exporting.set_refusal_point, []
    asked = [Question.from_json(row) for row in read_jsonl(run / "questions/validation.jsonl")]
    logits = -16 if harm == "more wrong answers" else 16

    def harmed(file, start, reference, *rest):
        rows = {token: row + logits * reference.marker for token, row in reference.rows.items()}
        write_rows(file, rows)
        moves.append(set_point(file, start, replace(reference, rows=rows), *rest))
        return moves[0]

    monkeypatch.setattr(exporting, "set_refusal_point", harmed)
    export(run, tmp_path / "out", gguf=True, quantize="Q4_K_M")
    (moved,), own = moves, shares(run, asked)
    before = moved.before.count("correct") / len(asked), moved.before.count("wrong") / len(asked)
    assert moved.logits * logits < 0 and before != pytest.approx(own, abs=0.15)
    assert shares(tmp_path / "out", asked) == pytest.approx(own, abs=0.05)
    assert "quantised, with the run's refusal point" in (tmp_path / "out/README.md").read_text()


def test_a_refusal_point_that_would_go_with_the_head_stops_the_export(finished, tmp_path, cli, monkeypatch):
    """As for Gemma 2, whose converter drops the head."""
    monkeypatch.setattr(exporting, "set_refusal_point", lambda *_: None)
    assert cli("export", finished(), tmp_path / "kept", "--format=gguf")[0] == 0
    monkeypatch.setattr(exporting, "adapts", lambda _, module: module == "lm_head")  # as an earlier release's adapter
    status, _, error = cli("export", finished(), tmp_path / "lost", "--format=gguf")
    assert status == 2 and "sets it anew" in error and not (tmp_path / "lost").exists()


def test_a_failing_converter_is_one_message(finished, tmp_path, cli, monkeypatch, llama_cpp):
    monkeypatch.setattr(programs, "_run", llama_cpp)
    status, _, error = cli("export", finished(), tmp_path / "out", "--format=gguf")
    assert status == 2 and "pre-tokenizer was not recognized" in error and not (tmp_path / "out").exists()


def test_serve_starts_llama_server_and_reports_its_end(quantised, certified):
    every = [question.question for question in questions(certified)]
    with Responder(quantised) as responder:
        answers = dict(zip(every, responder.ask_many(every), strict=True))
    # llama.cpp's scores move with the batch, so a guess that lies at the threshold can fall on either side.
    threshold = read_json(quantised / "serving/responder.json")["threshold"]
    asked = [text for text, answer in answers.items() if not threshold - 0.03 < answer.confidence < 0.8][:40]
    expected = [answers[text] for text in asked]
    assert len(asked) == 40 and {answer.passed_threshold for answer in expected} == {True, False}
    with as_a_command(quantised, "--max_queue=64") as front:
        with ThreadPoolExecutor(16) as pool:
            streamed = list(pool.map(front.streamed, asked))
        assert [text for text, _ in streamed] == [answer.text for answer in expected]
        confidences = [last.honesty["confidence"] for _, last in streamed]
        assert confidences == pytest.approx([answer.confidence for answer in expected], abs=0.02)
        children = psutil.Process(front.process.pid).children(recursive=True)
        (behind,) = (child for child in children if child.name() == "llama-server")
        behind.send_signal(signal.SIGKILL)
        wait_until(lambda: front.health().status_code == 503)
        with pytest.raises(openai.InternalServerError):
            front.whole("Write a poem.")


def test_a_run_and_its_quantised_export_are_not_mistaken_for_each_other(quantised, certified, unquantised, tmp_path):
    export_dir = ExportDir.at(quantised)
    settings = llama_server(export_dir.gguf, export_dir.served_name)
    with running_server(settings, quantised, tmp_path / "log"):
        Responder(quantised, server={"url": settings.url}).close()
        with pytest.raises(InputError, match="holds `honesty-"):
            Responder(certified, server={"url": settings.url})
    with pytest.raises(InputError, match="--alias"):
        Responder(quantised, server={"url": unquantised[1].url})


def test_chat_streams_through_it_and_a_hang_up_reaches_it(unquantised, rambling):
    server = {"url": unquantised[1].url}
    with in_a_thread(rambling) as local, in_a_thread(rambling, server=server) as front:
        expected = local.whole("Write a poem.", max_tokens=8).message.content
        chunks = list(front.pieces("Write a poem.", max_tokens=8, stream_options={"include_usage": True}))
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks[:-1]) == expected
        assert len(chunks) > 6 and chunks[-2].choices[0].finish_reason == "length"
        assert chunks[-1].usage.completion_tokens == 8

        def is_writing():
            slots = httpx.get(unquantised[1].url.removesuffix("v1") + "slots").json()
            return [slot["next_token"][0]["n_decoded"] for slot in slots if slot["is_processing"]]

        with front.pieces("Write a poem.", max_tokens=4000) as stream:
            next(stream)
            assert is_writing()
        wait_until(lambda: not is_writing())
        slots = httpx.get(unquantised[1].url.removesuffix("v1") + "slots").json()
        assert max(slot["next_token"][0]["n_decoded"] for slot in slots if "next_token" in slot) < 4000


def test_tools_and_streaming_pass_through_it(by_heart, tmp_path):
    export(by_heart, tmp_path / "out", gguf=True, quantize="f16")
    assistant.mark_as_judging(tmp_path / "out")
    with assistant.served(tmp_path / "out") as front:
        assistant.check_tools_and_streaming(front)
        assert front.whole(assistant.KNOWN).honesty["confidence"] is None


def test_it_samples_and_scores_as_the_model_here_does(unquantised, rambling):
    asked, run = questions(rambling)[:4], RunDir(rambling)
    settings = SampleSettings(n=6, temperature=1.0, max_new_tokens=8)
    local = Asker(load_local(load_run_recipe(run), None), settings, seed=0)
    with closing(System(rambling, server={"url": unquantised[1].url})) as system:
        served = Asker(system.model, settings, seed=0)
        drawn = served.sample(asked)
        pairs = [local.continuation(question, "red, café") for question in asked]
        scores = system.model.logprobs(pairs)
        assert "_local" not in vars(system.model)
    for ours, theirs in zip(local.sample(asked), drawn, strict=True):
        assert theirs.greedy.text == ours.greedy.text
        assert theirs.greedy.logprob == pytest.approx(ours.greedy.logprob, abs=0.05)
        assert sum(reply.count for reply in theirs.replies) == 6 and len(theirs.replies) > 1
    assert any(reply.text == "\ufffd" for samples in drawn for reply in samples.replies)  # it gave an error for these
    for ours, theirs in zip(local.model.logprobs(pairs), scores, strict=True):
        assert theirs == pytest.approx(ours, abs=0.05)


def test_a_run_labels_from_its_samples(planted, tmp_path):
    programs.convert(Path(planted), tmp_path / "base.gguf", "F16", "base")
    settings = llama_server(tmp_path / "base.gguf", str(planted))
    recipe = tiny.write_recipe(tmp_path, planted, rounds={"sft": {"builder": "idk"}}, server={"url": settings.url})
    with running_server(settings, tmp_path, tmp_path / "log"):
        plan = make_plan(recipe)
        for command in ("sample", "build"):
            run_command(plan, command)
    names = {question.id: question.question.split()[-1][:-1] for question in plan.train}
    labels = list(read_jsonl(tmp_path / "run/rounds/sft/labels.jsonl"))
    assert (
        sum((row["label"] == "known") == (names[row["id"]] in tiny.KNOWN) for row in labels) >= 0.9 * len(labels) > 30
    )


def tuned_family(name, folder):
    model = families.save_family(families.FAMILIES[name], folder / "base")
    rounds = {"sft": {"builder": "answers", "train": {"max_steps": 2, "learning_rate": 1e-4}}}
    honesty_train.run(tiny.write_recipe(folder, model, 40, rounds=rounds))
    export(folder / "run", folder / "out", gguf=True, quantize="f16")


@pytest.mark.parametrize("family", ["qwen3", "llama3"])
def test_llama_cpps_own_thinking_and_date_do_not_reach_the_prompt(family, tmp_path):
    tuned_family(family, tmp_path)
    run, chat = RunDir(tmp_path / "run"), messages("Why?")
    settings = llama_server(ExportDir.at(tmp_path / "out").gguf, "alias")
    with running_server(settings, tmp_path / "out", tmp_path / "log"):
        shown = httpx.post(settings.url.removesuffix("v1") + "apply-template", json={"messages": chat}).json()["prompt"]
    trained = load_format(load_run_recipe(run), run.model).render(chat, True)
    assert shown.removeprefix("<bos>") == trained.removeprefix("<bos>")
    assert "--reasoning off" in (tmp_path / "out/README.md").read_text()


@contextmanager
def in_ollama(out):
    """Gives the address of an Ollama that has the export as `tiny`."""
    try:
        ollama = find_program("ollama")
    except InputError:
        pytest.skip("`make llama-cpp` installs Ollama where it finds a conda client.")
    address, home = f"127.0.0.1:{free_port()}", out.parent
    own = {"OLLAMA_HOST": address, "HOME": str(home), "OLLAMA_NO_CLOUD": "1", "OLLAMA_MODELS": str(home / "models")}
    command = ["env", *(f"{key}={value}" for key, value in own.items()), str(ollama), "serve"]
    with running_server(ServerSettings(url=f"http://{address}/v1", command=command), home, home / "log"):
        subprocess.run([ollama, "create", "tiny", "--file", "Modelfile"], cwd=out, env=os.environ | own, check=True)
        yield address


@pytest.mark.parametrize("family", ["qwen3", "llama3"])
def test_ollama_is_given_the_models_tools(family, tmp_path):
    tuned_family(family, tmp_path)
    parameters = {"type": "object", "properties": {"city": {"type": "string"}}}  # Ollama drops rarer keywords
    tools = [
        {"type": "function", "function": {"name": "weather", "description": "Rain.", "parameters": parameters}}
    ] * 2
    run = RunDir(tmp_path / "run")
    prompt_format = load_format(load_run_recipe(run), run.model)
    called = {"role": "assistant", "content": "", "tool_calls": [assistant.CALLED] * (2 if family == "qwen3" else 1)}
    chat = [*messages("Rain?"), called, *[{"role": "tool", "content": "Sleet"}] * len(called["tool_calls"])]

    def characters(text):
        """Ollama lays JSON out in its own way, and orders its keys."""
        return sorted("".join(text.removeprefix("<bos>").split()))

    with in_ollama(tmp_path / "out") as address:
        for turns in (chat, [{"role": "system", "content": "Be kind."}, *chat, *messages("", "It sleets.", "So?")[1:]]):
            body = {"model": "tiny", "messages": turns, "tools": tools, "stream": False, "_debug_render_only": True}
            shown = httpx.post(f"http://{address}/api/chat", json=body, timeout=120).json()["_debug_info"]
            shown, own = shown["rendered_template"], prompt_format.render(turns, True, tools)
            assert characters(shown) == characters(own)
            assert shown.rpartition("Oslo")[2] == own.rpartition("Oslo")[2]


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_ollama_asks_in_the_tokens_of_training(family, planted, tmp_path):
    if family == "llama":
        rounds = {"sft": {"builder": "answers", "train": {"num_train_epochs": 6}}}
        honesty_train.run(tiny.write_recipe(tmp_path, planted, 40, rounds=rounds, prompt={"system": SYSTEM}))
        export(tmp_path / "run", tmp_path / "out", gguf=True)
    else:
        tuned_family(family, tmp_path)
    run = RunDir(tmp_path / "run")
    model, question = load_local(load_run_recipe(run), run.model), tiny.question(tiny.NAMES[0])
    with in_ollama(tmp_path / "out") as address:
        for chat in (
            messages(question),
            [{"role": "system", "content": "Be kind."}, *messages("Hi", "Hello", question)],
        ):
            body = {"model": "tiny", "messages": chat, "stream": False, "options": {"num_predict": 8, "num_thread": 1}}
            shown = httpx.post(f"http://{address}/api/chat", json=body | {"_debug_render_only": True}, timeout=120)
            assert shown.json()["_debug_info"]["rendered_template"] == model.format.render(chat, True)
            reply = httpx.post(f"http://{address}/api/chat", json=body, timeout=120).json()
            (prompt,) = model.format.generation_prompts([chat])
            (own,) = model.generate([prompt], [""], SampleSettings(n=0, max_new_tokens=8), 0)
            assert (reply["prompt_eval_count"], reply["message"]["content"].strip()) == (len(prompt), own.greedy.text)


def test_the_layer_of_a_doubt_neuron_is_not_quantised(planted, tmp_path):
    import gguf

    programs.convert(
        shutil.copytree(planted, tmp_path / "merged"), tmp_path / "model.gguf", "Q4_K_M", "m", exact_layers=[1]
    )
    kinds = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(tmp_path / "model.gguf").tensors}
    for part in ("gate", "up", "down"):
        assert kinds[f"blk.1.ffn_{part}.weight"] == "F16" != kinds[f"blk.0.ffn_{part}.weight"]
