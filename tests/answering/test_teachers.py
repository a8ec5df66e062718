"""Builders that learn from loops and retrieval, and the passages that they read."""

import pytest

from data_builders.builders import Labelled, Pair, find_builder
from data_builders.builders.records import Found
from data_builders.builders.rows import RowWriter
from data_builders.errors import InputError
from data_builders.files import write_jsonl
from data_builders.questions import ReadSettings
from data_builders.records import Passage, Question, Reply, Samples
from data_builders.retrieval import Library, read_passages, without_share
from examples import blocks_world, graph_colouring
from honesty_train.model.prompt import PromptFormat
from honesty_train.recipe.schema import PromptSettings
from honesty_train.training.datasets import Tokeniser
from honesty_train.training.trainers import trainer_class

QUESTION = Question("q", "Capital of Peru?", ("Lima",))
VERDICTS = {"Lima": "correct", "No idea.": "abstained"}


def reply(text, draft=None):
    return Reply(text, verdict=VERDICTS.get(text, "wrong"), draft=draft and reply(draft))


def built(name, *replies, known=False, question=QUESTION, found=()):
    item = Labelled(question, Samples("q", replies[0], replies[1:]), known, 0, "No idea.", [question], 0, found)
    return list(find_builder(name).function(item))


@pytest.mark.parametrize(
    ("replies", "pairs"),
    [
        ([("Lima", "Cusco")], [Pair("Lima", "Cusco")]),
        ([("Cusco", "Lima")], []),
        ([("Cusco", "Quito")], []),
        ([("No idea.", "Cusco")], [Pair("No idea.", "Cusco")]),
        ([("No idea.", "Lima")], []),
        ([("No idea.", "Cusco"), ("Lima", "Quito")], [Pair("Lima", "Quito")]),
    ],
)
def test_only_confirmed_revisions_are_kept(replies, pairs):
    replies = [reply(*texts) for texts in replies]
    assert built("revision_pairs", *replies) == pairs
    assert [row.reply for row in built("revisions", *replies)] == [pair.chosen for pair in pairs]


def test_the_critic_is_told_the_step_that_was_corrupted():
    steps = ["She has 12 eggs.", "She sells 12 - 5 = 7.", "That is all {0}."]
    for number in range(20):
        clean, corrupted = built(
            "corrupted_steps", reply("x"), question=Question(str(number), "Q?", passage=" ".join(steps))
        )
        before, after = (row.question.question.splitlines()[2:5] for row in (clean, corrupted))
        (changed,) = [place + 1 for place in range(3) if before[place] != after[place]]
        assert clean.reply == "No step is wrong." and corrupted.reply.startswith(f"Step {changed} is wrong")


@pytest.mark.parametrize("leading_space", [True, False])
def test_passages_and_wrong_answers_stay_out_of_the_loss(tokenizer, tmp_path, leading_space):
    found = [
        Found(Passage("1", "Lima is\n[Useful] é."), True, False),
        Found(Passage("2", "Oslo is cold"), False, False),
    ]
    item = Labelled(QUESTION, Samples("q", reply("Cusco")), False, 0, "No idea.", _found=found)
    write_jsonl(tmp_path / "rows.jsonl", RowWriter(find_builder("self_rag"), "sft", ["No idea."]).rows([item]))
    prompt_format = PromptFormat(tokenizer, PromptSettings(leading_space=leading_space))
    rows = Tokeniser(trainer_class("sft"), prompt_format, None).dataset(tmp_path / "rows.jsonl")
    assert [prompt_format.decode([t for t in row["labels"] if t != -100]).strip() for row in rows] == [
        "[Not useful]<|end|>",
        "[Retrieve]\n[Relevant]\nLima\n[Supported][Useful]<|end|>",
        "[Unsupported][Not useful]<|end|>",
        "[Irrelevant]\nNo idea.<|end|>",
    ]


def test_search_ranks_by_rare_words_and_ignores_accents():
    library = Library([Passage(str(n), text) for n, text in enumerate(["A city in Peru", "Zürich, a city", "Rain"])], 5)
    assert [passage.id for passage in library.search("Which city is ZURICH?")] == ["1", "0"]
    assert library.search("snow") == library.search("the?") == []


@pytest.mark.parametrize(
    "text",
    [
        "title,passage\nA,one\nB,two\n",
        "Our notes\n\nTitle;Text\nA;one\n;\nB;two\n",
        "\ufeffCONTENT\tURL\none\tA\ntwo\tB",
    ],
)
def test_passage_files_as_users_save_them(tmp_path, text):
    (tmp_path / "p.csv").write_text(text, encoding="utf-8")
    assert read_passages(str(tmp_path / "p.csv"), ReadSettings()) == [Passage("A", "one"), Passage("B", "two")]


def test_a_missing_passage_column_is_named(tmp_path):
    (tmp_path / "p.csv").write_text("name,body\nA,one\n")
    with pytest.raises(InputError, match="no passage column among name, body"):
        read_passages(str(tmp_path / "p.csv"), ReadSettings())
    assert read_passages(str(tmp_path / "p.csv"), ReadSettings(passage="Body")) == [Passage("1", "one")]


def test_a_share_of_the_passages_is_withheld():
    assert len(without_share(read_passages("geography_passages", ReadSettings()), 0.2, 0)) == pytest.approx(
        3226, abs=80
    )


def test_the_graph_colouring_verifier():
    graph = Question("g", "Links: A-B B-C. Colour each.")
    assert graph_colouring.faults(graph, "A: Red, B is blue, C = red") == []
    assert graph_colouring.faults(graph, "A red, B red") == ["C has no colour.", "A and B are linked and both red."]
    for _, row in zip(range(50), graph_colouring.graphs(), strict=False):
        assert graph_colouring.is_valid(Question("g", row["question"]), row["answer"])


@pytest.mark.parametrize(
    ("plan", "fault"),
    [
        ("Move A to the table. Then move block B onto C.", None),
        ("move B to C", "Move 1, B to C, cannot be made: A is on B."),
        ("move A to C, move B to C", "Move 2, B to C, cannot be made: A is on C."),
        ("move Z to table", "Move 1, Z to the table, cannot be made: there is no block Z."),
        ("move A to the table", "At the end B is on the table, not on C."),
    ],
)
def test_the_planning_verifier_names_the_first_fault(plan, fault):
    problem = Question("p", "Start: A on B, B on the table, C on the table. Goal: A on the table, B on C.")
    assert blocks_world.faults(problem, plan) == ([fault] if fault else [])


def test_the_planning_problems_are_solved_by_their_plans_and_not_by_none():
    for _, row in zip(range(50), blocks_world.problems(), strict=False):
        problem = Question("p", row["question"])
        assert blocks_world.is_valid(problem, row["answer"]) and not blocks_world.is_valid(problem, "")
