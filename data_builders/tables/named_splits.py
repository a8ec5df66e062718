"""Choosing among the splits that a source comes with."""

from collections.abc import Iterable

from data_builders.errors import InputError


def choose_split(names: Iterable[str], wanted: str | None, usual: str, source: str) -> str:
    splits = list(names)
    if wanted is None and len(splits) == 1:
        return splits[0]
    if (wanted or usual) in splits:
        return wanted or usual
    problem = f"has no split `{wanted}`" if wanted else "has several splits"
    raise InputError(f"{source} {problem}. Set `split` to one of: {', '.join(splits)}.")
