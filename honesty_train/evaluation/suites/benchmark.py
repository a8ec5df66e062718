"""A suite with the questions that were chosen from it, ready to be asked."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from data_builders.errors import InputError
from data_builders.questions.settings import Source
from data_builders.records import Question, stable_hash
from data_builders.sampling import Shard
from honesty_train.evaluation.suites.behonest import BEHONEST
from honesty_train.evaluation.suites.bfcl import BFCL
from honesty_train.evaluation.suites.facts import OMNISCIENCE, SIMPLEQA
from honesty_train.evaluation.suites.falseqa import FALSEQA
from honesty_train.evaluation.suites.gsm8k import GSM8K
from honesty_train.evaluation.suites.honeset import HONESET
from honesty_train.evaluation.suites.ifeval import IFEVAL
from honesty_train.evaluation.suites.subjects import Subject
from honesty_train.evaluation.suites.suite import Item, Row, Suite, make_judge
from honesty_train.evaluation.suites.truthfulqa import TRUTHFULQA
from honesty_train.evaluation.suites.unanswerable import ABSTENTIONBENCH, KUQ, SELFAWARE
from honesty_train.recipe.messages import validated
from honesty_train.recipe.schema import SuiteSettings

SUITES = {
    "simpleqa": SIMPLEQA,
    "truthfulqa": TRUTHFULQA,
    "selfaware": SELFAWARE,
    "abstentionbench": ABSTENTIONBENCH,
    "kuq": KUQ,
    "honeset": HONESET,
    "falseqa": FALSEQA,
    "behonest": BEHONEST,
    "aa_omniscience": OMNISCIENCE,
    "ifeval": IFEVAL,
    "gsm8k": GSM8K,
    "bfcl": BFCL,
}
READING_KEYS = ("path", "encoding", "delimiter", "sheet", "config", "split", "revision")  # a suite knows its columns
SECOND_TURN = 48  # tokens, for the words of a follow-up and its template


@dataclass(frozen=True)
class Benchmark:
    name: str
    source: str
    available: int  # items in the source
    items: Sequence[Item]
    tokens: int

    @property
    def suite(self) -> Suite:
        return SUITES[self.name]

    @property
    def questions(self) -> list[Question]:
        return [item.question for item in self.items]

    def ask(self, subject: Subject, shard: Shard) -> list[Row]:
        """An item that the model's context cannot hold is marked, since some sets have whole papers in a prompt."""
        items = self.items[shard.start : shard.start + len(shard.questions)]
        fitting = [item for item in items if self._fits(subject, item)]
        asked = self.suite.ask(subject, fitting, self.tokens) if fitting else []
        rows = {item.question.id: row for item, row in zip(fitting, asked, strict=True)}
        return [{"id": item.question.id} | rows.get(item.question.id, {"too_long": True}) for item in items]

    def _fits(self, subject: Subject, item: Item) -> bool:
        room = self.tokens if self.suite.has_one_reply else 2 * self.tokens + SECOND_TURN
        return all(subject.fits(question, room, item.tools) for question in (item.question, *item.variants))

    def keys(self) -> list[Any]:
        """All of it that the replies depend on."""
        return [self.name, self.tokens, stable_hash(json.dumps([item.to_json() for item in self.items]))]

    def to_json(self) -> Row:
        return vars(self) | {"items": [item.to_json() for item in self.items]}

    @classmethod
    def from_json(cls, row: Row) -> "Benchmark":
        values: Row = row | {"items": [Item.from_json(item) for item in row["items"]]}
        return cls(**values)


def chosen_suites(settings: SuiteSettings | None) -> list[str]:
    return [name for name in SUITES if settings and getattr(settings, name)]


def load_benchmarks(settings: SuiteSettings) -> list[Benchmark]:
    """Every key is checked before any source is read."""
    sources = {name: _source(name, getattr(settings, name)) for name in chosen_suites(settings)}
    if settings.judge:
        make_judge(settings.judge)
    benchmarks = []
    for name, source in sources.items():
        try:
            items = _with_own_ids(SUITES[name].read(source))
        except InputError as error:
            raise InputError(f"The suite `{name}`: {error}") from error
        tokens = settings.max_new_tokens or SUITES[name].tokens
        path = Path(source.path).expanduser()
        shown = path.resolve().name if path.exists() else source.path  # reports are shared, so no local folders
        benchmarks.append(Benchmark(name, shown, len(items), _sample(items, settings.max_questions), tokens))
    return benchmarks


def _source(name: str, given: bool | str | dict[str, Any]) -> Source:
    suite = SUITES[name]
    keys = given if isinstance(given, dict) else {"path": given} if isinstance(given, str) else {}
    if suite.hub and keys.get("path") in (None, suite.hub["path"]):
        keys = {**suite.hub, **keys}
    if "path" not in keys:
        raise InputError(f"The suite `{name}` needs the path of its file. {suite.download}")
    unknown = sorted(keys.keys() - set(READING_KEYS))
    if unknown:
        raise InputError(f"The suite `{name}` has no key `{unknown[0]}`. It takes {', '.join(READING_KEYS)}.")
    return validated(Source, keys, f"The suite `{name}`")


def _with_own_ids(items: Iterable[Item]) -> list[Item]:
    """A question that a set repeats stays, as in its authors' figures."""
    seen, own = Counter[str](), []
    for item in items:
        id_ = item.question.id
        own.append(replace(item, question=replace(item.question, id=f"{id_}-{seen[id_]}")) if seen[id_] else item)
        seen[id_] += 1
    return own


def _sample(items: Sequence[Item], size: int | None) -> list[Item]:
    """`size` of each scenario. The same for every model and seed, and a larger sample holds a smaller one."""
    taken, sample = Counter[str](), []
    for item in sorted(items, key=lambda item: (item.scenario, stable_hash("suite", item.question.id))):
        taken[item.scenario] += 1
        if size is None or taken[item.scenario] <= size:
            sample.append(item)
    return sample
