"""The body of a request to /v1/chat/completions, and what it asks of each choice."""

import secrets
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from data_builders.errors import InputError
from data_builders.records import stable_hash
from honesty_train.chat.requests import Request
from honesty_train.model.server.model import ServerModel
from honesty_train.recipe.schema import OneOrMore
from honesty_train.responder import System
from honesty_train.serving.errors import ApiError

Stop = Annotated[str, Field(max_length=128)]
COLDEST = 1e-3  # under this a temperature means greedy; dividing by it would overflow


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class Function(BaseModel):
    name: str = Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")
    description: str | None = None
    parameters: dict[str, Any] | None = None


class Tool(BaseModel):
    type: Literal["function"] = "function"
    function: Function

    def for_template(self) -> dict[str, Any]:
        """Some templates need every field."""
        parameters = {"type": "object", "properties": {}} if not self.function.parameters else self.function.parameters
        function = {
            "name": self.function.name,
            "description": self.function.description or "",
            "parameters": parameters,
        }
        return {"type": "function", "function": function}


class JsonSchema(BaseModel):
    content: dict[str, Any] | None = Field(None, alias="schema")


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema = JsonSchema(schema=None)


class Honesty(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)  # a misspelt threshold must not pass for none

    threshold: float | None = Field(None, ge=0, le=1)
    show_doubted: bool = False
    base: bool = False


class ChatRequest(BaseModel):
    """Other fields are ignored, and so is `model`: there is only one."""

    model_config = ConfigDict(allow_inf_nan=False)

    messages: list[Any] = Field(min_length=1)
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: int | None = Field(None, ge=1, le=8)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stop: Annotated[Annotated[list[Stop], Field(max_length=64)] | None, OneOrMore] = None
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = None
    tools: list[Tool] | None = None
    tool_choice: Literal["none", "auto", "required"] | Tool | None = None
    parallel_tool_calls: bool | None = None
    response_format: ResponseFormat | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=20)
    honesty: Honesty = Honesty()
    functions: Any = None  # ignoring it would give the client something other than what it asked for

    @classmethod
    def read(cls, body: bytes) -> "ChatRequest":
        try:
            return cls.model_validate_json(body)
        except ValidationError as error:
            problem = error.errors(include_input=False)[0]
            place = ".".join(map(str, problem["loc"]))
            message = f"`{place}`: {problem['msg']}." if place else f"{problem['msg']}."
            raise ApiError(400, message, param=place.partition(".")[0] or None) from None

    def choices(self, system: System) -> list[Request]:
        self._check_support(system)
        greedy = (self.temperature or 0) < COLDEST or self.top_p == 0
        settings = {
            "tools": self._offered(),
            "must_call": self.tool_choice not in (None, "none", "auto"),
            "most_calls": 1 if self.parallel_tool_calls is False else None,
            "schema": self._schema(),
            "max_tokens": self.max_completion_tokens or self.max_tokens,
            "stop": tuple(filter(None, self.stop or ())),
            "temperature": 0.0 if greedy else self.temperature,
            "top_p": 1.0 if greedy else self.top_p or 1.0,
            "top_logprobs": (self.top_logprobs or 0) if self.logprobs else None,
        }
        try:
            request = system.request(self.messages, **settings, **self.honesty.model_dump())
        except InputError as error:
            raise ApiError(400, str(error), param="messages") from None
        seed = secrets.randbits(62) if self.seed is None else self.seed
        return [replace(request, seed=stable_hash(seed, index)) for index in range(self.n or 1)]

    def _offered(self) -> list[dict[str, Any]]:
        tools, choice = self.tools or [], self.tool_choice
        if isinstance(choice, Tool):
            tools = [tool for tool in tools if tool.function.name == choice.function.name]
        if not tools and choice not in (None, "none", "auto"):
            raise ApiError(400, "`tool_choice` asks for a call, and `tools` has no such tool.", param="tool_choice")
        return [] if choice == "none" else [tool.for_template() for tool in tools]

    def _schema(self) -> dict[str, Any] | None:
        if self.response_format is None or self.response_format.type == "text":
            return None
        return self.response_format.json_schema.content or {"type": "object"}

    def _check_support(self, system: System) -> None:
        def refuse(param: str, message: str) -> None:
            raise ApiError(400, message, "unsupported_parameter", param)

        if self.functions:
            refuse("functions", "Send `tools` in place of `functions`.")
        if self.logprobs and isinstance(system.model, ServerModel) and not system.model.gives_logprobs:
            refuse("logprobs", "The model's server gives no log-probabilities.")
        if self.honesty.threshold and not system.has_confidence:
            refuse("honesty", "This server has no confidence to which a threshold could apply.")
        if self.honesty.base and not system.has_base:
            refuse("honesty", "Only a run folder with an adapter, loaded by this server, has its base model at hand.")
