"""Writing to standard output."""

import sys
from collections.abc import Iterable

from trtgen.errors import TrtgenError
from trtgen.outputs import Chunk


def write_stdout(text: str) -> None:
    """Write the text and flush it, so that a reader sees it at once."""
    try:
        print(text, end="", flush=True)
    except BrokenPipeError:
        raise  # The reader has left, as `head` does, and typer exits without a message.
    except OSError as error:
        raise TrtgenError(f"Cannot write to standard output: {error}") from error


def print_stream(chunks: Iterable[Chunk]) -> str:
    """Print an answer as it arrives, and return its text. Reasoning goes to standard error."""
    texts = []
    in_reasoning = False
    for chunk in chunks:
        if chunk.reasoning or in_reasoning:
            in_reasoning = not (chunk.text or chunk.finish_reason)
            print(chunk.reasoning, end="" if in_reasoning else "\n\n", file=sys.stderr, flush=True)
        write_stdout(chunk.text)
        texts.append(chunk.text)
    write_stdout("\n")
    return "".join(texts)
