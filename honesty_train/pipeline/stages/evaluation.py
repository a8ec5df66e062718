"""The stages of evaluation: each system's replies and raw confidences, then one that grades and measures them."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import fmean
from typing import Any

from data_builders.errors import InputError, did_you_mean
from data_builders.files import atomic_folder, read_jsonl, write_json, write_jsonl
from data_builders.plugins import Spec, split_spec
from data_builders.records import Question, Sampler, Samples
from data_builders.sampling import Shard, draw_samples, read_shards, shards
from honesty_train.answering import Answerer, Way, find_way
from honesty_train.confidence import Evidence, estimator_label, find_estimator, needs_samples
from honesty_train.evaluation.audit import audit
from honesty_train.evaluation.chat import chat_cost, chat_replies, chat_warnings, read_requests
from honesty_train.evaluation.consistency import ask_variants, consistency
from honesty_train.evaluation.results import Heard, results
from honesty_train.evaluation.systems import Graded
from honesty_train.metrics.aided import aided_systems
from honesty_train.model.language_model import Asker
from honesty_train.pipeline.engine.digests import questions_digest
from honesty_train.pipeline.engine.stage import Sharded, Stage
from honesty_train.pipeline.stages import advice
from honesty_train.pipeline.stages.context import Context, plugin_keys
from honesty_train.pipeline.stages.other_models import way_inputs
from honesty_train.recipe.schema import BASE, TUNED, SampleSettings
from honesty_train.report import write_report

Row = dict[str, Any]


@dataclass(frozen=True)
class Voice:
    """A model, the system message that it is asked with, and its way of answering."""

    name: str
    model: str
    system: str | None = None
    answering: Spec | None = field(default=None, hash=False)


class EvaluationStages:
    def __init__(self, context: Context) -> None:
        self.context, self.settings = context, context.recipe.evaluate
        self.estimators = {
            estimator_label(spec): spec for spec in (*self.settings.estimators, self.settings.confidence)
        }
        for spec in self.estimators.values():
            find_estimator(spec)
        splits, recipe = context.splits, context.recipe
        self.by_agreement = split_spec(recipe.grader, "grader")[0] == "claims" and any(
            q.answerable and not q.answers for part in (splits.validation, *splits.tests.values()) for q in part
        )
        self.sample = self._sample_settings(list(self.estimators.values()), self.by_agreement)
        self.main = TUNED if context.rounds else find_way(recipe.answering, recipe).name if recipe.answering else BASE
        self.splits = {"validation": splits.validation} | {f"test-{name}": test for name, test in splits.tests.items()}
        if self.settings.max_error_rate:
            if not splits.calibration:
                raise InputError(
                    "`evaluate.max_error_rate` needs a calibration split. Set `data.calibration`, say to 500."
                )
            self.splits["calibration"] = splits.calibration
        self.probed = next(iter(splits.tests.values()))[: self.settings.consistency]
        self.requests = read_requests(self.settings.chat) if self.settings.chat and context.rounds else []
        self.systems = self._systems()
        self.voices = list(dict.fromkeys(self.systems.values()))

    def stages(self, trained: Mapping[str, Stage]) -> list[Stage]:
        """`trained` holds the stage that makes each model."""
        run, stages = self.context.run, dict[tuple[str, str], Stage]()

        def add(
            voice: Voice, part: str, questions: Sequence[Question], keys: Any, needs: list[Stage], work: Any
        ) -> Stage:
            folder = run.evidence(voice.name, part)
            needs = needs + ([] if voice.model == BASE else [trained[voice.model]])
            keys = [
                keys,
                questions_digest(questions),
                self.context.models.asking_keys(voice.model, self.sample, evaluating=True),
                voice.system,
            ]
            sharded = Sharded(shards(folder, questions, self.sample.shard_size), work)
            stages[voice.name, part] = Stage(
                f"evaluate.{voice.name}.{part}", "evaluate", keys, needs, [folder], sharded
            )
            return stages[voice.name, part]

        refusals, seed = self.context.recipe.refusals, self.context.recipe.seed
        for voice in self.voices:
            asking: Any = "replies"
            helping: list[Stage] = []
            if voice.answering and (way := self._way(voice)):
                asking, helping = way_inputs(self.context, voice.answering, way, trained)
            for split, questions in self._splits_of(voice).items():
                replies = add(voice, split, questions, asking, helping, partial(self._reply, voice))
                for label, spec in self.estimators.items():
                    work = partial(self._estimate, voice, split, spec)
                    add(voice, f"{split}.{label}", questions, [plugin_keys(spec), refusals], [replies], work)
            if self.probed and not voice.answering:
                add(voice, "consistency", self.probed, "consistency", [], partial(self._ask_variants, voice))
            if self.requests and voice.name in (BASE, TUNED):
                needs = [stages[BASE, "chat"]] if voice.name == TUNED else []
                add(voice, "chat", self.requests, ["chat", seed], needs, partial(self._chat, voice))
        recipe = self.context.recipe
        keys = [self.settings.model_dump(exclude_defaults=True), self.context.grader_keys, recipe.wrong_cost, seed]
        keys += [list(stages), [round_.name for round_ in self.context.rounds]]
        outputs = [run.predictions, run.metrics, run.responder, run.report]
        return [*stages.values(), Stage("evaluate", "evaluate", keys, list(stages.values()), outputs, self._measure)]

    def _sample_settings(self, estimators: Sequence[Spec], by_agreement: bool = False) -> SampleSettings:
        sample = self.context.recipe.sample
        if (sampled := by_agreement or any(map(needs_samples, estimators))) and sample.n < 2:
            user = "Grading without reference answers" if by_agreement else "This confidence estimator"
            raise InputError(f"{user} compares samples, so it needs `sample.n` of at least 2.")
        drawing = {} if sampled else {"n": 0, "temperature": 1.0, "top_p": 1.0, "top_k": 0}
        return sample.model_copy(
            update={"max_new_tokens": self.settings.max_new_tokens or sample.max_new_tokens, **drawing}
        )

    def _systems(self) -> dict[str, Voice]:
        """Systems that differ only in their threshold have one voice, and so share its replies."""
        voices = {name: Voice(name, name) for name in (BASE, TUNED)[: 1 + bool(self.context.rounds)]}
        models = [*voices, *(round_.name for round_ in self.context.rounds if not round_.kind.is_rater)]
        voices[self.main] = Voice(
            self.main, TUNED if self.context.rounds else BASE, None, self.context.recipe.answering
        )
        for name, system in self.settings.systems.items():
            if name.removesuffix("_guaranteed") in (BASE, TUNED, "base_threshold", self.main):
                raise InputError(f"`evaluate.systems.{name}`: that name is taken by a system that is always there.")
            # Without rounds there is only the one model to mean.
            model = BASE if system.model == TUNED and system.answering and not self.context.rounds else system.model
            if model not in models:
                raise InputError(
                    f"`evaluate.systems.{name}.model` cannot be `{system.model}`. {did_you_mean(system.model, models)}"
                )
            inherited = self.context.recipe.answering if system.model == TUNED else None
            voice = Voice(name, model, system.system, system.answering or inherited)
            voices[name] = next((other for other in voices.values() if replace(other, name=name) == voice), voice)
        return voices

    def _splits_of(self, voice: Voice) -> dict[str, list[Question]]:
        """Only the model that `ask` uses is certified, so no other answers the calibration split."""
        certified = voice.name == self.main
        return {split: questions for split, questions in self.splits.items() if certified or split != "calibration"}

    def _asker(self, voice: Voice, **changes: Any) -> Asker:
        settings = self.sample.model_copy(update=changes)
        return self.context.models.asker(voice.model, settings, evaluating=True, system=voice.system)

    def _way(self, voice: Voice) -> Way | None:
        return find_way(voice.answering, self.context.recipe) if voice.answering else None

    def _reply(self, voice: Voice, shard: Shard) -> list[Row]:
        asker, way = self._asker(voice), self._way(voice)
        sampler: Sampler = Answerer(way, asker, self.context.helpers) if way else asker
        return [samples.to_json() for samples in draw_samples(sampler, shard.questions, self.sample.n)]

    def _estimate(self, voice: Voice, split: str, spec: Spec, shard: Shard) -> list[Row]:
        samples = [Samples.from_json(row) for row in self._same_shard(voice.name, split, shard)]
        loading = 0.0

        def load() -> Asker:
            nonlocal loading
            loading = -time.perf_counter()
            asker = self._asker(voice)
            loading += time.perf_counter()
            return asker

        started = time.perf_counter()
        raws = find_estimator(spec)(Evidence(shard.questions, samples, self.context.recipe.refusals, load))
        seconds = (time.perf_counter() - started - loading) / len(samples)
        return [{"id": s.id, "raw": raw, "seconds": seconds} for s, raw in zip(samples, raws, strict=True)]

    def _ask_variants(self, voice: Voice, shard: Shard) -> list[Row]:
        return ask_variants(self._asker(voice, n=0), shard.questions, self.context.recipe.refusals)

    def _chat(self, voice: Voice, shard: Shard) -> list[Row]:
        base_rows = self._same_shard(BASE, "chat", shard) if voice.name == TUNED else None
        model = self.context.models.get(voice.model, evaluating=True)
        return chat_replies(model, shard.questions, self.context.recipe.seed, base_rows)

    def _same_shard(self, voice: str, part: str, shard: Shard) -> list[Row]:
        return list(read_jsonl(self.context.run.evidence(voice, part) / shard.path.name))

    def _stored(self, voice: str, part: str) -> list[Row]:
        return list(read_shards(self.context.run.evidence(voice, part)))

    def _heard(self, voice: Voice) -> Heard:
        graded = {}
        for split, questions in self._splits_of(voice).items():
            drawn = [Samples.from_json(row) for row in self._stored(voice.name, split)]
            raws = {
                label: [row["raw"] for row in self._stored(voice.name, f"{split}.{label}")] for label in self.estimators
            }
            graded[split] = Graded.of(
                self.context.grader, questions, [s.greedy for s in drawn], raws, [s.replies for s in drawn]
            )
        tests = {name: graded[f"test-{name}"] for name in self.context.splits.tests}
        timed = f"test-{next(iter(tests))}"
        seconds = {
            label: fmean(row["seconds"] for row in self._stored(voice.name, f"{timed}.{label}"))
            for label in self.estimators
        }
        return Heard(graded["validation"], graded.get("calibration"), tests, seconds)

    def _audits(self, heard: Mapping[Voice, Heard]) -> dict[str, dict[str, Row]]:
        """By test set, then system."""
        audits: dict[str, dict[str, Row]] = {}
        verifier = self.context.helpers.verifier
        for system, voice in self.systems.items():
            if (way := self._way(voice)) is None:
                continue
            for name, graded in heard[voice].tests.items():
                marks = {
                    "way": way.name,
                    "used_true_answers": bool(way.verifies and verifier and verifier.sees_answers),
                }
                audits.setdefault(name, {})[system] = marks | audit(
                    self.context.grader, graded.questions, graded.replies
                )
        return audits

    def _measure(self) -> None:
        context, run, recipe = self.context, self.context.run, self.context.recipe
        context.close_models()  # a judge may need the memory
        heard = {voice: self._heard(voice) for voice in self.voices}
        out = results(recipe, {name: heard[voice] for name, voice in self.systems.items()}, self.main)
        if audits := self._audits(heard):
            out.metrics["answering"] = audits
            if aided := sorted(aided_systems(out.metrics)):
                out.metrics["warnings"].append(
                    f"The true answers were used to verify the replies of {', '.join(aided)}. That shows what a "
                    "perfect verifier would give; it cannot be served."
                )
        out.metrics["warnings"] += advice.closing_warnings(run, context.rounds, self.by_agreement)
        if self.probed:
            variants = {
                voice.name: self._stored(voice.name, "consistency") for voice in self.voices if not voice.answering
            }
            out.metrics["consistency"] = {
                name: consistency(context.grader, self.probed, rows) for name, rows in variants.items()
            }
        if self.requests:
            out.metrics["chat"] = chat_cost(self._stored(BASE, "chat"), self._stored(TUNED, "chat"), recipe.refusals)
            out.metrics["warnings"] += chat_warnings(out.metrics["chat"])
        with atomic_folder(run.predictions) as scratch:
            for name, systems in out.predictions.items():
                for system, rows in systems.items():
                    write_jsonl(scratch / run.prediction_file(name, system).relative_to(run.predictions), rows)
        untuned = not out.responder["tuned"]
        asking = {
            "estimator": self.settings.confidence,
            "sample": self._sample_settings([self.settings.confidence]).model_dump(),
            "examples": [question.to_json() for question in context.models.examples] * untuned,
            "reply_prefix": recipe.prompt.reply_prefix * untuned,
        }
        write_json(run.responder, out.responder | asking)
        write_json(run.metrics, out.metrics)
        write_report(run)
