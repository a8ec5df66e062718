import datetime
import gzip
import json
import subprocess
import sys
import zipfile

import openpyxl
import pytest

from data_builders.errors import InputError
from data_builders.questions import ReadSettings, read_questions, read_rows
from data_builders.records import Passage
from data_builders.retrieval import read_passages

CSV = "question,answer\nWhich café?,None\nWhich agent?,007\nWhich code?,NA\nWhich year?,1945\n"
PAIRS = [("Which café?", "None"), ("Which agent?", "007"), ("Which code?", "NA"), ("Which year?", "1945")]
ROWS = [{"question": question, "answer": answer} for question, answer in PAIRS]
COLUMNS = {key: [row[key] for row in ROWS] for key in ROWS[0]}
JSONL = "".join(json.dumps(row) + "\n" for row in ROWS)
BODY = CSV.partition("\n")[2]


def pairs(source, **keys):
    return [(q.question, *q.answers) for q in read_questions(str(source), ReadSettings(**keys))]


SAVED = {
    "semicolons.csv": (CSV.replace(",", ";"), {}),
    "tabs.tsv": (CSV.replace(",", "\t"), {}),
    "spaces.csv": (CSV.replace(",", ", "), {}),
    "excel.csv": ("\ufeffsep=;\r\n" + CSV.replace(",", ";").replace("\n", "\r\n"), {}),
    "mac.csv": (CSV.replace("\n", "\r"), {}),
    "title.csv": ("Questions,\nTopic,Mixed\n,\n" + CSV + ",\n\n", {}),
    "upper.CSV": ("QUESTION , Correct Answer\n" + BODY, {}),
    "trailing.csv": ("question,answer\n" + BODY.replace("\n", ",\n"), {}),
    "joined.csv": (CSV.replace("Which code", "\ufeffquestion,answer\nWhich code"), {}),
    "german.csv": ("Quiz\nFrage,Antwort\n" + BODY, {"question": "frage", "answers": "Antwort"}),
    "headerless.csv": (BODY, {"question": 0, "answers": 1}),
    "numbered.csv": ("0,1\n" + BODY, {"question": 0, "answers": 1}),
    "windows.csv": (CSV.encode("cp1252"), {"encoding": "cp1252"}),
    "unicode.txt": (CSV.replace(",", "\t").encode("utf-16"), {"encoding": "utf-16"}),
    "marked.csv": (CSV.encode("utf-16"), {}),
    "big_endian.csv": (("\ufeff" + CSV).encode("utf-16-be"), {}),
    "marked.jsonl": (JSONL.encode("utf-16"), {}),
    "marked.json": (json.dumps(ROWS, indent=2).encode("utf-16"), {}),
    "marked.tsv.gz": (gzip.compress(CSV.replace(",", "\t").encode("utf-16"), mtime=0), {}),
    "mark_beats_key.csv": (CSV.encode("utf-8-sig"), {"encoding": "cp1252"}),
    "utf32.csv": (CSV.encode("utf-32"), {"encoding": "utf-32"}),
    "fenced.csv": (f"```csv\n{CSV}```\n", {}),
    "q.csv.gz": (gzip.compress(CSV.encode(), mtime=0), {}),
    "lines.json": ("\n" + JSONL.replace("\n", "\r\n\r\n"), {}),
    "array.jsonl": (json.dumps(ROWS), {}),
    "wrapped.json": (json.dumps({"tags": ["x"], "questions": ROWS}), {}),
    "splits.json": (json.dumps({"train": ROWS[:1], "dev": ROWS}), {"split": "dev"}),
    "columns.json": (json.dumps(COLUMNS), {}),
    "pandas.json": (json.dumps({key: dict(enumerate(column)) for key, column in COLUMNS.items()}), {}),
    "pandas_split.json": (json.dumps({"columns": list(COLUMNS), "index": [0, 1, 2, 3], "data": PAIRS}), {}),
    "by_id.json": (json.dumps({f"n{i}": row for i, row in enumerate(ROWS)}), {}),
    "jq.json": ("\n".join(json.dumps(row, indent=2) for row in ROWS), {}),
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them(write, name):
    content, keys = SAVED[name]
    assert pairs(write(content, name), **keys) == PAIRS


BROKEN = {
    "windows.csv": (CSV.encode("cp1252"), "line 2.*encoding.*cp1252"),
    "no_bom.csv": ("question,answer\nA?,b\n".encode("utf-16-le"), "UTF-16"),
    "comma.csv": ("question,answer\nA?,b\nWell, who?,Ann\n", "row 3 has 3 cells.*quotes"),
    "shifted.csv": ("question,answer,topic\nA?,b,\nWell, who?,Ann,\n", "row 3 has 4 cells"),
    "quote.csv": ('question,answer\n"Who?,Ann\nWhat?,b\n', "row 2.*not closed"),
    "blank.csv": ("question,answer\nA?,b\n\nC?,\n", "row 4: the answer is empty"),
    "twice.csv": ("question,answer,Answer\nA?,b,c\n", "two columns"),
    "unknown.csv": ("question,Antwort\nA?,b\n", "`Antwort`.*answers: NAME"),
    "headerless.csv": (BODY, "question: 0"),
    "empty.csv": ("", "no questions"),
    "cut.jsonl": (JSONL[:-5], "line 4.*not valid JSON"),
    "missing.jsonl": ('{"question": "A?"}\n' + JSONL, "line 1: this row has no answer"),
    "twice.jsonl": (JSONL + '{"question": "A?", "answer": 1, "answer": 2}', "line 5.*twice"),
    "half.jsonl": ('{"question": "A\\ud83d?", "answer": 1}', "half of a character"),
    "deep.json": ("[" * 100_000, "nested too deeply"),
    "deep.jsonl": ('{"question": "A?", "answer": ' + "[" * 9 + "1" + "]" * 9 + "}", "nested more than 8"),
    "long.jsonl": (JSONL + "x" * 4_000_001, "line 5 is longer"),
    "cut.csv.gz": (gzip.compress(CSV.encode())[:-9], "gzip"),
    "q.parquet": (b"PAR1 no more", "Parquet"),
    "q.xlsx": (CSV, "workbook"),
    "q.pkl": (b"", "format"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_refused_with_its_name_and_the_cause(write, name):
    content, message = BROKEN[name]
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        pairs(write(content, name))


def test_no_break_spaces_stay_only_where_they_are_meant(write):
    path = write("q,a\nHow\xa0far\xa0is\xa0it?,b\nIs it 5\xa0km or 6\xa0km?,b\n")
    assert pairs(path) == [("How far is it?", "b"), ("Is it 5\xa0km or 6\xa0km?", "b")]


def test_passages_under_a_title(write):
    path = write("Our handbook\ntitle;text\nLeave;You get 25 days, or more.\n")
    assert read_passages(path, ReadSettings()) == [Passage("Leave", "You get 25 days, or more.")]


def test_quotes_in_a_tsv(write):
    assert pairs(write('q\ta\n"Emma" is by?\tAusten\n', "raw.tsv")) == [('"Emma" is by?', "Austen")]
    assert pairs(write('q\ta\n"""Emma"" is by?"\tAusten\n', "quoted.tsv")) == [('"Emma" is by?', "Austen")]


def test_json_numbers_keep_their_spelling_and_stay_numbers(write):
    path = write('{"q": "A?", "a": [3.10, 1945.0, 0, false]}', "q.jsonl")
    assert pairs(path) == [("A?", "3.10", "1945", "0", "False")]
    assert json.dumps(next(read_rows(path))[1]["a"]) == "[3.1, 1945.0, 0, false]"


def test_raw_rows_need_no_question(write):
    path = write("Run 3\ncorrect;confidence\n1;0.9\n")
    assert list(read_rows(path)) == [(f"{path}, row 3", {"correct": "1", "confidence": "0.9"})]


def test_workbook_cells_and_sheets(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "q.xlsx"
    book.active.append(["Read me first"])
    sheet = book.create_sheet("2024")
    for row in (["Quiz"], [], ["Question", "Answer"], ["A?", 7], ["B?", 0.07], ["C?", datetime.date(1945, 5, 8)]):
        sheet.append(row)
    sheet["B4"].number_format, sheet["B5"].number_format = "000", "0%"
    book.save(path)
    expected = [("A?", "007"), ("B?", "7%"), ("C?", "1945-05-08")]
    assert pairs(path) == expected
    book.copy_worksheet(sheet)["B5"] = "#N/A"
    book.save(path)
    assert pairs(path, sheet=2024) == expected
    with pytest.raises(InputError, match="`sheet` to one of: 2024, 2024 Copy"):
        pairs(path)
    with pytest.raises(InputError, match="sheet 2024 Copy, row 5: the answer is empty"):
        pairs(path, sheet="2024 copy")


def test_opendocument_spreadsheet(tmp_path):
    cell = '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'.format
    rows = "".join(f"<table:table-row>{cell(q)}{cell(a)}</table:table-row>" for q, a in [tuple(COLUMNS), *PAIRS])
    with zipfile.ZipFile(tmp_path / "q.ods", "w") as file:
        file.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        file.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        file.writestr("content.xml", f'<office:body><table:table table:name="S">{rows}</table:table></office:body>')
    assert pairs(tmp_path / "q.ods") == PAIRS


def test_parquet_arrow_and_saved_sets(tmp_path):
    import datasets
    import pyarrow.feather

    table = datasets.Dataset.from_list(ROWS)
    table.to_parquet(tmp_path / "q.parquet")
    pyarrow.feather.write_feather(pyarrow.table(COLUMNS), tmp_path / "q.arrow")
    datasets.DatasetDict(train=table, test=table.select([1])).save_to_disk(tmp_path / "saved")
    for name in ("q.parquet", "q.arrow", "saved", "saved/train"):
        assert pairs(tmp_path / name) == PAIRS
    assert pairs(tmp_path / "saved", split="test") == [PAIRS[1]]


def test_hub_ids_pass_their_keys_to_datasets(monkeypatch):
    import datasets

    def load_dataset(name, config, split=None, revision=None):
        if (name, config, revision) != ("us/quiz", "hard", "v2"):
            raise FileNotFoundError("no such set")
        splits = {"dev": datasets.Dataset.from_list(ROWS), "test": datasets.Dataset.from_list(ROWS[:1])}
        return splits[split] if split else splits

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert pairs("us/quiz", config="hard", revision="v2", split="dev") == PAIRS
    with pytest.raises(InputError, match="`split` to one of: dev, test"):
        pairs("us/quiz", config="hard", revision="v2")
    with pytest.raises(InputError, match="Hub: no such set"):
        pairs("us/other")


def test_a_folder_is_read_whole_but_never_mixes_splits(write, tmp_path):
    write(ROWS[:2], "all/a.jsonl"), write(ROWS[2:], "all/more/b.jsonl"), write("junk", "all/~$a.xlsx")
    assert pairs(tmp_path / "all") == PAIRS
    write(ROWS, "split/train-00000.jsonl"), write(ROWS[:1], "split/test-00000.jsonl")
    assert pairs(tmp_path / "split") == PAIRS
    assert pairs(tmp_path / "split", split="test") == PAIRS[:1]


def test_a_misspelt_source_names_the_nearest():
    with pytest.raises(InputError, match="Did you mean `geography`"):
        pairs("geografy")


def test_reading_text_imports_nothing_heavy():
    code = "import sys, data_builders.questions as q; next(q.read_questions('geography')); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "datasets", "pyarrow", "numpy", "openpyxl", "python_calamine"}.intersection(modules)
