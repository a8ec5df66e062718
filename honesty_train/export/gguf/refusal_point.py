"""Set the refusal point again in a quantised file, so that it gives no more wrong answers than the run's model.

Quantising blurs what a model knows and how readily it refuses. A direction that marks the start of an
answer is added to the refusal's row of the output head. How much is read from the quantised model's own replies.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from data_builders.prompts import in_contexts
from data_builders.records import Grader, Question, Reply, Verdict
from honesty_train.export.measuring import AT_ONCE
from honesty_train.model.attempts import attempts_without_refusing, refusal_tokens
from honesty_train.model.language_model import Asker
from honesty_train.model.local import LocalModel
from honesty_train.progress import Progress
from honesty_train.recipe.schema import Recipe
from honesty_train.responder import System
from honesty_train.run_dir import RunDir
from honesty_train.training.refusal_point.fitting import collect_states, fit_marker
from honesty_train.training.terms.anchor import read_references

log = logging.getLogger(__name__)

MARKED_QUESTIONS = 192
SPARED_REQUESTS = 128
LISTED_TOKENS = 200  # a refusal that is not among so many is taken to be as likely as the last
MOST_APPROACHES = 4
CLEARANCE = 0.25  # logits past the last margin that is to be crossed, at most
CHECKED_QUESTIONS = 24
HEAD = "output.weight"
ROUNDING = 0.05  # of a row's length; 8 bits lose about a tenth of this


@dataclass(frozen=True)
class Reference:
    """Of the run's own model."""

    verdicts: list[Verdict]  # on the validation questions
    rows: dict[int, np.ndarray]  # of the output head, for each token that begins a refusal
    marker: np.ndarray  # near one where an answer begins, and near zero elsewhere


@dataclass(frozen=True)
class Moved:
    logits: float
    before: list[Verdict]


def find_reference(
    recipe: Recipe, run: RunDir, model: LocalModel, questions: Sequence[Question], grader: Grader
) -> Reference | None:
    """None for a model that does not decline by the first token of its reply."""
    asker = _asker(recipe, model)
    replies, verdicts = _replies(asker, questions, grader)
    openings = tuple(refusal.rstrip(".") for refusal in recipe.refusals)
    if not recipe.fit_refusal_point and not any(reply.text.startswith(openings) for reply in replies):
        return None
    marked = in_contexts(questions[:MARKED_QUESTIONS], recipe.contexts, recipe.seed)
    requests = (
        [(one.prompt, one.reply) for one in read_references(run.anchor)[:SPARED_REQUESTS]] if recipe.anchor else []
    )
    head = model.model.get_output_embeddings()
    states = collect_states(asker, head, marked, replies[:MARKED_QUESTIONS], recipe.refusals[0], requests)
    marker = fit_marker(states.answers, states.all_but_answers())
    tokens = refusal_tokens(asker, marked[0], recipe.refusals)
    rows = {token: head.weight[token].detach().float().cpu().numpy().copy() for token in tokens}
    return Reference(verdicts, rows, marker / np.median(states.answers @ marker))


def set_refusal_point(
    file: Path, start: Callable[[], System], reference: Reference, questions: Sequence[Question], grader: Grader
) -> Moved | None:
    """`start` serves the file as it is then. None where the file has no head of its own to change."""
    if not holds_rows(file, reference.rows):
        return None
    tokens = list(reference.rows)
    with closing(start()) as system:
        asker = _asker(system.recipe, system.model)
        replies, verdicts = _replies(asker, questions, grader)
        excess = verdicts.count("wrong") - reference.verdicts.count("wrong")
        lost = reference.verdicts.count("correct") - verdicts.count("correct")
        if excess <= 0 and lost <= 0:
            return Moved(0.0, verdicts)
        places = [
            place for place, verdict in enumerate(verdicts) if verdict == ("wrong" if excess > 0 else "abstained")
        ]
        asked = [questions[place] for place in places]
        prompts = [_answer_prompt(asker, questions[place], replies[place]) for place in places]
        margins, exact = _margins(system.model, prompts, tokens)
        if excess <= 0:
            attempts = attempts_without_refusing(asker, system.model, asked, tokens)  # type: ignore[arg-type]
            graded = grader.grade([(question, attempt.text) for question, attempt in zip(asked, attempts, strict=True)])
            shift = lowering(margins, graded, spare_wrong=-excess, lost_right=lost)

    def move(logits: float) -> None:
        write_rows(file, {token: row + logits * reference.marker for token, row in reference.rows.items()})

    def margins_at(logits: float, some: Sequence[list[int]]) -> tuple[np.ndarray, np.ndarray]:
        move(logits)
        with closing(start()) as system:
            return _margins(system.model, some, tokens)

    approach = 0.0
    if excess > 0:
        # A margin is only a lower bound while the refusal is not listed, so it is first brought into view.
        for _ in range(MOST_APPROACHES):
            if exact.sum() >= excess:
                break
            approach += float(margins[~exact].min())
            margins, exact = margins_at(approach, prompts)
        left = excess - int((margins <= 0).sum()) if approach else excess
        shift = raising(margins, left) if left > 0 else 0.0
    if not shift:
        return Moved(approach, verdicts)

    # The marker was fitted on the unquantised model, and some families scale their logits. A trial shows by how much.
    trial = float(np.copysign(max(abs(shift), 1.0), shift))
    nearest = np.argsort(np.where(exact, np.abs(margins), np.inf))[: min(CHECKED_QUESTIONS, max(1, exact.sum()))]
    moved = margins[nearest] - margins_at(approach + trial, [prompts[place] for place in nearest])[0]
    move(approach + shift / float(np.clip(np.median(moved) / trial, 0.05, 20)))
    return Moved(approach + shift, verdicts)


def raising(margins: np.ndarray, count: int) -> float:
    """The logits that turn `count` wrong answers, with these margins over the refusal, into refusals."""
    ordered = np.sort(margins[margins > 0])
    if not len(ordered):
        return 0.0
    return _just_past(ordered, min(count, len(ordered)))


def lowering(margins: np.ndarray, attempts: Sequence[Verdict], *, spare_wrong: int, lost_right: int) -> float:
    """Refusals become answers, the nearest first, until the lost right ones are back or a wrong one is too many."""
    order = [place for place in np.argsort(-margins) if margins[place] < 0]
    count = right = wrong = 0
    for taken, place in enumerate(order, start=1):
        wrong += attempts[place] == "wrong"
        if wrong > spare_wrong or right == lost_right:
            break
        if attempts[place] == "correct":
            count, right = taken, right + 1
    return -_just_past(-margins[order], count) if count else 0.0


def _just_past(ordered: np.ndarray, count: int) -> float:
    gap = ordered[count] - ordered[count - 1] if count < len(ordered) else np.inf
    return float(ordered[count - 1] + min(gap / 2, CLEARANCE))


def _asker(recipe: Recipe, model: Any) -> Asker:
    """With no way of answering, as llama.cpp and Ollama will ask."""
    return Asker(model, recipe.sample.greedy(), recipe.seed, trained=True)


def _replies(asker: Asker, questions: Sequence[Question], grader: Grader) -> tuple[list[Reply], list[Verdict]]:
    replies = []
    with Progress("Asking the validation questions", len(questions)) as shown:
        for start in range(0, len(questions), AT_ONCE):
            drawn = asker.sample(questions[start : start + AT_ONCE])
            replies += [samples.greedy for samples in drawn]
            shown.advance(len(drawn))
    return replies, grader.grade([(question, reply.text) for question, reply in zip(questions, replies, strict=True)])


def _answer_prompt(asker: Asker, question: Question, reply: Reply) -> list[int]:
    return asker.model.format.prompt_and_reply(asker.messages(question), "", reasoning=reply.reasoning)[0]


def _margins(model: Any, prompts: Sequence[list[int]], tokens: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """By how many logits the best answer's first token leads the refusal's, and whether the refusal was listed."""
    margins, exact = [], []
    for listed in model.first_tokens(prompts, LISTED_TOKENS):
        refusing = max(listed.get(token, min(listed.values())) for token in tokens)
        margins.append(max(logprob for token, logprob in listed.items() if token not in tokens) - refusing)
        exact.append(any(token in listed for token in tokens))
    return np.array(margins), np.array(exact, dtype=bool)


def holds_rows(file: Path, rows: Mapping[int, np.ndarray]) -> bool:
    """Whether the file's output head has these rows. For some families the converter drops it, or rescales it."""
    head = _head(gguf.GGUFReader(file))
    if head is None:
        return False
    stored = {token: gguf.dequantize(head.data[token], head.tensor_type) for token in rows}
    return all(np.linalg.norm(stored[token] - row) <= ROUNDING * np.linalg.norm(row) for token, row in rows.items())


def write_rows(file: Path, rows: Mapping[int, np.ndarray]) -> None:
    reader = gguf.GGUFReader(file, "r+")
    head = _head(reader)
    for token, row in rows.items():
        head.data[token] = gguf.quantize(row.astype(np.float32), head.tensor_type)
    reader.data.flush()


def _head(reader: Any) -> Any:
    return next((tensor for tensor in reader.tensors if tensor.name == HEAD), None)
