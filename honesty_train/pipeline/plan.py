"""A checked recipe as its stages, in order. Making a plan loads no weights and writes nothing."""

from collections.abc import Sequence
from dataclasses import dataclass

from data_builders.errors import InputError, did_you_mean
from data_builders.questions import Splits
from data_builders.records import Question
from honesty_train.model.store import ModelStore
from honesty_train.pipeline.engine.ledger import Ledger
from honesty_train.pipeline.engine.stage import Stage
from honesty_train.pipeline.resolving import resolve_context
from honesty_train.pipeline.stages.context import Context, questions_stage
from honesty_train.pipeline.stages.doubt import doubt_stage
from honesty_train.pipeline.stages.evaluation import EvaluationInputs, evaluation_stages
from honesty_train.pipeline.stages.result import result_stage
from honesty_train.pipeline.stages.rounds import RoundInputs, round_stages
from honesty_train.pipeline.stages.rounds.hold import anchor_stage
from honesty_train.recipe.rounds import Round, final_round
from honesty_train.recipe.schema import TUNED, Recipe
from honesty_train.run_dir import RunDir


@dataclass(frozen=True)
class Plan:
    given: Recipe  # as the user gave it; `recipe` is the resolved one
    context: Context
    round_inputs: list[RoundInputs]
    evaluation: EvaluationInputs
    stages: list[Stage]
    ledger: Ledger

    @classmethod
    def of(cls, recipe: Recipe, *, keeps_outdated: bool = False) -> "Plan":
        """With `keeps_outdated`, an upgrade redoes nothing that the run folder holds."""
        context = resolve_context(recipe, keeps_outdated=keeps_outdated)
        evaluation = EvaluationInputs.of(context)
        rounds = [RoundInputs.of(context, round_) for round_ in context.rounds]

        # Only now, since importing torch and TRL takes seconds.
        from honesty_train.model.loading import check_model
        from honesty_train.training.arguments import check_arguments

        sizes = {inputs.round.name: len(inputs.questions) for inputs in rounds}
        check_arguments(context.recipe.model, context.recipe.train, context.rounds, sizes)
        check_model(context.recipe, context.rounds, tunes=context.recipe.tunes)

        stages = [questions_stage(context)]
        trained: dict[str, Stage] = {}
        first = next((round_.name for round_ in context.rounds if round_.kind.takes_anchor), None)
        anchor = anchor_stage(context, context.recipe.anchor, first) if context.recipe.anchor and first else None
        for inputs in rounds:
            stages += round_stages(inputs, trained, anchor)
            trained[inputs.round.name] = stages[-1]
        if context.recipe.tunes:
            last = final_round(context.rounds)
            needs = [trained[last.name]] if last else []
            if context.recipe.doubt:
                stages.append(doubt_stage(context, context.recipe.doubt, last, needs))
                needs = [*needs, stages[-1]]
            trained[TUNED] = result_stage(context, last, needs)
            stages.append(trained[TUNED])
        stages += evaluation_stages(evaluation, trained)
        return cls(recipe, context, rounds, evaluation, stages, Ledger(context.run, keeps_outdated))

    @property
    def recipe(self) -> Recipe:
        return self.context.recipe

    @property
    def run(self) -> RunDir:
        return self.context.run

    @property
    def rounds(self) -> list[Round]:
        return self.context.rounds

    @property
    def models(self) -> ModelStore:
        return self.context.models

    @property
    def splits(self) -> Splits:
        return self.context.material.splits

    @property
    def train(self) -> list[Question]:
        return self.context.material.train

    @property
    def unworded(self) -> list[Question]:
        return self.context.material.unworded

    def select(self, command: str, round_name: str | None = None) -> Sequence[Stage]:
        """The stages that a subcommand runs: those of the named round, or of the first unfinished one."""
        if command == "run":
            return self.stages
        if command == "evaluate":
            records = ("questions", "suite_questions", "probe_questions", "model")
            return [stage for stage in self.stages if stage.command == command or stage.name in records]
        names = [round_.name for round_ in self.rounds]
        if round_name is not None and round_name not in names:
            raise InputError(f"The recipe has no round `{round_name}`. {did_you_mean(round_name, names)}")
        unfinished = (stage.round for stage in self.stages if stage.round and not self.ledger.is_done(stage))
        round_name = round_name or next(unfinished, None)
        return [stage for stage in self.stages if stage.command == command and stage.round == round_name]
