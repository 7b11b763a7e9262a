"""A worker process. It parses and checks a body, renders its template, and tokenizes it."""

import faulthandler
import gc
import os
import pickle
import sys
from contextlib import suppress
from typing import NamedTuple

from msgspec import Raw

from trtgen.errors import TrtgenError
from trtgen.inputs.processor import Input, InputProcessor
from trtgen.serve.channel import connect_to_front_end
from trtgen.serve.echo import EchoedPrompt
from trtgen.serve.errors import ApiError, check_model
from trtgen.serve.requests import MAX_PROMPT_TOKENS, MAX_SCORES, RequestBody
from trtgen.serve.sharing import cache_salt
from trtgen.serve.tokens import TokenRequest


class Job(NamedTuple):
    kind: type[RequestBody | TokenRequest]
    body: bytes
    client: list[str]


class Accepted(NamedTuple):
    """A request that is ready to run."""

    inputs: list[Input]  # one for each choice
    n: int
    streamed: bool
    with_usage: bool
    echoes: list[EchoedPrompt]  # one for each prompt, or none
    repeated: dict[str, Raw]


Outcome = Accepted | bytes | ApiError


class Reply(NamedTuple):
    outcome: Outcome
    stuck: bool = False  # the worker must be replaced


def main(*channel: str) -> None:
    sys.modules["torch"] = None  # type: ignore[assignment]  # transformers would import it
    os.environ |= {"TRANSFORMERS_VERBOSITY": "error", "TOKENIZERS_PARALLELISM": "false"}
    parent = connect_to_front_end(*channel)
    model, name, seconds = pickle.loads(parent.messages.get())
    processor = InputProcessor(model, disposable=True)
    with suppress(TrtgenError):  # the first use takes seconds, and no client should wait for that
        processor.tokenizer.encode([{}])
    with suppress(TrtgenError):
        processor.grammars.prepare()
    gc.freeze()
    parent.send(pickle.dumps(None))

    nowhere = os.open(os.devnull, os.O_WRONLY)
    while job := pickle.loads(parent.messages.get()):
        # This ends even work that never lets go of the GIL, after the front end has died.
        faulthandler.dump_traceback_later(seconds + 1, file=nowhere, exit=True)
        try:
            parent.send(pickle.dumps(Reply(_accept(job, processor, name))))
        except Exception as error:
            parent.send(pickle.dumps(Reply(ApiError.of(error), processor.grammars.stuck)))
        faulthandler.cancel_dump_traceback_later()


def _accept(job: Job, processor: InputProcessor, name: str) -> Accepted | bytes:
    """A request that needs no model gets its whole response here."""
    request = job.kind.parse(job.body)
    if request.model is not None:
        check_model(request.model, name)
    if isinstance(request, TokenRequest):
        return request.respond(processor)

    options, n = request.options(processor.model.max_context), request.n or 1
    labels, streamed = (request.prompt_cache_key, request.user), bool(request.stream)
    options["cache_salt"] = cache_salt(job.client, request.cache_salt, *labels)
    inputs = []
    for prompt in request.prompts:
        inputs += processor.process({"prompt": prompt}, options, streamed)
    _check_size(sum(len(each.prompt) for each in inputs), options.get("prompt_logprobs"))
    pairs = zip(request.prompts, inputs[::n], strict=True) if request.echoes else ()
    echoes = [EchoedPrompt.of(given, each.prompt, processor.tokenizer) for given, each in pairs]
    with_usage = bool(request.stream_options and request.stream_options.include_usage)
    return Accepted(inputs, n, streamed, with_usage, echoes, request.repeated())


def _check_size(tokens: int, best: int | None) -> None:
    if tokens > MAX_PROMPT_TOKENS:
        raise ApiError(400, f"The prompts' tokens times n may be at most {MAX_PROMPT_TOKENS}.", "n")
    if best is not None and tokens * (1 + best) > MAX_SCORES:
        message = f"echo gives at most {MAX_SCORES} log-probabilities. Send fewer prompts at once."
        raise ApiError(400, message, "echo")
