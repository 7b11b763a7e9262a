"""A worker process, which runs one job at a time."""

import faulthandler
import gc
import os
import sys
from contextlib import suppress
from importlib import import_module
from typing import Any, NamedTuple

from trtgen.errors import TrtgenError
from trtgen.inputs.processor import InputProcessor, ModelInfo
from trtgen.serve.errors import ApiError
from trtgen.serve.processes.channel import connect_to_front_end, send_to_front_end
from trtgen.serve.processes.jobs import Job

ONE_PIXEL = {"type": "image", "base64": "R0lGODlhAQABAIAAAP///wAAACwAAAAAAQABAAACAkQBADs="}


class Assignment(NamedTuple):
    """Each message to a worker but the first, which is a ModelInfo."""

    job: Job[Any]
    max_seconds: float


class Reply(NamedTuple):
    result: Any = None
    error: ApiError | None = None
    is_stuck: bool = False  # A thread still works on a failed job, so the worker must be replaced.


def main(*channel: str) -> None:
    sys.modules["torch"] = None  # type: ignore[assignment]  # transformers would import it.
    os.environ |= {"TRANSFORMERS_VERBOSITY": "error", "TOKENIZERS_PARALLELISM": "false"}
    parent = connect_to_front_end(*channel)
    model_info: ModelInfo = parent.messages.get().load()
    processor = InputProcessor(model_info, disposable=True)
    _warm_up(processor)
    send_to_front_end(parent, Reply())

    nowhere = os.open(os.devnull, os.O_WRONLY)
    while True:
        assignment: Assignment = parent.messages.get().load()
        # The front end kills a worker that is late. If the front end has died, this timer does it,
        # even if the job never releases the GIL.
        faulthandler.dump_traceback_later(assignment.max_seconds + 1, file=nowhere, exit=True)
        try:
            send_to_front_end(parent, Reply(assignment.job.run(processor)))
        except Exception as error:
            send_to_front_end(parent, Reply(None, ApiError.of(error), processor.grammars.stuck))
        faulthandler.cancel_dump_traceback_later()


def _warm_up(processor: InputProcessor) -> None:
    """Pay now for the first chat, image and grammar, which take seconds each."""
    with suppress(TrtgenError):
        processor.tokenizer.encode([{}])
    if processor.model.conventions.encoder:
        with suppress(TrtgenError):
            processor.tokenizer.encode([{"role": "user", "content": [ONE_PIXEL]}])
    with suppress(TrtgenError):
        processor.grammars.prepare()
    for api in "openai_api", "responses_api", "anthropic_api":
        import_module(f"trtgen.serve.{api}.request")
    gc.freeze()
