"""Errors as OpenAI's API gives them."""

import re
from typing import Any, Self

from pydantic import ValidationError
from starlette.responses import JSONResponse

from trtgen.errors import PromptTooLong, TrtgenError
from trtgen.reporting import log

KINDS = {401: "authentication_error", 429: "rate_limit_error"}
# LiteLLM and LangChain know this error by its words.
TOO_LONG = "The prompt is too long: it is longer than the model's context length."

# For pydantic's kinds of error: what a value must be, and what else can be wrong with it.
TYPES = {
    "string_type": "a string",
    "bool_type": "true or false",
    **dict.fromkeys(("int_type", "int_parsing", "int_parsing_size"), "a whole number"),
    **dict.fromkeys(("float_type", "finite_number"), "a number"),
    **dict.fromkeys(("list_type", "sequence_str"), "a list"),
    **dict.fromkeys(("dict_type", "model_type"), "an object"),
}
PROBLEMS = {
    "missing": "is required",
    "none_required": "is not supported",
    "literal_error": "is not supported with {value}. It must be {expected}",
    "json_invalid": "is not JSON: {error}",
    "greater_than_equal": "must be at least {ge}",
    "less_than_equal": "must be at most {le}",
    "less_than": "must be below {lt}",
    "too_long": "may have at most {max_length} items",
    "string_too_long": "may have at most {max_length} characters",
    **dict.fromkeys(("too_short", "string_too_short"), "must not be empty"),
}
CODES = {"none_required": "unsupported_parameter", "literal_error": "unsupported_value"}
STEP = re.compile(r"(?!(str|int)$)\w+")  # of an error's path, which also names the types tried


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
            return cls(400, f"{TOO_LONG} {error}", code="context_length_exceeded")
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
    errors = [
        (".".join(filter(STEP.fullmatch, map(str, error["loc"]))), error)
        for error in invalid.errors(include_url=False)
    ]
    path, error = max(errors, key=lambda e: (e[0].count("."), e[1]["type"] not in TYPES))
    kind, param = error["type"], path[:80] or None
    if kind in TYPES:
        types = (TYPES[e["type"]] for at, e in errors if at == path and e["type"] in TYPES)
        problem = "must be " + " or ".join(dict.fromkeys(types))
    else:
        given = error["input"]
        value = f"the value {given[:80]!r}" if isinstance(given, str) else "this value"
        problem = PROBLEMS.get(kind, "cannot have this value")
        problem = problem.format_map({**error.get("ctx", {}), "value": value})
    return ApiError(400, f"{param or 'The body'} {problem}.", param, CODES.get(kind))
