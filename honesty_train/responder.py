"""A finished run's model, its calibrated confidence and its threshold: what `ask` and `serve` answer with."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, Self

from data_builders.errors import InputError
from data_builders.files import path_digest, read_json, read_jsonl
from data_builders.grading import attempted_answer, is_refusal
from data_builders.plugins import Needs, Spec
from data_builders.records import Passage, Question, Sampler, Samples, Step
from data_builders.sampling import read_shards
from honesty_train import integrity, runtime
from honesty_train.answering import Answerer, Helpers, Way, check_needs_no_fitting, find_way
from honesty_train.answering.helpers import LiveRows
from honesty_train.chat.replies import ChatLimits, Conversation, as_question, write_replies
from honesty_train.chat.router import Router, router_of
from honesty_train.confidence import AbstentionPolicy, Evidence, Raw, estimator_needs, find_estimator
from honesty_train.confidence.states import open_head
from honesty_train.export_dir import STAMP, ExportDir, damaged_export, open_run_or_export
from honesty_train.judges import make_grader
from honesty_train.model.decoding import amateurs, find_rule
from honesty_train.model.language_model import Asker
from honesty_train.model.server.model import ServerModel
from honesty_train.model.server.process import llama_server
from honesty_train.model.server.reference import MAX_REPLY_DISTANCE, Outputs
from honesty_train.model.store import ModelStore
from honesty_train.recipe.exported import load_export_recipe
from honesty_train.recipe.loading import load_run_recipe
from honesty_train.recipe.messages import validated
from honesty_train.recipe.rounds import check_role, resolve_rounds
from honesty_train.recipe.schema import BASE, TUNED, Recipe, SampleSettings, ServerSettings
from honesty_train.run_dir import RunDir

log = logging.getLogger(__name__)

SAVED_KEYS = ("tuned", "fit", "threshold", "warning", "estimator", "sample", "examples", "reply_prefix")
ASKED_AGAIN = 24  # validation questions, to see that an older run's base model is unchanged


@dataclass(frozen=True)
class Answer:
    text: str
    abstained: bool
    confidence: float | None  # that the attempted answer is right; None without an attempt, or without an estimate
    citation: Passage | None = None
    trace: tuple[Step, ...] = ()  # of the way of answering, if there is one
    guaranteed: bool = False  # it is one of the answers that the run's guaranteed error rate is about


class Responder:
    """Answers as the run's evaluation did, from its folder or its export.

    `server` takes the keys of a recipe's `server` section. `answering` replaces the run's way of answering; the run's
    confidences and threshold then do not apply. `trust_remote_code` lets an export run the code that it names.
    `faq` is the sheet or the documents to answer from, in place of those of an FAQ run.
    """

    def __init__(
        self,
        run_dir: str | Path,
        *,
        server: Mapping[str, Any] | None = None,
        answering: Spec | None = None,
        trust_remote_code: bool = False,
        faq: str | Path | None = None,
    ) -> None:
        self._system = System(run_dir, server=server, answering=answering, trust_remote_code=trust_remote_code, faq=faq)

    def ask(self, question: str | Conversation) -> Answer:
        """A text is taken for a question of fact. A conversation may also end in ordinary chat, as under `serve`."""
        return self.ask_many([question])[0]

    def ask_many(self, questions: Sequence[str | Conversation]) -> list[Answer]:
        if isinstance(questions, str) or any(isinstance(asked, Mapping) for asked in questions):
            raise InputError("`ask_many` takes a list of questions or of conversations. For one, use `ask`.")
        asked = [self._system.question(given) for given in questions]
        return self._system.reply(asked, known_facts=[isinstance(given, str) for given in questions])

    def close(self) -> None:
        self._system.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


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
        if calibrated and estimator_needs(saved["estimator"]).reply_logprob and not self._rows:
            self._check_logprobs()
        for name in estimator_needs(saved["estimator"]).heads:  # now, and not in the first request
            open_head(self._models, name)
        examples = [Question.from_json(row) for row in saved["examples"]]
        settings = SampleSettings(**saved["sample"])
        asker = Asker(self.model, settings, recipe.seed, examples, saved["reply_prefix"], trained=saved["tuned"])
        self.asker = replace(asker, decoder=self._models.decoder(self.model, recipe.sample.decoding))
        self._sampler: Sampler = Answerer(way, self.asker, self._helpers) if way else self.asker

    @cached_property
    def router(self) -> Router:
        return router_of(self.run, self.recipe)

    @cached_property
    def limits(self) -> ChatLimits:
        return ChatLimits.of(self.recipe, self.model.format)

    def question(self, asked: str | Conversation) -> Question:
        return as_question(asked, self.recipe.prompt.system)

    def is_fact(self, question: Question) -> bool:
        """Whether the threshold applies. An FAQ has no say on other topics."""
        if not self._rows:
            return self.router.is_fact(question)
        with self._models.pins.in_force():
            return self._rows.current().on_topic([question.question])[0]

    def reply(self, questions: Sequence[Question], known_facts: Sequence[bool]) -> list[Answer]:
        """Answers questions of fact, and replies to chat. `known_facts` marks those that need not be sorted."""
        is_fact = [known or self.is_fact(question) for known, question in zip(known_facts, questions, strict=True)]
        facts = iter(self.answer([q for q, fact in zip(questions, is_fact, strict=True) if fact]))
        chats = iter(self.chat([q for q, fact in zip(questions, is_fact, strict=True) if not fact]))
        return [next(facts)[0] if fact else next(chats) for fact in is_fact]

    def evidence(self, questions: Sequence[Question], *, fitting: bool = False) -> tuple[list[Samples], list[Raw]]:
        """The replies and the estimator's raw scores, before any calibration or threshold."""
        with self._models.pins.in_force():
            if self._rows:
                self._rows.current()
            samples = self._sampler.sample(questions)
            if not self._has_confidence:
                return samples, [None] * len(samples)
            evidence = Evidence(
                questions, samples, self.recipe.refusals, lambda: self.asker, fitting, models=self._models
            )
            return samples, self._estimator(evidence)

    def answer(self, questions: Sequence[Question]) -> list[tuple[Answer, bool]]:
        """To questions of fact. With each answer, whether the length limit cut it."""
        if not questions:
            return []
        samples, raws = self.evidence(questions)
        confidences = self.policy.fit(raws) if self._has_confidence else [None] * len(questions)
        answers = []
        for question, drawn, confidence in zip(questions, samples, confidences, strict=True):
            reply = drawn.greedy
            answer = replace(self._answer(reply.text, confidence), trace=reply.trace)
            if self._rows and not reply.citation:  # the model's own reply, on another topic
                answer = replace(answer, confidence=None)
            elif not answer.abstained:
                answer = replace(answer, citation=reply.citation, guaranteed=self._is_covered(question))
            answers.append((answer, reply.cut and answer.text == reply.text))
        return answers

    def chat(self, requests: Sequence[Question]) -> list[Answer]:
        """The model's own greedy replies, with no way of answering and no threshold."""
        return list(map(self.chat_answer, write_replies(self.model, self.limits, requests)))

    def chat_answer(self, text: str) -> Answer:
        return Answer(text, abstained=is_refusal(text, self.recipe.refusals), confidence=None)

    def close(self) -> None:
        self._helpers.close()
        self._models.close()

    def _is_covered(self, question: Question) -> bool:
        """The calibration questions were of the run's own kind, and each was asked alone."""
        if not (self.policy.is_certified and self._has_confidence) or question.history:
            return False
        return not self._rows.has_changed if self._rows else self.router.is_own(question.question)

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

    def _answer(self, reply: str, confidence: float | None) -> Answer:
        attempt, refusals = attempted_answer(reply), self.recipe.refusals
        if not attempt or is_refusal(attempt, refusals):
            return Answer(reply, abstained=True, confidence=None)
        if is_refusal(reply, refusals):  # an answer that the model itself calls unsure
            return Answer(reply, abstained=True, confidence=confidence)
        if self.policy.withholds(confidence):
            return Answer(refusals[0], abstained=True, confidence=confidence)
        return Answer(reply, abstained=False, confidence=confidence)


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
