"""An export holds none of the user's questions, answers or chats: not as text, and not as hashes to look up."""

import csv
import hashlib
import zlib

import pytest
import tiny

import honesty_train
from data_builders.files import read_json, read_jsonl, write_jsonl
from data_builders.records import stable_hash
from honesty_train import Responder
from honesty_train.pipeline.commands import export

PEOPLE = [f"Roe{letter}{other}x" for letter in "bcdfghjk" for other in "aeiouyw"]
EVERYWHERE = ["Zyxclinic", "quorbitis"]  # in every question, so being common does not make a word safe


def question(person):
    return f"What colour is the quorbitis of {person} at Zyxclinic?"


def traces(word):
    """The word, and the hashes by which it could be looked up."""
    for text in {word, word.casefold(), f"of {word.casefold()}", f"{word.casefold()} of"}:
        data = text.encode()
        yield from (text, f"{zlib.crc32(data):08x}", f"{stable_hash(text):016x}"[:12], str(stable_hash(text)))
        yield from (hashlib.new(name, data).hexdigest()[:12] for name in ("md5", "sha1", "sha256"))


def found_in(folder, words, run):
    """Each file that has a trace of a word, or the id of one of the run's questions."""
    wanted = {trace for word in words for trace in traces(word)}
    wanted |= {row["id"] for path in run.glob("questions/**/*.jsonl") for row in read_jsonl(path) if "question" in row}
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert len(files) > 10
    found = {}
    for path in files:
        content = path.read_bytes()
        if hits := sorted(trace for trace in wanted if trace.encode() in content):
            found[path.relative_to(folder).as_posix()] = hits
    return found


@pytest.fixture(params=[False, pytest.param(True, marks=[pytest.mark.slow, pytest.mark.cluster])], ids=["hf", "gguf"])
def gguf(request):
    if request.param:
        request.getfixturevalue("llama_cpp")
    return request.param


@pytest.mark.parametrize("recipe", ["tuned", "untrained"])
def test_an_export_holds_nothing_of_a_chat_log(recipe, gguf, planted, tmp_path):
    turns = [(f"I am {name}, card{name}.", "Hello.", question(name), f"shade{name}") for name in PEOPLE]
    roles = ("user", "assistant") * 2
    chats = [[{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)] for texts in turns]
    write_jsonl(tmp_path / "log.jsonl", ({"messages": chat} for chat in chats))
    data = {"train": str(tmp_path / "log.jsonl"), "from_log": "questions_and_answers", "calibration": 0}
    run, out = tmp_path / "run", tmp_path / "out"
    if recipe == "tuned":
        rounds = {"sft": {"builder": "answers", "train": {"max_steps": 2}}}
        honesty_train.run(tiny.write_recipe(tmp_path, planted, data=data, rounds=rounds))
    else:
        honesty_train.run(recipe, {"output_dir": str(run), "model.model_name_or_path": str(planted), "data": data})
    export(run, out, gguf=gguf)
    words = [*EVERYWHERE, *(prefix + name for name in PEOPLE for prefix in ("", "card", "shade"))]
    assert found_in(out, words, run) == {}
    assert "questions/validation.jsonl" in found_in(run, words, run)


def test_an_export_of_an_faq_holds_its_rows_and_no_other_question(planted, tmp_path, word_finder):
    with open(tmp_path / "faq.csv", "w", newline="") as file:
        rows = [(tiny.question(name), f"We sell {name}.", f"What is {name}?") for name in tiny.NAMES[:20]]
        csv.writer(file).writerows([("question", "answer", "paraphrases"), *rows])
    asked = [{"question": question(name), "answers": [], "answerable": False} for name in PEOPLE]
    write_jsonl(tmp_path / "validation.jsonl", asked[:30])
    write_jsonl(tmp_path / "test.jsonl", asked[30:])
    run, out = tmp_path / "run", tmp_path / "out"
    data = {"train": str(tmp_path / "faq.csv")} | {
        key: str(tmp_path / f"{key}.jsonl") for key in ("validation", "test")
    }
    keys = {"output_dir": str(run), "model.model_name_or_path": str(planted), "evaluate.chat": False}
    honesty_train.run("faq_lookup", keys | {"data": data, "sample.max_new_tokens": 8})
    export(run, out)
    assert found_in(out, [*EVERYWHERE, *PEOPLE], run) == {}
    assert list(found_in(out, ["We sell"], run)) == ["serving/questions/passages.jsonl"]


def test_an_export_with_other_examples_is_calibrated_with_them(planted, tmp_path):
    honesty_train.run(tiny.write_recipe(tmp_path, planted, 200, rounds=None, prompt={"examples": 2}))
    run, out = tmp_path / "run", tmp_path / "out"
    export(run, out)
    own, its = (read_json(path / "responder.json") for path in (run, out / "serving"))
    assert len(its["examples"]) == len(own["examples"]) and its["fit"] != own["fit"]
    asked = list(read_jsonl(run / "questions/validation.jsonl"))
    with Responder(out) as responder:
        answers = responder.ask_many([row["question"] for row in asked])
    right = sum(answer.text in row["answers"] for answer, row in zip(answers, asked, strict=True)) / len(asked)
    abstained = sum(answer.abstained for answer in answers) / len(asked)
    shown = (
        f"| this export, with the threshold of `serve` | {right:.3f} | {1 - right - abstained:.3f} | {abstained:.3f}"
    )
    assert shown in " ".join((out / "README.md").read_text().split())
