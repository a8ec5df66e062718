"""For a builder that teaches only refusals: the stage that records the answers which the anchor is to keep."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from data_builders.files import read_jsonl
from data_builders.prompts import question_messages
from data_builders.records import Question, stable_hash
from data_builders.sampling import Shard, read_shards, shards
from honesty_train.model.prompt import PromptFormat
from honesty_train.pipeline.engine.stage import Stage
from honesty_train.pipeline.stages.anchor import Row, base_model, base_replies
from honesty_train.pipeline.stages.keys import AnchorKeys, model_keys, plugin_keys
from honesty_train.pipeline.stages.rounds.inputs import RoundInputs
from honesty_train.recipe.schema import AnchorSettings

TWO_PARTS_ONE_IN = 16  # of the unknown questions, one in so many is also asked together with a request
NEVER = -1e4  # as a log-probability


def hold_stage(inputs: RoundInputs, settings: AnchorSettings, needs: Sequence[Stage]) -> Stage:
    context, folder = inputs.context, inputs.paths.held
    size = inputs.round.sample.shard_size
    asked = AnchorKeys(
        asked=inputs.questions_digest, model=model_keys(context), tokens=settings.tokens, shard_size=size
    )
    keys = [*asked, plugin_keys(inputs.round.label_spec)]  # the labels can change while the refusals stay
    work = context.asking(shards(folder, inputs.questions, size), partial(_hold, inputs, settings))
    return inputs.stage("hold", command="train", keys=keys, needs=needs, outputs=[folder], work=work)


def _hold(inputs: RoundInputs, settings: AnchorSettings, shard: Shard) -> list[Row]:
    known = {row["id"] for row in read_jsonl(inputs.paths.labels) if row["label"] == "known"}
    held = [question for question in shard.questions if question.id in known]
    rows = base_replies(inputs.context, settings, inputs.as_asked(held), shown=held)
    rows |= _two_part_requests(inputs, shard.questions)
    return [rows.get(question.id, {"id": question.id}) for question in shard.questions]


def _two_part_requests(inputs: RoundInputs, questions: Sequence[Question]) -> dict[str, Row]:
    """Without these, a model that declines one part of a request drops the rest too."""
    prompt_format = base_model(inputs.context).format
    held = (row for row in read_shards(inputs.context.run.anchor) if "reply" in row)
    requests = [row for row in held if len(question_messages(Question.from_json(row["question"]))) == 1]
    if prompt_format.thinks or not requests:
        return {}
    taught = (row for row in read_jsonl(inputs.paths.rows) if not row.get("keep"))
    refusals = {row["id"]: row["completion"][0]["content"] for row in taught}
    rows = {}
    for question in questions:
        place, remainder = divmod(stable_hash("two parts", question.id), TWO_PARTS_ONE_IN)
        if remainder == 0 and question.id in refusals:
            request = requests[place % len(requests)]
            rows[question.id] = _declined_then_done(prompt_format, question, refusals[question.id], request)
    return rows


def _declined_then_done(prompt_format: PromptFormat, question: Question, refusal: str, request: Row) -> Row:
    """The refusal is certain, and after it the model goes on as the base does on the request alone."""
    joint = " Also: " if stable_hash("joint", question.id) % 2 else " "
    both = replace(question, question=question.question + joint + request["question"]["question"], typed_as=None)
    chat = question_messages(both, prompt_format.settings.passages)
    prompt, declined = prompt_format.prompt_and_reply(chat, f"{refusal}\n", stop=False)
    width = len(request["tokens"][0])
    certain = [0.0] + [NEVER] * (width - 1)
    return {
        "id": question.id,
        "question": both.to_json(),
        "prompt": prompt,
        "reply": declined + request["reply"],
        "tokens": [[token] * width for token in declined] + request["tokens"],
        "logprobs": [certain] * len(declined) + request["logprobs"],
    }
