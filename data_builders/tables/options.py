"""What a reader is told about a source."""

from dataclasses import dataclass, field

from data_builders.tables.named_splits import SplitChoice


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
    split: SplitChoice = field(default_factory=SplitChoice)
    as_stored: bool = False  # a sheet's numbers with every digit, instead of as the sheet shows them
    legacy: bool = False  # as version 0.1.0 read files, for the runs that it began
