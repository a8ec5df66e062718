"""What a reader is told about a source."""

import functools
import re
from dataclasses import dataclass


@dataclass(frozen=True)
class TableOptions:
    known_names: frozenset[str] = frozenset()  # as `plain` spells them; two in a row make it the header
    main_names: frozenset[str] = frozenset()  # one of these is enough
    column_number: str | None = None  # set where the user counts columns, so there may be no header
    encoding: str | None = None
    delimiter: str | None = None
    sheet: str | None = None
    config: str | None = None
    revision: str | None = None
    split: str | None = None
    usual_split: str = "train"  # read where there are several and `split` names none


@functools.lru_cache(maxsize=4096)
def plain(name: str) -> str:
    """A column's name without case, spaces or punctuation."""
    return re.sub(r"[\W_]+", "", name.casefold()) or name
