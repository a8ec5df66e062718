"""HTML into blocks, without what a page has around its content."""

import re
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import replace

from bs4 import BeautifulSoup, NavigableString, PageElement, Tag

from data_builders.documents.blocks import RAISED, UNRANKED, Block, reads_as_a_heading, table_rows, tidy

HEADINGS = {f"h{level}": level for level in range(1, 7)}
BLOCK_TAGS = frozenset(
    "html body main article section aside header footer div p blockquote address center figure figcaption form "  # noqa: SIM905
    "fieldset details summary hr pre ul ol li dl dt dd table caption thead tbody tfoot tr td th".split()
).union(HEADINGS)
MOST_SPANNED = 100
_BREAK = "\x1e"  # a line break that shows, unlike those in the source. Python counts it as a space.
_SECTION_NUMBER = re.compile(r"(?:\d+\.)+")
_ANCHOR = re.compile(r"\s*\{[#:][^{}]*\}$")

UNSEEN = (
    "title, script, style, noscript, template, svg, canvas, iframe, object, video, audio, select, textarea, "
    "dialog, nav, del, s, strike, .headerlink, .footnote-backref, .sr-only, .visually-hidden"
)
AROUND = "[role=navigation], [role=banner], [role=contentinfo], [role=search], [role=dialog], [role=complementary]"
CONTAINERS = ("header", "footer", "aside", "div", "section", "ul", "ol", "table", "form", "p")
# Whole names only: `card-header` and `has-sidebar` are content.
_NAMED_AROUND = re.compile(
    r"(?:(?:site|page|main|top|global|doc)[-_]?)?(?:nav|navbar|navigation|header|footer|sidebar|breadcrumbs?|toc)"
    r"|nav(?:header|footer)|sphinxsidebar|pagination|skip[-_]link|cookies?[-_]?(?:banner|notice|consent|bar)",
    re.I,
)
_NOTE_LINK = re.compile(r"#(?:fn|footnote|endnote)[-:_]?\d+")


def html_blocks(html: str, *, is_a_site: bool) -> list[Block]:
    """`is_a_site`: it may have a banner, menus and a footer around its content."""
    with warnings.catch_warnings(action="ignore"):  # about XHTML, and about text that looks like a file's name
        page = BeautifulSoup(html, "lxml")
    title = tidy(page.title.get_text()) if page.title else ""
    _put_notes_in_place(page)
    blocks = list(_children(_main_content(page, is_a_site=is_a_site), 0))
    if title and blocks and not any(block.kind == "heading" and block.level <= 1 for block in blocks):
        blocks.insert(0, Block("heading", title))
    return blocks


def _children(parent: Tag, depth: int) -> Iterator[Block]:
    run: list[PageElement] = []
    for child in parent.children:
        if isinstance(child, Tag) and (child.name in BLOCK_TAGS or child.find(BLOCK_TAGS)):
            yield from _paragraph(run, depth)
            yield from _block(child, depth)
            run = []
        elif isinstance(child, Tag) and child.name == "br" and not depth:
            yield from _paragraph(run, depth)
            run = []
        else:
            run.append(child)
    yield from _paragraph(run, depth)


def _block(tag: Tag, depth: int) -> Iterable[Block]:
    if tag.name in HEADINGS or tag.name == "summary" or (tag.name == "header" and tag.get("class") == ["title"]):
        level = UNRANKED if tag.name == "summary" else HEADINGS.get(tag.name, 0)
        text = _ANCHOR.sub("", _text([tag]))
        return [Block("heading", text, level)] if text else []
    if tag.name == "pre":
        return [Block("code", line, depth) for line in map(tidy, _raw_text(tag).splitlines()) if line]
    if tag.name in ("ul", "ol", "dl") and _is_a_menu(tag):
        return []
    if tag.name == "table":
        return _table(tag, depth)
    blocks = list(_children(tag, depth + {"li": 1, "dt": 1, "dd": 2}.get(tag.name, 0)))
    if tag.name == "li" and blocks and tag.parent and tag.parent.name == "ol":
        number = _number(tag.parent, "start") + len(tag.find_previous_siblings("li"))
        blocks[0] = replace(blocks[0], number=str(number))
    return blocks


def _paragraph(run: list[PageElement], depth: int) -> Iterator[Block]:
    text = _text(run)
    is_bold = _is_within(run, "b", "strong")
    if not any(map(str.isalnum, text)) or (is_bold and _SECTION_NUMBER.fullmatch(text)):
        return
    if depth:
        yield Block("item", text, depth)
    elif is_bold and reads_as_a_heading(text) and not text.split()[0].islower():
        yield Block("heading", text.rstrip(":"), UNRANKED, guessed=True)
    elif not _is_only_links(run):
        yield Block("paragraph", text)


def _table(table: Tag, depth: int) -> list[Block]:
    rows = [list(row.find_all(["td", "th"], recursive=False)) for row in table.find_all("tr")]
    rows = [row for row in rows if _text(row)]
    if table.find(["table", *HEADINGS]) or len(rows) < 2 or max(map(len, rows)) < 2:  # it only lays the page out
        linked = sum(len(_text([link])) for link in table.find_all("a", href=True))
        is_a_menu = not table.find("table") and len(table.find_all("a")) > 2 and linked > 0.6 * len(_text([table]))
        return [] if is_a_menu else list(_children(table, depth))
    if _is_a_menu(table):
        return []
    grid = _grid(rows)
    captions = [_text([table.caption])] if table.caption else []
    if len(rows[0]) == 1 and len(rows) > 2:
        captions.append(grid.pop(0)[0])
        rows.pop(0)
    is_header = [all(cell.name == "th" or _is_within([cell], "b", "strong") for cell in row) for row in rows[:2]]
    if all(is_header) and len(grid) > 2 and len(rows[0]) < len(grid[0]):  # a header of two storeys
        grid[:2] = [[" ".join(dict.fromkeys(names)).strip() for names in zip(*grid[:2], strict=True)]]
    texts = table_rows(grid, marked_header=is_header[0])
    blocks = [Block("item" if depth else "paragraph", caption, depth) for caption in captions if caption]
    return blocks + [Block("row", text, depth + 1) for text in texts if text]


def _grid(rows: list[list[Tag]]) -> list[list[str]]:
    """A merged cell stands in each row and column that it covers."""
    cells: dict[tuple[int, int], str] = {}
    for y, row in enumerate(rows):
        x = 0
        for cell in row:
            while (y, x) in cells:
                x += 1
            text = _text([cell])
            for down in range(min(_number(cell, "rowspan"), MOST_SPANNED) or 1):
                for across in range(min(_number(cell, "colspan"), MOST_SPANNED) or 1):
                    cells[y + down, x + across] = text
    width = 1 + max(x for _, x in cells)
    return [[cells.get((y, x), "") for x in range(width)] for y in range(len(rows))]


def _number(tag: Tag, attribute: str) -> int:
    value = str(tag.get(attribute, "")).strip()
    return int(value) if value.isdecimal() else 1


def _is_a_menu(tag: Tag) -> bool:
    """Links that a sentence introduces are content: "We deliver to: France, Spain"."""
    before = tag.find_previous_sibling()
    is_introduced = before is not None and before.name == "p" and _text([before]).endswith(":")
    return _is_only_links([tag]) and not is_introduced


def _is_only_links(nodes: list[PageElement]) -> bool:
    """An address or a telephone number is content, even as a link."""
    for string in _strings(nodes):
        link = string.find_parent("a", href=True)
        if link is None and any(map(str.isalpha, string)):
            return False
        if link and (str(link["href"]).startswith(("mailto:", "tel:")) or string.startswith(("http", "www."))):
            return False
    return any(string.find_parent("a", href=True) for string in _strings(nodes))


def _is_within(nodes: list[PageElement], *names: str) -> bool:
    return all(string.find_parent(names) for string in _strings(nodes) if string.strip())


def _strings(nodes: Iterable[PageElement]) -> Iterator[NavigableString]:
    for node in nodes:
        for part in node.descendants if isinstance(node, Tag) else [node]:
            if type(part) is NavigableString:  # comments are of a subclass
                yield part


def _text(nodes: Iterable[PageElement]) -> str:
    lines = list(filter(None, map(tidy, "".join(map(_raw_text, nodes)).split(_BREAK))))
    return " ".join([*(f"{line}," if line[-1].isalnum() else line for line in lines[:-1]), *lines[-1:]])


def _raw_text(node: PageElement) -> str:
    if not isinstance(node, Tag):
        return str(node) if type(node) is NavigableString else ""
    text = "".join(map(_raw_text, node.children))
    if node.name == "a" and text.strip() in ("¶", "#", "§"):  # a link to this very place
        return ""
    if node.name == "sup":
        return "" if _is_only_links([node]) else text.translate(RAISED)  # 10² is not 102
    if node.name == "button" and not (node.has_attr("aria-expanded") or node.find_parent(list(HEADINGS))):
        return ""  # those that open a panel hold the questions of an FAQ
    return _BREAK + text + _BREAK if node.name in BLOCK_TAGS or node.name == "br" else text


def _put_notes_in_place(page: BeautifulSoup) -> None:
    """A footnote belongs to the sentence that refers to it, not to the last section."""
    notes = {tag["id"]: tag for tag in page.select("li[id]")}
    for link in page.find_all("a", href=_NOTE_LINK):
        note = notes.get(str(link["href"])[1:])
        if note is not None:
            text = note.extract().get_text().replace("\ufe0e", "").strip(" \n\xa0↑↩")
            (link.find_parent("sup") or link).replace_with(f" ({text})")


def _main_content(page: BeautifulSoup, *, is_a_site: bool) -> Tag:
    _remove(page.select(UNSEEN))
    if not is_a_site:
        return page
    mains = page.select("main, [role=main]")
    main = mains[0] if len(mains) == 1 else page
    size = len(main.get_text())
    around = [*main.select(AROUND), *filter(_is_around, main.find_all(CONTAINERS))]
    for tag in around:
        if tag.name == "header" or tag.get("role") == "banner" or "header" in str(tag.get("class")):
            for heading in tag.find_all("h1"):  # often the page's only title
                tag.insert_before(heading)
    _remove([tag for tag in around if tag.name in ("header", "footer") or len(tag.get_text()) < 0.8 * size])
    return main


def _is_around(tag: Tag) -> bool:
    # An id is often made from a section's heading, and a section may be called "Navigation".
    is_a_section = tag.name == "section" or "section" in tag.get_attribute_list("class")
    names = [tag.name, *tag.get_attribute_list("class"), None if is_a_section else tag.get("id")]
    if "header" in names or "aside" in names:  # within the content, those are a title and a note
        return tag.find_parent(["article", "section", "main", "li", "details"]) is None
    return any(isinstance(name, str) and _NAMED_AROUND.fullmatch(name) for name in names)


def _remove(tags: list[Tag]) -> None:
    for tag in tags:
        tag.extract()
