"""The work that the front end gives to worker processes."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol, TypeVar

from msgspec.json import encode

from trtgen.inputs.processor import Input, InputProcessor
from trtgen.outputs import ToolCall
from trtgen.serve import limits
from trtgen.serve.auth import Client
from trtgen.serve.errors import ApiError, check_model
from trtgen.serve.processes.pickled import out_of_band
from trtgen.serve.protocol.body import TokenizerBody
from trtgen.serve.protocol.prompt_tokens import EchoedPrompt
from trtgen.serve.protocol.request import GenerationBody, PreparedRequest
from trtgen.serve.responses_api.store import StoredItems
from trtgen.structured.limits import MAX_VALIDATION_SECONDS
from trtgen.structured.validation import AnswerSchemas, InvalidAnswer, validate_answer

T_co = TypeVar("T_co", covariant=True)

INVALID_ANSWER = "invalid_answer"  # This code tells a client that another sample may succeed.


class Job(Protocol[T_co]):
    """A job is pickled to a worker, which runs it and pickles its result back."""

    def num_bytes(self) -> int:
        """Return the size of the input, by which the job gets a worker for small or large ones."""

    def max_seconds(self) -> float: ...

    def limit_error(self, limit: str) -> ApiError:
        """Return the error for a job that exceeded a limit of time or memory, given in words."""

    def run(self, processor: InputProcessor) -> T_co: ...


class StoredIds(NamedTuple):
    """A body refers to these stored responses and items, which only the front end has."""

    ids: list[str]


@out_of_band
class PrepareJob(NamedTuple):
    """Parses and checks a body, renders its chat template, and tokenizes its prompts.

    For a body that needs only the tokenizer, the result is the whole response.
    """

    body_type: type[GenerationBody | TokenizerBody]
    body: bytes | bytearray
    model_name: str
    client: Client
    stored: Mapping[str, StoredItems] = {}  # This answers the StoredIds of a first attempt.

    def num_bytes(self) -> int:
        return len(self.body) + sum(items.num_bytes() for items in self.stored.values())

    def max_seconds(self) -> float:
        return limits.JOB_SECONDS + self.num_bytes() // limits.BYTES_PER_EXTRA_SECOND

    def limit_error(self, limit: str) -> ApiError:
        message = (
            f"Checking and tokenizing this request takes over {limit}. "
            "It is too large, or the model's chat template does not end on it."
        )
        return ApiError(400, message)

    def run(self, processor: InputProcessor) -> PreparedRequest | StoredIds | bytes:
        body = self.body_type.parse(self.body)
        if body.model is not None:
            check_model(body.model, self.model_name, *processor.model.adapters)
        if isinstance(body, TokenizerBody):
            return _encode_answer(body, processor, self._cache_salt(body))
        if self.stored:
            body.insert_stored({name: items.joined() for name, items in self.stored.items()})
        elif ids := body.stored_ids():
            return StoredIds(ids)
        return self._prepare(body, processor)

    def _cache_salt(self, body: GenerationBody | TokenizerBody) -> str:
        """Return the request's salt. A body that only counts tokens may lack these fields."""
        labels = getattr(body, "prompt_cache_key", None), getattr(body, "user", None)
        return self.client.cache_salt(getattr(body, "cache_salt", None), labels)

    def _prepare(self, body: GenerationBody, processor: InputProcessor) -> PreparedRequest:
        n = body.n or 1
        if len(body.prompts) * n > limits.MAX_CHOICES:
            raise ApiError(400, f"The prompts times n may be at most {limits.MAX_CHOICES}.", "n")
        streamed = bool(body.stream)
        options = body.options(processor.model.max_context)
        if body.model != self.model_name:
            options["adapter"] = body.model
        options["cache_salt"] = self._cache_salt(body)

        inputs: list[Input] = []
        echoed_prompts = []
        for prompt in body.prompts:
            inputs += processor.process(
                {"prompt": prompt}, options, streamed, self.client.queue_key
            )
            if body.echoes_prompts:
                tokens = inputs[-1].prompt
                echoed_prompts.append(EchoedPrompt.of(prompt, tokens, processor.tokenizer))
        _check_size(inputs)
        return PreparedRequest(inputs, n, streamed, echoed_prompts, body.response_settings())


class ValidateJob(NamedTuple):
    """Checks a finished answer against its schemas, whose keywords masks cannot all enforce."""

    schemas: AnswerSchemas
    text: str
    tool_calls: list[ToolCall]

    def num_bytes(self) -> int:
        return len(self.text) + sum(len(call.arguments) for call in self.tool_calls)

    def max_seconds(self) -> float:
        return MAX_VALIDATION_SECONDS

    def limit_error(self, limit: str) -> ApiError:
        message = f"Validating the answer takes over {limit}. Make its schema simpler."
        return ApiError(400, message, code=INVALID_ANSWER)

    def run(self, processor: InputProcessor) -> None:
        try:
            validate_answer(self.schemas, self.text, self.tool_calls)
        except InvalidAnswer as error:
            raise ApiError(400, str(error), code=INVALID_ANSWER) from None


def _encode_answer(body: TokenizerBody, processor: InputProcessor, cache_salt: str) -> bytes:
    response = encode(body.answer(processor, cache_salt))
    limit = limits.MAX_TOKENIZER_RESPONSE_BYTES
    if len(response) > limit:
        raise ApiError(400, f"The response would be over {limit} bytes. Send less at once.")
    return response


def _check_size(inputs: list[Input]) -> None:
    num_tokens = sum(len(each.prompt) for each in inputs)
    if num_tokens > limits.MAX_PROMPT_TOKENS:
        message = f"The prompts' tokens times n may be at most {limits.MAX_PROMPT_TOKENS}."
        raise ApiError(400, message, "n")
    if sum(each.request.num_pixel_bytes for each in inputs) > limits.MAX_PIXEL_BYTES:
        limit = limits.MAX_PIXEL_BYTES >> 20
        message = f"The resized images times n may take at most {limit} MiB. Send fewer at once."
        raise ApiError(400, message, "messages")
    num_best = inputs[0].params.prompt_logprobs
    if num_best is not None and num_tokens * (1 + num_best) > limits.MAX_PROMPT_LOGPROBS:
        message = (
            f"echo and prompt_logprobs give at most {limits.MAX_PROMPT_LOGPROBS} "
            "log-probabilities. Send fewer prompts at once."
        )
        raise ApiError(400, message, "prompt")
