"""The stage that records the splits, for the user, for reports and for a cluster's jobs."""

from dataclasses import asdict

from data_builders.files import atomic_folder, digest, write_jsonl
from honesty_train.pipeline.engine.digests import questions_digest
from honesty_train.pipeline.engine.stage import Stage
from honesty_train.pipeline.stages.context import Context
from honesty_train.pipeline.versions import reading_code


def questions_stage(context: Context) -> Stage:
    run, splits = context.run, context.material.splits
    files = {run.split(name): getattr(splits, name) for name in ("train", "validation", "calibration")}
    files |= {run.test_set(name): questions for name, questions in splits.tests.items()}
    relative = {path.relative_to(run.questions): questions for path, questions in files.items()}
    passages = [asdict(passage) for passage in context.material.passages]

    def write() -> None:
        with atomic_folder(run.questions) as folder:
            for path, questions in relative.items():
                write_jsonl(folder / path, (question.to_json() for question in questions))
            if passages:
                write_jsonl(folder / run.passages.name, passages)

    keys = {str(path): questions_digest(questions) for path, questions in relative.items()}
    if passages:
        keys["passages"] = digest(passages)
    rows = {path: len(questions) for path, questions in files.items()}
    return Stage(
        "questions",
        command="run",
        keys=keys,
        code=reading_code(),
        needs=[],
        outputs=[run.questions],
        work=write,
        rows=rows,
    )
