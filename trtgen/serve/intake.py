"""A worker process. It parses and checks a body, renders its template, and tokenizes it."""

import faulthandler
import gc
import os
import pickle
import sys
from contextlib import suppress
from typing import NamedTuple

from trtgen.core.inputs import Input, InputProcessor
from trtgen.errors import TrtgenError
from trtgen.serve.channel import Parent
from trtgen.serve.errors import ApiError, check_model
from trtgen.serve.requests import MAX_PROMPT_TOKENS, RequestBody
from trtgen.serve.sharing import cache_salt


class Job(NamedTuple):
    kind: type[RequestBody]
    body: bytes
    client: list[str]


class Accepted(NamedTuple):
    """A request that is ready to run."""

    inputs: list[Input]  # one for each choice
    n: int
    streamed: bool
    with_usage: bool


def main(*channel: str) -> None:
    sys.modules["torch"] = None  # type: ignore[assignment]  # transformers would import it
    os.environ |= {"TRANSFORMERS_VERBOSITY": "error", "TOKENIZERS_PARALLELISM": "false"}
    parent = Parent(*channel)
    model, name, seconds = pickle.loads(parent.messages.get())
    processor = InputProcessor(model)
    with suppress(TrtgenError):  # the first use takes seconds, and no client should wait for that
        processor.tokenizer.encode([{}])
    gc.freeze()
    parent.send(pickle.dumps(None))

    nowhere = os.open(os.devnull, os.O_WRONLY)
    while job := pickle.loads(parent.messages.get()):
        # This ends even work that never lets go of the GIL, after the front end has died.
        faulthandler.dump_traceback_later(seconds + 1, file=nowhere, exit=True)
        try:
            parent.send(pickle.dumps(_accept(job, processor, name)))
        except Exception as error:
            parent.send(pickle.dumps(ApiError.of(error)))
        faulthandler.cancel_dump_traceback_later()


def _accept(job: Job, processor: InputProcessor, name: str) -> Accepted:
    request = job.kind.parse(job.body)
    check_model(request.model, name)
    options, n, streamed = (
        request.options(processor.model.max_context),
        request.n or 1,
        request.stream,
    )
    labels = request.prompt_cache_key, request.user
    options["cache_salt"] = cache_salt(job.client, request.cache_salt, *labels)
    inputs = []
    for prompt in request.prompts:
        inputs += processor.process({"prompt": prompt}, {**options, "n": n}, bool(streamed))
    if sum(len(each.prompt) for each in inputs) > MAX_PROMPT_TOKENS:
        raise ApiError(400, f"The prompts' tokens times n may be at most {MAX_PROMPT_TOKENS}.", "n")
    with_usage = request.stream_options and request.stream_options.include_usage
    return Accepted(inputs, n, bool(streamed), bool(with_usage))
