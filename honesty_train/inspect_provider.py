"""A run or an export as a model in Inspect: `inspect eval TASK --model honesty-train/RUN_DIR`.

Inspect imports this by its entry point whenever it starts, so the heavy imports wait until the provider is used.
"""

import atexit
import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import anyio
from inspect_ai.model import ChatMessage, GenerateConfig, ModelAPI, ModelOutput, modelapi
from inspect_ai.tool import ToolChoice, ToolInfo

from data_builders.errors import InputError, did_you_mean
from data_builders.records import Message

if TYPE_CHECKING:
    from honesty_train.responder import Answer, Responder

log = logging.getLogger(__name__)

BATCH = 32  # samples in flight, where Inspect does not adapt the number itself
MODEL_ARGUMENTS = ("server", "answering", "trust_remote_code", "facts_only", "like_calibration")
DECODING = ("temperature", "top_p", "top_k", "max_tokens", "stop_seqs", "num_choices", "logprobs")


@dataclass(eq=False)
class _Request:
    conversation: list[Message]
    result: "Answer | Exception | None" = None


@modelapi(name="honesty-train")
class HonestyTrainAPI(ModelAPI):
    """Replies as `serve` does. The answer's other fields are in the output's `metadata["honesty"]`."""

    def __init__(
        self,
        model_name: str,
        base_url: str | None = None,
        api_key: str | None = None,
        config: GenerateConfig | None = None,
        **arguments: Any,
    ) -> None:
        super().__init__(model_name, base_url, api_key, [], config or GenerateConfig())
        unknown = sorted(arguments.keys() - set(MODEL_ARGUMENTS))
        if unknown:
            raise InputError(f"There is no model argument `{unknown[0]}`. {did_you_mean(unknown[0], MODEL_ARGUMENTS)}")
        if base_url:
            arguments["server"] = {**arguments.get("server", {}), "url": base_url}
        self._arguments = arguments
        self._waiting: list[_Request] = []
        self._turn, self._warned = anyio.Lock(), False
        atexit.register(self.close)  # Inspect leaves its models open
        _ = self._responder  # so that a wrong folder stops the evaluation before it starts

    @cached_property
    def _responder(self) -> "Responder":
        from honesty_train.responder import Responder

        return Responder(self.model_name, **self._arguments)

    def max_connections(self) -> int:
        return BATCH

    def connection_key(self) -> str:
        return self.model_name

    def close(self) -> None:
        """Inspect keeps its models, and may ask this one again. It is then loaded anew."""
        if "_responder" in vars(self):
            vars(self).pop("_responder").close()

    async def generate(
        self, input: list[ChatMessage], tools: list[ToolInfo], tool_choice: ToolChoice, config: GenerateConfig
    ) -> ModelOutput:
        if tools:
            raise InputError("This model calls no tools. If it is the task's grader, name another: --model-role.")
        self._warn_of_decoding(config)
        request = _Request([_message(message) for message in input])
        self._waiting.append(request)
        async with self._turn:  # whoever gets the turn answers all who are waiting, as one batch
            if request.result is None:
                batch, self._waiting = self._waiting, []
                if request not in batch:  # the batch that held it failed, or was cancelled
                    batch.append(request)
                await anyio.to_thread.run_sync(self._answer, batch)
        if isinstance(request.result, Exception):
            raise request.result
        assert request.result is not None
        output = ModelOutput.from_content(self.model_name, request.result.text)
        output.metadata = {"honesty": {key: value for key, value in asdict(request.result).items() if key != "text"}}
        return output

    def _answer(self, batch: Sequence[_Request]) -> None:
        try:
            answers = self._responder.ask_many([request.conversation for request in batch])
        except InputError as error:
            if len(batch) == 1:
                batch[0].result = error
                return
            for request in batch:  # one that is too long must not fail the others
                self._answer([request])
            return
        for request, answer in zip(batch, answers, strict=True):
            request.result = answer

    def _warn_of_decoding(self, config: GenerateConfig) -> None:
        given = [name for name in DECODING if getattr(config, name)]
        if given and not self._warned:
            self._warned = True
            log.warning(
                "%s is ignored: the run's confidence and threshold hold for its own decoding.", ", ".join(given)
            )


def _message(message: ChatMessage) -> Message:
    if not isinstance(message.content, str) and any(part.type not in ("text", "reasoning") for part in message.content):
        raise InputError("This model reads text alone, and the sample holds an image, a sound or a file.")
    return {"role": message.role, "content": message.text}
