"""A checked recipe as its stages, in order. Making a plan loads no weights and writes nothing."""

from collections.abc import Sequence
from dataclasses import asdict

from data_builders.errors import InputError, did_you_mean
from data_builders.files import atomic_folder, write_jsonl
from honesty_train.pipeline.engine.digests import digest, questions_digest
from honesty_train.pipeline.engine.ledger import Ledger
from honesty_train.pipeline.engine.stage import Stage
from honesty_train.pipeline.stages.context import Context
from honesty_train.pipeline.stages.evaluation import EvaluationStages
from honesty_train.pipeline.stages.result import result_stage
from honesty_train.pipeline.stages.rounds import RoundStages
from honesty_train.recipe.rounds import final_round
from honesty_train.recipe.schema import TUNED, Recipe
from honesty_train.training.keys import check_key_names


class Plan(Context):
    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        evaluation = EvaluationStages(self)
        rounds = [RoundStages(self, round_) for round_ in self.rounds]

        check_key_names(recipe, self.rounds)

        # Only now, since importing torch and TRL takes seconds.
        from honesty_train.model.loading import check_model
        from honesty_train.training.arguments import check_arguments, train_keys

        check_arguments(recipe, self.rounds)
        check_model(self.models.recipe)

        self.stages = [self._questions_stage()]
        trained: dict[str, Stage] = {}
        for stages in rounds:
            self.stages += stages.stages(trained, train_keys(recipe, stages.round))
            trained[stages.round.name] = self.stages[-1]
        if last := final_round(self.rounds):
            trained[TUNED] = result_stage(self, last, trained[last.name])
            self.stages.append(trained[TUNED])
        self.stages += evaluation.stages(trained)

    def select(self, command: str, round_name: str | None = None) -> Sequence[Stage]:
        """The stages that a subcommand runs: those of the named round, or of the first unfinished one."""
        if command == "run":
            return self.stages
        if command == "evaluate":
            return [stage for stage in self.stages if stage.command == command or stage.name in ("questions", "model")]
        names = [round_.name for round_ in self.rounds]
        if round_name is not None and round_name not in names:
            raise InputError(f"The recipe has no round `{round_name}`. {did_you_mean(round_name, names)}")
        unfinished = (stage.round for stage in self.stages if stage.round and not Ledger(self.run).is_done(stage))
        round_name = round_name or next(unfinished, None)
        return [stage for stage in self.stages if stage.command == command and round_name and stage.round == round_name]

    def _questions_stage(self) -> Stage:
        """A record of the splits, for the user and for reports."""
        run, splits = self.run, self.splits
        files = {run.split(name): getattr(splits, name) for name in ("train", "validation", "calibration")}
        files |= {run.test_set(name): questions for name, questions in splits.tests.items()}
        relative = {path.relative_to(run.questions): questions for path, questions in files.items()}
        passages = list(map(asdict, self.passages))

        def write() -> None:
            with atomic_folder(run.questions) as folder:
                for path, questions in relative.items():
                    write_jsonl(folder / path, (question.to_json() for question in questions))
                if passages:
                    write_jsonl(folder / run.passages.name, passages)

        keys = {str(path): questions_digest(questions) for path, questions in relative.items()}
        keys |= {"passages": digest(passages)} if passages else {}
        return Stage("questions", "run", keys, [], [run.questions], write)
