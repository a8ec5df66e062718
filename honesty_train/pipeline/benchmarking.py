"""The public benchmarks on a model or a chat server that belongs to no run."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from data_builders.errors import InputError
from data_builders.files import atomic_folder, digest, path_digest, write_json
from data_builders.sampling import Shard, read_shards, shards
from honesty_train.evaluation.suites.benchmark import Benchmark, load_benchmarks
from honesty_train.evaluation.suites.scoring import score_suite
from honesty_train.evaluation.suites.subjects import ChatServer, PromptedModel, Subject, context_length
from honesty_train.evaluation.suites.suite import Grading, make_judge
from honesty_train.model import hub
from honesty_train.model.store import ModelStore
from honesty_train.pipeline.engine.ledger import Ledger
from honesty_train.pipeline.engine.runner import run_stages
from honesty_train.pipeline.engine.stage import Sharded, Stage
from honesty_train.pipeline.stages.evaluation.suites import write_suite_predictions
from honesty_train.pipeline.versions import SAMPLING_VERSION
from honesty_train.recipe.messages import validated
from honesty_train.recipe.schema import BASE, GradingSettings, Recipe, SampleSettings, ServerSettings, SuiteSettings
from honesty_train.report.tables import write_suites_report
from honesty_train.run_dir import RunDir

SYSTEM = "model"
SHARD_SIZE = 64
MODEL_KEYS, SERVER_KEYS = ("output_dir", "refusals", "model", "prompt"), ("output_dir", "refusals", "server")


class Target(NamedTuple):
    name: str
    keys: dict[str, Any]  # all that its replies depend on
    subject: Callable[[], Subject]  # loads it, if it is not yet loaded


def benchmark(target: str, settings: SuiteSettings, keys: Mapping[str, Any]) -> RunDir:
    """`target` is a model's folder or Hub id, or a server's address. `keys` are the other flags, nested."""
    is_server = target.startswith(("http://", "https://"))
    allowed = SERVER_KEYS if is_server else MODEL_KEYS
    unknown = sorted(keys.keys() - set(allowed))
    if unknown:
        raise InputError(
            f"`benchmark` has no flag --{unknown[0]} for a {'server' if is_server else 'model'}. It takes "
            f"{', '.join([*SuiteSettings.model_fields, *allowed])}."
        )
    refusals = validated(GradingSettings, {key: keys[key] for key in keys.keys() & {"refusals"}}, "Flags").refusals
    benchmarks = load_benchmarks(settings)
    with ExitStack() as held:
        if is_server:
            opened = held.enter_context(_server(target, _section(keys, "server")))
            run = _folder(keys.get("output_dir"), opened.name)
        else:
            run = _folder(keys.get("output_dir"), target)
            opened = held.enter_context(_model(target, keys, run))
        judge = make_judge(settings.judge, run.judge_cache) if settings.judge else None
        if judge:
            judge.check()
        stages = [_stage(run, opened, own) for own in benchmarks]
        ledger = Ledger(run)
        if is_server and run.metrics.exists():
            # A server can hold another model under the same name, so only an unfinished benchmark is resumed.
            ledger.forget(stages)
            run.metrics.unlink()
        run_stages(ledger, stages)
    _score(run, opened.name, benchmarks, Grading(refusals, judge))  # now that the model has left its memory to a judge
    return run


def _section(keys: Mapping[str, Any], name: str) -> dict[str, Any]:
    if not isinstance(keys.get(name, {}), dict):
        raise InputError(f"--{name} takes keys, as in --{name}.KEY=VALUE. What to measure comes first, with no flag.")
    return keys.get(name, {})


@contextmanager
def _server(url: str, keys: Mapping[str, Any]) -> Iterator[Target]:
    settings = validated(ServerSettings, {**keys, "url": url}, "Flags", "server.")
    if settings.command or settings.adapter_command:
        raise InputError("`benchmark` starts no server. Start it first, and give its address.")
    server = ChatServer.connect(settings)
    with closing(server.endpoint):
        yield Target(server.model, {"url": server.endpoint.url, "model": server.model}, lambda: server)


@contextmanager
def _model(name: str, keys: Mapping[str, Any], run: RunDir) -> Iterator[Target]:
    folder = Path(name).expanduser()
    if any(folder.glob("*.gguf")) or folder.suffix == ".gguf":
        raise InputError(f"{name} is a GGUF model. Start a server on it, and give the server's address.")
    name = str(folder.resolve()) if folder.is_dir() else name
    values = {"model": _section(keys, "model") | {"model_name_or_path": name}, "prompt": _section(keys, "prompt")}
    recipe = validated(Recipe, values | {"output_dir": str(run.root), "data": {}}, "Flags")
    if recipe.prompt.examples:
        raise InputError("`prompt.examples` come from a run's training questions, and `benchmark` has none.")
    commit = hub.current_commit(name, recipe.model.model_revision)
    recipe = recipe.model_copy(update={"model": recipe.model.model_copy(update={"model_revision": commit})})
    from honesty_train.model.loading import check_model  # imports torch, which takes seconds

    check_model(recipe)
    settings = recipe.model.model_dump(exclude={"model_name_or_path"})
    identity = {
        "weights": commit or path_digest(folder, nested=False),
        "model": settings,
        "prompt": recipe.prompt.model_dump(),
    }
    with closing(ModelStore(recipe, run)) as models:
        positions = context_length(recipe.model)
        yield Target(name, identity, lambda: PromptedModel(models.asker(BASE, SampleSettings(n=0)), positions))


def _folder(given: object, name: str) -> RunDir:
    slug = re.sub(r"[^\w.-]+", "-", Path(name).resolve().name)
    run = RunDir(Path(str(given or f"runs/benchmark-{slug}")).expanduser())
    is_ours = run.evidence(SYSTEM, "").is_dir() or any(run.markers()) or run.judge_cache.is_dir()
    if run.manifest.exists() or run.root.is_file() or (run.root.is_dir() and any(run.root.iterdir()) and not is_ours):
        raise InputError(f"{run.root} holds a run or other files. Choose another --output_dir.")
    return run


def _stage(run: RunDir, target: Target, benchmark: Benchmark) -> Stage:
    folder = run.evidence(SYSTEM, benchmark.name)
    work = Sharded(shards(folder, benchmark.questions, SHARD_SIZE), partial(_ask, target, benchmark))
    keys, code = {"suite": digest(benchmark.keys()), **target.keys}, {"version": SAMPLING_VERSION}
    return Stage(benchmark.name, command="evaluate", keys=keys, code=code, needs=[], outputs=[folder], work=work)


def _ask(target: Target, benchmark: Benchmark, shard: Shard) -> list[dict[str, Any]]:
    return benchmark.ask(target.subject(), shard)


def _score(run: RunDir, name: str, benchmarks: Sequence[Benchmark], grading: Grading) -> None:
    scored = {
        own.name: score_suite(own, {SYSTEM: list(read_shards(run.evidence(SYSTEM, own.name)))}, grading)
        for own in benchmarks
    }
    with atomic_folder(run.predictions) as scratch:
        write_suite_predictions(run, scratch, scored)
    metrics = {"model": name, "suites": {suite: own.metrics for suite, own in scored.items()}}
    write_json(run.metrics, metrics)
    write_suites_report(run.report, metrics)
