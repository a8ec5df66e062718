import datetime
import struct
import zipfile

import openpyxl
import pytest
import xlwt

from data_builders.errors import InputError
from data_builders.questions import ReadSettings, read_questions, read_rows
from data_builders.tables.workbooks import shown_text

DAY = datetime.datetime(1945, 5, 8)
ACCOUNTING = '_($* #,##0.00_);_($* \\(#,##0.00\\);_($* "-"??_);_(@_)'
SHOWN = [
    (1 / 3, "0.0%", "33.3%"),
    (0.07, "0%", "7%"),
    (3.14159265, "0.00", "3.14"),
    (3.1, "0.00", "3.10"),
    (1.005, "0.00", "1.01"),
    (2.5, "0", "3"),
    (-0.001, "0.00", "0.00"),
    (-2.26, "0.0", "-2.3"),
    (2.999, "0.##", "3"),
    (0.256, "#.00", ".26"),
    (7, "000", "007"),
    (21341234, "00000-0000", "02134-1234"),
    (5551234567, "[<=9999999]###-####;(###) ###-####", "(555) 123-4567"),
    (1234567, "[<=9999999]###-####;(###) ###-####", "123-4567"),
    (1 / 3, "# ?/?", "1/3"),
    (-2.5, "# ??/??", "-2 1/2"),
    (2, "# ?/?", "2"),
    (0.5, "# ?/16", "8/16"),
    (1.5, "?/?", "3/2"),
    (19.9, '"$"0.00', "$19.90"),
    (1234.5, "#,##0.00\\ [$€-407]", "1,234.50 €"),
    (-5, ACCOUNTING, "$(5.00)"),
    (-3, "0.0;[Red]-0.0", "-3.0"),
    (1234567, '0.0,,"M"', "1.2M"),
    (5, '0" km"', "5 km"),
    (7.5, 'General" kg"', "7.5 kg"),
    (6.022e23, "0.00E+00", "6.02E+23"),
    (0.0009999, "0.0E+00", "1.0E-03"),
    (12345, "##0.0E+0", "12.3E+3"),
    (DAY, "mmmm yyyy", "May 1945"),
    (DAY, "yyyy", "1945"),
    (DAY, "d mmmm", "8 May"),
    (DAY, "[$-F800]dddd\\,\\ mmmm\\ dd\\,\\ yyyy", "Tuesday, May 08, 1945"),
    (datetime.time(9, 30), "h:mm", "9:30"),
    (datetime.time(0, 5), "h:mm AM/PM", "12:05 AM"),
    (datetime.time(21, 30), "h:mm AM/PM", "9:30 PM"),
    (datetime.time(0, 1, 30, 250000), "m:ss.00", "1:30.25"),
    (datetime.timedelta(hours=36), "[h]:mm", "36:00"),
    # The stored value, where the shown text would depend on the reader's country, or say nothing.
    (DAY, "mm-dd-yy", "1945-05-08"),
    (DAY, "DD.MM.YYYY", "1945-05-08"),
    (DAY, "yyyy-mm-dd h:mm:ss", "1945-05-08"),
    (DAY.replace(hour=9), "d/m/yyyy", "1945-05-08"),
    (DAY.replace(hour=9), "d/m/yyyy h:mm", "1945-05-08 09:00:00"),
    (1234567, "#,##0", "1234567"),
    (0.1 + 0.2, "General", "0.3"),
    (5, ";;;", "5"),
]


def save(path, rows, merged=()):
    """A cell is a value, or a value and its number format. A merged range is its first and last row and column."""
    is_xls = path.suffix == ".xls"
    book = xlwt.Workbook() if is_xls else openpyxl.Workbook()
    sheet = book.add_sheet("Quiz") if is_xls else book.active
    for row, cells in enumerate(rows):
        for column, cell in enumerate(cells):
            value, code = cell if isinstance(cell, tuple) else (cell, "General")
            if not is_xls:
                sheet.cell(row + 1, column + 1, value).number_format = code
            elif value is not None:
                value = value / datetime.timedelta(days=1) if isinstance(value, datetime.timedelta) else value
                sheet.write(row, column, value, xlwt.easyxf(num_format_str=code))
    for top, bottom, left, right in merged:
        if is_xls:
            sheet.merged_ranges.append((top, bottom, left, right))
        else:
            sheet.merge_cells(start_row=top + 1, end_row=bottom + 1, start_column=left + 1, end_column=right + 1)
    book.save(path)
    return str(path)


@pytest.mark.parametrize(("value", "code", "shown"), SHOWN)
def test_number_formats(value, code, shown):
    assert shown_text(value, code) == shown


@pytest.mark.parametrize("name", ["q.xlsx", "q.xls"])
def test_answers_are_what_the_sheet_shows(name, tmp_path):
    cases = [case for case in SHOWN if case[1] != "m:ss.00"]  # xlwt writes whole seconds
    path = save(tmp_path / name, [["question", "answer"], *([code, (value, code)] for value, code, _ in cases)])
    assert [question.answers for question in read_questions(path)] == [(shown,) for _, _, shown in cases]


def test_a_short_year_is_accepted_beside_the_whole_one(tmp_path):
    path = save(tmp_path / "q.xlsx", [["question", "answer"], ["When?", (DAY, "mmm-yy")]])
    assert next(read_questions(path)).answers == ("May-1945", "May-45")


def test_stored_numbers_keep_every_digit(tmp_path):
    path = save(tmp_path / "p.xlsx", [["correct", "confidence"], [True, (0.8567, "0%")], [False, (0.44, "0.0")]])
    assert [row["confidence"] for _, row in read_rows(path, as_stored=True)] == ["85.67%", "0.44"]


@pytest.mark.parametrize("name", ["q.xlsx", "q.xls"])
def test_a_merged_cell_stands_in_each_of_its_rows(name, tmp_path):
    rows = [
        ["Our quiz"],
        ["passage", "question", "answer"],
        [],
        ["Ann and Bo live in Oslo.", "Where is Ann?", "Oslo"],
        [None, "Where is Bo?"],
        [None, "Who is first?", "Ann"],
        [],
        [None, "What is 1 + 1?", 2],
    ]
    title, header, tall_row = [(0, 0, 0, 2)], [(1, 2, column, column) for column in range(3)], [(5, 6, 1, 1)]
    path = save(tmp_path / name, rows, [*title, *header, (3, 6, 0, 0), (3, 4, 2, 2), *tall_row])
    assert [(q.passage, q.question, *q.answers) for q in read_questions(path)] == [
        (rows[3][0], "Where is Ann?", "Oslo"),
        (rows[3][0], "Where is Bo?", "Oslo"),
        (rows[3][0], "Who is first?", "Ann"),
        (None, "What is 1 + 1?", "2"),
    ]


def test_opendocument_cells(tmp_path):
    def cell(shown, kind="string", more=""):
        return f'<table:table-cell office:value-type="{kind}" {more}><text:p>{shown}</text:p></table:table-cell>'

    note = "<office:annotation><text:p>check</text:p></office:annotation>"
    rows = [
        cell("question") + cell("answer") + '<table:table-cell table:number-columns-repeated="16000"/>',
        cell('A<text:s text:c="2"/><text:span>b</text:span>?') + cell("33.3%", "percentage", 'office:value="0.3333"'),
        cell("C?") + cell("May 1945", "date", 'office:date-value="1945-05-01" table:number-rows-spanned="2"'),
        cell("D?") + "<table:covered-table-cell/>",
        cell("E?") + cell("08.05.45", "date", 'office:date-value="1945-05-08"'),
        cell("F?").replace("<text:p>", note + "<text:p>") + cell("1.234,5", "float", 'office:value="1234.5"'),
    ]
    body = "".join(f"<table:table-row>{row}</table:table-row>" for row in rows)
    body += '<table:table-row table:number-rows-repeated="1048000"><table:table-cell/></table:table-row>'
    with zipfile.ZipFile(tmp_path / "q.ods", "w") as file:
        file.writestr("content.xml", f'<office:body><table:table table:name="S">{body}</table:table></office:body>')
    assert [(q.question, *q.answers) for q in read_questions(str(tmp_path / "q.ods"))] == [
        ("A  b?", "33.3%"),
        ("C?", "May 1945"),
        ("D?", "May 1945"),
        ("E?", "1945-05-08"),
        ("F?", "1234.5"),
    ]


def save_xlsb(path, rows, merged=()):
    """The fewest records of [MS-XLSB] that make a workbook of one sheet."""

    def record(kind, body=b""):
        return bytes([kind] if kind < 128 else [kind & 127 | 128, kind >> 7]) + bytes([len(body)]) + body

    def text(value):
        return struct.pack("<I", len(value)) + value.encode("utf-16-le")

    sheet = record(129) + record(148, struct.pack("<4I", 0, len(rows) - 1, 0, len(rows[0]) - 1)) + record(145)
    for number, cells in enumerate(rows):
        sheet += record(0, struct.pack("<I13x", number))
        for column, value in enumerate(cells):
            cell = struct.pack("<I4x", column)
            sheet += record(6, cell + text(value)) if type(value) is str else record(5, cell + struct.pack("<d", value))
    ranges = b"".join(record(176, struct.pack("<4I", *corners)) for corners in merged)
    sheet += record(146) + record(177, struct.pack("<I", len(merged))) + ranges + record(178) + record(130)
    with zipfile.ZipFile(path, "w") as file:
        target = '<Relationship Id="rId1" Target="worksheets/sheet1.bin"/>'
        file.writestr("xl/_rels/workbook.bin.rels", f"<Relationships>{target}</Relationships>")
        bundle = record(156, struct.pack("<2I", 0, 1) + text("rId1") + text("Quiz"))
        file.writestr("xl/workbook.bin", bundle + record(144) + record(157) + record(132))
        file.writestr("xl/worksheets/sheet1.bin", sheet)
    return str(path)


def test_an_xlsb_gives_its_text_but_no_number_whose_format_is_unknown(tmp_path):
    rows = [["id", "question", "answer"], [1, "Who?", "Ann"], [2, "What is the rate?", 0.07]]
    assert [q.answers for q in read_questions(save_xlsb(tmp_path / "text.xlsb", rows[:2]))] == [("Ann",)]
    with pytest.raises(InputError, match=r"row 3: `answer` is stored as 0.07.*Save the workbook as .xlsx"):
        list(read_questions(save_xlsb(tmp_path / "rate.xlsb", rows)))


def test_a_merged_cell_of_an_xlsb_stands_in_each_of_its_rows(tmp_path):
    rows = [["question", "answer"], ["Where is Ann?", "Oslo"], ["Where is Bo?"]]
    path = save_xlsb(tmp_path / "q.xlsb", rows, [(1, 2, 1, 1)])
    assert [question.answers for question in read_questions(path)] == [("Oslo",), ("Oslo",)]


def test_a_split_may_be_a_sheet(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "q.xlsx"
    for title in ("Train", "Dev"):
        sheet = book.create_sheet(title)
        sheet.append(["question", "answer"])
        sheet.append([f"{title}?", "a"])
    book.save(path)
    assert [q.question for q in read_questions(str(path), ReadSettings(split="dev"))] == ["Dev?"]
    with pytest.raises(InputError, match="no `split` column"):
        list(read_questions(str(path), ReadSettings(split="dev", sheet="Train")))
