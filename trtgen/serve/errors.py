"""The errors that the server answers with."""

from typing import Any, Self

from trtgen.errors import FieldError, PromptTooLong, TrtgenError
from trtgen.reporting import log
from trtgen.serve import limits

OPENAI_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
# LiteLLM, LangChain and Claude Code recognise this error by its words.
TOO_LONG = "The prompt is too long: it is longer than the model's context length."


class ApiError(TrtgenError):
    """An error with its HTTP status. `param` names the field of the body that caused it."""

    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.status, str(self), self.param, self.code)

    @classmethod
    def of(cls, error: BaseException) -> Self:
        """Give any exception its status. An unexpected one is logged, and its text is not sent."""
        if isinstance(error, cls):
            return error
        if isinstance(error, PromptTooLong):
            return cls(400, f"{TOO_LONG} {error}", code="context_length_exceeded")
        if isinstance(error, FieldError):
            return cls(400, str(error), error.field)
        if isinstance(error, TrtgenError):
            return cls(400 if isinstance(error, ValueError) else 500, str(error))
        log.error("A request failed.", exc_info=error)
        return cls(500, f"The server failed with {type(error).__name__}. Its log has the details.")

    def headers(self) -> dict[str, str]:
        return {"retry-after": str(limits.RETRY_AFTER_SECONDS)} if self.status == 429 else {}


def openai_error_body(error: ApiError) -> dict[str, Any]:
    usual_type = "server_error" if error.status >= 500 else "invalid_request_error"
    return {
        "error": {
            "message": str(error),
            "type": OPENAI_ERROR_TYPES.get(error.status, usual_type),
            "param": error.param,
            "code": error.code,
        }
    }


def check_model(name: str, *served_names: str) -> None:
    if name not in served_names:
        served = ", ".join(map(repr, served_names))
        message = f"There is no model {name!r:.80} here, only {served:.800}."
        raise ApiError(404, message, "model", "model_not_found")
