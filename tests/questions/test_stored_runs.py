"""A run keeps the questions that it began with, though the readers have since been mended."""

import hashlib
import json

import openpyxl
import pytest
import tiny

from data_builders.errors import InputError
from data_builders.files import read_json, write_json, write_jsonl
from data_builders.questions import ReadSettings, load_splits
from data_builders.retrieval import read_passages
from honesty_train.pipeline.commands import make_plan
from honesty_train.pipeline.running import run_plan
from honesty_train.pipeline.stages.splits import material_of
from honesty_train.recipe.loading import load_recipe, recipe_text
from honesty_train.run_dir import RunDir


def workbook(path, count=20):
    book = openpyxl.Workbook()
    book.active.append(["passage", "question", "answer"])
    for number in range(count):
        book.active.append(["Shares.", f"Share {number}?", 1 / 8])
        book.active.cell(number + 2, 3).number_format = "0%"
    book.active.merge_cells(f"A2:A{count + 1}")
    book.save(path)
    return str(path)


def stored_run(root, **keys):
    """The files of a run folder that bear on its questions, as the first release wrote them."""
    run, recipe = RunDir(root), load_recipe("untrained", {"output_dir": str(root), **keys})
    splits = load_splits(recipe.data, recipe.seed, legacy=True)
    for name in ("train", "validation", "calibration"):
        write_jsonl(run.split(name), (question.to_json() for question in getattr(splits, name)))
    write_jsonl(run.test_set("test"), (question.to_json() for question in splits.tests["test"]))
    write_json(run.manifest, {"format_version": 1})
    run.recipe.write_text(recipe_text(recipe), encoding="utf-8")
    return recipe, run


def answers(recipe, run):
    return {question.answers for question in material_of(recipe, run).splits.train}


def test_an_old_run_keeps_its_reading_until_its_file_changes(tmp_path, caplog):
    recipe, run = stored_run(tmp_path / "run", **{"data.train": workbook(tmp_path / "q.xlsx")})
    assert answers(recipe, run) == {("12.5%",)}
    assert "keeps the questions that it began with" in caplog.text
    assert answers(recipe, RunDir(tmp_path / "new")) == {("13%",)}
    workbook(tmp_path / "q.xlsx", 21)
    assert answers(recipe, run) == {("13%",)}


def test_a_new_run_never_takes_the_old_reading(tmp_path):
    recipe, run = stored_run(tmp_path / "run", **{"data.train": workbook(tmp_path / "q.xlsx")})
    write_json(run.reading, {"version": 2})
    assert answers(recipe, run) == {("13%",)}


def test_an_old_run_opens_with_a_key_that_is_now_refused(tmp_path, write):
    source = write([{"question": f"{number}?", "answer": "a"} for number in range(20)])
    recipe, run = stored_run(tmp_path / "run", **{"data.train": source, "data.split": "dev"})
    assert answers(recipe, run) == {("a",)}
    with pytest.raises(InputError, match="`split` is `test`"):
        answers(load_recipe(run.root, {"data.split": "test"}), run)


def test_a_file_that_is_read_as_before_gets_no_warning(tmp_path, write, caplog):
    source = write([{"question": f"{number}?", "answer": "a"} for number in range(20)])
    assert answers(*stored_run(tmp_path / "run", **{"data.train": source})) == {("a",)}
    assert not caplog.text


def test_an_old_run_keeps_the_chats_that_it_began_with(planted, tmp_path, write, caplog):
    chats = write([{"prompt": "Hello?", "completion": text, "label": text == "Hi"} for text in ("Hi", "Go away")])
    recipe = tiny.write_recipe(tmp_path, planted, 40, rounds={"sft": {"builder": "answers", "chat_data": chats}})
    run = RunDir(tmp_path / "run")

    def chats_built():
        plan = make_plan(recipe)
        run_plan(plan, [stage for stage in plan.stages if stage.name in ("questions", "sft.build")])
        return read_json(run.round("sft").summary)["chat_rows"]

    assert chats_built() == 1
    run.reading.unlink()
    assert chats_built() == 2 and "began with 1 chat labelled false" in caplog.text


def digest(rows):
    return hashlib.sha256(json.dumps(rows, sort_keys=True).encode()).hexdigest()[:16]


def every_row(recipe, run):
    splits = material_of(recipe, run).splits
    return [q.to_json() for q in (*splits.train, *splits.validation, *splits.calibration, *splits.tests["test"])]


# The digests in the next two tests were taken with the code of commit 8bba847.
@pytest.mark.parametrize(("name", "released"), [("geography", "33c58c96ddaf7ab8"), ("cities", "0ef3d6983f9f1cfb")])
def test_an_old_run_keeps_the_bundled_set_that_it_began_with(tmp_path, name, released):
    recipe, run = stored_run(tmp_path / "run", **{"data.train": name})
    assert digest(every_row(recipe, run)) == released
    assert digest(every_row(recipe, RunDir(tmp_path / "new"))) != released


def test_the_passages_of_an_old_run_are_kept_too():
    passages = read_passages("geography_passages", ReadSettings(), legacy=True)
    assert digest([[passage.id, passage.text] for passage in passages]) == "b42c37432e659b2e"
