"""The stage that finds passages for a round's questions, with the critic's word on each."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, islice
from typing import Any

from data_builders.builders import Labelled
from data_builders.builders.records import Found
from data_builders.files import write_jsonl
from data_builders.grading.statements import as_statement, particulars, stems
from data_builders.records import Entailer, Passage, Question, Samples
from data_builders.retrieval import Library
from honesty_train.judges.entailment import entailer_models, make_entailer
from honesty_train.pipeline.engine.stage import Stage, code_digest
from honesty_train.pipeline.stages.keys import folder_keys, library_keys
from honesty_train.pipeline.stages.rounds.inputs import RoundInputs
from honesty_train.pipeline.versions import grader_code
from honesty_train.progress import progress


def retrieve_stage(inputs: RoundInputs, needs: Sequence[Stage]) -> Stage:
    context, settings = inputs.context, inputs.context.recipe.retrieval
    assert settings is not None
    keys = {
        "questions": inputs.questions_digest,
        "retrieval": library_keys(context),
        "critic": settings.model_dump(include={"critic", "judge"}),
        "critic_weights": folder_keys(entailer_models(settings.critic, settings.judge)),
    }
    return inputs.stage(
        "retrieve",
        command="build",
        keys=keys,
        code={"retrieval": code_digest("data_builders.retrieval", __name__)} | grader_code(),
        needs=needs,
        outputs=[inputs.paths.retrieved],
        work=partial(_retrieve, inputs),
        rows={inputs.paths.retrieved: len(inputs.questions)},
    )


def _retrieve(inputs: RoundInputs) -> None:
    context, settings = inputs.context, inputs.context.recipe.retrieval
    assert settings is not None and context.helpers.library is not None
    critic = make_entailer(settings.critic, settings.judge, context.run.judge_cache)
    rows = findings(context.helpers.library, critic, inputs.graded())
    write_jsonl(inputs.paths.retrieved, progress(rows, f"{inputs.round.name}.retrieve", len(inputs.questions)))


def findings(
    library: Library, critic: Entailer, graded: Iterable[tuple[Question, Samples]]
) -> Iterator[dict[str, Any]]:
    stream = (Labelled(question, samples, known=False, score=0, refusal="") for question, samples in graded)
    while items := list(islice(stream, 512)):
        cases = [_cases(library, item) for item in items]
        pairs = []
        for _, right, wrong in chain.from_iterable(cases):
            pairs += [pair for pair in (right, wrong) if pair]
        holds = {pair for pair, (entailed, _) in zip(pairs, critic.entailment(pairs), strict=True) if entailed > 0.5}
        for item, case in zip(items, cases, strict=True):
            found = [
                {"id": p.id, "text": p.text, "supports_answer": right in holds, "supports_own_wrong": wrong in holds}
                for p, right, wrong in case
            ]
            yield {"id": item.question.id, "passages": found}


def _cases(library: Library, item: Labelled) -> list[tuple[Passage, tuple[str, str] | None, tuple[str, str] | None]]:
    """Each passage, with what the critic is asked about the answer and about the model's wrong one."""
    question = item.question
    return [
        (passage, _pair(passage, question, item.answer), _pair(passage, question, item.own_wrong))
        for passage in library.search(question.question)
    ]


def found_in(row: dict[str, Any]) -> list[Found]:
    return [Found(Passage(p["id"], p["text"]), p["supports_answer"], p["supports_own_wrong"]) for p in row["passages"]]


def _pair(passage: Passage, question: Question, answer: str | None) -> tuple[str, str] | None:
    """None where the passage lacks one of the answer's names or numbers, so that the critic is spared the work."""
    if not answer or not particulars(f"is {answer}") <= stems(f"{passage.text} {question.question}"):
        return None
    return passage.text, as_statement(question.question, answer)
