"""An FAQ that is read again whenever its file changes."""

import logging
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from data_builders.errors import InputError
from data_builders.faq import read_faq
from data_builders.questions.identity import question_id
from data_builders.questions.settings import Source
from data_builders.records import Passage
from honesty_train.answering.finder import Finder
from honesty_train.answering.helpers import Helpers

log = logging.getLogger(__name__)

LINE_FORMATS = (".csv", ".tsv", ".tab")  # any other table fails to parse where it is cut


class LiveRows:
    """Without a `source`, the rows of `helpers` stay in use."""

    def __init__(self, helpers: Helpers, source: Source | None) -> None:
        assert helpers.library is not None
        self.helpers, self.source, self.has_changed = helpers, source, False
        self._rows = list(helpers.library.passages)
        self._measured = set(self._rows)
        self._ended_its_line = False
        if source:
            self._stamp = _stamp(source)
            self._load(source)

    def current(self) -> Finder:
        """A file that is half saved, or has a mistake in it, must not stop a server."""
        if self.source and _stamp(self.source) != self._stamp:
            self._stamp = _stamp(self.source)
            try:
                self._load(self.source)
            except (InputError, OSError) as error:
                log.warning("The earlier rows stay in use. %s", error)
        assert self.helpers.finder is not None
        return self.helpers.finder

    def _load(self, source: Source) -> None:
        stops_in_a_line = _stops_in_a_line(source)
        rows = read_faq(source, is_being_edited=True)
        whole = _with_earlier_end(rows, self._rows, was_ended=self._ended_its_line) if stops_in_a_line else rows
        if whole == rows:
            self._ended_its_line = not stops_in_a_line
        else:
            log.warning(
                "%s seems to be cut short at %r, so the earlier rows stay in use from there on. "
                "If it is whole, end it with a line break.",
                source.path,
                rows[-1].id,
            )
        rows = _without_conflicts(whole, self._measured, source)
        if rows != self._rows:
            self._rows = rows
            self.helpers.use_passages(rows)
            self.has_changed = set(rows) != self._measured
            log.info("%s has changed. Its %d present rows are in use.", source.path, len(rows))


def _with_earlier_end(rows: list[Passage], earlier: Sequence[Passage], *, was_ended: bool) -> list[Passage]:
    """For a file that stops in a line. If it looks cut, the earlier rows take the place of its last one."""
    *kept, last = rows
    names = {row.id for row in kept}
    reached = max((place for place, row in enumerate(earlier) if row.id in names), default=-1)
    end = list(earlier[reached + 1 :])
    is_shortened = any(row.text.startswith(last.text) and row != last for row in end)
    is_unfinished = last not in earlier and not last.text.endswith((".", "!", "?"))
    has_lost_rows = any(row.id != last.id for row in end)
    if (is_shortened or was_ended) and (is_unfinished or has_lost_rows):
        return kept + end or rows
    return rows


def _without_conflicts(rows: list[Passage], measured: set[Passage], source: Source) -> list[Passage]:
    """Where an edit gives a question a second answer, the lowest of the rows that the run did not have stands."""
    by_question = defaultdict(list)
    for row in rows:
        if row.text.startswith(f"{row.id}\n"):  # or it is a passage, and no answer to a question
            by_question[question_id(row.id, None, (), ())].append(row)
    superseded = set()
    for same in by_question.values():
        new = [row for row in same if row not in measured]
        if new and len(same) > 1:
            superseded |= set(same) - {new[-1]}
            log.warning("%s has %d answers to %r. The newest is in use.", source.path, len(same), new[-1].id)
    return [row for row in rows if row not in superseded]


def _stops_in_a_line(source: Source) -> bool:
    path = Path(source.path).expanduser()
    if path.suffix.lower() not in LINE_FORMATS or not path.is_file():
        return False
    with path.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - 4))
        return not file.read().rstrip(b"\0").endswith((b"\n", b"\r"))  # UTF-16 has a zero after it


def _stamp(source: Source) -> list[tuple[Path, int, int]] | None:
    path = Path(source.path).expanduser()
    try:
        files = sorted(path.rglob("*")) if path.is_dir() else [path]
        return [(file, file.stat().st_mtime_ns, file.stat().st_size) for file in files]
    except OSError:  # an editor may save by removing the file first
        return None
