"""The flags that several commands share: the settings of a load, and the options of a request."""

import inspect
import json
import re
from collections.abc import Callable
from functools import wraps
from types import UnionType
from typing import Annotated, Any, Literal, NewType, Union, get_args, get_origin

from typer import Argument, Option

from trtgen.config import SETTINGS
from trtgen.errors import ArgumentError
from trtgen.sampling_params import OPTIONS

Model = Annotated[
    str, Argument(help="An engine folder, a checkpoint, a hub id, or your own .onnx or .engine.")
]
InputFormat = Literal["text", "json", "jsonl"]

# A command's parameter of one of these types stands for a group of flags. See `with_shared_flags`.
EngineSettings = NewType("EngineSettings", dict[str, Any])  # `build` and `verify` take these.
LoadSettings = NewType("LoadSettings", dict[str, Any])  # The commands that generate take these.
SamplingFlags = NewType("SamplingFlags", dict[str, Any])
ChatFlags = NewType("ChatFlags", dict[str, Any])

OTHER_OPTION_NAMES = {
    "max_new_tokens": ["-n", "--max-tokens"],
    "min_new_tokens": ["--min-tokens"],
}
ESCAPES = {r"\n": "\n", r"\r": "\r", r"\t": "\t", r"\\": "\\"}


def with_shared_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Replace each parameter that stands for a group with the flags of that group.

    The command then receives a dict for that parameter, with only the flags that the user set.
    """
    signature = inspect.signature(command)
    parameters = []
    groups = {}
    kinds = {}
    for parameter in signature.parameters.values():
        if parameter.annotation in GROUPS:
            groups[parameter.name] = GROUPS[parameter.annotation]
            kinds[parameter.name] = parameter.annotation
        else:
            parameters.append(parameter)
    for flags in groups.values():
        parameters += [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=flag)
            for name, flag in flags.items()
        ]

    @wraps(command)
    def run(**values: Any) -> None:
        for group, flags in groups.items():
            given = {name: values.pop(name) for name in flags}
            values[group] = {name: value for name, value in given.items() if value is not None}
        _settle_adapters({kind: values[name] for name, kind in kinds.items()})
        command(**values)

    run.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _settle_adapters(given: dict[object, dict[str, Any]]) -> None:
    """Parse each NAME=SOURCE. With only one adapter, a command that generates answers with it."""
    settings = given.get(LoadSettings, {})
    adapters: dict[str, str] = {}
    for text in settings.pop("adapters", ()):
        name, equals, source = text.partition("=")
        if not equals:
            raise ArgumentError(f"--adapter takes NAME=SOURCE, such as mine={text:.80}.")
        if name in adapters:
            raise ArgumentError(f"--adapter gives the name {name!r:.80} twice.")
        adapters[name] = source
    if adapters:
        settings["adapters"] = adapters
    if len(adapters) == 1 and SamplingFlags in given:
        given[SamplingFlags].setdefault("adapter", next(iter(adapters)))


def _dashed(name: str) -> str:
    return "--" + name.replace("_", "-")


def _setting_flag(name: str) -> Any:
    """Make the flag of a setting. Of a union of types, the command line takes the first."""
    setting = SETTINGS[name]
    kind = setting.type
    if get_origin(kind) in (Union, UnionType):
        kind = get_args(kind)[0]
    names = [name, setting.vllm_name] if setting.vllm_name else [name]
    if name == "adapters":
        spellings = ["--adapter", *map(_dashed, names[1:])]
        return Annotated[list[str], Option(*spellings, help=setting.help, metavar="NAME=SOURCE")]
    if kind is bool:
        spellings = [f"{_dashed(each)}/{_dashed('no_' + each)}" for each in names]
    else:
        spellings = [_dashed(each) for each in names]
    return Annotated[kind, Option(*spellings, help=setting.help)]


def _option_flag(name: str) -> Any:
    """Make the flag of a sampling option. One that takes several texts may be repeated."""
    option = OPTIONS[name]
    spellings = [_dashed(name), *OTHER_OPTION_NAMES.get(name, ())]
    if name == "adapter":  # --adapter is the flag that loads one.
        spellings = ["--use-adapter"]
    if option.type == tuple[str, ...]:
        text = rf"{option.help} \n is a line break. May be repeated."
        flag = Option(*spellings, help=text, callback=_unescape)
        return Annotated[list[str], flag]
    return Annotated[option.type, Option(*spellings, help=option.help)]


def _unescape(texts: list[str] | None) -> list[str] | None:
    """Undo the escapes in `ESCAPES`, each of which a shell passes on as two characters."""
    if not texts:
        return None
    return [re.sub(r"\\.", lambda match: ESCAPES.get(match[0], match[0]), text) for text in texts]


GROUPS: dict[object, dict[str, Any]] = {
    EngineSettings: {
        name: _setting_flag(name)
        for name, setting in SETTINGS.items()
        if not setting.generation_only
    },
    LoadSettings: {name: _setting_flag(name) for name in SETTINGS},
    SamplingFlags: {name: _option_flag(name) for name, option in OPTIONS.items() if option.flag},
    ChatFlags: {
        "reasoning_effort": Annotated[
            str, Option(help="none turns thinking off. Some templates know low, medium and high.")
        ],
        "chat_template_kwargs": Annotated[
            dict[str, Any],
            Option(help="The template's variables.", parser=json.loads, metavar="JSON"),
        ],
    },
}
