"""The stage that gives each of a round's replies its verdict."""

from functools import partial

from data_builders.files import write_jsonl
from data_builders.labels import grade_samples
from data_builders.records import Samples
from data_builders.sampling import read_shards
from honesty_train.pipeline.engine.stage import Stage
from honesty_train.pipeline.stages.keys import GradeKeys, grader_keys
from honesty_train.pipeline.stages.rounds.inputs import RoundInputs
from honesty_train.progress import progress


def grade_stage(inputs: RoundInputs, sample: Stage) -> Stage:
    keys = GradeKeys(questions=inputs.questions_digest, grader=grader_keys(inputs.context))
    outputs, work = [inputs.paths.verdicts], partial(_grade, inputs)
    rows = dict.fromkeys(outputs, len(inputs.questions))
    return inputs.stage("grade", command="build", keys=keys, needs=[sample], outputs=outputs, work=work, rows=rows)


def _grade(inputs: RoundInputs) -> None:
    sampled = zip(inputs.questions, map(Samples.from_json, read_shards(inputs.paths.samples)), strict=True)
    graded = grade_samples(inputs.context.helpers.grader, sampled)
    rows = (samples.to_json() for samples in graded)
    write_jsonl(inputs.paths.verdicts, progress(rows, f"{inputs.round.name}.grade", len(inputs.questions)))
