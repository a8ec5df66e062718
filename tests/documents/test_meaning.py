"""What a reader of the page would see is what is read. What cannot be read is refused or reported."""

import io
import json
import zipfile
import zlib

import docx
import pytest
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls
from reportlab.pdfgen.canvas import Canvas

from data_builders.errors import InputError
from honesty_train.cli import main


def pdf(draw):
    canvas = Canvas(saved := io.BytesIO(), pagesize=(600, 800))
    canvas.setFont("Helvetica", 10)
    draw(canvas)
    canvas.showPage()
    canvas.save()
    return saved.getvalue()


def overprinted(canvas):
    canvas.drawString(72, 600, "It costs")
    for x in (110, 110.3):
        canvas.drawString(x, 600, "150 euros.")


def sideways(canvas):
    canvas.rotate(90)
    for y, cells in ((-100, ("Room", "Price", "Seats")), (-115, ("Hall", "95", "")), (-130, ("Den", "", "8"))):
        for x, text in zip((100, 200, 300), cells, strict=True):
            canvas.drawString(x, y, text)


def form(canvas):
    for y, label in ((700, "Fee:"), (675, "Notice:")):
        canvas.drawString(72, y, label)
    for y, name, value in ((670, "b", "six weeks"), (695, "a", "360")):
        canvas.acroForm.textfield(name=name, value=value, x=150, y=y, width=80, height=16)
    for x, label in ((72, "Fire"), (200, "Flood")):
        canvas.acroForm.checkbox(name=label, checked=label == "Fire", x=x, y=598, size=10)
        canvas.drawString(x + 15, 600, label)


def unseen(canvas):
    canvas.drawString(72, 600, "We open at nine.")
    canvas.drawString(900, 580, "Off the page.")
    canvas.rect(60, 490, 300, 30, fill=1)
    canvas.setFillGray(1)
    canvas.drawString(72, 550, "The code is 4411.")
    canvas.drawString(72, 500, "We close at five.")
    canvas.setFillGray(0.8)
    canvas.rotate(45)
    canvas.drawString(400, 100, "DRAFT")


def struck(canvas):
    canvas.drawString(72, 600, "40 30 euros.")
    canvas.line(72, 603, 83, 603)


PDFS = {
    overprinted: ("It costs 150 euros.", ""),
    sideways: ("Room: Hall; Price: 95. Room: Den; Seats: 8.", ""),
    form: ("Fee: 360. Notice: six weeks: [ticked] Fire [not ticked] Flood.", ""),
    unseen: ("We open at nine. We close at five.", "hidden text, white on white, on page 1"),
    struck: ("40 30 euros.", "page 1 may have text that is struck out"),
}


@pytest.mark.parametrize("draw", PDFS)
def test_a_pdf(read, draw, caplog):
    text, note = PDFS[draw]
    assert read("a.pdf", pdf(draw)) == {"a.pdf, page 1": text}
    assert note in caplog.text if note else not caplog.text


def word(inside):
    document = docx.Document()
    document.styles.add_style("Aside", 2).font.hidden = True
    paragraph = f"<w:p {nsdecls('w', 'm', 'w14')}>{run('Take ')}{inside}{run(' now.')}</w:p>"
    document.element.body.insert(0, parse_xml(paragraph))
    document.save(saved := io.BytesIO())
    return saved.getvalue()


def run(text, marks=""):
    return f'<w:r><w:rPr>{marks}</w:rPr><w:t xml:space="preserve">{text}</w:t></w:r>'


ONE, TWO = "<m:r><m:t>1</m:t></m:r>", "<m:r><m:t>2</m:t></m:r>"
WORD = {
    "a fraction": (f"<m:oMath>{ONE}<m:f><m:num>{ONE}</m:num><m:den>{TWO}</m:den></m:f></m:oMath>", "1 1/2", ""),
    "a power": (f"<m:oMath><m:sSup><m:e>{TWO}</m:e><m:sup>{TWO}</m:sup></m:sSup></m:oMath>", "2^2", ""),
    "a root": (f"<m:oMath><m:rad><m:e>{TWO}</m:e></m:rad></m:oMath>", "(2)", "of a formula is not read"),
    "a hidden run": (run("one") + run(" code 4411", "<w:vanish/>"), "one", "hidden text"),
    "a hidden style": (run("one") + run(" code 4411", '<w:rStyle w:val="Aside"/>'), "one", "hidden text"),
    "a run that is shown again": (run("one", '<w:vanish w:val="0"/>'), "one", ""),
    "tracked changes": (f"<w:del>{run('two')}</w:del><w:ins>{run('one')}</w:ins>", "one", ""),
    "a field": (f'<w:fldSimple w:instr="REF dose">{run("one")}</w:fldSimple>', "one", ""),
    "a box": (
        f"<w:sdt><w:sdtPr><w14:checkbox/></w:sdtPr><w:sdtContent>{run('☐')}</w:sdtContent></w:sdt>",
        "[not ticked]",
        "",
    ),
}


@pytest.mark.parametrize("name", WORD)
def test_a_word_file(read, name, caplog):
    inside, text, note = WORD[name]
    assert read("a.docx", word(inside)) == {"a.docx": f"Take {text} now."}
    assert note in caplog.text if note else not caplog.text


PAGES = {
    "hidden": ("<p>Open.<p hidden>Code.<div style='DISPLAY: none'>Old.</div>", "Open."),
    "hidden by a style sheet": (
        "<style>a, .x {display:none} @media print {.y {display:none}}</style><p class=x>Code.<p class=y>Open.",
        "Open.",
    ),
    "a closed panel": (
        "<button aria-expanded=false aria-controls=a>Hours</button><p id=a hidden>Nine.",
        "Hours. Nine.",
    ),
    "a closed answer": ("<div>When?</div><div style='display:none'>Nine.</div>", "When? Nine."),
    "boxes": ("<input type=checkbox checked>Fire<br><input type=checkbox>Flood", "[ticked] Fire. [not ticked] Flood."),
    "a fraction": ("Take <math><mfrac><mn>1</mn><mn>2</mn></mfrac></math> now.", "Take 1/2 now."),
    "tags that stay open": ("<div>" * 600 + "Open.", "Open."),
    "control characters": ("<p>\x1b[31mOne\x1b[0m&#1;more.", "One more."),
    "text after the end": ("<body>One.</body></html><p>Two.", "One. Two."),
    "a number that is too long": (f"<ol start={'9' * 5000}><li>One.", "(1) One."),
}


@pytest.mark.parametrize("name", PAGES)
def test_a_page(read, name):
    page, text = PAGES[name]
    assert read("a.html", page) == {"a.html": text}


def nested(depth):
    return "".join(f"{'  ' * level}- item\n" for level in range(depth)) + "\n# Refunds\n\nFive days."


def test_a_deep_list_loses_nothing_after_it(read):
    assert read("a.md", nested(40))["a.md, Refunds"] == "Refunds\nFive days."
    assert read("a.md", "- [x] Fire\n- [ ] Flood") == {"a.md": "[ticked] Fire; [not ticked] Flood."}


def swollen_word():
    with zipfile.ZipFile(saved := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("word/document.xml", b"a" * 21_000_000)
    return saved.getvalue()


OVER = {
    "list.md": (lambda: nested(60), "nested over the limit"),
    "tags.html": (lambda: "<div>" * 3000 + "Lost.", "nested over the limit"),
    "spans.html": (lambda: "<table><tr>" + "<td rowspan=100 colspan=100>x" * 101, "limit of 1,000,000 cells"),
    "long.md": (lambda: b"a" * 20_000_001, "over the limit of 20 MB"),
    "swollen.docx": (swollen_word, "expands to over"),
    "swollen.pdf": (lambda: b"%PDF-1.4\n1 0 obj<<>>stream\n" + zlib.compress(b" " * 21_000_000), "expands to over"),
}


@pytest.mark.parametrize("name", OVER)
def test_what_is_over_a_limit_is_refused(read, name):
    content, message = OVER[name]
    with pytest.raises(InputError, match=message):
        read(name, content())


def test_the_command_prints_the_passages(write, capsys):
    assert main(["passages", write("a.md", "# Hours\n\nCafé at nine.".encode("cp1252")), "--encoding=cp1252"]) == 0
    assert json.loads(capsys.readouterr().out) == {"id": "a.md, Hours", "text": "Hours\nCafé at nine."}
