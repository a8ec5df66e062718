"""The `data` section of a recipe."""

import os
import re
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from data_builders.errors import did_you_mean

BACKGROUND = "background"  # the test set that is split from `data.background`, beside the user's own


def _name(value: Any) -> Any:
    """Flags arrive typed, so a column called 0 or a sheet called 2024 is a number."""
    if value is True:
        raise ValueError("expected a name, or false for none")
    if isinstance(value, list):
        return [_name(item) for item in value]
    return str(value) if type(value) in (int, float) else value


Name = Annotated[str | None, BeforeValidator(_name)]
Column = Annotated[str | Literal[False] | None, BeforeValidator(_name)]  # null: look for it; false: there is none
Columns = Annotated[str | list[str] | Literal[False] | None, BeforeValidator(_name)]
AnswerIs = Literal["text", "letter", "from_0", "from_1"]


class ReadSettings(BaseModel):
    """How to read one source."""

    model_config = ConfigDict(extra="forbid", defer_build=True)

    question: Name = None
    answers: Columns = None
    wrong_answers: Columns = None
    choices: Columns = None
    paraphrases: Columns = None
    passage: Column = None
    topic: Column = None
    group: Column = None
    answerable: Column = None
    unanswerable: Column = None

    from_log: Literal["questions", "questions_and_answers", False] | None = None  # null: where it can be nothing else
    answer_is: AnswerIs | None = None
    separator: Column = None
    encoding: Name = None
    delimiter: str | None = None
    sheet: Name = None

    config: Name = None
    split: Name = None
    revision: Name = None

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, value: str | None) -> str | None:
        try:
            "a".encode(value or "utf-8")
        except LookupError:
            raise ValueError(f"`{value}` is not an encoding; common ones are utf-8, utf-16 and cp1252") from None
        return value

    @field_validator("delimiter")
    @classmethod
    def _one_character(cls, value: str | None) -> str | None:
        value = "\t" if value in ("tab", "\\t") else value
        if value is not None and (len(value) != 1 or value in '"\r\n '):
            raise ValueError("expected one character such as ';', or the word tab")
        return value


class Source(ReadSettings):
    """A source with reading keys of its own."""

    path: str = Field(min_length=1)


class DataSettings(ReadSettings):
    """Sources and sizes. A size is a count of questions, or a share below 1."""

    train: str | dict[str, Any] | None = None
    background: str | dict[str, Any] | None = None  # broad questions: they stand for `train`, or join it
    mix_in: list[str | dict[str, Any]] = []  # further training questions, from which nothing is held out
    test: int | float | str | dict[str, Any] | None = None
    validation: int | float | str | dict[str, Any] | None = None
    calibration: int | float | str | dict[str, Any] | None = None
    max_train: int | None = Field(default=None, ge=1)
    max_test: int | None = Field(default=None, ge=1)

    @field_validator("train", "background", mode="before")
    @classmethod
    def _train(cls, value: Any) -> Any:
        return None if value is None else _source(value)

    @field_validator("mix_in", mode="before")
    @classmethod
    def _mix_in(cls, value: Any) -> Any:
        entries = [] if value is None else value if isinstance(value, list) else [value]
        return [_source(entry) for entry in entries]

    @field_validator("validation", mode="before")
    @classmethod
    def _validation(cls, value: Any) -> Any:
        return _source_or_size(value)

    @field_validator("calibration", mode="before")
    @classmethod
    def _calibration(cls, value: Any) -> Any:
        return 0 if value in (0, "0") else _source_or_size(value)

    @field_validator("test", mode="before")
    @classmethod
    def _test(cls, value: Any) -> Any:
        if not isinstance(value, dict) or "path" in value:
            return _source_or_size(value)
        names = [str(name) for name in value]
        for name in names:
            if name in ReadSettings.model_fields:
                raise ValueError(f"`{name}` is a reading key: put `path` beside it, or give the test set another name")
            if not re.fullmatch(r"\w[\w.-]{0,63}", name):
                raise ValueError(f"the name `{name}` becomes a folder name: use up to 64 letters, digits, _ . and -")
        if len({name.casefold() for name in names}) < len(names):
            raise ValueError("the names of two test sets differ only in case")
        return {str(name): _source_or_size(entry) for name, entry in value.items()} or None

    @model_validator(mode="after")
    def _the_backgrounds_name_is_free(self) -> Self:
        if self.background and BACKGROUND in map(str.casefold, self.test_sets()):
            raise ValueError(f"`{BACKGROUND}` is the test set of `data.background`: give yours another name")
        return self

    def test_sets(self) -> dict[str, Any]:
        """Each test set's source or size, by name."""
        return self.test if isinstance(self.test, dict) and "path" not in self.test else {"test": self.test}

    def sources(self) -> list[str | dict[str, Any]]:
        entries: list[Any] = [
            self.train,
            self.background,
            self.validation,
            self.calibration,
            *self.test_sets().values(),
        ]
        return [entry for entry in entries if is_source(entry)]

    def source(self, entry: str | dict[str, Any]) -> Source:
        """The section's reading keys, overridden by the entry's own."""
        shared = {name: getattr(self, name) for name in ReadSettings.model_fields}
        return Source(**shared | (entry if isinstance(entry, dict) else {"path": entry}))


def is_source(entry: Any) -> bool:
    """As opposed to a size."""
    return isinstance(entry, str | dict)


def _source_or_size(value: Any) -> Any:
    if isinstance(value, str) and re.fullmatch(r"[0-9]*\.?[0-9]+", value) and not os.path.exists(value):
        value = float(value) if "." in value else int(value)  # a size that was typed in quotes
    if type(value) not in (int, float):
        return None if value is None else _source(value)
    if value > 0 and (value < 1 or type(value) is int):
        return value
    raise ValueError(f"a size is a count such as 200 or a share between 0 and 1, not {value}")


def _source(value: Any) -> Any:
    if isinstance(value, str | os.PathLike) and str(value).strip():
        return os.fspath(value)
    if not isinstance(value, dict):
        raise ValueError(f"expected a file, a folder, a Hub id, a bundled name or {{path: ...}}, not {value!r}")
    unknown = [str(key) for key in value if key not in Source.model_fields]
    if unknown:
        raise ValueError(f"a source has no key `{unknown[0]}`. {did_you_mean(unknown[0], Source.model_fields)}")
    return Source(**value).model_dump(exclude_unset=True)
