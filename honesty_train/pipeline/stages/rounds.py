"""The stages of one round: sample, grade, build, train."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, groupby, repeat
from typing import Any

from tqdm import tqdm

from data_builders.builders import Labelled
from data_builders.builders.rows import RowWriter, read_chats, read_pairs
from data_builders.errors import InputError
from data_builders.files import read_json, read_jsonl, write_json, write_jsonl
from data_builders.labels import grade_samples
from data_builders.plugins import split_spec
from data_builders.records import Entailer, Question, Sampler, Samples, stable_hash
from data_builders.sampling import Shard, draw_samples, read_shards, shards
from honesty_train.answering import Answerer, find_way
from honesty_train.judges.claims import make_entailer
from honesty_train.pipeline.engine.digests import digest, questions_digest
from honesty_train.pipeline.engine.stage import Sharded, Stage
from honesty_train.pipeline.stages import advice
from honesty_train.pipeline.stages.context import Context, plugin_keys
from honesty_train.pipeline.stages.other_models import library_keys, model_inputs, way_inputs
from honesty_train.pipeline.stages.retrieve import findings, found_in
from honesty_train.recipe.rounds import Round, lineage
from honesty_train.recipe.schema import BASE

log = logging.getLogger(__name__)

# Changing these does not change the trained weights, so it redoes nothing.
BOOKKEEPING = ("report_to", "run_name", "logging_", "log_", "save_", "disable_tqdm", "dataloader_num_workers")


class RoundStages:
    def __init__(self, context: Context, round_: Round) -> None:
        self.context, self.round, self.paths = context, round_, context.run.round(round_.name)
        self.questions = round_.questions(context.train)
        advice.check_questions(round_, self.questions, split_spec(context.recipe.grader, "grader")[0] == "claims")
        self.way = find_way(round_.settings.answering, context.recipe) if round_.settings.answering else None
        self.pairs = read_pairs(round_.settings.pairs_data) if round_.settings.pairs_data else []
        if round_.builder.needs_retrieval:
            self._critic()
        self.samplers = self._samplers() if round_.builder.needs_samples else {}
        if len(set(self.samplers.values())) > 1:
            self.questions.sort(key=lambda question: self.samplers[question.id])  # so that each model loads once
        self.chats = read_chats(round_.settings.chat_data) if round_.settings.chat_data else []

    def stages(self, trained: Mapping[str, Stage], train_keys: dict[str, Any]) -> list[Stage]:
        """`trained` holds the train stage of each earlier round."""
        context, round_, paths, recipe = self.context, self.round, self.paths, self.context.recipe
        stages: list[Stage] = []
        questions = questions_digest(self.questions)

        def add(kind: str, command: str, keys: Any, needs: Sequence[Stage], *rest: Any, **options: Any) -> None:
            options["round"] = round_.name
            stages.append(Stage(f"{round_.name}.{kind}", command, [kind, keys], needs, *rest, **options))

        if self.samplers:
            counts = Counter(self.samplers[question.id] for question in self.questions)
            asking = [[context.models.asking_keys(name, round_.sample), count] for name, count in counts.items()]
            work = Sharded(shards(paths.samples, self.questions, round_.sample.shard_size), self._sample)
            needs = [trained[name] for name in counts if name != BASE]
            sample_keys = [questions, asking, round_.label.needs_answer_logprob]
            if self.way and round_.settings.answering:
                way_keys, helping = way_inputs(context, round_.settings.answering, self.way, trained)
                sample_keys, needs = sample_keys + way_keys, needs + helping
            add("sample", "sample", sample_keys, needs, [paths.samples], work)
            add("grade", "build", [questions, context.grader_keys], stages[-1:], [paths.verdicts], self._grade)
        graded = stages[-1:]
        if round_.builder.needs_retrieval and (retrieval := recipe.retrieval):
            critic = [library_keys(context), retrieval.critic, retrieval.judge]
            add("retrieve", "build", [questions, critic], graded, [paths.retrieved], self._retrieve)
            graded = stages[-2:]
        build_keys = {
            "questions": questions,
            "builder": [plugin_keys(round_.settings.builder), round_.trainer, recipe.refusals, recipe.seed],
            "label": bool(self.samplers) and [plugin_keys(round_.label_spec), round_.settings.max_refusal_share],
            "prompt": context.models.keys()["prompt"],
            "chats": [digest(self.chats), round_.settings.chat_share] if self.chats else [],
        }
        build_keys |= {"pairs": digest(self.pairs)} if self.pairs else {}
        add("build", "build", build_keys, graded, [paths.rows], self._build, [paths.labels, paths.summary])
        keys = {key: value for key, value in train_keys.items() if not key.startswith(BOOKKEEPING)}
        needs = stages[-1:] + ([] if round_.start_from == BASE else [trained[round_.start_from]])
        train = [context.models.keys(training=True), round_.trainer, keys, recipe.seed, recipe.token_tree]
        if objective := round_.objective:
            model_keys, rating = model_inputs(context, objective.models, True, trained)
            train += [*map(plugin_keys, objective.specs), objective.budget, objective.multiplier.model_dump()]
            train += [model_keys, context.grader_keys, round_.sample.stop]
            needs += rating
        add(
            "train",
            "train",
            train,
            needs,
            [paths.model],
            self._train,
            [paths.train_log, paths.checkpoints],
            on_all_ranks=True,
        )
        return stages

    def _samplers(self) -> dict[str, str]:
        """For each question, the first model of `sample_from` that was not trained on it, or else the first."""
        names, rounds = self.round.sample_from, self.context.rounds
        seen = {name: {q.id for r in lineage(rounds, name) for q in r.questions(self.context.train)} for name in names}
        return {q.id: next((name for name in names if q.id not in seen[name]), names[0]) for q in self.questions}

    def _sample(self, shard: Shard) -> list[dict[str, Any]]:
        rows = []
        for name, questions in groupby(shard.questions, key=lambda question: self.samplers[question.id]):
            asker = self.context.models.asker(
                name, self.round.sample, score_answers=self.round.label.needs_answer_logprob
            )
            sampler: Sampler = Answerer(self.way, asker, self.context.helpers, self.round.sample) if self.way else asker
            rows += [samples.to_json() for samples in draw_samples(sampler, list(questions), self.round.sample.n)]
        return rows

    def _grade(self) -> None:
        sampled = zip(self.questions, map(Samples.from_json, read_shards(self.paths.samples)), strict=True)
        graded = tqdm(
            grade_samples(self.context.grader, sampled), f"{self.round.name}.grade", len(self.questions), delay=2
        )
        write_jsonl(self.paths.verdicts, (samples.to_json() for samples in graded))

    def _critic(self) -> Entailer:
        if not (retrieval := self.context.recipe.retrieval):
            raise InputError(f"Round `{self.round.name}` needs passages. Set `retrieval.passages`.")
        return make_entailer(retrieval.critic, retrieval.judge, self.context.run.judge_cache)

    def _retrieve(self) -> None:
        assert self.context.helpers.library is not None
        found = findings(self.context.helpers.library, self._critic(), self._graded())
        write_jsonl(self.paths.retrieved, tqdm(found, f"{self.round.name}.retrieve", len(self.questions), delay=2))

    def _graded(self) -> Iterator[tuple[Question, Samples]]:
        return zip(self.questions, map(Samples.from_json, read_jsonl(self.paths.verdicts)), strict=True)

    def _labelled(self, summary: dict[str, Any]) -> Iterator[Labelled]:
        """Reads the verdicts twice rather than holding them: a label can depend on every question's score."""
        recipe, rule = self.context.recipe, self.round.label

        def item(question: Question, samples: Samples | None, known: bool, score: float, found: Any = ()) -> Labelled:
            refusal = recipe.refusals[stable_hash(recipe.seed, "refusal", question.id) % len(recipe.refusals)]
            return Labelled(question, samples, known, score, refusal, self.questions, recipe.seed, found)

        if not self.samplers:
            yield from (item(q, None, q.answerable, float(q.answerable)) for q in self.questions)
            return
        scores, replies = [], Counter[str]()
        for question, samples in self._graded():
            scores.append(rule.score(question, samples))
            for reply in samples.replies or (samples.greedy,):
                replies.update({"all": reply.count, "cut": reply.count * reply.cut})
        labels = rule.labels(self.questions, scores, self.round.settings.max_refusal_share)
        summary |= {"labels": Counter(labels), "cut_share": replies["cut"] / replies["all"]}
        summary["answerable"] = sum(question.answerable for question in self.questions)
        marked = zip(self.questions, labels, scores, strict=True)
        write_jsonl(self.paths.labels, ({"id": q.id, "label": label, "score": score} for q, label, score in marked))
        retrieved = (
            map(found_in, read_jsonl(self.paths.retrieved))
            if self.round.builder.needs_retrieval
            else repeat([], len(labels))
        )
        for (question, samples), label, score, found in zip(self._graded(), labels, scores, retrieved, strict=True):
            if label != "dropped":
                yield item(question, samples, label == "known", score, found)

    def _build(self) -> None:
        recipe, round_, prompt = self.context.recipe, self.round, self.context.recipe.prompt
        writer = RowWriter(
            round_.builder, round_.trainer, recipe.refusals, prompt.system, prompt.template_kwargs, prompt.passages
        )
        summary: dict[str, Any] = {"questions": len(self.questions)}
        chats = writer.chat_rows(self.chats, round_.settings.chat_share, recipe.seed)
        write_jsonl(self.paths.rows, chain(writer.rows(self._labelled(summary)), writer.pair_rows(self.pairs), chats))
        summary |= {**writer.counts, "refusal_share": writer.refusal_share}
        write_json(self.paths.summary, summary)
        advice.report_rows(round_, summary, self._start_refuses())

    def _start_refuses(self) -> bool:
        """Whether any round behind this one's starting model has taught refusals."""
        summaries = (
            self.context.run.round(r.name).summary for r in lineage(self.context.rounds, self.round.start_from)
        )
        return any(not path.exists() or read_json(path)["refusal_share"] > 0 for path in summaries)

    def _train(self) -> None:
        from honesty_train.training.rewarding import Rewarder
        from honesty_train.training.train import train_round

        context, models, objective = self.context, self.context.models, self.round.objective
        if self.paths.summary.exists() and not self.round.kind.is_rater:
            advice.check_known(self.round, read_json(self.paths.summary), context.recipe.min_known_share)
        rewarder = Rewarder(objective, context.grader, context.helpers.reward_model) if objective else None
        train_round(models.recipe, self.round, models.folder(self.round.start_from), self.paths, rewarder)
