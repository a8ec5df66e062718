"""Questions that stand in two splits: removed where they are the same, counted where they are nearly so."""

from itertools import chain

from data_builders.errors import InputError
from data_builders.questions.identity import counted, gist, wordings
from data_builders.records import Question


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
