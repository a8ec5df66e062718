"""HTML into blocks: what a visitor would read, without what a page has around its content."""

import re
from collections.abc import Iterator

from lxml import etree, html
from lxml.html import HtmlElement

from data_builders.documents.blocks import INVISIBLE, RAISED, UNRANKED, Block, reads_as_a_heading, table_rows, tidy

HEADINGS = {f"h{level}": level for level in range(7)} | {"summary": UNRANKED}  # h0 is a Word file's title
DEPTHS = {"li": 1, "dt": 1, "dd": 2}
BREAKS = {*html.defs.block_tags, *HEADINGS, "br", "section", "article", "aside", "header", "figcaption"} - {
    "ins",
    "del",
}
UNSEEN = re.compile("head|title|script|style|noscript|template|svg|iframe|select|textarea|dialog|nav|del|s|strike")
AROUND = re.compile(  # a tag, class, id or role. Whole names only: `card-header` is content.
    r"(site|page|main|top)?[-_]?(navbar|nav|header|footer|sidebar|breadcrumbs?|toc)|navigation|contentinfo"
    r"|cookies?[-_]?(banner|notice|consent|bar)|headerlink|footnote-backref|sr-only|visually-hidden"
)
HIDDEN = r"(?i:display\s*:\s*none|visibility\s*:\s*hidden)"
FORMS = {"f": " {}/{} ", "frac": " {}/{} ", "sup": "{}^{}", "sub": "{}_{}", "sqrt": "√{}"}
MAX_CELLS = 1_000_000  # of a page's tables, with their merged cells written out


def html_blocks(text: str, notes: list[str]) -> list[Block]:
    parser = html.HTMLParser(encoding="utf-8", huge_tree=True, remove_comments=True, remove_pis=True)
    # libxml2 would drop what follows the page's end, and lxml refuses control characters.
    text = re.sub(r"(?i)</(?:body|html)>|&#0*(?:[12]?\d|3[01]|x0*1?[\da-f]);", " ", INVISIBLE.sub("", text))
    page = etree.fromstring(text.encode() + b"<p>", parser)
    if any("depth" in error.message for error in parser.error_log):  # libxml2 drops the rest
        raise RecursionError
    if sum(_number(cell, "rowspan") * _number(cell, "colspan") for cell in page.iter("td", "th")) > MAX_CELLS:
        raise OverflowError(f"has tables that are over the limit of {MAX_CELLS:,} cells")
    title = tidy(page.findtext(".//title", ""))
    _drop_hidden(page, notes)
    _write_out(page, notes)
    mains = page.xpath("//*[self::main or @role='main']")
    blocks = list(_blocks(mains[0] if len(mains) == 1 else page))
    is_titled = not title or any(block.kind == "heading" and block.level <= 1 for block in blocks)
    return blocks if is_titled else [Block("heading", title), *blocks]


def _drop_hidden(page: HtmlElement, notes: list[str]) -> None:
    """A closed panel stays, if a question stands before it or a control opens it."""
    styles = re.sub(r"@media[^{]*\{(?:[^{}]*\{[^{}]*\})*", "", " ".join(page.xpath("//style/text()")))
    selectors = ",".join(rule.partition("{")[0] for rule in styles.split("}") if re.search(HIDDEN, rule))
    hiding = {"hidden", "d-none", *re.findall(r"(?:^|,)\s*[.#]([\w-]+)\s*(?=,|$)", selectors)}
    panels = set(page.xpath("//@aria-controls"))
    for tag in list(page.iterdescendants()):
        is_hidden = (
            "hidden" in tag.attrib or hiding & {tag.get("id"), *tag.classes} or re.search(HIDDEN, tag.get("style", ""))
        )
        if is_hidden and _text(tag) and tag.get("id") not in panels and not _text(tag.getprevious()).endswith("?"):
            notes.append("left out hidden text")
            tag.clear(keep_tail=True)


def _write_out(page: HtmlElement, notes: list[str]) -> None:
    """Empties what is not read, and puts into words what only markup shows."""
    footnotes = {f"#{tag.get('id')}": tag for tag in page.iter("li")}
    for tag in page.findall(".//sup"):  # 10³ is not 103, and a footnote belongs to its sentence
        note = footnotes.pop("".join(tag.xpath("a/@href")), None)
        tag[:], tag.text = [], _text(tag).translate(RAISED)
        if note is not None:
            tag.text = " (" + _text(note).strip(" ↑↩\ufe0e") + ")"
            note.clear()
    for tag in list(page.iterdescendants()):
        if UNSEEN.fullmatch(tag.tag) or (tag.tag == "a" and tag.text in ("¶", "#")) or _is_around(tag):
            tag[:], tag.text = tag.findall(".//h1"), ""  # a banner often holds the only title
        elif tag.tag == "input" and tag.get("type") in ("checkbox", "radio"):
            tag.text = "☒" if "checked" in tag.attrib else "☐"
        elif tag.tag == "math":
            tag[:], tag.text = [], formula(tag, notes)
        if tag.tag in BREAKS:  # so that a cell's lines stay apart
            tag.text, tag.tail = " " + (tag.text or ""), " " + (tag.tail or "")


def _is_around(tag: HtmlElement) -> bool:
    """Links that a sentence introduces are no menu, and neither is an address or a telephone number."""
    if tag.tag in ("ul", "ol", "p") and tag.find(".//a[@href]") is not None:
        is_only_links = not any(map(str.isalnum, "".join(tag.xpath(".//text()[not(ancestor::a)]"))))
        if (
            is_only_links
            and not _text(tag.getprevious()).endswith((":", "?"))
            and not re.search(r"@|\d{3}|://", _text(tag))
        ):
            return True
    if tag.tag == "button":  # one that opens a panel holds an FAQ's question
        return "aria-expanded" not in tag.attrib and "?" not in _text(tag) and tag.getparent().tag not in HEADINGS
    names = [tag.tag, tag.get("id", ""), tag.get("role", ""), *tag.classes]
    if "section" in names or tag.tag in ("body", *HEADINGS) or not any(map(AROUND.fullmatch, names)):
        return False
    return not tag.xpath("self::header[ancestor::article or ancestor::main] or parent::h2 or parent::h3 or .//main")


def formula(tag: etree._Element, notes: list[str]) -> str:
    """MathML, or Word's equivalent, on one line. Their names for a power are `msup` and `sSup`."""
    name = re.sub("^(?:m(?=.)|s(?=S))", "", tag.tag.rpartition("}")[2]).lower()
    parts = [formula(part, notes).strip() for part in tag if not part.tag.endswith(("Pr", "annotation"))]
    if parts and FORMS.get(name, "").count("{}") == len(parts):
        return FORMS[name].format(*(part if part.isalnum() else f"({part})" for part in parts))
    if re.fullmatch("nary|rad|root|sqrt|subsup|m|table|under|over|underover|acc|bar|d", name):
        notes.append(f"a root, sum, bracket or accent of a formula is not read, around `{' '.join(parts):.40}`")
        return f"({' '.join(parts)})"
    return (tag.text or "") + " ".join(parts)


def _blocks(root: HtmlElement) -> Iterator[Block]:
    """Without recursion, since tags that are never closed nest deeply."""
    text = bold = number = ""
    depth, counts = 0, dict[HtmlElement, int]()
    for event, tag in (walk := etree.iterwalk(root, ("start", "end"))):
        if (tag.tag in BREAKS or tag is root) and any(map(str.isalnum, text := tidy(text))):
            if text == bold and not depth and reads_as_a_heading(text):
                yield Block("guessed heading", text.rstrip(":"), UNRANKED)
            else:
                yield Block("item" if depth else "paragraph", number + text, depth)
            text = number = ""
        if event == "end":
            text, depth = text + (tag.tail or ""), depth - DEPTHS.get(tag.tag, 0)
        elif tag.tag in HEADINGS:
            yield Block("heading", re.sub(r" ?\{[#:][^{}]*\}$", "", _text(tag)), HEADINGS[tag.tag])
            walk.skip_subtree()
        elif tag.tag == "pre":
            yield from (Block("code", tidy(line), depth) for line in tag.text_content().splitlines())
            walk.skip_subtree()
        elif tag.tag == "table" and tag.xpath("count(.//tr[*[2]]) > 1 and not(.//table or .//h1 or .//h2 or .//h3)"):
            yield from _table(tag)  # any other only lays the page out
            walk.skip_subtree()
        else:
            text, depth = text + (tag.text or ""), depth + DEPTHS.get(tag.tag, 0)
            bold = _text(tag) if tag.tag in ("b", "strong") else bold
            if tag.tag == "li" and (parent := tag.getparent()).tag == "ol":
                counts[parent] = counts.get(parent, _number(parent, "start") - 1) + 1
                number = f"({counts[parent]}) "


def _table(table: HtmlElement) -> Iterator[Block]:
    """A merged cell stands in each row and column that it covers."""
    rows = [row for row in table.iter("tr") if _text(row)]
    yield Block("paragraph", _text(table.find("caption")))
    while len(rows) > 1 and len(rows[0]) == 1:  # a title across the table
        yield Block("paragraph", _text(rows.pop(0)))
    grid = [dict[int, str]() for _ in rows]
    for y, row in enumerate(rows):
        x = 0
        for cell in row.iterchildren("td", "th"):
            while x in grid[y]:
                x += 1
            for covered in grid[y : y + _number(cell, "rowspan")]:
                covered.update(dict.fromkeys(range(x, x + _number(cell, "colspan")), _text(cell)))
    width = max(map(len, grid), default=0)
    if width * len(grid) > MAX_CELLS:
        raise OverflowError(f"has tables that are over the limit of {MAX_CELLS:,} cells")
    cells = [[row.get(x, "") for x in range(width)] for row in grid]
    is_header = [not row.xpath("td[normalize-space() and not(.//b or .//strong)]") for row in rows[:2]]
    if len(rows) > 2 and all(is_header) and len(rows[0]) < width:  # a header of two storeys
        cells[:2] = [[" ".join(dict.fromkeys(names)).strip() for names in zip(*cells[:2], strict=True)]]
    texts = table_rows(cells, marked_header=is_header[0]) if len(cells) > 1 else map(_text, rows)
    yield from (Block("row", text, 1) for text in texts)


def _number(tag: HtmlElement, attribute: str) -> int:
    return int(tag.get(attribute)) if re.fullmatch(r"[1-9]\d{0,4}", tag.get(attribute, "")) else 1


def _text(tag: HtmlElement | None) -> str:
    return "" if tag is None else tidy(tag.text_content())
