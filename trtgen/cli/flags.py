"""The flags that several commands share: the settings of a load, and the options of a request."""

import inspect
import json
import re
from collections.abc import Callable
from dataclasses import fields
from functools import wraps
from typing import Annotated, Any, TypedDict

from typer import Argument, Option

from trtgen.engine.manifest import Settings
from trtgen.executor.protocol import Wait
from trtgen.sampling_params import OPTIONS, GivenParams

Model = Annotated[
    str, Argument(help="An engine folder, a checkpoint, a hub id, or your own .onnx or .engine.")
]
Device = Annotated[str, Option(help="auto (the default), cpu, cuda or cuda:N.", show_default=False)]

SHORT_NAMES = {"max_new_tokens": ["-n"]}
ESCAPES = {r"\n": "\n", r"\r": "\r", r"\t": "\t", r"\\": "\\"}


class EngineSettings(TypedDict, total=False):
    """Arguments of `Generator`. Each is a flag of every command that loads a model."""

    device: Device
    max_context: Annotated[
        int, Option(help="A prompt and its answer. Default: the engine's, or the model's own.")
    ]
    max_batch: Annotated[
        int, Option(help="Requests that run at once. Default: the engine's, or 256.")
    ]
    kv_cache_memory: Annotated[
        float, Option(help="For the KV cache: bytes such as 8e9, or a share of the free memory.")
    ]
    dtype: Annotated[
        str,
        Option(help="For a checkpoint: float16, bfloat16 or float32. Default: one that is safe."),
    ]
    quantize: Annotated[
        str, Option(help="For a checkpoint: int4, int8 or fp8, for smaller and faster weights.")
    ]


class LoadSettings(EngineSettings, total=False):
    """Those of the commands that generate."""

    wait: Annotated[Wait, Option(help="How the host waits for the GPU. Default: spin.")]
    speculate: Annotated[
        str, Option(help="Propose tokens with: ngram, or a smaller model of the same tokenizer.")
    ]
    tokenizer: Annotated[str, Option(help="For your own export: a hub id or a folder.")]
    chat_template: Annotated[str, Option(help="A Jinja file, in place of the model's template.")]


class ChatFlags(TypedDict, total=False):
    """The options for chat templates."""

    reasoning_effort: Annotated[
        str, Option(help="none turns thinking off. Some templates know low, medium and high.")
    ]
    chat_template_kwargs: Annotated[
        dict[str, Any], Option(help="The template's variables.", parser=json.loads, metavar="JSON")
    ]


def build_settings(given: EngineSettings) -> Settings:
    names = {field.name for field in fields(Settings)}
    values: dict[str, Any] = {name: value for name, value in given.items() if name in names}
    return Settings(**values)


def _option_flag(name: str) -> Any:
    option, names = OPTIONS[name], [f"--{name.replace('_', '-')}", *SHORT_NAMES.get(name, ())]
    if option.type == tuple[str, ...]:
        text = rf"{option.help} \n is a line break. May be repeated."
        return Annotated[list[str], Option(*names, help=text, callback=_unescaped)]
    return Annotated[option.type, Option(*names, help=option.help)]


def _unescaped(texts: list[str] | None) -> list[str] | None:
    """A shell passes '\\n' on as two characters."""
    return [re.sub(r"\\.", lambda m: ESCAPES.get(m[0], m[0]), t) for t in texts] if texts else None


GROUPS = {
    EngineSettings: EngineSettings.__annotations__,
    LoadSettings: LoadSettings.__annotations__,
    ChatFlags: ChatFlags.__annotations__,
    GivenParams: {name: _option_flag(name) for name, option in OPTIONS.items() if option.flag},
}


def with_shared_flags(command: Callable[..., None]) -> Callable[..., None]:
    """A parameter of a type in `GROUPS` becomes that group's flags, and gets those that are set."""
    signature = inspect.signature(command)
    own = signature.parameters.values()
    groups = {p.name: GROUPS[p.annotation] for p in own if p.annotation in GROUPS}
    parameters = [p for p in own if p.name not in groups] + [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=flag)
        for flags in groups.values()
        for name, flag in flags.items()
    ]

    @wraps(command)
    def run(**values: Any) -> None:
        for group, flags in groups.items():
            given = {name: values.pop(name) for name in flags}
            values[group] = {name: value for name, value in given.items() if value is not None}
        command(**values)

    run.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {p.name: p.annotation for p in parameters}
    return run
