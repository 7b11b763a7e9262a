"""The `trtgen` command. Results go to standard output, and all else to standard error."""

import json
import logging
import os
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal

import rich
import typer
from rich.markup import escape
from rich.table import Table
from typer import Argument, Option

import trtgen
from trtgen import Chunk, Generator, TrtgenError
from trtgen.cli.prompt_file import complete, read_lines, to_json
from trtgen.diagnostics.doctor import examine
from trtgen.diagnostics.profile import profile as record
from trtgen.diagnostics.verify import verify as compare
from trtgen.engine.build import open_engine
from trtgen.reporting import log
from trtgen.runtime.devices import choose_gpu
from trtgen.runtime.executor import Wait
from trtgen.sampling_params import GivenParams
from trtgen.serve import settings

app = typer.Typer(
    help=trtgen.__doc__, add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False
)

EngineName = Annotated[str, Argument(help="An engine folder, a checkpoint folder or a hub id.")]
Model = Annotated[
    str, Argument(help="An engine folder, a checkpoint, a hub id, or your own .onnx or .engine.")
]
Tokenizer = Annotated[str | None, Option(help="For your own export: a hub id or a folder.")]
Limit = Annotated[int | None, Option(help="For your own export, as in `build`.")]
Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")]
Waiting = Annotated[Wait, Option(help="How the host waits for the GPU.")]
Speculate = Annotated[
    str | None, Option(help="Propose tokens with: ngram, or a smaller model of the same tokenizer.")
]
MaxNewTokens = Annotated[int | None, Option("--max-new-tokens", "-n", help="The most to generate.")]
Temperature = Annotated[float | None, Option(help="0 is greedy, and above 0 samples.")]
TopK = Annotated[int | None, Option(help="Sample from this many of the best tokens.")]
TopP = Annotated[float | None, Option(help="Sample from the best tokens that hold this much mass.")]
MinP = Annotated[float | None, Option(help="Drop tokens below this share of the best one.")]
Penalty = Annotated[float | None, Option(help="Discourage repeated tokens.")]
Seed = Annotated[int | None, Option(help="Makes sampling repeatable.")]
Stop = Annotated[list[str] | None, Option(help="End before this text. May be repeated.")]


@app.command()
def generate(
    context: typer.Context,
    engine: Model,
    prompt: Annotated[
        str | None, Argument(help="The text to continue. Without it, each line of the input.")
    ] = None,
    file: Annotated[Path | None, Option(help="The input. Default: standard input.")] = None,
    input_format: Annotated[
        Literal["text", "jsonl"] | None, Option(help="Default: jsonl for a .jsonl file, else text.")
    ] = None,
    jsonl: Annotated[bool, Option("--jsonl", help="Write JSON Lines.")] = False,
    tokenizer: Tokenizer = None,
    max_context: Limit = None,
    max_batch: Limit = None,
    device: Device = "auto",
    wait: Waiting = "spin",
    speculate: Speculate = None,
    max_new_tokens: MaxNewTokens = None,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    min_p: MinP = None,
    repetition_penalty: Penalty = None,
    presence_penalty: Penalty = None,
    frequency_penalty: Penalty = None,
    seed: Seed = None,
    stop: Stop = None,
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Go on past end tokens.")] = False,
) -> None:
    """Continue a prompt. Options default to the checkpoint's generation config."""
    if prompt is not None and (file or input_format):
        raise TrtgenError("Give either a prompt, or a file or standard input to read prompts from.")
    if prompt is None and file is None and (not sys.stdin or sys.stdin.isatty()):
        raise TrtgenError("Give a prompt, name a file with --file, or pipe prompts in.")
    input_format = input_format or ("jsonl" if file and file.suffix.lower() == ".jsonl" else "text")
    lines = read_lines(file, input_format == "jsonl") if prompt is None else []
    with _open(context) as generator:
        if lines:
            for line, result in complete(generator, lines, _options(context)):
                print(to_json(line.given, result) if jsonl else result.text, flush=True)
        elif jsonl:
            print(to_json(prompt, generator.generate(prompt, **_options(context))))
        else:
            _print(generator.stream(prompt, **_options(context)))


@app.command()
def chat(
    context: typer.Context,
    engine: Model,
    system: Annotated[str | None, Option(help="A system message.")] = None,
    tokenizer: Tokenizer = None,
    max_context: Limit = None,
    device: Device = "auto",
    wait: Waiting = "spin",
    speculate: Speculate = None,
    max_new_tokens: MaxNewTokens = None,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    min_p: MinP = None,
    repetition_penalty: Penalty = None,
    seed: Seed = None,
) -> None:
    """Chat with a model. /clear forgets the conversation, Ctrl-C drops an answer, Ctrl-D leaves."""
    opening = [] if system is None else [{"role": "system", "content": system}]
    messages, options = opening, _options(context)
    with _open(context) as generator:
        generator.stream([*opening, {"role": "user", "content": ""}], **options)  # only checks them
        while True:
            typer.echo("> ", nl=False, err=True)
            if not (line := sys.stdin.readline()):
                return
            if line.strip() == "/clear":
                messages = opening
            elif line.strip():
                asked = [*messages, {"role": "user", "content": line.strip()}]
                try:
                    answer = _print(generator.stream(asked, **options))
                    messages = [*asked, {"role": "assistant", "content": answer}]
                except KeyboardInterrupt:
                    print()
                except ValueError as error:
                    log.error(f"{error} /clear starts a new conversation.")


@app.command()
def serve(
    context: typer.Context,
    engine: Model,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any that is free.")] = 8000,
    api_key: Annotated[
        str | None, Option(help=f"Clients must send it. Default: ${settings.KEY_VARIABLE}.")
    ] = None,
    name: Annotated[
        str | None, Option(help="What clients call the model. Default: ENGINE.")
    ] = None,
    max_queue: Annotated[
        int, Option(min=0, help="How many choices may wait for a place in the batch.")
    ] = settings.MAX_QUEUE,
    gap_budget: Annotated[
        float | None, Option(help="Seconds that new prompts may add to a gap. Default: one step.")
    ] = None,
    reuse_cache: Annotated[bool, Option(help="Skip what earlier prompts share.")] = True,
    tokenizer: Tokenizer = None,
    max_context: Limit = None,
    max_batch: Limit = None,
    device: Device = "auto",
    wait: Waiting = "spin",
    speculate: Speculate = None,
) -> None:
    """Serve OpenAI's API for completions and chat."""
    try:
        from trtgen.serve import server
    except ImportError as error:
        raise TrtgenError(f"{error}. Run: pip install 'trtgen[serve]'") from error
    key = settings.api_key(api_key)
    with server.reserve(host, port) as listener, _open(context) as generator:
        server.run(generator, name or engine, max_queue, listener, key)


@app.command()
def build(
    model: Annotated[str, Argument(help="A checkpoint folder or a hub id.")],
    folder: Annotated[
        Path | None, Argument(help="Without it, the place where the other commands look for MODEL.")
    ] = None,
    dtype: Annotated[
        str | None, Option(help="float16, bfloat16 or float32. Default: one that is safe.")
    ] = None,
    quantize: Annotated[
        str | None, Option(help="int8 halves the weights. It is slower in batches.")
    ] = None,
    max_context: Annotated[
        int | None, Option(help="Prompt plus new tokens. Default: the model's limit, up to 4096.")
    ] = None,
    max_batch: Annotated[int, Option(help="Requests that run at once.")] = 8,
    device: Annotated[str, Option(help="Also build the plans for this device.")] = "auto",
    speculate: Annotated[str | None, Option(help="Also build the plans for this option.")] = None,
) -> None:
    """Write an engine folder."""
    gpu = choose_gpu(device)
    folder = trtgen.build(
        model, folder, dtype=dtype, quantize=quantize, max_context=max_context, max_batch=max_batch
    )
    log.info(f"The engine is in {folder}")
    if gpu is not None:
        Generator(folder, device, speculate=speculate).close()


@app.command()
def verify(
    engine: EngineName,
    device: Device = "auto",
    tokens: Annotated[int, Option(help="The length of the text, up to max_context.")] = 1024,
    checkpoint: Annotated[str | None, Option(help="The checkpoint, if it has moved.")] = None,
) -> None:
    """Compare an engine's logits with those of transformers in FP32."""
    gpu = choose_gpu(device)
    report = compare(open_engine(engine), gpu, tokens, checkpoint)
    rich.print(report)
    raise typer.Exit(0 if report.passed else 1)


@app.command()
def doctor(as_json: Annotated[bool, Option("--json", help="Print a JSON list.")] = False) -> None:
    """Check that the install works."""
    findings = list(examine())
    if as_json:
        print(json.dumps([finding._asdict() for finding in findings], indent=2))
    else:
        table = Table(box=None, show_header=False)
        for check, status, detail, cure in findings:
            table.add_row(status, check, escape(f"{detail}\nCure: {cure}" if cure else detail))
        rich.print(table)
    raise typer.Exit(1 if any(finding.status == "error" for finding in findings) else 0)


@app.command()
def profile(
    engine: Model,
    device: Device = "auto",
    output: Annotated[
        Path | None, Option(help="The report. Default: trtgen-TIME.nsys-rep.")
    ] = None,
    prompt_tokens: Annotated[int, Option(help="The length of each prompt.")] = 128,
    max_new_tokens: Annotated[
        int, Option("--max-new-tokens", "-n", help="Tokens to record.")
    ] = 128,
    batch: Annotated[int, Option(help="The number of prompts.")] = 1,
) -> None:
    """Record a warm generation with nsys, and show where a token's time goes."""
    report = output or Path(time.strftime("trtgen-%Y%m%d-%H%M%S.nsys-rep"))
    rich.print(record(engine, device, report, prompt_tokens, max_new_tokens, batch))
    log.info(f"The report is {report}. Open it with nsys-ui.")


def _open(context: typer.Context) -> Generator:
    names: tuple[str, ...] = "engine", "device", "wait", "tokenizer", "max_context", "max_batch"
    names += "gap_budget", "reuse_cache", "speculate"
    return Generator(**{name: value for name, value in context.params.items() if name in names})


def _options(context: typer.Context) -> GivenParams:
    """The generation options that were given on the command line."""
    names = GivenParams.__annotations__
    given = {name: value for name, value in context.params.items() if name in names and value != ()}
    return GivenParams(**given)  # type: ignore[typeddict-item, no-any-return]


def _print(chunks: Iterable[Chunk]) -> str:
    texts = []
    for chunk in chunks:
        print(chunk.text, end="", flush=True)
        texts.append(chunk.text)
    print()
    return "".join(texts)


def main() -> None:
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # it would ask for torch
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    try:
        app(prog_name="trtgen")
    except TrtgenError as error:
        sys.exit(f"Error: {error}")
