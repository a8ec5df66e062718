"""The stage that labels a round's questions and builds its training rows."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice, repeat
from typing import Any

from data_builders.builders import Labelled
from data_builders.builders.explaining import explanation_request
from data_builders.builders.records import Found, refusal_for
from data_builders.builders.rows import RowWriter
from data_builders.builders.situations import for_neurons
from data_builders.files import digest, read_json, read_jsonl, write_json, write_jsonl
from data_builders.grading.replies import may_lack_its_answer
from data_builders.labels import Label
from data_builders.records import Question, Samples
from honesty_train.judges.embeddings import EmbeddingModel
from honesty_train.judges.judge import Judge, make_judge
from honesty_train.pipeline.engine.stage import Stage, code_digest, questions_digest
from honesty_train.pipeline.stages import advice
from honesty_train.pipeline.stages.keys import folder_keys, model_keys, plugin_keys
from honesty_train.pipeline.stages.rounds.inputs import RoundInputs
from honesty_train.pipeline.stages.rounds.retrieve import found_in
from honesty_train.pipeline.versions import grader_code
from honesty_train.recipe.rounds import lineage


def build_stage(inputs: RoundInputs, needs: Sequence[Stage]) -> Stage:
    recipe, round_, settings, paths = inputs.context.recipe, inputs.round, inputs.round.settings, inputs.paths
    keys = {
        "questions": inputs.questions_digest,
        "builder": plugin_keys(settings.builder),
        "teacher_weights": folder_keys(round_.builder.needs.models),
        "trainer": round_.trainer,
        "label": plugin_keys(round_.label_spec) if inputs.samplers else None,
        "max_refusal_share": settings.max_refusal_share,
        "prompt": model_keys(inputs.context)["prompt"],
        "chat_data": [digest(inputs.chats), settings.chat_share] if inputs.chats else None,
        "pairs_data": digest(inputs.pairs),
        **recipe.model_dump(include={"refusals", "seed"}),
    }
    if inputs.written:
        keys["written"] = questions_digest(inputs.written)
    if inputs.teaches_doubt:
        keys["doubt"] = "with openings" if inputs.context.gated_cases else "alone"
    code = {
        "builder": code_digest("data_builders.builders", "data_builders.situations", "data_builders.prompts", __name__),
        "label": code_digest("data_builders.labels") if inputs.samplers else None,
    }
    return inputs.stage(
        "build",
        command="build",
        keys=keys,
        code=code | (grader_code() if inputs.samplers else {}),  # builders and label rules compare replies too
        needs=needs,
        outputs=[paths.rows],
        extras=[paths.labels, paths.summary],
        work=partial(_build, inputs),
    )


def _build(inputs: RoundInputs) -> None:
    recipe, round_, prompt = inputs.context.recipe, inputs.round, inputs.context.recipe.prompt
    builder = round_.builder
    if inputs.teaches_doubt:
        builder = for_neurons(builder, openings=bool(inputs.context.gated_cases))
    writer = RowWriter(builder, round_.trainer, recipe.refusals, prompt.system, prompt.template_kwargs, prompt.passages)
    summary: dict[str, Any] = {"questions": len(inputs.questions)}
    if inputs.samplers:
        labels, scores = round_.label.apply(inputs.graded(), round_.settings.max_refusal_share, _groups(inputs))
        marked = zip(inputs.questions, labels, scores, strict=True)
        write_jsonl(inputs.paths.labels, ({"id": q.id, "label": label, "score": score} for q, label, score in marked))
        summary |= {"labels": Counter(labels), **_reply_counts(inputs)}
        items = _labelled(inputs, labels, scores)
        if round_.builder.needs.teacher:
            items = _explained(make_judge(round_.builder.needs.teacher, inputs.context.run.judge_cache), items)
    else:
        items = (_item(inputs, q, None, known=q.answerable, score=float(q.answerable)) for q in inputs.questions)
    items = chain(items, (_item(inputs, question, None, known=False, score=0) for question in inputs.written))
    chats = writer.chat_rows(inputs.chats, round_.settings.chat_share, recipe.seed)
    write_jsonl(inputs.paths.rows, chain(writer.rows(items), writer.pair_rows(inputs.pairs), chats))
    summary |= {**writer.counts, "refusal_share": writer.refusal_share}
    write_json(inputs.paths.summary, summary)
    advice.report_rows(round_, summary, start_refuses=_start_refuses(inputs))


def _reply_counts(inputs: RoundInputs) -> dict[str, Any]:
    needs = inputs.round.builder.needs
    replies, cut, right, in_sentences = 0, 0, [], needs.anchor or bool(needs.cases)
    for question, samples in inputs.graded():
        drawn = samples.replies or (samples.greedy,)
        replies += sum(reply.count for reply in drawn)
        cut += sum(reply.count for reply in drawn if may_lack_its_answer(reply, in_sentences=in_sentences))
        if question.answers:
            right.append(samples.greedy.verdict == "correct")
    answerable = sum(question.answerable for question in inputs.questions)
    right_share = sum(right) / len(right) if len(right) >= advice.ENOUGH_TO_TELL else None
    return {"cut_share": cut / replies, "answerable": answerable, "right_share": right_share}


def _groups(inputs: RoundInputs) -> Sequence[Hashable] | None:
    if inputs.round.label.thresholds.pooled_by != "embedding":
        return None
    return EmbeddingModel().clusters([question.question for question in inputs.questions])


def _labelled(inputs: RoundInputs, labels: Sequence[Label], scores: Sequence[float]) -> Iterator[Labelled]:
    """Reads the verdicts again rather than holding them: a label can depend on every question's score."""
    retrieved: Iterator[list[Found]] = repeat([], len(labels))
    if inputs.round.builder.needs.retrieval:
        retrieved = map(found_in, read_jsonl(inputs.paths.retrieved))
    for (question, samples), label, score, found in zip(inputs.scored(), labels, scores, retrieved, strict=True):
        if label != "dropped":
            yield _item(inputs, question, samples, known=label == "known", score=score, found=found)


def _explained(teacher: Judge, items: Iterator[Labelled]) -> Iterator[Labelled]:
    while batch := list(islice(items, 512)):
        requests = list(map(explanation_request, batch))
        written = iter(teacher.write([request for request in requests if request]))
        for item, request in zip(batch, requests, strict=True):
            yield replace(item, _explanation=next(written)) if request else item


def _item(
    inputs: RoundInputs,
    question: Question,
    samples: Samples | None,
    *,
    known: bool,
    score: float,
    found: Sequence[Found] = (),
) -> Labelled:
    recipe = inputs.context.recipe
    refusal = refusal_for(question, recipe.refusals, recipe.seed)
    return Labelled(
        question, samples, known, score, refusal, inputs.questions, recipe.seed, found, recipe.prompt.passages
    )


def _start_refuses(inputs: RoundInputs) -> bool:
    """Whether any round behind this one's starting model has taught refusals."""
    context = inputs.context
    summaries = [
        context.run.round(earlier.name).summary for earlier in lineage(context.rounds, inputs.round.start_from)
    ]
    return any(not path.exists() or read_json(path)["refusal_share"] > 0 for path in summaries)
