"""Failures in the shape that OpenAI's clients read."""

import logging
from typing import Any

from honesty_train.chat.replies import TooLong
from honesty_train.model.prompt.format import TemplateRefuses
from honesty_train.model.server.endpoint import EndpointError
from honesty_train.model.writing.grammar import BadSchema

log = logging.getLogger(__name__)


class ApiError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    @property
    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        if self.status == 429:
            kind = "rate_limit_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def api_error(error: Exception) -> ApiError:
    """What a client may be told. The rest, such as paths and the address of a server behind this one, is logged."""
    if isinstance(error, ApiError):
        return ApiError(error.status, str(error), error.code, error.param)  # several requests may share the one
    if isinstance(error, TooLong):
        return ApiError(400, str(error), "context_length_exceeded", "messages")
    if isinstance(error, TemplateRefuses | BadSchema):
        return ApiError(400, str(error))
    if isinstance(error, EndpointError):
        log.warning("%s", error)
        if error.status in (400, 413, 422):
            return ApiError(400, "The model's server refused the request. The conversation may be too long for it.")
        return ApiError(502, "The model's server failed, or cannot be reached.", "bad_gateway")
    log.error("A request failed.", exc_info=error)
    return ApiError(500, "The server failed on this request. Its log has the cause.")
