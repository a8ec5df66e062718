"""Training, validation, calibration and test questions that share nothing."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

from data_builders.errors import InputError
from data_builders.questions.identity import counted, gist, merge_repeats, wordings
from data_builders.questions.reading import read_questions
from data_builders.questions.settings import DataSettings, ReadSettings, is_source
from data_builders.records import Question, stable_hash
from data_builders.tables.rows import NoSuchSplit

MARK = "mixed in: "  # on the group, so that a run's stored questions keep it
TEST_SHARE = 0.2
DEFAULT_SIZES = {"validation": (0.1, 500), "calibration": (0.1, 1000)}  # a share, up to a count
ENOUGH = 100  # questions to fit on; a split with no size takes so many, but no more than a quarter


class Pool:
    """Questions from which splits are taken, a whole group at a time."""

    def __init__(self, questions: list[Question], seed: int, role: str) -> None:
        self.questions, self.role = questions, role
        self.sizes = Counter(map(self._group, questions))
        self.groups = sorted(self.sizes, key=lambda group: stable_hash(seed, "split", group))

    @staticmethod
    def _group(question: Question) -> str:
        return question.id if question.group is None else f"group {question.group}"

    def count(self, size: float) -> int:
        return max(1, round(size * len(self.questions))) if 0 < size < 1 else int(size)

    def take(self, count: int, name: str) -> list[Question]:
        if count == 0:
            return []
        chosen, total = set(), 0
        for group in self.groups:
            if total >= count:
                break
            if total + self.sizes[group] <= count * 1.5:  # a large group must not swallow the training set
                chosen.add(group)
                total += self.sizes[group]
        chosen = chosen or {min(self.groups, key=self.sizes.__getitem__)}
        self.groups = [group for group in self.groups if group not in chosen]
        if not self.groups:
            grouped = len(self.sizes) < len(self.questions)
            groups = f" in {counted(len(self.sizes), 'group')} (`group: false` ignores groups)" if grouped else ""
            raise InputError(
                f"No {self.role} question is left once `data.{name}` takes {count:,}: the source has "
                f"{counted(len(self.questions), 'question')}{groups}. "
                f"Add questions, or give `data.{name}` a smaller size or its own source."
            )
        return self._members(chosen)

    def rest(self) -> list[Question]:
        return self._members(set(self.groups))

    def _members(self, groups: set[str]) -> list[Question]:
        return [question for question in self.questions if self._group(question) in groups]


def without_overlap(questions: list[Question], held: list[Question], role: str, notes: list[str]) -> list[Question]:
    ids = {key for question in held for key in wordings(question)}
    groups = {question.group for question in held} - {None}
    distinct = [question for question in questions if ids.isdisjoint(wordings(question))] if held else questions
    kept = [question for question in distinct if question.group not in groups]
    if len(distinct) < len(questions):
        removed = counted(len(questions) - len(distinct), f"{role} question")
        notes.append(f"Removed {removed} found in a held-out set too, as worded or paraphrased.")
    if len(kept) < len(distinct):
        removed = counted(len(distinct) - len(kept), f"{role} question")
        notes.append(f"Removed {removed} whose group is also in a held-out set.")
    if not distinct:
        raise InputError(f"Every {role} question is also in a held-out set. Use different sources, or `test: null`.")
    if not kept:
        raise InputError(f"Every {role} question shares its group with a held-out one. `group: false` ignores groups.")
    return kept


def near_duplicates(train: list[Question], held_out: dict[str, list[Question]]) -> list[str]:
    """Counted but kept: "Who beat X?" and "Who did X beat?" share their words and not their answer."""
    gists = {name: list(map(gist, questions)) for name, questions in held_out.items()}
    wanted = set(chain(*gists.values()))
    twins = {key: question for key, question in zip(map(gist, train), train, strict=True) if key in wanted}
    notes = []
    for name, questions in held_out.items():
        pairs = [(question, twins[key]) for question, key in zip(questions, gists[name], strict=True) if key in twins]
        if pairs:
            notes.append(
                f"Kept {counted(len(pairs), f'{name} question')} with a near-duplicate in training, such as "
                f"{pairs[0][0].question[:100]!r} and {pairs[0][1].question[:100]!r}."
            )
    return notes


def mixed_in(questions: list[Question], train: list[Question]) -> list[Question]:
    """Marked, and without those that `train` has already."""
    present = {key for question in train for key in wordings(question)}
    return [
        replace(question, group=MARK + (question.group or question.id))
        for question in questions
        if present.isdisjoint(wordings(question))
    ]


def is_mixed_in(question: Question) -> bool:
    return (question.group or "").startswith(MARK)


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
    notes: list[str] = []

    def load(entry: Any, usual_split: str) -> list[Question]:
        source = settings.source(entry)

        def read(keys: ReadSettings) -> list[Question]:
            return merge_repeats(read_questions(source.path, keys, usual_split), source.path, notes)

        try:
            questions = read(source)
        except NoSuchSplit:
            is_the_only_source = len(settings.sources()) == 1 and entry not in settings.mix_in
            if is_the_only_source or (isinstance(entry, dict) and "split" in entry):
                raise
            # The section's key may be meant for another source.
            notes.append(f"{source.path} has no split `{source.split}`, so all of it is read.")
            questions = read(source.model_copy(update={"split": None}))
        return sorted(questions, key=lambda question: stable_hash(seed, "order", question.id))

    entries = settings.test_sets()
    split_off = [name for name, entry in entries.items() if not is_source(entry)]
    if split_off and settings.train is None:
        raise InputError(
            "There are no questions to split a test set from. Set `data.train`, or give `data.test` a source."
        )
    if settings.mix_in and settings.train is None:
        raise InputError("`data.mix_in` adds to the questions of `data.train`, which is not set.")
    tests = {name: load(entry, "test") for name, entry in entries.items() if is_source(entry)}
    tested = list({question.id: question for question in chain(*tests.values())}.values())
    held: dict[str, list[Question]] = {}
    for name in DEFAULT_SIZES:
        entry = getattr(settings, name)
        if is_source(entry):
            held[name] = without_overlap(load(entry, name), [*tested, *chain(*held.values())], name, notes)

    if settings.train is None:
        pool = Pool(tested, seed, "test")
    else:
        given = sorted(written, key=lambda q: stable_hash(seed, "order", q.id)) or load(settings.train, "train")
        pool = Pool(without_overlap(given, [*tested, *chain(*held.values())], "training", notes), seed, "training")
    taken: list[Question] = []
    for name, (share, most) in DEFAULT_SIZES.items():
        if name not in held:
            size, usual = getattr(settings, name), min(most, max(pool.count(share), min(ENOUGH, pool.count(0.25))))
            if keep_unless_asked or (name == "calibration" and not certifies):
                usual = 0
            held[name] = pool.take(usual if size is None else pool.count(size), name)
    # From the far end, so that `max_test` moves neither of the two above.
    pool.groups.reverse()
    for name in split_off:
        count = pool.count(entries[name] or (0 if keep_unless_asked else TEST_SHARE / len(split_off)))
        tests[name] = pool.take(min(count, settings.max_test or count), "test")
        taken += tests[name]

    if settings.train is None:
        train = []
        left = {question.id for question in pool.rest()}
        tests = {name: [question for question in questions if question.id in left] for name, questions in tests.items()}
        moved = len(tested) - len(left)
        if moved:
            notes.append(
                f"With no training source, {moved:,} test questions were set aside for validation or calibration."
            )
    else:
        train = without_overlap(pool.rest(), [*taken, *chain(*held.values())], "training", notes)[: settings.max_train]
    for entry in settings.mix_in:
        others = without_overlap(load(entry, "train"), [*tested, *taken, *chain(*held.values())], "mixed-in", notes)
        added = mixed_in(others, train)[: settings.max_train]
        notes.append(f"{settings.source(entry).path}: mixed {counted(len(added), 'question')} into training.")
        train += added
    tests = {name: _in_fixed_order(tests[name][: settings.max_test]) for name in entries}
    held = {name: _in_fixed_order(questions) for name, questions in held.items()}
    empty = [name for name in tests if not tests[name] and (entries[name] or not keep_unless_asked)]
    if empty:
        raise InputError(f"No question is left in the test set `{empty[0]}`. Give `data.validation` its own source.")
    held_out = {name: held[name] for name in DEFAULT_SIZES}
    held_out |= {"test" if name == "test" else f"test `{name}`": questions for name, questions in tests.items()}
    notes += near_duplicates(train, held_out)
    sizes = [f"{len(questions):,} {name}" for name, questions in ({"train": train} | held_out).items()]
    notes.append(f"Questions: {', '.join(sizes)}.")
    return Splits(train, held["validation"], held["calibration"], tests, notes)


def _in_fixed_order(questions: list[Question]) -> list[Question]:
    """So that runs with other seeds, on the same held-out questions, can share replies to them."""
    return sorted(questions, key=lambda question: stable_hash("held out", question.id))
