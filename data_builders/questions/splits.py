"""Training, validation, calibration and test questions that share nothing."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

from data_builders.errors import InputError
from data_builders.questions.identity import counted, group_of, merge_repeats, twin_marks, with_twins_grouped
from data_builders.questions.reading import read_entries
from data_builders.questions.settings import BACKGROUND, DataSettings, ReadSettings, is_source
from data_builders.records import Question, stable_hash
from data_builders.tables.cells import plain
from data_builders.tables.rows import SPLIT_COLUMNS, NoSuchSplit

MARK = "mixed in: "  # on the group, so that a run's stored questions keep it
TEST_SHARE = 0.2
DEFAULT_SIZES = {"validation": (0.1, 500), "calibration": (0.1, 1000)}  # a share, up to a count
ENOUGH = 100  # questions to fit on; a split with no size takes so many, but no more than a quarter
# Beside a background: the most of the user's questions that a count takes, and the fewest from which any is held out.
MOST_OF_OWN = {"validation": 0.25, "calibration": 0.25, "test": 0.4}
FEWEST_QUESTIONS, FEWEST_GROUPS = 20, 5
SPLIT_NAMES = {  # by what a `split` column says
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "development"), "validation"),
    **dict.fromkeys(("calibration", "calib"), "calibration"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation", "holdout", "heldout"), "test"),
}


class Pool:
    """Questions from which splits are taken, a whole group at a time."""

    def __init__(self, questions: list[Question], seed: int, role: str, *, may_run_out: bool = False) -> None:
        self.questions, self.role, self.may_run_out = questions, role, may_run_out
        self.sizes = Counter(map(self._group, questions))
        self.groups = sorted(self.sizes, key=lambda group: stable_hash(seed, "split", group))

    @staticmethod
    def _group(question: Question) -> str:
        return question.id if question.group is None else f"group {question.group}"

    def count(self, size: float) -> int:
        return max(1, round(size * len(self.questions))) if 0 < size < 1 else int(size)

    def usual(self, name: str) -> int:
        """The size of a validation or calibration split that is given none."""
        share, most = DEFAULT_SIZES[name]
        return min(most, max(self.count(share), min(ENOUGH, self.count(0.25))))

    def take(self, count: int, name: str) -> list[Question]:
        if count <= 0 or not self.groups:
            return []
        chosen, total = set(), 0
        # Tests come from the far end, so that `max_test` moves neither of the other two.
        groups = self.groups[::-1] if name == "test" else self.groups
        for group in groups:
            if total >= count:
                break
            if total + self.sizes[group] <= count * 1.5:  # a large group must not swallow the training set
                chosen.add(group)
                total += self.sizes[group]
        chosen = chosen or {min(groups, key=self.sizes.__getitem__)}
        self.groups = [group for group in self.groups if group not in chosen]
        if not self.groups and not self.may_run_out:
            grouped = len(self.sizes) < len(self.questions)
            within = f" in {counted(len(self.sizes), 'group')} (`group: false` ignores groups)" if grouped else ""
            raise InputError(
                f"No {self.role} question is left once `data.{name}` takes {count:,}: the source has "
                f"{counted(len(self.questions), 'question')}{within}. "
                f"Add questions, or give `data.{name}` a smaller size or its own source."
            )
        return self._members(chosen)

    def rest(self) -> list[Question]:
        return self._members(set(self.groups))

    def _members(self, groups: set[str]) -> list[Question]:
        return [question for question in self.questions if self._group(question) in groups]


def without_twins(questions: Sequence[Question], others: Sequence[Question]) -> list[Question]:
    if not others:
        return list(questions)
    marks = twin_marks([*questions, *others])
    taken = set().union(*marks[len(questions) :])
    return [question for question, own in zip(questions, marks, strict=False) if taken.isdisjoint(own)]


def without_overlap(questions: list[Question], held: list[Question], role: str, notes: list[str]) -> list[Question]:
    groups = {question.group for question in held} - {None}
    distinct = without_twins(questions, held)
    kept = [question for question in distinct if question.group not in groups]
    if len(distinct) < len(questions):
        removed = counted(len(questions) - len(distinct), f"{role} question")
        notes.append(f"Removed {removed} found in a held-out set too, in the same or nearly the same words.")
    if len(kept) < len(distinct):
        removed = counted(len(distinct) - len(kept), f"{role} question")
        notes.append(f"Removed {removed} whose group is also in a held-out set.")
    if not distinct:
        raise InputError(f"Every {role} question is also in a held-out set. Use different sources, or `test: null`.")
    if not kept:
        raise InputError(f"Every {role} question shares its group with a held-out one. `group: false` ignores groups.")
    return kept


def is_mixed_in(question: Question) -> bool:
    """Whether a training question is from `mix_in`, or from a background beside the user's own."""
    return (question.group or "").startswith(MARK)


def is_gradable(question: Question) -> bool:
    return bool(question.answers) or not question.answerable


@dataclass(frozen=True)
class Splits:
    train: list[Question]
    validation: list[Question]
    calibration: list[Question]
    tests: dict[str, list[Question]]
    notes: list[str]


def load_splits(
    settings: DataSettings,
    seed: int,
    *,
    written: Sequence[Question] = (),
    keep_unless_asked: bool = False,
    certifies: bool = False,
) -> Splits:
    """Where sources overlap, a question stays in the first of test, validation, calibration and train.

    `written` stand for a `data.train` of documents. With `keep_unless_asked`, a split with no size takes nothing.
    A calibration split with no size takes nothing either, unless the run `certifies` an error rate.
    """
    if settings.train is None:
        settings = settings.model_copy(update={"train": settings.background, "background": None})
    if settings.train is None and not all(map(is_source, settings.test_sets().values())):
        raise InputError(
            "There are no questions to split a test set from. Set `data.train`, or give `data.test` a source."
        )
    if settings.train is None and settings.mix_in:
        raise InputError("`data.mix_in` adds to the questions of `data.train`, which is not set.")
    return _Splitter(settings, seed, keep_unless_asked, certifies).splits(written)


class _Splitter:
    def __init__(self, settings: DataSettings, seed: int, keep_unless_asked: bool, certifies: bool) -> None:
        self.settings, self.seed, self.keep_unless_asked = settings, seed, keep_unless_asked
        self.certifies = certifies
        self.train: list[Question] = []
        self.held: dict[str, list[Question]] = {}  # validation and calibration
        self.tests: dict[str, list[Question]] = {}
        self.notes: list[str] = []

    def splits(self, written: Sequence[Question]) -> Splits:
        settings, entries = self.settings, self.settings.test_sets()
        marked = {"train": self._prepared(written)}
        if settings.train and not written:
            marked = self._read(settings.train, "train")
        self._hold_what_is_given(marked)
        to_top_up = [name for name in DEFAULT_SIZES if name not in self.held]
        if settings.train is None:
            self._split_the_tests()
        else:
            self._split(self._apart(self._part(marked, "train", settings.train), "training"))
        if settings.background:
            self._add_background(to_top_up)
        for entry in settings.mix_in:
            self._mix_in(entry, self._apart(self._load(entry, "train"), "mixed-in"))

        names = dict.fromkeys([*entries, *self.tests])
        tests = {name: _in_fixed_order(self.tests[name][: settings.max_test]) for name in names}
        if settings.background:
            tests = {name: questions for name, questions in tests.items() if questions}
        for name, questions in tests.items():
            if not questions and (entries[name] or not self.keep_unless_asked):
                raise InputError(
                    f"No question is left in the test set `{name}`. Give `data.validation` its own source."
                )
        held = {name: _in_fixed_order(self.held[name]) for name in DEFAULT_SIZES}
        named = {"test" if name == "test" else f"test `{name}`": questions for name, questions in tests.items()}
        sizes = [f"{len(questions):,} {name}" for name, questions in ({"train": self.train} | held | named).items()]
        self.notes.append(f"Questions: {', '.join(sizes)}.")
        return Splits(self.train, held["validation"], held["calibration"], tests, self.notes)

    def _hold_what_is_given(self, marked: dict[str, list[Question]]) -> None:
        """Those with a source of their own, and those that the training source's `split` column marks."""
        for name, entry in self.settings.test_sets().items():
            if is_source(entry):
                self.tests[name] = self._load(entry, "test")
            elif "test" in marked:
                self.tests[name] = _at_most(marked.pop("test"), entry)
        for name in DEFAULT_SIZES:
            entry = getattr(self.settings, name)
            if is_source(entry):
                self.held[name] = self._apart(self._load(entry, name), name)
            elif name in marked:
                self.held[name] = _at_most(self._apart(marked[name], name), entry)

    def _split_the_tests(self) -> None:
        tested = list({question.id: question for question in chain(*self.tests.values())}.values())
        pool = Pool(with_twins_grouped(tested), self.seed, "test")
        for name in DEFAULT_SIZES:
            if name not in self.held:
                self.held[name] = pool.take(self._wanted(pool, name), name)
        left = {question.id for question in pool.rest()}
        self.tests = {name: [q for q in questions if q.id in left] for name, questions in self.tests.items()}
        if moved := len(tested) - len(left):
            self.notes.append(
                f"With no training source, {moved:,} test questions were set aside for validation or calibration."
            )

    def _split(self, questions: list[Question]) -> None:
        """Beside a background, no more is held out than the questions can spare, and only what can be graded."""
        is_backed = bool(self.settings.background)
        pool = Pool(self._to_spare(questions) if is_backed else questions, self.seed, "training", may_run_out=is_backed)

        def take(count: int, name: str) -> list[Question]:
            return pool.take(min(count, pool.count(MOST_OF_OWN[name])) if is_backed else count, name)

        for name in DEFAULT_SIZES:
            if name not in self.held:
                self.held[name] = take(self._wanted(pool, name), name)
        sizes = {name: entry for name, entry in self.settings.test_sets().items() if name not in self.tests}
        for name, size in sizes.items():
            count = pool.count(size or (0 if self.keep_unless_asked else TEST_SHARE / len(sizes)))
            self.tests[name] = take(min(count, self.settings.max_test or count), "test")
        taken = set(map(group_of, self._held_out()))
        self.train = [question for question in questions if group_of(question) not in taken][: self.settings.max_train]

    def _to_spare(self, questions: list[Question]) -> list[Question]:
        gradable = list(filter(is_gradable, questions))
        if len(gradable) >= FEWEST_QUESTIONS and len(set(map(group_of, gradable))) >= FEWEST_GROUPS:
            return gradable
        reason = "are too few to hold any out" if gradable else "have no answers to be graded by"
        self.notes.append(f"The questions of `data.train` {reason}, so all of them are for training.")
        return []

    def _add_background(self, to_top_up: list[str]) -> None:
        entry = self.settings.background
        questions = self._apart(self._load(entry, "train"), "background")
        pool = Pool(without_twins(questions, self.train), self.seed, "background")
        for name in to_top_up:
            self.held[name] += pool.take(self._wanted(pool, name) - len(self.held[name]), name)
        size = next((size for size in self.settings.test_sets().values() if size and not is_source(size)), TEST_SHARE)
        count = pool.count(size)
        self.tests[BACKGROUND] = pool.take(min(count, self.settings.max_test or count), "test")
        self._mix_in(entry, pool.rest())

    def _mix_in(self, entry: Any, questions: list[Question]) -> None:
        """`max_train` counts each source apart, so these crowd none of the user's own out."""
        new = without_twins(questions, self.train)[: self.settings.max_train]
        self.train += [replace(question, group=MARK + group_of(question)) for question in new]
        self.notes.append(f"{self.settings.source(entry).path}: mixed {counted(len(new), 'question')} into training.")

    def _wanted(self, pool: Pool, name: str) -> int:
        size = getattr(self.settings, name)
        if size is not None:
            return pool.count(size)
        is_unused = self.keep_unless_asked or (name == "calibration" and not self.certifies)
        return 0 if is_unused else pool.usual(name)

    def _held_out(self) -> list[Question]:
        return list(chain(*self.tests.values(), *self.held.values()))

    def _apart(self, questions: list[Question], role: str) -> list[Question]:
        """Without those that overlap what is held out so far."""
        return without_overlap(questions, self._held_out(), role, self.notes)

    def _load(self, entry: Any, split: str) -> list[Question]:
        return self._part(self._read(entry, split), split, entry)

    def _part(self, marked: dict[str, list[Question]], split: str, entry: Any) -> list[Question]:
        if split not in marked:
            raise InputError(
                f"The `split` column of {self.settings.source(entry).path} marks no row `{split}`. Choose its rows "
                "with the source's `split` key, as in `{path: FILE, split: test}`."
            )
        return marked[split]

    def _read(self, entry: Any, usual_split: str) -> dict[str, list[Question]]:
        """A source's questions, by the split that its `split` column gives them. Unmarked rows are `usual_split`."""
        source = self.settings.source(entry)

        def read(keys: ReadSettings) -> dict[str, list[Question]]:
            rows = defaultdict(list)
            for found in read_entries(source.path, keys, usual_split):
                rows[_marked_split(found.row) or usual_split].append(found.question)
            if len(rows) == 1:
                (questions,) = rows.values()
                return {usual_split: self._prepared(merge_repeats(questions, source.path, self.notes))}
            sizes = ", ".join(f"{len(rows[name]):,} {name}" for name in sorted(rows))
            self.notes.append(f"{source.path}: its `split` column marks the rows as {sizes}.")
            return {name: self._prepared(merge_repeats(rows[name], source.path, self.notes)) for name in sorted(rows)}

        try:
            return read(source)
        except NoSuchSplit:
            is_the_only_source = self.settings.sources() == [entry]
            if is_the_only_source or (isinstance(entry, dict) and "split" in entry):
                raise
            # The section's key may be meant for another source.
            self.notes.append(f"{source.path} has no split `{source.split}`, so all of it is read.")
            return read(source.model_copy(update={"split": None}))

    def _prepared(self, questions: Sequence[Question]) -> list[Question]:
        return sorted(with_twins_grouped(questions), key=lambda question: stable_hash(self.seed, "order", question.id))


def _marked_split(row: dict[str, Any]) -> str | None:
    cells = (value for name, value in row.items() if isinstance(value, str) and plain(name) in SPLIT_COLUMNS)
    return next(filter(None, (SPLIT_NAMES.get(plain(cell)) for cell in cells)), None)


def _at_most(questions: list[Question], size: float | None) -> list[Question]:
    """A count limits the rows that a column marks. A share is of the whole source, so it gives way to the column."""
    return questions[:size] if isinstance(size, int) else questions


def _in_fixed_order(questions: list[Question]) -> list[Question]:
    """So that runs with other seeds, on the same held-out questions, can share replies to them."""
    return sorted(questions, key=lambda question: stable_hash("held out", question.id))
