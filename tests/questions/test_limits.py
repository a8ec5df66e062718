import gzip
import io
import zipfile

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
import xlwt

from data_builders.errors import InputError

ROWS = [["question", "answer"], ["Who?", "Ann"], ["What is the staff code?", "4411"], ["When?", "May"]]


def zipped(members):
    with zipfile.ZipFile(saved := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return saved.getvalue()


def ods(rows, marks, cell_mark=""):
    lines = []
    for number, row in enumerate(rows):
        cells = "".join(
            f"<table:table-cell {(number and cell_mark) or ''}><text:p>{text}</text:p></table:table-cell>"
            for text in row
        )
        lines.append(f"<table:table-row {marks.get(number, '')}>{cells}</table:table-row>")
    return zipped({"content.xml": f'<document><table:table table:name="S">{"".join(lines)}</table:table></document>'})


def xlsx(old="", new=""):
    book = openpyxl.Workbook()
    for row in ROWS:
        book.active.append(row)
    book.save(saved := io.BytesIO())
    with zipfile.ZipFile(saved) as archive:
        return zipped({name: archive.read(name).decode().replace(old, new) for name in archive.namelist()})


def xls():
    book = xlwt.Workbook()
    sheet = book.add_sheet("S")
    for number, row in enumerate(ROWS):
        sheet.write(number, 0, row[0])
        sheet.write(number, 1, row[1])
    sheet.row(2).hidden = True
    book.save(saved := io.BytesIO())
    return saved.getvalue()


def parquet(text, count):
    column = pyarrow.DictionaryArray.from_arrays(pyarrow.repeat(0, count), [text])
    table = pyarrow.table({"question": column})
    pyarrow.parquet.write_table(table, saved := io.BytesIO(), compression="zstd", store_schema=False)
    return saved.getvalue()


HIDDEN = {
    "q.xlsx": lambda: xlsx('<row r="3"', '<row r="3" hidden="1"'),
    "q.xls": xls,
    "q.ods": lambda: ods(ROWS, {2: 'table:visibility="collapse"'}),
}


@pytest.mark.parametrize("name", HIDDEN)
def test_a_hidden_row_is_left_out_and_named(read, name, caplog):
    assert [question.question for question in read(HIDDEN[name](), name)] == ["Who?", "When?"]
    assert "hidden or filtered out: 3." in caplog.text


OVER = {
    "repeats.ods": (
        lambda: ods(ROWS, {1: 'table:number-rows-repeated="1000000"'}, 'table:number-columns-repeated="8000"'),
        "expands to over 20 MB",
    ),
    "swollen.xlsx": (lambda: xlsx("Ann", "a" * 21_000_000), "expands to over 20 MB"),
    "cell.xlsx": (lambda: xlsx("Ann", "a" * 4_000_001), "row 2: a cell is over the limit"),
    "far.xlsx": (lambda: xlsx('<row r="4"', '<row r="999999999"'), "over the limit of 1,048,576 rows"),
    "cell.csv": (
        lambda: 'question,answer\nWho?,"' + ("a" * 999 + "\n") * 4001 + '"',
        "row 2: a cell is over the limit",
    ),
    "blank.csv.gz": (lambda: gzip.compress(b"\n" * 21_000_000), "expands to over 20 MB"),
    "rows.parquet": (lambda: parquet("Who?", 2_000_000), "expands to over 20 MB"),
    "text.parquet": (lambda: parquet("a" * 2_000_000, 100_000), "expands to over 200 MB"),
}


@pytest.mark.parametrize("name", OVER)
def test_a_small_file_that_would_fill_the_memory_is_refused(read, name):
    content, message = OVER[name]
    with pytest.raises(InputError, match=message):
        read(content(), name)
