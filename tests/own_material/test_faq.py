"""The recipes `faq` and `faq_lookup`, and documents as a source, on the tiny model."""

import csv
import re
from pathlib import Path

import pytest
import tiny
from openpyxl import load_workbook
from safetensors.torch import load_file

import honesty_train
from data_builders.faq import row_key
from data_builders.files import read_json, read_jsonl
from data_builders.grading.graders import quote
from data_builders.records import Passage, Question, Reply, Samples
from data_builders.retrieval import Library
from honesty_train import InputError, Responder
from honesty_train.answering.finder import Finder, Reranker, renamed
from honesty_train.confidence import AbstentionPolicy
from honesty_train.evaluation.faq import lookup_wins
from honesty_train.evaluation.systems import Graded
from honesty_train.judges.embeddings import EmbeddingModel
from honesty_train.judges.entailment import EntailmentModel
from honesty_train.judges.reader import Reader
from honesty_train.model.local import LocalModel
from honesty_train.pipeline.commands import make_plan
from honesty_train.pipeline.material.from_documents import first_answered
from honesty_train.pipeline.material.rewording import same_meaning
from honesty_train.pipeline.stages.evaluation import measure
from honesty_train.recipe.schema import FaqSettings

LISTED, UNLISTED = tiny.NAMES[:400:10], tiny.NAMES[405:500:10]
ROWS = {name: f"We sell {name} in {tiny.FACTS[name]}." for name in LISTED}


def write_sheet(path, rows=ROWS, extra=()):
    lines = [(tiny.question(name), answer, f"colour is {name}? | What is {name}?") for name, answer in rows.items()]
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("question", "answer", "paraphrases"), *lines, *extra])
    return path


@pytest.fixture
def keys(planted, tmp_path, word_finder):
    return {
        "output_dir": str(tmp_path / "run"),
        "model": {"model_name_or_path": str(planted), "dtype": "float32"},
        "data.train": str(write_sheet(tmp_path / "faq.csv")),
        "evaluate.chat": False,
        "sample.max_new_tokens": 8,
    }


def flags(keys):
    model = keys["model"]["model_name_or_path"]
    return [f"--model.model_name_or_path={model}", *(f"--{key}={keys[key]}" for key in keys if key != "model")]


def test_an_faq_answers_from_its_rows_and_follows_its_file(keys, tmp_path, cli, caplog):
    small = {"anchor": False, "data.mix_in": [], "train.max_steps": 30, "train.learning_rate": 1e-2}
    metrics = honesty_train.run("faq", keys | small | {"faq": {"declined": 0.98}})
    for system in ("tuned", "lookup"):
        shares = metrics["faq"]["systems"][system]
        assert shares["right"] > 0.9 and shares["near_misses_declined"] > 0.6
    assert metrics["faq"]["systems"]["base"]["near_misses_declined"] == 0
    section = re.search(r'<section id="faq">.*?</section>', (tmp_path / "run/report.html").read_text(), re.S)[0]
    chosen = "did as well on validation, so it" if metrics["served"] == "lookup" else "The tuned model"
    assert f"{chosen} is what <code>ask</code>" in section
    assert cli("export", tmp_path / "run", tmp_path / "export")[0] == 0

    changed, removed, added = LISTED[0], LISTED[1], UNLISTED[0]
    with Responder(tmp_path / "run") as responder:
        answers = responder.ask_many([tiny.question(name) for name in LISTED])
        assert [(a.text, a.citation.id) for a in answers] == [(ROWS[name], tiny.question(name)) for name in LISTED]
        assert sum(answer.abstained for answer in responder.ask_many([*map(tiny.question, UNLISTED)])) >= 7
        own = responder.ask("Write me a poem about the sea.")
        assert own.citation is None and own.confidence is None and own.trace[-1].name == "chat"

        rows = {name: ROWS[name] for name in LISTED[2:]} | {changed: "It is now mauve.", added: "It comes in rust."}
        write_sheet(tmp_path / "faq.csv", rows)
        assert [responder.ask(tiny.question(name)).text for name in (changed, added)] == [rows[changed], rows[added]]
        assert responder.ask(tiny.question(removed)).text != ROWS[removed]
        (tmp_path / "faq.csv").write_text("question,answer\n")
        assert responder.ask(tiny.question(added)).text == rows[added] and "earlier rows stay" in caplog.text

    new = write_sheet(tmp_path / "new.csv", rows)
    assert cli("ask", tmp_path / "export", tiny.question(changed))[1].startswith(ROWS[changed])
    assert cli("ask", tmp_path / "export", tiny.question(changed), f"--faq={new}")[1].startswith(rows[changed])


@pytest.mark.parametrize(("tuned", "wins"), [((0.6, 0.1), True), ((0.7, 0.3), True), ((0.7, 0.1), False)])
def test_lookup_wins_unless_the_tuned_model_is_ahead(tuned, wins):
    validation = {
        "tuned": dict(zip(("correct", "wrong"), tuned, strict=True)),
        "lookup": {"correct": 0.6, "wrong": 0.1},
    }
    assert lookup_wins(validation, wrong_cost=1) == wins


@pytest.mark.slow
@pytest.mark.parametrize("winner", ["lookup", "tuned"])
def test_the_winner_on_validation_is_asked_and_exported(keys, tmp_path, cli, monkeypatch, winner):
    monkeypatch.setattr(measure, "lookup_wins", lambda *_: winner == "lookup")
    metrics = honesty_train.run("faq", keys | {"anchor": False, "data.mix_in": [], "train.max_steps": 2})
    assert metrics["served"] == winner and cli("export", tmp_path / "run", tmp_path / "export")[0] == 0
    base = load_file(Path(keys["model"]["model_name_or_path"]) / "model.safetensors")
    exported = load_file(tmp_path / "export/model.safetensors")
    assert all(exported[name].equal(base[name].to(exported[name])) for name in base) == (winner == "lookup")
    measured = next(row for row in read_jsonl(tmp_path / f"run/predictions/test/{winner}.jsonl") if row["answerable"])
    for folder in ("run", "export"):
        with Responder(tmp_path / folder) as responder:
            assert responder.ask(measured["question"]).confidence == pytest.approx(measured["confidence"], abs=1e-3)


@pytest.mark.slow
def test_an_export_follows_a_sheet_that_needs_reading_keys(keys, tmp_path, cli):
    sheet = tmp_path / "faq.csv"
    sheet.write_text(sheet.read_text().replace("question,answer", "Frage,Antwort"))
    honesty_train.run("faq_lookup", keys | {"data.question": "Frage", "data.answers": "Antwort"})
    assert cli("export", tmp_path / "run", tmp_path / "export")[0] == 0
    sheet.write_text(sheet.read_text().replace(ROWS[LISTED[0]], "It is mauve."))
    assert cli("ask", tmp_path / "export", tiny.question(LISTED[0]), f"--faq={sheet}")[1].startswith("It is mauve.")


def test_rows_keep_to_one_split_and_a_repeated_row_is_no_near_miss(keys, tmp_path):
    twin = (f"What colour is the {LISTED[0]}?", ROWS[LISTED[0]], "a | b")
    write_sheet(tmp_path / "faq.csv", extra=[twin])
    honesty_train.run("faq_lookup", keys | {"data.validation": 0.4, "data.calibration": 0.2})
    splits = make_plan(tmp_path / "run").splits
    groups = [
        {q.group for q in part}
        for part in (splits.train, splits.validation, splits.calibration, *splits.tests.values())
    ]
    assert sum(map(len, groups)) == len(set().union(*groups)) == len(ROWS) + 1
    assert len(splits.calibration) == len(groups[2])  # one question of each row
    assert not {tiny.question(name) for name in LISTED} & {q.question for q in splits.tests["test"] if q.answerable}
    assert all(q.passage and row_key(Passage("", q.passage)) != q.group for q in splits.train if not q.answerable)
    without = {row["question"] for row in read_jsonl(tmp_path / "run/near_misses.jsonl") if not row["near_misses"]}
    assert without == {twin[0], tiny.question(LISTED[0])}


def test_the_threshold_declines_the_share_of_near_misses_that_is_asked_for(keys, tmp_path):
    thresholds = []
    for declined in (0.3, 0.95):
        honesty_train.run("faq_lookup", keys | {"faq": {"declined": declined, "min_confidence": 0}})
        thresholds.append(read_json(tmp_path / "run/responder.json")["threshold"])
    assert thresholds[0] < thresholds[1]


def test_the_dry_run_says_what_a_small_sheet_cannot_give(keys, tmp_path, cli):
    write_sheet(tmp_path / "faq.csv", dict(list(ROWS.items())[:20]))
    status, _, errors = cli("run", "faq", *flags(keys), "--dry_run")
    assert status == 0 and "Only 9 rows set the threshold" in errors and not (tmp_path / "run").exists()
    guarantee = ["--evaluate.max_error_rate=0.1", "--data.calibration=2"]
    status, _, errors = cli("run", "faq", *flags(keys), *guarantee, "--dry_run")
    assert status == 2 and "too small to certify" in errors
    assert "too few wordings" in cli("run", "own_knowledge", *flags(keys), "--dry_run")[2]


def test_a_near_miss_that_the_user_rejects_in_the_pilot_is_left_out(keys, tmp_path, cli):
    def near_misses():
        splits = make_plan("faq_lookup", keys).splits
        return {q.group for q in (*splits.train, *splits.validation, *splits.tests["test"]) if not q.answerable}

    assert cli("pilot", "faq_lookup", *flags(keys))[0] == 0
    before, book = near_misses(), load_workbook(tmp_path / "run/pilot.xlsx")
    _, first, *_ = book["Written questions"].rows
    first[3].value = "No "
    book.save(tmp_path / "run/pilot.xlsx")
    assert cli("pilot", "faq_lookup", *flags(keys))[0] == 0  # which keeps the mark
    name = first[2].value.split()[-1].rstrip("?")
    assert before - near_misses() == {row_key(Passage("", f"{tiny.question(name)}\n{ROWS[name]}"))}
    first[3].value = "maybe"
    book.save(tmp_path / "run/pilot.xlsx")
    with pytest.raises(InputError, match="row 2: `keep` is 'maybe'"):
        near_misses()


@pytest.fixture
def documents(tmp_path, monkeypatch, request):
    """And a writer that asks about each section's subject: for its colour, unless the test gives another wording."""
    from reportlab.pdfgen.canvas import Canvas

    generate = LocalModel.generate

    def write(self, prompts, ids, settings, seed, **options):
        texts = list(map(self.format.decode, prompts))
        if "Write a question" not in texts[0]:
            return generate(self, prompts, ids, settings, seed, **options)
        names = [re.findall(r"We sell (\w+)", text)[-1] for text in texts]
        asked = map(getattr(request, "param", tiny.question("{}")).format, names)
        return [Samples(i, Reply("What is this?"), (Reply(text),)) for i, text in zip(ids, asked, strict=True)]

    monkeypatch.setattr(LocalModel, "generate", write)
    folder = tmp_path / "docs"
    folder.mkdir()
    (folder / "range.md").write_text("".join(f"# {name}\n\n{ROWS[name]}\n\n" for name in LISTED[1:]))
    page = Canvas(str(folder / "leaflet.pdf"))
    page.drawString(72, 700, ROWS[LISTED[0]])
    page.save()
    return str(folder)


@pytest.mark.parametrize("documents", ["Do you sell {}?"], indirect=True)
def test_a_folder_of_documents_goes_to_a_cited_answer(keys, documents, tmp_path, cli):
    given = flags(keys | {"data.train": documents})
    assert "will first write questions from 40 passages" in cli("run", "faq_lookup", *given, "--dry_run")[2]
    assert cli("run", "faq_lookup", *given)[0] == 0
    with Responder(tmp_path / "run") as responder:
        pdf, markdown = responder.ask_many([f"Do you sell {name}?" for name in LISTED[:2]])
    assert (pdf.text, pdf.citation.id) == (ROWS[LISTED[0]], "leaflet.pdf, page 1")
    assert (markdown.text, markdown.citation.id) == (ROWS[LISTED[1]], f"range.md, {LISTED[1]}")
    (tmp_path / "docs/torn.pdf").write_bytes(b"%PDF-1.4 and no more")
    status, _, errors = cli("run", "faq_lookup", *given)
    assert status == 2 and "torn.pdf" in errors


def test_documents_beside_a_sheet_are_said_to_be_left_out(keys, documents, tmp_path, cli):
    write_sheet(tmp_path / "docs/faq.csv")
    printed = cli("run", "faq_lookup", *flags(keys | {"data.train": documents}), "--dry_run")[2]
    assert "its documents are left out, such as leaflet.pdf, range.md" in printed


def test_documents_show_what_a_model_does_not_know(keys, documents, tmp_path):
    probing = {"data.train": documents, "prompt": {"passages": False, "system": None, "examples": 0}}
    probing |= {"prompt.reply_prefix": None, "prompt.leading_space": False, "label": "greedy"}
    honesty_train.run("untrained", keys | probing | {"rounds.sft.builder": "idk", "train.max_steps": 1})
    rows = list(read_jsonl(tmp_path / "run/rounds/sft/train.jsonl"))
    names = {row["prompt"][-1]["content"].split()[-1][:-1]: row["completion"][0]["content"] for row in rows}
    assert all(row["prompt"][-1]["content"].startswith("What colour") for row in rows)
    agreeing = [reply == (tiny.FACTS[name] if name in tiny.KNOWN else "I don't know.") for name, reply in names.items()]
    assert len(agreeing) > 20 and sum(agreeing) > 0.85 * len(agreeing)


@pytest.mark.parametrize(
    ("reply", "right"),
    [
        ("Yes. It is free and takes 40 minutes.", True),
        ("It is free and takes 40 minutes.", True),
        ("Yes.", False),
        ("It is free and takes", False),
        ("Yes. It is free and takes 50 minutes.", False),
    ],
)
def test_a_quote_is_whole_sentences_of_the_reference(reply, right):
    assert quote(Question("q", "Do I need an induction?", ("Yes. It is free and takes 40 minutes.",)), reply) == right


@pytest.mark.download
@pytest.mark.slow
def test_the_real_models_find_read_and_check():
    embeddings, reader = EmbeddingModel(), Reader()
    rows = [Passage("a", "Is there parking?\nWe have 60 spaces."), Passage("b", "Can I hire a towel?\nYes, for £2.")]
    asked = "Where do cars go?"
    assert Library(rows, 1).search(asked) == [] and Library(rows, 1, embeddings.embed).search(asked) == rows[:1]
    assert embeddings.weakest_match("Can I rent a towel?", rows[1].text) > 0.5
    assert embeddings.weakest_match("Can I hire goggles?", rows[1].text) < 0.5

    sentence = "The night ferry leaves from pier 4."
    written = ["Who is the captain?", "What does this say?", "Where does the night ferry leave from?"]
    assert first_answered(written, Passage("", sentence), sentence, reader) == [
        {"question": written[2], "answer": "pier 4"}
    ]

    question = Question("q", "How long does the battery take to charge?")
    texts = ["How long does the battery last?", "How much time does it take to charge the battery?"]
    assert same_meaning(question, texts, embeddings, EntailmentModel()) == texts[1:]


@pytest.fixture(scope="module")
def reranking():
    """A finder with the real models, and its rows."""
    sheet = {
        "How do I cancel my membership?": "Write to us a month ahead.",
        "How do I freeze my membership?": "Ask at the desk.",
        "How deep is the pool?": "Two metres.",
        "Opening hours": "The doors close at 9 pm. The cafe shuts at five.",
    }
    embeddings, rows = EmbeddingModel(), [Passage(asked, f"{asked}\n{answer}") for asked, answer in sheet.items()]
    return Finder(Library(rows, 3, embeddings.embed), embeddings, Reader(), Reranker(), EntailmentModel()), rows


@pytest.mark.download
@pytest.mark.slow
def test_reranking_takes_a_rewording_and_not_a_near_miss(reranking):
    finder, rows = reranking
    for asked, row in (("How can I end my membership?", rows[0]), ("When does the cafe shut?", rows[3])):
        match = finder.best_match(asked)
        assert match.row == row and match.support > 0
    assert finder.best_match("How do I upgrade my membership?").support < 0


@pytest.mark.download
@pytest.mark.slow
@pytest.mark.xfail(strict=True, raises=AssertionError, reason="a known limit: it takes the row on freezing")
def test_reranking_declines_a_near_miss_that_is_like_one_row_alone(reranking):
    finder, rows = reranking
    assert finder.best_match("How can I end my membership?", hidden=row_key(rows[0])).support < 0


@pytest.mark.download
@pytest.mark.slow
def test_what_is_said_of_one_product_alone_is_a_near_miss_for_another(reranking):
    sheet = {
        "How much does the Tarn cost?": "It costs $240.",
        "How much does the Fell cost?": "It costs $310.",
        "How much does the Fell weigh?": "It weighs two kilos.",
        "How do I pitch a tent?": "Peg the corners first.",
        "Do you ship abroad?": "Only within Europe.",
    }
    own, rows = reranking[0], [Passage(asked, f"{asked}\n{answer}") for asked, answer in sheet.items()]
    finder = Finder(Library(rows, 3, own.embeddings.embed), own.embeddings, own.reader, own.reranker, own.entailer)
    assert finder.best_match("how much does the tarn weigh").support < -2
    match = finder.best_match("What is the price of the Tarn?")
    assert match.row == rows[0] and match.support > 0


@pytest.mark.parametrize(
    ("own", "rival", "texts"),
    [
        ("What does the Tarn cost?", "How heavy is the Fell?", ["how heavy is the Fell"]),
        ("What does the Tarn cost?", "Is the Tarn warmer than the Fell?", []),
        ("What Does The Tarn Cost?", "How Heavy Is The Fell?", []),
    ],
)
def test_a_question_is_renamed_only_for_a_row_on_another_thing(own, rival, texts):
    row, other = (Passage(heading, f"{heading}\nYes.") for heading in (own, rival))
    assert [text for text, _ in renamed("how heavy is the tarn", row, [row, other])] == texts


def test_a_reranked_row_has_less_support_beside_close_rivals(word_finder):
    def support(*others):
        rows = [Passage(name, f"{name}?\nIt is so.") for name in ("what size is the red tent", *others)]
        embeddings = EmbeddingModel()
        finder = Finder(Library(rows, 3, embeddings.embed), embeddings, Reader(), Reranker())
        match = finder.best_match("what size is the red tent")
        assert match.row == rows[0]
        return match.support

    assert support("what size is the blue tent", "what price is the red tent") < support() < support("who", "why")


def test_the_threshold_declines_its_share_of_near_misses_and_keeps_to_its_floor():
    confidences, row = [0.01, 0.02, 0.1, 0.6], Passage("a", "A row.")
    questions = [Question(str(n), "Is it so?", answerable=False) for n in range(4)]
    validation = Graded(questions, [Reply("So.", citation=row)] * 4, ["wrong"] * 4, ["wrong"] * 4, {})
    for declined, floor, expected in ((0.75, 0, 0.1), (0.75, 0.25, 0.25), (0.9, 0.25, 0.6)):
        settings = FaqSettings(declined=declined, min_confidence=floor)
        answers, near_misses = validation.answers(confidences), validation.near_misses(confidences)
        assert AbstentionPolicy(None).for_faq(answers, near_misses, settings, 1).threshold == pytest.approx(expected)


def test_a_run_that_is_resumed_after_an_edit_equals_a_new_one(keys, tmp_path):
    honesty_train.run("faq_lookup", keys)
    repeats = [(f"Tell me the colour of {name}?", ROWS[name], f"Say {name}? | And {name}?") for name in LISTED[:20]]
    write_sheet(tmp_path / "faq.csv", extra=repeats)
    resumed = honesty_train.run("faq_lookup", keys)
    new = honesty_train.run("faq_lookup", keys | {"output_dir": str(tmp_path / "new")})
    for name in ("questions/validation.jsonl", "questions/test/test.jsonl"):
        assert (tmp_path / "run" / name).read_text() == (tmp_path / "new" / name).read_text()
    assert resumed["faq"] == new["faq"]
