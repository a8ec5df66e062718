"""A recipe as YAML: reading it, writing it, and laying its keys over those that it inherits."""

import enum
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from data_builders.errors import InputError

MAX_NODES = 100_000  # once aliases are expanded
_TAG = "tag:yaml.org,2002:"
_FLOAT = re.compile(r"[-+]?[0-9]+(_[0-9]+)*(\.[0-9_]*)?[eE][-+]?[0-9]+$")  # YAML 1.1 wants a point and a sign
PLUGIN_KEYS = {
    "builder",
    "label",
    "grader",
    "confidence",
    "reward",
    "cost",
    "answering",
    "verifier",
    "decoding",
    "estimator",
}
NEVER_NULL = {"refusals", "stop", "reuse", "sample_from", "estimators", "probe_data", "reuse_runs", "template_kwargs"}
NAMED_BY_USER = {"rounds", "systems", "test"}  # a round may be called `reward`


class Blank(enum.Enum):
    """A key with nothing after it, as opposed to `null`."""

    BLANK = "blank"


class _Loader(yaml.SafeLoader):
    def construct_document(self, node: yaml.Node) -> Any:
        waiting, seen = [node], 0
        while waiting:
            seen += 1
            if seen > MAX_NODES:
                raise yaml.YAMLError("an alias holds itself, or the aliases expand to too much")
            current = waiting.pop()
            if isinstance(current, yaml.MappingNode):
                _refuse_repeated_keys(current)
                waiting += [part for entry in current.value for part in entry]
            elif isinstance(current, yaml.SequenceNode):
                waiting += current.value
            elif current.tag == _TAG + "binary":  # pydantic would read it as text, behind the back of any check
                raise yaml.MarkedYAMLError(problem="found binary data", problem_mark=current.start_mark)
        return super().construct_document(node)


class _BlankLoader(_Loader):
    pass


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _refuse_repeated_keys(mapping: yaml.MappingNode) -> None:
    keys = set()
    for key, _ in mapping.value:
        if key.tag == _TAG + "str":
            if key.value in keys:
                raise yaml.MarkedYAMLError(problem=f"found duplicate key {key.value}", problem_mark=key.start_mark)
            keys.add(key.value)


def _represent_text(dumper: _Dumper, text: str) -> yaml.Node:
    try:
        float(text)
        quoted = True
    except ValueError:
        quoted = text in ("y", "Y", "n", "N")
    return dumper.represent_scalar(_TAG + "str", text, style="'" if quoted else None)


_Loader.add_implicit_resolver(_TAG + "float", _FLOAT, list("-+0123456789"))
_Loader.add_constructor(_TAG + "timestamp", lambda _, node: node.value)
_Loader.add_constructor(_TAG + "value", lambda _, node: node.value)  # a lone =
_BlankLoader.add_constructor(_TAG + "null", lambda _, node: None if node.value else Blank.BLANK)
_Dumper.add_representer(str, _represent_text)


def read_yaml(path: Path, *, keep_blanks: bool = False) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            values = yaml.load(file, _BlankLoader if keep_blanks else _Loader)
    except (yaml.YAMLError, OSError, RecursionError, ValueError) as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}.{_hint(error, path)}") from error
    if values is None or values is Blank.BLANK:
        return {}
    if not isinstance(values, dict):
        raise InputError(f"{path} must hold keys with values, such as `extends: default`.")
    return values


def _hint(error: Exception, path: Path) -> str:
    if isinstance(error, yaml.reader.ReaderError):
        return " Save it as UTF-8."
    if not isinstance(error, yaml.MarkedYAMLError) or "duplicate key" in str(error):
        return ""
    if "'`'" in str(error):
        return " Remove any ``` line, and put quotes around text that begins with `."
    if re.search(rb"(^ *|[:-])\xc2\xa0", path.read_bytes(), re.MULTILINE):
        return " It has no-break spaces, as text from a web page does. Type ordinary ones after keys and to indent."
    if "'\\t'" in str(error):
        return " Indent with spaces, not tabs."
    if "escape" in str(error):
        return " Put text with backslashes in single quotes."
    return " Put quotes around text that holds `: ` or begins with a sign such as [ { * % @."


def yaml_text(values: dict[str, Any]) -> str:
    return yaml.dump(values, Dumper=_Dumper, allow_unicode=True, sort_keys=False)


def yaml_value(text: str) -> Any:
    """The text itself, where it is not YAML."""
    try:
        return yaml.load(text, _Loader)
    except (yaml.YAMLError, RecursionError, ValueError):
        return text


def nested(dotted: str, value: Any) -> dict[str, Any]:
    for part in reversed(dotted.split(".")):
        value = {part: value}
    return value


def merge(base: Mapping[str, Any], changes: Mapping[str, Any], section: str = "") -> dict[str, Any]:
    """Mappings merge, and all else is replaced. The result shares nothing with the arguments."""
    merged = _copy(base)
    for key, change in changes.items():
        old = merged.get(key)
        is_plugin = key in PLUGIN_KEYS and section not in NAMED_BY_USER
        if change is Blank.BLANK and (is_plugin or key in NEVER_NULL or isinstance(old, dict | list)):
            continue  # what stood under the key is commented out
        if isinstance(change, Mapping):
            old = _inherited_options(old, change) if is_plugin else old
            merged[key] = merge(old if isinstance(old, dict) else {}, change, "" if section in NAMED_BY_USER else key)
        else:
            merged[key] = _copy(change)
    return merged


def _inherited_options(old: Any, change: Mapping[str, Any]) -> Any:
    """New options join a plugin's name, but a new name does not inherit another plugin's options."""
    if isinstance(old, str):
        old = {"name": old}
    if isinstance(old, dict) and change.get("name", old.get("name")) != old.get("name"):
        return {}
    return old


def _copy(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _copy(item) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return list(map(_copy, value))
    return None if value is Blank.BLANK else value
