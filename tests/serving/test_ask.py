import contextlib
import io
import json
import shutil

import pytest

from data_builders.files import read_json, read_jsonl, write_json
from honesty_train import InputError, Responder
from honesty_train.model.loading import load_local
from honesty_train.recipe.loading import load_run_recipe
from honesty_train.run_dir import RunDir


def predictions(run, system="tuned"):
    return list(read_jsonl(run / f"predictions/test/{system}.jsonl"))


def local(run, folder="model"):
    return load_local(load_run_recipe(RunDir(run)), folder and run / folder)


def assert_answers_as_evaluated(responder, rows):
    answers = responder.ask_many([row["question"] for row in rows])
    assert [(a.text, a.abstained) for a in answers] == [(r["response"], r["verdict"] == "abstained") for r in rows]
    assert [a.confidence for a in answers] == pytest.approx([row["confidence"] for row in rows], abs=1e-3)


@pytest.fixture
def strict(run_copy):
    """A run whose threshold holds back its least sure answer, with that answer's row and the surest one's."""
    low, *_, high = sorted((r for r in predictions(run_copy) if r["confidence"]), key=lambda r: r["confidence"])
    path = run_copy / "responder.json"
    write_json(path, read_json(path) | {"threshold": (low["confidence"] + high["confidence"]) / 2})
    return run_copy, [low | {"response": "I don't know.", "verdict": "abstained"}, high]


def test_the_responder_answers_as_the_evaluation_did(finished):
    with Responder(finished()) as responder:
        assert_answers_as_evaluated(responder, predictions(finished()))
        assert responder.ask_many([]) == []
        for bad in (" ", "caf\udce9", None):
            with pytest.raises(InputError):
                responder.ask(bad)
        with pytest.raises(InputError, match="list"):
            responder.ask_many("Why?")


def test_an_untrained_run_answers_with_the_base_threshold(run_copy, cli):
    assert cli("evaluate", run_copy, "--rounds=null", "--prompt.examples=0")[0] == 0
    with Responder(run_copy) as responder:
        assert_answers_as_evaluated(responder, predictions(run_copy, "base_threshold"))


def test_ask_takes_an_argument_or_standard_input(strict, cli, monkeypatch):
    run, (low, high) = strict
    assert cli("ask", run, high["question"])[:2] == (0, f"{high['response']}  (confidence {high['confidence']:.2f})\n")
    typed = f"\ufeff{low['question']}\r\n\n{high['question']}".encode()
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(typed)))
    printed = list(map(json.loads, cli("ask", run, "--json")[1].splitlines()))
    assert [(row["question"], row["text"], row["abstained"]) for row in printed] == [
        (low["question"], "I don't know.", True),
        (high["question"], high["response"], False),
    ]


@pytest.mark.parametrize(
    ("words", "remedy"),
    [([""], "empty"), (["Why?", "--seed=1"], "no flag --seed"), (["Why?", "--server.model=m"], "server.url")],
)
def test_mistakes_are_named(finished, cli, words, remedy):
    status, output, error = cli("ask", finished(), *words)
    assert (status, output) == (2, "") and remedy in error


def test_the_threshold_is_applied_from_a_servers_log_probabilities(strict, finished, serve):
    run, rows = strict
    server = serve(finished().parent / "export", local(run))
    with Responder(run, server={"url": server.url}) as responder:
        server.answered.clear()
        assert_answers_as_evaluated(responder, rows)
    assert len(server.answered) == 2


def test_without_log_probabilities_a_threshold_is_never_dropped(strict, finished, serve, cli):
    run, (low, _) = strict
    server = serve(finished().parent / "export", local(run))
    server.ignored = {"logprobs"}
    status, output, error = cli("ask", run, low["question"], "--server.url", server.url)
    assert (status, output) == (2, "") and "threshold cannot be applied" in error
    status, output, error = cli("ask", finished(), low["question"], "--json", "--server.url", server.url)
    answer = json.loads(output)
    assert (status, answer["abstained"], answer["confidence"]) == (0, False, None) and "no confidence" in error


@pytest.mark.parametrize(
    ("flags", "served"),
    [
        (["--evaluate={systems: {careful: {threshold: true}}, max_error_rate: null}"], "careful"),
        (["--evaluate.max_error_rate=0.02"], "tuned_uncertified"),
    ],
)
def test_the_threshold_that_was_measured_is_served(certified, tmp_path, cli, flags, served):
    run = shutil.copytree(certified, tmp_path / "run")
    assert cli("evaluate", run, *flags)[0] == 0
    metrics = read_json(run / "metrics.json")
    scores = metrics["sets"]["test"]
    assert metrics["served"] == served and scores[served]["wrong"] < scores["tuned"]["wrong"] / 2
    with Responder(run) as responder:
        answers = responder.ask_many([row["question"] for row in predictions(run, served)])
    assert [answer.text for answer in answers] == [row["response"] for row in predictions(run, served)]
    assert not any(answer.guaranteed for answer in answers) and not all(answer.abstained for answer in answers)


def test_evaluating_against_a_server_redoes_only_the_tuned_models_replies(run_copy, finished, serve, cli):
    before, server = predictions(run_copy), serve(finished().parent / "export", local(run_copy))
    assert cli("evaluate", run_copy, "--server.url", server.url)[0] == 0
    assert len(server.answered) >= 160
    after = predictions(run_copy)
    assert [row["verdict"] for row in after] == [row["verdict"] for row in before]
    assert [row["confidence"] for row in after] == pytest.approx([row["confidence"] for row in before], abs=1e-3)
    set_aside = {path.name for path in (run_copy / "superseded").iterdir()}
    set_aside -= {path.name for path in (finished() / "superseded").glob("*")}
    assert all(name.startswith(("evaluate.tuned.", "evaluate-", "recipe-")) for name in set_aside)
    assert cli("evaluate", run_copy, "--server=null")[0] == 0
    assert predictions(run_copy) == before


@pytest.mark.parametrize("holds", [None, "rounds/sft/model"], ids=["base", "round"])
def test_under_an_alias_an_earlier_model_is_told_by_its_replies(finished, serve, holds):
    with pytest.raises(InputError, match=r"replies .*like .* name that contains honesty-"):
        Responder(finished(), server={"url": serve("alias", local(finished(), holds)).url})


def test_under_an_alias_the_right_model_is_accepted(finished, serve):
    with Responder(finished(), server={"url": serve("alias", local(finished())).url}) as responder:
        assert_answers_as_evaluated(responder, predictions(finished())[:5])


def test_another_model_is_refused_by_name_before_any_request(finished, planted, serve):
    for name in (planted, finished(fitted=False).parent / "export", "honesty-0123456789abcdef"):
        server = serve(name)
        with pytest.raises(InputError, match="holds `"):
            Responder(finished(), server={"url": server.url})
        assert not server.answered


def quantised(model):
    """Each weight of the layers rounded to five bits, in blocks of 32."""
    for name, weight in model.model.named_parameters():
        if weight.ndim == 2 and "layers" in name:
            blocks = weight.data.view(-1, 32)
            step = blocks.abs().amax(1, keepdim=True) / 15
            blocks.copy_((blocks / step).round() * step)
    return model


@pytest.mark.parametrize("source", ["run", "export", "unnamed"])
@pytest.mark.parametrize(
    ("holds", "finding"), [("model", None), ("rounds/sft/model", "without its refusal point"), (None, "the base model")]
)
@pytest.mark.parametrize("rounded", [False, True], ids=["exact", "quantised"])
def test_a_server_that_claims_an_export_is_checked_against_it(finished, serve, source, holds, finding, rounded):
    run, export = finished(), finished().parent / "export"
    model = local(run, holds)
    name = "alias" if source == "unnamed" else read_json(export / "honesty_train.json")["served_name"]
    server = serve(name, quantised(model) if rounded else model)
    with pytest.raises(InputError, match=finding) if finding else contextlib.nullcontext():
        Responder(run if source == "run" else export, server={"url": server.url}).close()


def test_a_server_that_scores_no_prompt_is_checked_by_its_replies(finished, serve):
    export = finished().parent / "export"
    right, wrong = serve(export, local(finished())), serve(export, local(finished(), None))
    right.ignored = wrong.ignored = {"echo"}
    Responder(export, server={"url": right.url}).close()
    with pytest.raises(InputError, match="the base model"):
        Responder(export, server={"url": wrong.url})


def test_an_export_of_a_release_has_no_reference_and_still_opens(finished, serve, tmp_path):
    export = shutil.copytree(finished().parent / "export", tmp_path / "export")
    (export / "serving/reference.json").unlink()
    write_json(export / "honesty_train.json", {"served_name": "honesty-0123456789ab"})
    server = serve("honesty-0123456789ab", local(finished()))
    for source in (export, finished()):
        with Responder(source, server={"url": server.url}) as responder:
            assert_answers_as_evaluated(responder, predictions(finished())[:3])
