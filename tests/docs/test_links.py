"""What the pages link to, and the source paths that they name, exist."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
FOLDERS = "benchmarks|configs|data_builders|examples|honesty_train|recipes|scripts|slurm|tests"
SOURCE_PATH = re.compile(rf"(?<![\w/.-])(?:{FOLDERS})/[\w/.-]*[\w/]")
MODULE = re.compile(r"-m ((?:benchmarks|scripts)\.[\w.]+)")

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.S)


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """Each relative link's file and anchor."""
    for link in re.findall(r"\]\(([^)\s]+)\)", prose(page)):
        if "://" not in link:
            path, _, anchor = link.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


@each_page
def test_links_lead_somewhere(page):
    broken = [
        f"{target.name}#{anchor}"
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


@each_page
def test_named_source_paths_exist(page):
    text = page.read_text(encoding="utf-8")
    to_be_written = re.findall(r"```\w+\n# (\S+)\n", text)  # by the reader: a code block that names its file
    paths = set(SOURCE_PATH.findall(text)) - set(to_be_written)
    missing = [path for path in paths if not (ROOT / path.removeprefix("honesty_train/shipped/")).exists()]
    for module in MODULE.findall(text):
        path = ROOT / module.replace(".", "/")
        if not path.with_suffix(".py").exists() and not (path / "__main__.py").exists():
            missing.append(module)
    assert missing == []


def test_pages_that_the_source_names_exist():
    files = [path for folder in ("honesty_train", "data_builders") for path in (ROOT / folder).rglob("*.py")]
    files += [*ROOT.glob("recipes/**/*.yaml"), *ROOT.glob("slurm/*")]
    named = {page for path in files for page in re.findall(r"docs/[\w-]+\.md", path.read_text(encoding="utf-8"))}
    assert named and [page for page in named if not (ROOT / page).exists()] == []


def test_the_readme_links_to_every_page():
    readme = ROOT / "README.md"
    assert set(PAGES) - {target for target, _ in links(readme)} - {readme} == set()
