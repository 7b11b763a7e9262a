"""Errors as OpenAI's API gives them."""

from typing import Any, Self

from pydantic import ValidationError
from starlette.responses import JSONResponse

from trtgen.errors import PromptTooLong, TrtgenError
from trtgen.reporting import log

KINDS = {401: "authentication_error", 429: "rate_limit_error"}


class ApiError(TrtgenError):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.status, str(self), self.param, self.code)

    @classmethod
    def of(cls, error: BaseException) -> Self:
        if isinstance(error, cls):
            return error
        if isinstance(error, PromptTooLong):
            return cls(400, str(error), code="context_length_exceeded")
        if isinstance(error, TrtgenError):
            return cls(400 if isinstance(error, ValueError) else 500, str(error))
        log.error("A request failed.", exc_info=error)
        return cls(500, f"The server failed with {type(error).__name__}. Its log has the details.")

    def body(self) -> dict[str, Any]:
        usual = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = KINDS.get(self.status, usual)
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }

    def response(self) -> JSONResponse:
        return JSONResponse(self.body(), self.status)


def check_model(name: str, served: str) -> None:
    if name != served:
        message = f"There is no model {name!r:.80} here, only {served!r}."
        raise ApiError(404, message, "model", "model_not_found")


def invalid_body(invalid: ValidationError) -> ApiError:
    """Of the ways in which pydantic tried to read a field, the one that got furthest says most."""
    errors = invalid.errors(include_input=False)
    error = max(errors, key=lambda e: (len(e["loc"]), not e["type"].endswith("_type")))
    field, inner = error["loc"][:1], error["loc"][1:]  # the inner parts also name those ways
    path = *field, *(part for part in inner if part != "str" and "[" not in str(part))
    param, problem = (
        ".".join(map(str, path))[:80] or None,
        error["msg"].removeprefix("Value error, "),
    )
    if error["type"] == "none_required":
        return ApiError(400, f"{param} is not supported.", param, "unsupported_parameter")
    if error["type"] == "literal_error" or error.get("ctx", {}).get("max_length") == 0:
        return ApiError(
            400, f"This {param} is not supported. {problem}.", param, "unsupported_value"
        )
    return ApiError(400, f"{param}: {problem}." if param else f"{problem}.", param)
