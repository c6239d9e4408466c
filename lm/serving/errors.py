"""Refusals and failures, in the shape that OpenAI's clients read."""

import traceback
from dataclasses import dataclass
from typing import Any

from lm.errors import UserError, log
from lm.inference.requests import TooLong

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


@dataclass
class ApiError(Exception):
    message: str
    param: str | None = None  # the field that is at fault
    status: int = 400
    code: str | None = None

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        fields = {"message": self.message, "param": self.param, "code": self.code}
        return {"error": {**fields, "type": _TYPES.get(self.status, kind)}}


def as_api_error(error: BaseException) -> ApiError:
    """A failure of ours is logged without its message, which might quote a prompt."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, UserError):
        code = "context_length_exceeded" if isinstance(error, TooLong) else None
        return ApiError(str(error), code=code)
    frames = "".join(traceback.format_tb(error.__traceback__))
    log.error("Error: a request failed with %s, at:\n%s", type(error).__name__, frames)
    return ApiError(f"The server failed with {type(error).__name__}: {error!s:.300}", status=500)
