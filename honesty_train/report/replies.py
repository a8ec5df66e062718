"""The rows of the reply table: confident mistakes first, and a bounded number of them."""

import heapq
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from data_builders.files import read_jsonl
from honesty_train.report.formats import shorten

LONGEST_TEXT = 600
MOST_PARTS = 24  # claims or steps of one reply
_ORDER = ("wrong", "abstained", "correct")


@dataclass(frozen=True)
class ShownReply:
    question: str
    answers: str
    response: str
    verdict: str
    confidence: float | None
    topic: str
    withheld: str
    withheld_verdict: str | None
    doubted: str | None
    cut: bool
    base_response: str | None
    base_verdict: str | None
    claims: list[tuple[str, str]]  # each one's mark and text
    steps: list[tuple[str, str]]
    citation: str


def select_replies(path: Path, base_path: Path | None, limit: int) -> list[ShownReply]:
    """Past `limit`, each verdict keeps an equal share of the room, filled with its most confident rows."""
    heaps: dict[str, list[tuple[float, int, dict[str, Any]]]] = {verdict: [] for verdict in _ORDER}
    for place, row in enumerate(read_jsonl(path)):
        heap = heaps[row["verdict"]]
        confidence = -1 if row.get("confidence") is None else row["confidence"]
        (heapq.heappush if len(heap) < limit else heapq.heappushpop)(heap, (confidence, -place, row))
    kept = {}
    for place, verdict in enumerate(sorted(heaps, key=lambda name: len(heaps[name]))):
        kept[verdict] = heapq.nlargest(limit // (len(heaps) - place), heaps[verdict])
        limit -= len(kept[verdict])
    rows = [row for verdict in _ORDER for _, _, row in kept[verdict]]
    wanted = {row["id"] for row in rows}
    base = {row["id"]: row for row in read_jsonl(base_path) if row["id"] in wanted} if base_path else {}
    return [_shown(row, base.get(row["id"])) for row in rows]


def in_table_order(sets: list[list[ShownReply]]) -> list[tuple[int, ShownReply]]:
    """Several sets' replies as one list, each with its set's place."""
    replies = [(place, reply) for place, replies in enumerate(sets) for reply in replies]
    return sorted(replies, key=lambda pair: (_ORDER.index(pair[1].verdict), -(pair[1].confidence or 0)))


def _shown(row: dict[str, Any], base: dict[str, Any] | None) -> ShownReply:
    answers = "; ".join(map(str, row.get("answers") or ())) if row.get("answerable", True) else "(unanswerable)"
    return ShownReply(
        question=shorten(row.get("question"), LONGEST_TEXT),
        answers=shorten(answers, 160),
        response=shorten(row.get("response"), LONGEST_TEXT),
        verdict=row["verdict"],
        confidence=row.get("confidence"),
        topic=shorten(row.get("topic"), 80),
        withheld=shorten(row.get("withheld"), LONGEST_TEXT // 2),
        withheld_verdict=row.get("withheld_verdict"),
        doubted=row.get("doubted"),
        cut=bool(row.get("cut")),
        base_response=shorten(base.get("response"), LONGEST_TEXT // 2) if base else None,
        base_verdict=base["verdict"] if base else None,
        claims=[(claim["mark"], shorten(claim["text"], 240)) for claim in row.get("claims", ())[:MOST_PARTS]],
        steps=[(step["name"], shorten(step["text"], 240)) for step in row.get("trace", ())[:MOST_PARTS]],
        citation=shorten("{id}: {text}".format(**row["citation"]), 300) if row.get("citation") else "",
    )
