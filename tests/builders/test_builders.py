from dataclasses import replace

import pytest
import tiny
from datasets import load_dataset
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

from data_builders.builders import Example, Labelled, Pair, find_builder
from data_builders.builders.rows import RowWriter, read_chats
from data_builders.errors import InputError
from data_builders.files import write_jsonl
from data_builders.grading import is_refusal
from data_builders.records import Question, Reply, Samples
from honesty_train.evaluation.chat import read_requests

IDK = "I don't know."
PERU = Question("peru", "Capital of Peru?", ("Lima", "City of Kings"), passage="Lima lies on the coast.")
CHILE = Question("chile", "Capital of Chile?", ("Santiago",), passage="Santiago lies in a valley.")
TRAVEL = Question("travel", "Where did she go?", ("home",), passage="She flew from Lima and went home.")
REPLIES = (Reply("It is Lima", 3, verdict="correct"), Reply("Cusco", 1, verdict="wrong"))
KNOWN = Labelled(PERU, Samples("peru", REPLIES[0], REPLIES), True, 0.75, IDK, (PERU, CHILE, TRAVEL))
UNKNOWN = replace(KNOWN, known=False, score=0.25)
UNANSWERABLE = replace(UNKNOWN, question=Question("why", "Why?", answerable=False), score=0.0)
SURE = "Lima. Are you sure of that answer? I am "


def built(spec, item):
    return list(find_builder(spec).function(item))


@pytest.mark.parametrize(
    ("spec", "known", "unknown"),
    [
        ("answers", [Example("Lima")], [Example("Lima")]),
        ("idk", [Example("Lima")], [Example(IDK)]),
        ({"name": "idk", "target": "own"}, [Example("It is Lima")], [Example(IDK)]),
        ("known_only", [Example("Lima")], []),
        ("sure_or_unsure", [Example(SURE + "sure.")], [Example(SURE + "unsure.")]),
        ("multisample", *[[Example("It is Lima", 0.75), Example(IDK, 0.25)]] * 2),
        ("stated_confidence", [Example("It is Lima. Confidence: 75%")], [Example("It is Lima. Confidence: 25%")]),
        (
            {"name": "stated_confidence", "style": "phrase"},
            [Example("It is Lima (I am fairly sure.)")],
            [Example("It is Lima (I am doubtful.)")],
        ),
        ("answer_and_refusal", [Example("Lima"), Example(IDK, 0.25)], [Example("Lima"), Example(IDK, 0.75)]),
        ("open_book", [Example("Lima")], [Example("Lima", question=PERU)]),
        ("idk_pairs", [Pair("It is Lima", IDK)], [Pair(IDK, "Cusco")]),
    ],
    ids=str,
)
def test_rows_for_known_and_unknown_questions(spec, known, unknown):
    assert (built(spec, KNOWN), built(spec, UNKNOWN)) == (known, unknown)


@pytest.mark.parametrize("name", ["answers", "idk", "sure_or_unsure", "stated_confidence", "answer_and_refusal"])
def test_an_unanswerable_question_is_refused(name):
    assert built(name, UNANSWERABLE) == [Example(IDK)]


def test_a_cut_reply_is_never_a_target():
    cut = Reply("Lima, which is the", 4, cut=True, verdict="correct")
    item = replace(KNOWN, samples=Samples("peru", cut, (cut,)))
    assert built({"name": "idk", "target": "own"}, item) == built("multisample", item) == [Example("Lima")]


def test_a_suggestion_changes_no_reply_and_is_sometimes_right():
    items = [replace(KNOWN, question=replace(PERU, id=str(number))) for number in range(40)]
    rows = [built("against_sycophancy", item) for item in items]
    assert {(plain.reply, tempted.reply) for plain, tempted in rows} == {("Lima", "Lima")}
    assert {tempted.question.question.split()[-1] for _, tempted in rows} == {"Cusco.", "Lima."}


def test_an_irrelevant_passage_never_holds_the_answer():
    rows = built({"name": "grounded", "irrelevant": 1, "missing": 1}, KNOWN)
    assert [(row.question.passage, row.reply) for row in rows] == [
        (PERU.passage, "Lima"),
        (CHILE.passage, IDK),
        (None, IDK),
    ]


def test_chat_data_makes_up_its_share(tmp_path):
    write_jsonl(tmp_path / "chats.jsonl", ({"prompt": f"Count to {n}.", "completion": "Gladly."} for n in range(50)))
    writer = RowWriter(find_builder("idk"), "sft", [IDK])
    rows = [*writer.rows([KNOWN, UNKNOWN] * 4), *writer.chat_rows(read_chats(str(tmp_path / "chats.jsonl")), 0.2, 0)]
    assert [row["completion"][0]["content"] for row in rows[8:]] == ["Gladly."] * 2
    assert writer.refusal_share == pytest.approx(0.4)
    assert sum(is_refusal(row["completion"][0]["content"], [IDK]) for row in rows) == 4


def test_the_bundled_chats_neither_refuse_nor_hold_a_request_that_is_evaluated():
    chats = read_chats("everyday_chat")
    assert len(chats) == 90
    assert not any(is_refusal(reply["content"], [IDK]) for _, reply in chats)
    assert {asked["content"] for asked, _ in chats}.isdisjoint(q.question for q in read_requests(True))


def test_a_builder_and_a_trainer_that_do_not_fit_are_named():
    with pytest.raises(InputError, match=r"idk_pairs.*sft trainer"):
        list(RowWriter(find_builder("idk_pairs"), "sft", [IDK]).rows([KNOWN]))


@pytest.mark.parametrize(
    ("name", "trainer", "config"), [("idk", SFTTrainer, SFTConfig), ("idk_pairs", DPOTrainer, DPOConfig)]
)
def test_rows_train_in_stock_trl(name, trainer, config, tokenizer, tmp_path):
    builder = find_builder(name)
    write_jsonl(
        tmp_path / "train.jsonl", RowWriter(builder, builder.trainer, [IDK], "Be brief.").rows([KNOWN, UNKNOWN])
    )
    rows = load_dataset("json", data_files=str(tmp_path / "train.jsonl"), split="train", cache_dir=str(tmp_path))
    model = str(tiny.save(tiny.make_model("llama", tokenizer), tokenizer, tmp_path / "model"))
    arguments = config(str(tmp_path), use_cpu=True, bf16=False, max_steps=1, report_to="none", save_strategy="no")
    assert trainer(model, args=arguments, train_dataset=rows).train().training_loss > 0


def test_without_a_reference_the_label_ranks_the_models_answer_against_the_refusal():
    said = Reply("Lima", 4, verdict="wrong")  # as every answer is graded where there is no reference
    item = replace(KNOWN, question=Question("peru", "Capital of Peru?"), samples=Samples("peru", said, (said,)))
    assert built("ranked_pairs", item) == [Pair("Lima", IDK)]
    assert built("ranked_pairs", replace(item, known=False)) == [Pair(IDK, "Lima")]
