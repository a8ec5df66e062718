"""Each format's way to blocks. Markdown and Word go by way of HTML."""

import html
import re
from collections.abc import Callable
from pathlib import Path

import mammoth
import webencodings
import yaml
from bs4.dammit import EncodingDetector
from markdown_it import MarkdownIt
from mdit_py_plugins.admon import admon_plugin
from mdit_py_plugins.footnote import footnote_plugin

from data_builders.documents.blocks import UNRANKED, Block, reads_as_a_heading, tidy
from data_builders.documents.lines import MARKER, Joiner, TextLine, TextRun, line_blocks, with_marker_joined
from data_builders.documents.markup import html_blocks
from data_builders.documents.pdf import pdf_blocks
from data_builders.errors import InputError
from data_builders.tables.text_files import open_text

SIZE, LEADING = 2.0, 2.4  # in widths of a character
_FRONT_MATTER = re.compile(
    r"\s*(---|\+\+\+)[ \t]*\n(\s*(?:#.*\n\s*)*[\w-]+ *[:=](?s:.*?))\n(?:\1|\.\.\.)[ \t]*(?:\n|\Z)"
)
_CELL = re.compile(r"[^\s|](?:[^\s|]| (?=[^\s|])|(?<=[.?!:])  (?=[^\s|]))*")  # typists leave two spaces after a stop
_RULE = re.compile(r"\s*[-=~*_+|#^][-=~*_+|#^: ]{2,}")
_HASHES = re.compile(r"(#{1,6}) +(.+)")

_MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"]).use(footnote_plugin).use(admon_plugin)
_INLINE_TAG = re.compile(
    r"<!--|</?(?:a|b|i|u|s|em|strong|del|ins|sub|sup|br|img|span|code|kbd|mark|small|abbr|p|ul|ol|li)[\s/>]", re.I
)
_WORD_STYLES = "\n".join(
    [
        "p[style-name='Title'] => header.title:fresh",
        "p[style-name^='toc '] => !",
        "p[style-name='TOC Heading'] => !",
        "p[style-name^='Contents '] => !",
    ]
)
_OLD_OFFICE = b"\xd0\xcf\x11\xe0"  # also the wrapping of a .docx that has a password


def split_front_matter(text: str) -> tuple[str, str]:
    match = _FRONT_MATTER.match(text)
    return (match[2], text[match.end() :]) if match else ("", text)


def text_blocks(text: str) -> list[Block]:
    rows = ["", *split_front_matter(text)[1].replace("\xa0", " ").replace("\t", "  \t").expandtabs().splitlines(), ""]
    lines = []
    underlines: list[str] = []  # the first kind that is met is the highest
    for number in range(1, len(rows) - 1):
        above, row, below = (other.rstrip() for other in rows[number - 1 : number + 2])
        cells = [TextRun(match[0], match.start(), match.end()) for match in _CELL.finditer(row)]
        if not tidy(row) or not cells or _RULE.fullmatch(row):
            continue
        heading, hashes = None, _HASHES.fullmatch(row)
        if hashes and not above:
            heading, cells = len(hashes[1]), [TextRun(hashes[2], 0, len(row))]
        elif len(cells) == 1 and _RULE.fullmatch(below):
            underlines.append(below.strip()[0])
            heading = 1 + list(dict.fromkeys(underlines)).index(underlines[-1])
        elif len(cells) == 1 and _stands_as_a_heading(above, row, below):
            heading = UNRANKED
        lines.append(TextLine(with_marker_joined(cells), number * LEADING, SIZE, heading=heading))
    return line_blocks(lines, Joiner(line.text for line in lines))


def _stands_as_a_heading(above: str, row: str, below: str) -> bool:
    if above and not above.endswith((".", "!")):
        return False
    marker = MARKER.match(row.strip())
    if marker and (below or not marker["number"]):
        return False
    if row.endswith(":") or not reads_as_a_heading(row) or row.lstrip()[0].islower() or ": " in row:
        return False
    opens_a_paragraph = below[:1].isupper() and len(below) > max(40, 2 * len(row))
    return opens_a_paragraph or (not above and (not below or row.isupper()))


def _text(path: Path, encoding: str | None) -> list[Block]:
    return text_blocks(_decoded(path, encoding))


def _markdown(path: Path, encoding: str | None) -> list[Block]:
    front_matter, text = split_front_matter(_decoded(path, encoding))
    tokens = _MARKDOWN.parse(text)
    for part in (part for token in tokens for part in token.children or ()):
        if part.type == "html_inline" and not _INLINE_TAG.match(part.content):
            part.type = "text"  # "Send STOP <number>" is no markup
    page = _MARKDOWN.renderer.render(tokens, _MARKDOWN.options, {})
    return html_blocks(f"<title>{html.escape(_title(front_matter))}</title>{page}", is_a_site=False)


def _html(path: Path, encoding: str | None) -> list[Block]:
    declared = webencodings.lookup(EncodingDetector.find_declared_encoding(path.read_bytes(), is_html=True) or "")
    return html_blocks(_decoded(path, declared.codec_info.name if declared else encoding), is_a_site=True)


def _word(path: Path, encoding: str | None) -> list[Block]:
    with path.open("rb") as file:
        if path.suffix.lower() == ".doc":
            raise InputError(f"{path} is in Word's old format. Save it as .docx, and remove the .doc.")
        if file.read(4) == _OLD_OFFICE:
            raise InputError(f"{path} is encrypted, or in Word's old format. Save it as .docx without a password.")
        try:
            page = mammoth.convert_to_html(file, style_map=_WORD_STYLES, convert_image=lambda image: []).value
        except Exception as error:  # a damaged file fails anywhere in the zip, XML or Word layer
            raise InputError(f"{path} is damaged, or is no Word file. Save it again as .docx.") from error
    blocks = html_blocks(page, is_a_site=False)
    if not blocks:
        raise InputError(f"{path} has no text. If it holds scanned pages, run OCR on them. Else remove it.")
    return blocks


def _decoded(path: Path, encoding: str | None) -> str:
    with open_text(path, encoding) as file:
        text = "\n".join(file.read().removeprefix("\ufeff").splitlines())
    if "\0" in text:
        raise InputError(f"{path} holds zero bytes, so it is damaged, binary, or UTF-16. Save it as UTF-8 text.")
    if not text.strip():
        raise InputError(f"{path} is empty. Fill it in or remove it.")
    return text


def _title(front_matter: str) -> str:
    """Site generators show it as the page's first heading."""
    try:
        return str(yaml.load(front_matter, yaml.BaseLoader)["title"])
    except (yaml.YAMLError, KeyError, TypeError):
        return ""


BLOCK_READERS: dict[str, Callable[[Path, str | None], list[Block]]] = {
    "text": _text,
    "markdown": _markdown,
    "html": _html,
    "word": _word,
    "pdf": lambda path, encoding: pdf_blocks(path),
}
