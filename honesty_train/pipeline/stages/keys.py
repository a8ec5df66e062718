"""The parts of the stages' fingerprints that several share. Values go by name, with their defaults filled in."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from data_builders.errors import InputError
from data_builders.files import digest, path_digest
from data_builders.plugins import Spec, source_of
from honesty_train.answering import Way
from honesty_train.answering.helpers import retrieval_models
from honesty_train.confidence import estimator_needs
from honesty_train.confidence.registry import ESTIMATOR_MODULES
from honesty_train.judges import grader_needs
from honesty_train.model.decoding import amateurs
from honesty_train.pipeline.engine.stage import Stage, code_digest, questions_digest
from honesty_train.pipeline.stages.context import Context
from honesty_train.pipeline.versions import grader_code
from honesty_train.recipe.objective import Objective
from honesty_train.recipe.rounds import check_role
from honesty_train.recipe.schema import BASE, SampleSettings

Keys = dict[str, Any]

_ONLY_FOR_TRAINING = ("use_peft", "lora_", "use_rslora", "use_dora")
_NOT_THE_WEIGHTS = ("model_name_or_path", "model_revision", "trust_remote_code", "allow_pickle")


@dataclass(frozen=True)
class Dependencies:
    """What a way of answering, a decoding or a reward adds to the stage that uses it."""

    keys: Keys = field(default_factory=dict)
    code: Keys = field(default_factory=dict)
    needs: list[Stage] = field(default_factory=list)

    def __add__(self, other: "Dependencies") -> "Dependencies":
        return Dependencies(self.keys | other.keys, self.code | other.code, self.needs + other.needs)


def plugin_keys(spec: Spec) -> Keys:
    """Its name and options, and for a user's own function the digest of its module."""
    source = source_of(spec)
    return ({"name": spec} if isinstance(spec, str) else spec) | ({"(source)": digest(source)} if source else {})


def grader_keys(context: Context) -> Keys:
    recipe = context.recipe
    return {
        "grader": plugin_keys(recipe.grader),
        "grader_weights": folder_keys(grader_needs(recipe.grader).models),
        "refusals": recipe.refusals,
        "corrections": digest(sorted(context.material.corrections.items())),
    }


def folder_keys(names: Iterable[str]) -> list[str]:
    """A folder's model can be retrained under the same name. A Hub model cannot change: run.json pins it."""
    return [path_digest(Path(name), nested=False) for name in names if Path(name).is_dir()]


def model_keys(context: Context, *, training: bool = False) -> Keys:
    """The base model and the prompt, as far as they bear on a result."""
    model = context.recipe.model
    left_out: tuple[str, ...] = _NOT_THE_WEIGHTS + _ONLY_FOR_TRAINING
    unshown = {"examples", "examples_from", "reply_prefix", "leading_space"}
    if training:
        left_out, unshown = _NOT_THE_WEIGHTS, {"examples", "examples_from", "reply_prefix"}
    return {
        "weights": model.model_revision or path_digest(Path(model.model_name_or_path), nested=False),
        "model": {key: value for key, value in model.model_dump().items() if not key.startswith(left_out)},
        "prompt": context.recipe.prompt.model_dump(exclude=unshown),
    }


def asking_keys(context: Context, name: str, settings: SampleSettings, *, evaluating: bool = False) -> Keys:
    """A trained model's weights come in through the stage that made them."""
    keys = model_keys(context) | {"sample": settings.model_dump()}
    if settings.n:
        keys["seed"] = context.recipe.seed
    if name == BASE:
        keys["examples"] = _examples_keys(context)
    # An evaluation measures the server too. A round's samples are the model's wherever they are drawn, and
    # must stay valid, or evaluating against a server would set the whole run's training aside.
    server = context.models.server_for(name, evaluating=evaluating)
    if evaluating and server:
        keys["server"] = server.model_dump(include={"url", "model", "command"})
    return keys


def library_keys(context: Context) -> Keys:
    library, models = context.helpers.library, retrieval_models(context.recipe)
    return {
        "passages": library and digest([(passage.id, passage.text) for passage in library.passages]),
        "top_k": library and library.top_k,
        "models": models,
        "weights": folder_keys(models),
    }


def helping_models_of(
    context: Context, role: str, names: Sequence[str], trained: Mapping[str, Stage], *, rating: bool = False
) -> Dependencies:
    """Of critics or, with `rating`, of reward models. `trained` holds the stage that makes each model so far."""
    outside = []
    for name in names:
        if not context.models.is_own(name):
            on_hub = context.models.pins.commit(name) is not None
            outside.append(name if on_hub else path_digest(Path(name), nested=False))
        elif name != BASE and name not in trained:
            raise InputError(f"`{name}` is used as a helping model before it is trained. Move its round up.")
        check_role(context.rounds, name, rating=rating)
    return Dependencies({role: outside}, needs=[trained[name] for name in names if name in trained])


def way_dependencies(context: Context, spec: Spec, way: Way, trained: Mapping[str, Stage]) -> Dependencies:
    recipe = context.recipe
    code = {"answering": code_digest("honesty_train.answering", "data_builders.retrieval")} | grader_code()
    keys = {
        "answering": plugin_keys(spec),
        "answering_weights": folder_keys(way.needs.models),
        "drawing": recipe.sample.drawing(),
        "seed": recipe.seed,
        "refusals": recipe.refusals,
    }
    if way.needs.verifier and recipe.verifier:
        keys |= {"verifier": plugin_keys(recipe.verifier), **grader_keys(context)}
    if way.consulted:
        keys["consulted_examples"] = _examples_keys(context)
    if isinstance(spec, dict) and spec.get("gate"):
        keys["gate_samples"] = recipe.sample.n
    if way.needs.retrieval:
        keys["retrieval"] = library_keys(context)
    critics = helping_models_of(context, "critics", way.models, trained, rating=way.needs.reward_model)
    return Dependencies(keys, code) + critics


def decoding_dependencies(context: Context, settings: SampleSettings, trained: Mapping[str, Stage]) -> Dependencies:
    """The rule's options are among the `asking_keys`."""
    if not settings.decoding:
        return Dependencies()
    rule = Dependencies(code={"decoding": code_digest("honesty_train.model.decoding")})
    return rule + helping_models_of(context, "amateurs", amateurs(settings.decoding), trained)


def estimator_dependencies(context: Context, spec: Spec, trained: Mapping[str, Stage]) -> Dependencies:
    needs = estimator_needs(spec)
    keys = {
        "estimator": plugin_keys(spec),
        "estimator_weights": folder_keys(needs.models),
        "refusals": context.recipe.refusals,
    }
    code = {"estimator": code_digest(*ESTIMATOR_MODULES)} | grader_code()  # they read and compare replies
    return Dependencies(keys, code, [trained[name] for name in needs.heads])


def reward_dependencies(context: Context, objective: Objective, trained: Mapping[str, Stage]) -> Dependencies:
    keys: Keys = {"rewards": list(map(plugin_keys, objective.specs))}
    if objective.asked_models:
        keys |= {"asking": asking_keys(context, BASE, context.recipe.sample), "refusals": context.recipe.refusals}
    code = code_digest("data_builders.rewards", "honesty_train.recipe.objective")
    return (
        Dependencies(keys, {"reward": code} | grader_code())
        + helping_models_of(context, "reward_models", objective.models, trained, rating=True)
        + helping_models_of(context, "asked_models", objective.asked_models, trained)
    )


def _examples_keys(context: Context) -> Keys:
    return {"questions": questions_digest(context.models.examples), "reply_prefix": context.recipe.prompt.reply_prefix}
