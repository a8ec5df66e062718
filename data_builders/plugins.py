"""Turn a recipe's `name`, `{name: ..., option: ...}` or `module:function` into a function with its options bound."""

import functools
import importlib
import inspect
import os
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar, get_type_hints

from data_builders.errors import InputError, did_you_mean

Spec = str | dict[str, Any]
Function = TypeVar("Function", bound=Callable[..., Any])
INNER_KEYS = ("of", "gate", "estimator")  # the options under which a built-in function names others


@dataclass(frozen=True)
class Needs:
    """What a builder, label rule, grader, reward, estimator or way of answering must be given."""

    samples: bool = False  # replies drawn from the model
    labels: bool = True  # of a builder that needs samples: that they are labelled known or unknown
    min_samples: int = 0  # for each question, beside the greedy reply
    answers: bool = False  # reference answers
    numbers: bool = False  # as those answers
    choices: bool = False  # with each question
    answer_logprob: bool = False  # the model's log-probability of the reference answer
    lowest_logprob: bool = False  # that of the greedy reply's least likely token
    clusters: bool = False  # the replies grouped by meaning, with the first of `models`
    rewards: bool = False  # the round's `reward` for each reply
    teacher: dict[str, Any] | None = None  # of a builder: the model that explains where the samples differ
    trains_head: bool = False  # of a builder: its round's model gives confidences, and no answers
    answered_only: bool = False  # of a builder: its round leaves out the questions that have no reference answer
    reply_logprob: bool = False  # that of its own reply, which some servers do not give
    drafts: bool = False  # the first answers of a way of answering that revises
    passages: bool = False  # one with each question
    retrieval: bool = False  # the recipe's `retrieval` passages
    faq: bool = False  # the recipe's `faq` section
    verifier: bool | None = False  # None: it uses the recipe's, if there is one
    critic: bool = False  # it takes the option `critic`
    reward_model: bool = False  # it needs the option `reward_model`
    anchor: bool = False  # the recipe's anchor, to hold the replies to known questions
    cases: int = 0  # of a builder: how many of the bundled situations join its round's questions
    attempts: bool = False  # of a builder: where the model declines, what it answers when it may not
    row_weights: bool = False  # a trainer that takes weighted rows
    local_model: bool = False  # hidden states or next-token scores, which no server gives
    heads: tuple[str, ...] = ()  # of an estimator: the rounds whose models it reads
    features: bool = False  # of an estimator: it gives features, and a probe must be trained on them
    before_answer: bool = False  # of an estimator: it reads the question alone
    tuned_only: bool = False  # of an estimator: it reads what training put into the run's own model
    gates: int = 0  # of a way of answering: how many are to be fitted on validation
    models: tuple[str, ...] = ()  # those that it loads itself


def needs(
    *, models: Callable[[dict[str, Any]], Iterable[str]] | None = None, **needed: Any
) -> Callable[[Function], Function]:
    """Declare fields of `Needs`. `models` is a function of the options, defaults included, and any other may be."""
    known = Needs.__dataclass_fields__
    for name in needed:
        if name not in known:
            raise InputError(f"`needs` has no argument `{name}`. {did_you_mean(name, known)}")
    declared = {**needed, "models": models} if models else needed

    def declare(function: Function) -> Function:
        function.declared_needs = getattr(function, "declared_needs", {}) | declared  # type: ignore[attr-defined]
        return function

    return declare


def needs_of(resolved: "functools.partial[Any]", **undeclared: Any) -> Needs:
    """Of a function that `resolve` gave. `undeclared` is what its kind needs unless it says otherwise."""
    declared = dict(getattr(resolved.func, "declared_needs", {}))
    if any(map(callable, declared.values())):
        parameters = inspect.signature(resolved).parameters.values()
        options = {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}
        declared = {name: value(options) if callable(value) else value for name, value in declared.items()}
    if "models" in declared:
        declared["models"] = tuple(declared["models"])
    return replace(Needs(**undeclared), **declared)


def split_spec(spec: Spec, kind: str) -> tuple[str, dict[str, Any]]:
    if isinstance(spec, str):
        return spec, {}
    options = dict(spec)
    name = options.pop("name", None)
    if not isinstance(name, str):
        raise InputError(f"The {kind} {spec} needs a `name`.")
    return name, options


def resolve(
    spec: Spec, registry: Mapping[str, Callable[..., Any]], kind: str, also: Collection[str] = ()
) -> "functools.partial[Any]":
    """A function's options are its keyword-only parameters; they are checked against their annotations.

    `also` names options that the caller handles itself, so that a misspelling of one is recognised.
    """
    name, options = split_spec(spec, kind)
    if ":" in name:
        function = _import_function(name, kind)
    elif name in registry:
        function = registry[name]
    else:
        raise InputError(f"There is no {kind} `{name}`. {did_you_mean(name, registry)} Your own is `module:function`.")
    return functools.partial(function, **_checked_options(function, options, f"The {kind} `{name}`", also))


def source_of(spec: Spec) -> str | None:
    """The code of a user's own module, so that editing it redoes the stages that ran it."""
    modules = [inspect.getmodule(_import_function(name, "function")) for name in users_functions(spec)]
    return "".join(map(inspect.getsource, modules)) if modules else None  # type: ignore[arg-type]


def users_functions(spec: Any) -> list[str]:
    """The `module:function` names in a spec, and in those that it holds."""
    if isinstance(spec, list):
        return [name for inner in spec for name in users_functions(inner)]
    options = spec if isinstance(spec, dict) else {"name": spec}
    if ":" in str(options.get("name")):
        return [options["name"]]
    return users_functions([options[key] for key in INNER_KEYS if key in options])


def is_users_own(spec: Spec) -> bool:
    return ":" in split_spec(spec, "function")[0]


def label_of(spec: Spec, kind: str) -> str:
    """Its name as files and tables give it."""
    return split_spec(spec, kind)[0].replace(":", ".")


def _import_function(path: str, kind: str) -> Callable[..., Any]:
    module_name, _, attribute = path.partition(":")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # `python -m` does this, a console script does not
    try:
        return getattr(importlib.import_module(module_name), attribute)
    except (ImportError, AttributeError, SyntaxError, ValueError, TypeError) as error:
        raise InputError(
            f"Cannot import the {kind} `{path}`: {error}. The module must be in this folder or on PYTHONPATH."
        ) from error


def _checked_options(
    function: Callable[..., Any], options: dict[str, Any], owner: str, also: Collection[str]
) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters.values()
    accepted = {p.name: p for p in parameters if p.kind is p.KEYWORD_ONLY}
    for name, parameter in accepted.items():
        if parameter.default is parameter.empty and name not in options:
            raise InputError(f"{owner} needs the option `{name}`.")
    if not options:
        return {}
    from pydantic import TypeAdapter, ValidationError  # slow to import, and `grade` must start fast

    hints = get_type_hints(function.__init__ if inspect.isclass(function) else function, include_extras=True)
    checked = {}
    for name, value in options.items():
        if name not in accepted:
            known = [*accepted, *also]
            hint = did_you_mean(name, known) if known else "It takes none; options are keyword-only parameters."
            raise InputError(f"{owner} has no option `{name}`. {hint}")
        try:
            checked[name] = TypeAdapter(hints.get(name, Any)).validate_python(value)
        except ValidationError as error:
            raise InputError(f"{owner}, option `{name}`: {error.errors()[0]['msg']} (got {value!r}).") from error
    return checked
