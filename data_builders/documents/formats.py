"""Each format's way to blocks, and its faults in words. Markdown and Word go by way of HTML."""

import html
import io
import logging
import re
from pathlib import Path
from zipfile import ZipFile

import mammoth
import webencodings
from lxml import etree
from markdown_it import MarkdownIt
from mdit_py_plugins import admon, footnote
from pypdfium2 import raw

from data_builders.documents.blocks import INVISIBLE, Block
from data_builders.documents.lines import line_blocks, text_lines
from data_builders.documents.markup import formula, html_blocks
from data_builders.documents.pdf import pdf_lines
from data_builders.errors import InputError
from data_builders.tables.limits import MB, check_archive, check_pdf_streams, check_size, is_media
from data_builders.tables.text_files import whole_text

log = logging.getLogger(__name__)

MAX_NESTING = 100  # a list takes two levels; markdown-it drops whatever follows a deeper place
_MARKDOWN = MarkdownIt("commonmark", {"maxNesting": MAX_NESTING}).enable(["table", "strikethrough"])
_MARKDOWN.use(footnote.footnote_plugin).use(admon.admon_plugin)
_FRONT_MATTER = re.compile(r"(?:\s*(---|\+\+\+) *\n(?=(?:#.*\n|\n)*[\w-]+ *[:=])(?s:.*?)\n\1 *(?:\n|\Z))?")
_TAG = re.compile(r"(?i)<!--|</?([abiusp]|em|strong|del|ins|su[bp]|br|img|input|span|code|kbd|mark|small|[uo]l|li)\b")
_STYLES = "p[style-name='Title'] => h0:fresh\np[style-name^='toc '] => !\np[style-name='TOC Heading'] => !"
W = "{http://schemas.openxmlformats.org/wordprocessingml/2006/main}"


def read_blocks(path: Path, encoding: str | None) -> list[Block]:
    """What is left out of a file, or is not read rightly, is logged."""
    notes: list[str] = []
    try:
        blocks = _blocks(path, encoding, notes) if path.stat().st_size else []
    except (InputError, OSError):
        raise
    except RecursionError:
        raise InputError(f"{path} is nested over the limit. Close its open tags, or flatten its lists.") from None
    except OverflowError as error:
        raise InputError(f"{path} {error}. Split it.") from None
    except Exception as error:  # a damaged file fails anywhere in its library
        if getattr(error, "err_code", None) in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
            raise InputError(f"{path} is encrypted. Save a copy without the password.") from error
        raise InputError(f"{path} is damaged, or is no {path.suffix} file ({error}). Save it again.") from error
    if not blocks and "htm" not in path.suffix.lower():  # a site has pages of menus alone
        raise InputError(f"{path} is empty: it has no text that can be read. Fill it in or remove it.")
    for note in dict.fromkeys(notes):
        log.warning("%s: %s.", path, note)
    return blocks


def _blocks(path: Path, encoding: str | None, notes: list[str]) -> list[Block]:
    suffix = path.suffix.lower()
    check_size(path, {".pdf": 500, ".docx": 500, ".txt": 20, ".md": 20, ".markdown": 20}.get(suffix, 50) * MB)
    with path.open("rb") as file:
        head = file.read(4096)
    if suffix == ".pdf":
        check_pdf_streams(path)
        return list(line_blocks(pdf_lines(path, notes)))
    if suffix == ".doc" or head.startswith(b"\xd0\xcf\x11\xe0"):
        fault = "is in Word's old format" if suffix == ".doc" else "is encrypted, or in Word's old format"
        raise InputError(f"{path} {fault}. Save it as .docx without a password.")
    if suffix == ".docx":
        return html_blocks(_word_as_html(path, notes), notes)
    if "htm" in suffix:
        declared = re.search(r"(?i)<(?:meta|\?xml)[^>]*(?:charset|encoding)\s*=\W*([\w-]+)", head.decode("latin-1"))
        codec = declared and webencodings.lookup(declared[1])
        return html_blocks(whole_text(path, codec.codec_info.name if codec else encoding), notes)
    text = INVISIBLE.sub("", whole_text(path, encoding))
    body = _FRONT_MATTER.sub("", text, count=1)
    if suffix == ".txt":
        return list(line_blocks(list(text_lines(body))))
    title = "".join(re.findall(r"(?m)^title *[:=] *(.{,300})$", text[: len(text) - len(body)])).strip("\"' ")
    return html_blocks(f"<title>{html.escape(title)}</title>{_markdown_as_html(body)}", notes)


def _markdown_as_html(text: str) -> str:
    tokens = _MARKDOWN.parse(text)
    if any(token.level >= MAX_NESTING - 1 for token in tokens):
        raise RecursionError
    for part in (part for token in tokens for part in token.children or ()):
        if part.type == "html_inline" and not _TAG.match(part.content):
            part.type = "text"  # "Send STOP <number>" is no markup
    page = _MARKDOWN.renderer.render(tokens, _MARKDOWN.options, {})
    return re.sub(r"(<li>(?:\n<p>)?)\[([ xX])\]", lambda match: match[1] + ("☐" if match[2] == " " else "☒"), page)


def _word_as_html(path: Path, notes: list[str]) -> str:
    """mammoth would drop formulas and show hidden text, so it gets a copy in which both are dealt with."""
    check_archive(path, 50 * MB)
    with ZipFile(path) as source, ZipFile(saved := io.BytesIO(), "w") as copy:
        names = [name for name in source.namelist() if name.endswith((".xml", ".rels")) and not is_media(name)]
        hiding: set[str] = set()  # styles, which are therefore read first
        for name in sorted(names, key=lambda name: "styles" not in name):
            part = etree.fromstring(source.read(name), etree.XMLParser(resolve_entities=False, remove_comments=True))
            for mark in list(part.iter(f"{W}vanish", f"{W}dstrike", f"{W}basedOn", f"{W}rStyle", f"{W}pStyle")):
                owner = next(mark.iterancestors(f"{W}style", f"{W}r", f"{W}p"), part)
                is_direct = mark.tag in (f"{W}vanish", f"{W}dstrike") and owner.tag != f"{W}p"
                if mark.get(f"{W}val") in hiding or (is_direct and mark.get(f"{W}val") not in ("0", "false", "off")):
                    if owner.tag == f"{W}style":
                        hiding.add(owner.get(f"{W}styleId"))
                    elif owner is not part:
                        owner.clear()
                        notes.append("left out hidden text")
            for math in part.findall(".//{*}oMath"):
                text, math.tag, math[:] = formula(math, notes), f"{W}r", []
                etree.SubElement(math, f"{W}t").text = text
            etree.strip_tags(part, "{*}oMathPara", f"{W}fldSimple", f"{W}dir", f"{W}bdo")
            copy.writestr(name, etree.tostring(part))
    result = mammoth.convert_to_html(saved, style_map=_STYLES, convert_image=lambda image: [])
    notes += [
        f"not all was read. {note.message}" for note in result.messages if re.search("w:(alt|sym|ruby)", note.message)
    ]
    return result.value
