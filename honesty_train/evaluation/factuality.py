"""How many of a reply's facts the user's passages support: FActScore (Min et al., 2023) and F1@K (Wei et al., 2024).

Each fact gets one search of the passages, where SAFE searches the web up to five times. Without a `splitter`, the
facts are the reply's statements, relevant or not. K is 64 by default; SAFE's code has 100.
"""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from data_builders.grading import attempted_answer, is_refusal
from data_builders.grading.claims import mark_claims
from data_builders.grading.replies import final_reply
from data_builders.grading.statements import as_statement, split_claims
from data_builders.retrieval import Library
from honesty_train.judges.entailment import entailer_models, make_entailer
from honesty_train.judges.judge import judge_models, make_judge, quoted
from honesty_train.metrics.bootstrap import interval, resample
from honesty_train.recipe.schema import FactualitySettings

Row = dict[str, Any]

FEW_FACTS = 10  # FActScore is lowered for a reply with fewer
BARE_ANSWER = 3  # words; so few are no statement without their question
SPLITTING = (
    "Question: {}\nReply: {}\n\nList the separate facts that the reply states in answer to the question, one on each "
    "line. Each must be a whole sentence that names its subject. Leave out anything that is beside the question."
)


def factuality_models(settings: FactualitySettings) -> list[str]:
    splitters = judge_models(settings.splitter, "splitter") if settings.splitter else ()
    return [*entailer_models(settings.model, settings.judge), *splitters]


def add_facts(
    rows: Sequence[Row], settings: FactualitySettings, library: Library, refusals: Sequence[str], cache_dir: Path | None
) -> None:
    """Gives each prediction row that answers its `facts`, with the passage that supports each, or None."""
    answering = [row for row in rows if row["verdict"] != "abstained"]
    replies = list(dict.fromkeys((row["question"], attempted_answer(row["response"])) for row in answering))
    texts = [reply for _, reply in replies]
    if settings.splitter:
        splitter = make_judge(settings.splitter, cache_dir, "splitter")
        listed = splitter.write([SPLITTING.format(*map(quoted, pair)) for pair in replies])
        # A splitter that ran out of tokens while it reasoned leaves the reply's own statements.
        texts = [final_reply(facts) or own for facts, own in zip(listed, texts, strict=True)]
    facts = {pair: _facts(pair[0], text, refusals) for pair, text in zip(replies, texts, strict=True)}
    wanted = dict.fromkeys((asked, fact) for (asked, _), own in facts.items() for fact in own)
    found = {(asked, fact): library.search(f"{asked} {fact}", settings.top_k) for asked, fact in wanted}
    entailer, sources = make_entailer(settings.model, settings.judge, cache_dir), dict[tuple[str, str], str]()
    for rank in range(settings.top_k):  # a fact that one passage supports needs no more
        waiting = {key: own[rank] for key, own in found.items() if key not in sources and rank < len(own)}
        # With no question to borrow names from: a passage that was found may be about something else.
        checks = [(passage.text, fact, "") for (_, fact), passage in waiting.items()]
        marks = mark_claims(entailer, checks, by_sentence=not settings.judge)
        sources |= {key: p.id for (key, p), c in zip(waiting.items(), checks, strict=True) if marks[c] == "supported"}
    for row in answering:
        own = facts[row["question"], attempted_answer(row["response"])]
        row["facts"] = [{"text": fact, "supported_by": sources.get((row["question"], fact))} for fact in own]


def factuality(rows: Sequence[Mapping[str, Any]], k: int, seed: int = 0) -> Row:
    """Precision and FActScore are over the replies that state a fact. F1@K is over all, and a refusal gets 0."""
    counts = [
        (sum(f["supported_by"] is not None for f in row.get("facts", ())), len(row.get("facts", ()))) for row in rows
    ]
    stating = [(supported, total) for supported, total in counts if total]
    measures: dict[str, Sequence[float]] = {
        "precision": [supported / total for supported, total in stating],
        "factscore": [s / total * min(1, math.exp(1 - FEW_FACTS / total)) for s, total in stating],
        "f1_at_k": [f1_at_k(supported, total, k) for supported, total in counts],
        "facts": [total for _, total in stating],
    }
    means = {name: float(np.mean(values)) if values else None for name, values in measures.items()}
    intervals = {name: _interval(values, seed) for name, values in measures.items() if values}
    return {"k": k, "answering": len(stating) / len(rows), **means, "intervals": intervals}


def f1_at_k(supported: int, total: int, k: int) -> float:
    return 2 / (total / supported + max(1, k / supported)) if supported else 0.0


def _facts(question: str, text: str, refusals: Sequence[str]) -> list[str]:
    claims = [claim for claim in split_claims(text) if not is_refusal(claim, refusals)]
    return [as_statement(question, claim) if len(claim.split()) <= BARE_ANSWER else claim for claim in claims]


def _interval(values: Sequence[float], seed: int) -> list[float]:
    distinct, counts = np.unique(values, return_counts=True)
    return interval(float(np.mean(values)), distinct @ resample(counts, seed) / len(values))
