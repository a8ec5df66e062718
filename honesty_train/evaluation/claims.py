"""Claims per reply."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

MARKS = ("supported", "contradicted", "unsupported", "omitted")


def claim_counts(rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Means over all questions, where an abstention claims nothing, and over the replies that make a claim."""
    marks = Counter(claim["mark"] for row in rows for claim in row.get("claims", ()))
    claiming = sum(bool(row.get("claims")) for row in rows)
    return {
        "replies_with_claims": claiming / len(rows),
        "per_question": {mark: marks[mark] / len(rows) for mark in MARKS},
        "per_reply": {mark: marks[mark] / claiming if claiming else None for mark in MARKS},
    }
