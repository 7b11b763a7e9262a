"""Errors in the form of Anthropic's API."""

from trtgen.serve.errors import ApiError
from trtgen.serve.protocol.body import Json

ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


def anthropic_error_body(error: ApiError) -> Json:
    usual_type = "api_error" if error.status >= 500 else "invalid_request_error"
    error_type = ERROR_TYPES.get(error.status, usual_type)
    return {"type": "error", "error": {"type": error_type, "message": str(error)}}
