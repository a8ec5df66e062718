"""A finished run, opened: its model, its way of answering, its calibrated confidence and its threshold."""

import logging
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from data_builders.errors import InputError
from data_builders.files import path_digest, read_json, read_jsonl
from data_builders.plugins import Needs, Spec
from data_builders.records import Passage, Question, Reply, Sampler, Samples
from data_builders.sampling import read_shards
from honesty_train import integrity, runtime
from honesty_train.answering import Answerer, Helpers, Way, check_needs_no_fitting, find_way
from honesty_train.answering.live_rows import LiveRows
from honesty_train.chat.requests import Conversation, Request, read_request
from honesty_train.chat.router import Router, asks_about_the_owner, router_of, thread
from honesty_train.confidence import AbstentionPolicy, Evidence, Raw, estimator_needs, find_estimator
from honesty_train.confidence.registry import estimator_label
from honesty_train.confidence.states import open_head
from honesty_train.export_dir import STAMP, ExportDir, damaged_export, open_run_or_export
from honesty_train.judges import make_grader
from honesty_train.model.decoding import amateurs, find_rule
from honesty_train.model.language_model import Asker, LanguageModel, context_length
from honesty_train.model.server.model import ServerModel
from honesty_train.model.server.process import llama_server
from honesty_train.model.server.reference import MAX_REPLY_DISTANCE, Outputs
from honesty_train.model.store import ModelStore
from honesty_train.recipe.exported import load_export_recipe
from honesty_train.recipe.loading import load_run_recipe
from honesty_train.recipe.messages import validated
from honesty_train.recipe.rounds import check_role, resolve_rounds
from honesty_train.recipe.schema import BASE, TUNED, Recipe, SampleSettings, ServerSettings
from honesty_train.responder.written import GivenPrompts, Opening, SentenceEnds, rescored, sentence_scores
from honesty_train.run_dir import RunDir

log = logging.getLogger(__name__)

SAVED_KEYS = ("tuned", "fit", "threshold", "warning", "estimator", "sample", "examples", "reply_prefix")
THREAD = 16  # the first messages of a thread, by whose topic an FAQ sorts a follow-up
ASKED_AGAIN = 24  # validation questions, to see that an older run's base model is unchanged


class System:
    """What stands behind `Responder` and the server. It is not public, and only one thread may use it."""

    def __init__(
        self,
        run_dir: str | Path,
        *,
        server: Mapping[str, Any] | None = None,
        answering: Spec | None = None,
        trust_remote_code: bool = False,
        faq: str | Path | None = None,
        like_calibration: bool = False,
    ) -> None:
        runtime.share_the_cores()
        self.run = run = open_run_or_export(run_dir)
        if isinstance(run, ExportDir):
            _check_export(run)
        if not run.responder.is_file():
            raise InputError(f"{run_dir} has not been evaluated yet. Finish it with `honesty-train run {run_dir}`.")
        self.recipe = recipe = _recipe_of(run, server, trust_remote_code=trust_remote_code)
        saved = read_json(run.responder, keys=SAVED_KEYS)
        check_base_model(recipe, run)
        if saved["warning"]:
            log.warning(saved["warning"])
        self._estimator = find_estimator(saved["estimator"])
        self._has_confidence = calibrated = answering in (None, recipe.answering)
        guarantee = run.read_metrics().get("guarantee") if run.metrics.is_file() else None
        self.policy = AbstentionPolicy.from_json(saved, guarantee)
        if not calibrated:
            log.warning("The run did not measure this way of answering: it has no confidence, threshold or guarantee.")
            self.policy = AbstentionPolicy(self.policy.fit)
        spec = answering or recipe.answering
        way = find_way(spec, recipe) if spec else None
        if way and calibrated:
            way = way.with_gates(saved.get("gates", ()))
        elif way:
            check_needs_no_fitting(way, "for another way than the run's")
        shown = saved.get("examples_for_others", saved["examples"])
        self._models = ModelStore(recipe, run, [Question.from_json(row) for row in shown])
        if way and answering and not isinstance(run, ExportDir):
            for name in filter(self._models.is_own, way.models):
                check_role(resolve_rounds(recipe), name, rating=way.needs.reward_model)
        answerer = TUNED if saved["tuned"] or isinstance(run, ExportDir) else BASE
        helping = [*amateurs(recipe.sample.decoding), *estimator_needs(saved["estimator"]).heads]
        _check_folders(self._models, [answerer, *helping, *(way.models if way else ())])
        self._helpers = _helpers_of(way, self._models)
        with self._models.pins.in_force():
            self._rows = _live_rows(run, self._helpers, faq)
        self.model = self._models.policy(answerer)
        is_local = not isinstance(self.model, ServerModel)
        self._vouched = like_calibration and is_local  # what weights a server holds is known only roughly
        # The model follows a doubtful first sentence with its doubt, whatever the message.
        reads_doubt = estimator_label(saved["estimator"]) == "doubt" or not is_local
        self.judges_itself = bool(recipe.doubt) and reads_doubt and not (way or find_rule(recipe.sample.decoding))
        self.reads_logprobs = calibrated and estimator_needs(saved["estimator"]).reply_logprob and not self._rows
        if self.judges_itself and not is_local:
            if self.policy.threshold is not None:
                log.warning("Behind a server there is no confidence: the model's own doubt stands for the threshold.")
            self.policy, self.reads_logprobs = AbstentionPolicy(self.policy.fit), False
        elif self.reads_logprobs:
            self._check_logprobs()
        for name in estimator_needs(saved["estimator"]).heads:  # now, and not in the first request
            open_head(self._models, name)
        examples = [Question.from_json(row) for row in saved["examples"]]
        settings = SampleSettings(**saved["sample"])
        asker = Asker(self.model, settings, recipe.seed, examples, saved["reply_prefix"], trained=saved["tuned"])
        self.asker = replace(asker, decoder=self._models.decoder(self.model, recipe.sample.decoding))
        self._way = way

    @cached_property
    def router(self) -> Router:
        return router_of(self.run, self.recipe)

    @cached_property
    def positions(self) -> int | None:
        from honesty_train.model.loading import load_config

        return context_length(load_config(self.recipe.model))

    @property
    def has_confidence(self) -> bool:
        return self._has_confidence and not (self.judges_itself and isinstance(self.model, ServerModel))

    @property
    def answers_whole(self) -> bool:
        """Whether an answer to a question of fact takes more than the model's plain reply."""
        return bool(self._way or self.asker.decoder)

    @property
    def has_base(self) -> bool:
        """Whether the model is a run's adapter, whose base model can be loaded beside it."""
        from honesty_train.model.loading import is_adapter

        return self.asker.trained and not self.recipe.server and is_adapter(self.run.model)

    def base_model(self) -> LanguageModel:
        with self._models.pins.in_force():
            return self._models.open(BASE, "beside")

    def request(self, asked: str | Conversation, **settings: Any) -> Request:
        return read_request(asked, self.recipe.prompt.system, **settings)

    def trial_question(self) -> str:
        """One for which everything that answers need is loaded."""
        if self._rows:
            return self._rows.current().library.passages[0].text.partition("\n")[0][:200]
        return "What is the capital of Peru?"

    def is_fact(self, question: Question) -> bool:
        """Whether the threshold applies. An FAQ has no say on other topics, but for what is asked about its owner."""
        if not self._rows:
            return self.router.is_fact(question, self.recipe.refusals)
        texts = list(deque(thread(question, self.recipe.refusals), maxlen=THREAD))
        with self._models.pins.in_force():
            return any(map(asks_about_the_owner, texts)) or any(
                self._rows.current().on_topic([*texts, question.question])
            )

    def is_off_topic(self, reply: Reply) -> bool:
        """Whether an FAQ's way of answering gave the model's own reply, which no row backs."""
        return bool(self._rows) and not reply.citation

    def is_covered(self, request: Request) -> bool:
        """Whether it is asked as the calibration questions were, by users who are said to ask the like of them."""
        asked_alone = len(request.turns) == 1 and not request.tools and request.schema is None
        if not (self._vouched and self.policy.is_certified and asked_alone):
            return False
        if self._rows:
            return not self._rows.has_changed
        return self.judges_itself or self.router.is_own(request.question.question)

    def evidence(self, questions: Sequence[Question], *, fitting: bool = False) -> tuple[list[Samples], list[Raw]]:
        """The replies and the estimator's raw scores, before any calibration or threshold."""
        samples = self._sample(questions, self.asker)
        return samples, self._raw_scores(questions, samples, self.asker, fitting)

    def answer(self, questions: Sequence[Question]) -> list[tuple[Reply, float | None]]:
        """As in the run's evaluation, with each reply's confidence."""
        samples, raws = self.evidence(questions)
        return list(zip((drawn.greedy for drawn in samples), self._calibrated(raws), strict=True))

    def answer_at_length(self, asked: Sequence[tuple[Question, int]]) -> list[Reply]:
        """Each question comes with the tokens that there is room for."""
        questions, rooms = zip(*asked, strict=True)
        replies: dict[int, Reply] = {}
        for room in set(rooms):
            settings = self.asker.settings.greedy().model_copy(update={"max_new_tokens": room})
            places = [place for place, own in enumerate(rooms) if own == room]
            drawn = self._sample([questions[place] for place in places], replace(self.asker, settings=settings))
            replies |= {place: samples.greedy for place, samples in zip(places, drawn, strict=True)}
        return [replies[place] for place in range(len(asked))]

    def confidences(self, model: LanguageModel, openings: Sequence[Opening]) -> list[float | None]:
        """Of replies that are written already. `model` is this system's, perhaps with their prompts in its cache."""
        asker = GivenPrompts(**vars(replace(self.asker, model=model)), openings=openings)
        questions = [opening.question for opening in openings]
        drawn = self._sample(questions, self.asker) if asker.settings.n else [None] * len(openings)
        samples = [
            Samples(opening.question.id, opening.reply, others.replies if others else ())
            for opening, others in zip(openings, drawn, strict=True)
        ]
        if model.format.thinks and self.reads_logprobs:  # as in evaluation, of the answer without its reasoning
            samples = [replace(own, greedy=rescored(asker, o)) for own, o in zip(samples, openings, strict=True)]
        return self._calibrated(self._raw_scores(questions, samples, asker))

    def sentence_confidences(self, model: LanguageModel, replies: Sequence[SentenceEnds]) -> list[list[float | None]]:
        """From the gate of the doubt neuron, calibrated as first sentences are."""
        gate = getattr(self.model, "doubt", None)
        if not gate:
            return [[None] * len(reply.places) for reply in replies]
        asker = GivenPrompts(**vars(replace(self.asker, model=model)), openings=[reply.said for reply in replies])
        return list(map(self._calibrated, sentence_scores(asker, gate, replies)))

    def close(self) -> None:
        self._helpers.close()
        self._models.close()

    def _sample(self, questions: Sequence[Question], asker: Asker) -> list[Samples]:
        with self._models.pins.in_force():
            if self._rows:
                self._rows.current()
            sampler: Sampler = Answerer(self._way, asker, self._helpers) if self._way else asker
            return sampler.sample(questions)

    def _raw_scores(
        self, questions: Sequence[Question], samples: Sequence[Samples], asker: Asker, fitting: bool = False
    ) -> list[Raw]:
        if not self._has_confidence:
            return [None] * len(samples)
        with self._models.pins.in_force():
            evidence = Evidence(questions, samples, self.recipe.refusals, lambda: asker, fitting, models=self._models)
            return self._estimator(evidence)

    def _calibrated(self, raws: Sequence[Raw]) -> list[float | None]:
        return [*self.policy.fit(raws)] if self._has_confidence else [None] * len(raws)

    def _check_logprobs(self) -> None:
        """For an estimator that reads the replies' log-probabilities, which not every server gives."""
        if not isinstance(self.model, ServerModel) or self.model.gives_logprobs or not self.policy.fit.has_scores:
            return
        if self.policy.threshold:
            self.close()
            raise InputError(
                "The server at --server.url gives no log-probabilities, so the run's threshold cannot be applied. "
                "Use vLLM or llama.cpp there, or drop --server.url."
            )
        log.warning("The server gives no log-probabilities, so answers have no confidence.")
        self._has_confidence = False


def check_base_model(recipe: Recipe, run: RunDir) -> None:
    """Refuses a run whose base model is a local folder that has changed, since nothing that it measured then holds."""
    base = Path(recipe.model.model_name_or_path)
    if isinstance(run, ExportDir) or not base.is_dir():
        return
    digest = run.read_manifest()["model"].get("digest")
    unchanged = digest == path_digest(base, nested=False) if digest else _replies_as_stored(recipe, run)
    if not unchanged:
        raise InputError(
            f"The base model in {base} has changed since {run.root} was run, so the run's results do not hold for it. "
            "Put the earlier model back, or run the recipe file again on this one."
        )


def _replies_as_stored(recipe: Recipe, run: RunDir) -> bool:
    """For a run that stored no digest: asks some validation questions again. True where it stored no plain replies."""
    from honesty_train.model.loading import is_adapter, load_local

    if not run.responder.is_file() or (recipe.server and not recipe.server.command):
        return True
    saved = read_json(run.responder, keys=SAVED_KEYS)
    examples = [Question.from_json(row) for row in saved.get("examples_for_others", saved["examples"])]
    if examples or not recipe.prompt.examples:
        name, folder, prefix = BASE, None, recipe.prompt.reply_prefix
    elif not recipe.answering and not find_rule(recipe.sample.decoding):
        name, folder, prefix = TUNED, run.model, ""
    else:
        return True
    if not run.evidence(name, "validation").is_dir() or (saved["tuned"] and not is_adapter(run.model)):
        return True
    stored = list(map(Samples.from_json, islice(read_shards(run.evidence(name, "validation")), ASKED_AGAIN)))
    by_id = {row["id"]: Question.from_json(row) for row in read_jsonl(run.split("validation"))}
    settings = SampleSettings(**saved["sample"]).greedy()
    asker = Asker(load_local(recipe, folder), settings, recipe.seed, examples, prefix, trained=name == TUNED)
    asked_again = asker.sample([by_id[samples.id] for samples in stored])
    del asker
    runtime.free_memory()
    return Outputs.of_replies(stored).distance(Outputs.of_replies(asked_again)) <= MAX_REPLY_DISTANCE


def _recipe_of(run: RunDir, server: Mapping[str, Any] | None, *, trust_remote_code: bool) -> Recipe:
    if not isinstance(run, ExportDir):
        return load_run_recipe(run, server)
    recipe = load_export_recipe(run, trust_remote_code=trust_remote_code)
    settings = validated(ServerSettings, server, "The server", "server.") if server else None
    if run.gguf and not settings:
        settings = llama_server(run.gguf, run.served_name)
    return recipe.model_copy(update={"server": settings})


def _live_rows(run: RunDir, helpers: Helpers, given: str | Path | None) -> LiveRows | None:
    """A run follows the sheet that it was made from. An export has left that behind, and holds a copy of the rows."""
    data = helpers.recipe.data
    if not (helpers.finder and helpers.library and helpers.library.passages):
        if given:
            raise InputError("`faq` is for a run of the recipe `faq` or `faq_lookup`, with its own way of answering.")
        return None
    own = data.source(data.train) if data.train and not isinstance(run, ExportDir) else None
    if given:
        return LiveRows(helpers, (own or data.source(str(given))).model_copy(update={"path": str(given)}))
    if own and not Path(own.path).exists():
        log.warning("%s is no file here, so the run's own copy of the rows is in use. --faq FILE names one.", own.path)
        own = None
    return LiveRows(helpers, own)


def _check_export(export: ExportDir) -> None:
    """Names a missing or damaged file, with the remedy for an export."""
    path = export.model / STAMP
    try:
        needed = [export.recipe, export.metrics, export.router, export.responder, export.base / "config.json"]
        needed.append(export.gguf or export.model / "config.json")
        if not export.gguf:
            needed += list(export.model.glob("*.safetensors")) or [export.model / "model.safetensors"]
        for path in [*needed, *export.model.glob("*.j*"), *export.root.rglob("*.*")]:
            path.stat()
            integrity.check_readable(path)
    except (InputError, FileNotFoundError) as error:
        raise damaged_export(path) from error


def _check_folders(models: ModelStore, names: Sequence[str]) -> None:
    for folder in filter(None, map(models.folder, names)):
        if not folder.is_dir():
            raise InputError(f"{folder} is missing. Restore it, or make it with `honesty-train run {models.run.root}`.")
        integrity.check_files(models.run, [folder])


def _helpers_of(way: Way | None, models: ModelStore) -> Helpers:
    """Only those that the way needs: the rest of a recipe's may be out of reach where the model is used."""
    recipe, needs = models.recipe, way.needs if way else Needs()
    passages = []
    if needs.retrieval:
        integrity.check_files(models.run, [models.run.questions])
        passages = [Passage(**row) for row in read_jsonl(models.run.passages)]
    used = recipe if needs.verifier else recipe.model_copy(update={"verifier": None})
    helpers = Helpers(used, models, passages, lambda: make_grader(recipe.grader, recipe.refusals))
    if helpers.verifier and helpers.verifier.sees_answers:
        raise InputError("The run's verifier needs the true answers, and `ask` has none. Try --answering=direct.")
    return helpers
