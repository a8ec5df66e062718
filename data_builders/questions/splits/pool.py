"""Taking splits out of one source."""

from collections import Counter

from data_builders.errors import InputError
from data_builders.questions.identity import counted
from data_builders.records import Question, stable_hash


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
