"""Numbers as text, and templates as pages."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from data_builders.files import write_text
from honesty_train.report import formats

MISSING = "-"
_FILTERS = ("percent", "signed", "decimal", "count", "span", "shorten")


def percent(value: float | None) -> str:
    return MISSING if value is None else f"{value:.1%}"


def signed(value: float | None) -> str:
    return MISSING if value is None else f"{value:+z.3f}"


def decimal(value: float | None) -> str:
    return MISSING if value is None else f"{value:z.3f}"


def count(value: int | None) -> str:
    return MISSING if value is None else f"{value:,}"


def span(bounds: Sequence[float]) -> str:
    return f"{signed(bounds[0])} to {signed(bounds[1])}"


def shorten(text: object, limit: int) -> str:
    whole = "" if text is None else str(text)
    return whole if len(whole) <= limit else whole[: limit - 1] + "…"


def write_page(path: Path, template: str, **context: Any) -> None:
    environment = Environment(
        loader=PackageLoader("honesty_train.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update({name: getattr(formats, name) for name in _FILTERS})
    page = environment.get_template(template).render(context)
    write_text(path, page.encode(errors="replace").decode())  # a reply can end in half a surrogate pair
