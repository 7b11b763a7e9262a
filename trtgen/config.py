"""Every setting of a load, declared once.

`Generator`, the commands' flags and the server all take their settings from `LoadConfig`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from numbers import Real
from os import PathLike
from typing import Annotated, Any, Literal, NamedTuple, TypedDict, get_args

from trtgen.errors import ArgumentError, whole_number

MAX_DRAFT_TOKENS = 15
MAX_ADAPTERS = 256
MAX_ADAPTER_RANK = 256

Wait = Literal["spin", "sleep"]
KVCacheDType = Literal["auto", "int8", "fp8"]


class Setting(NamedTuple):
    """What the commands need to know to make a flag of a setting."""

    help: str
    vllm_name: str | None = None  # The commands accept it as a second name of the flag.
    generation_only: bool = False  # `trtgen build` and `trtgen verify` have no use for it.
    type: Any = None  # `SETTINGS` fills this in from the annotation.


@dataclass(frozen=True, kw_only=True)
class LoadConfig:
    """The settings of a load. To add one, declare it here and name it in `LoadSettings`.

    None leaves the choice to trtgen. The settings that depend on the model (`dtype`, `quantize`,
    `max_context` and `max_batch`) are checked as it loads.
    """

    device: Annotated[str, Setting("auto (the default), cpu, cuda or cuda:N.")] = "auto"
    max_context: Annotated[
        int | None,
        Setting(
            "The most tokens of a prompt and its answer. Default: the engine's, or the model's.",
            vllm_name="max_model_len",
        ),
    ] = None
    max_batch: Annotated[
        int | None,
        Setting(
            "The most requests that run at once. Default: the engine's, or up to 256.",
            vllm_name="max_num_seqs",
        ),
    ] = None
    kv_cache_memory: Annotated[
        float | None,
        Setting(
            "The size of the KV cache: bytes such as 8e9, or a share of the free memory.",
            vllm_name="kv_cache_memory_bytes",
        ),
    ] = None
    kv_cache_dtype: Annotated[
        KVCacheDType,
        Setting(
            "int8 or fp8 fit nearly twice the tokens. Default: auto, the engine's dtype.",
            generation_only=True,
        ),
    ] = "auto"
    dtype: Annotated[
        str | None,
        Setting("For a checkpoint: float16, bfloat16 or float32. Default: one that is safe."),
    ] = None
    quantize: Annotated[
        str | None,
        Setting(
            "For a checkpoint: int4, int8 or fp8, for smaller and faster weights, "
            "or fp8-dynamic, for FP8 activations too.",
            vllm_name="quantization",
        ),
    ] = None
    wait: Annotated[
        Wait, Setting("How the host waits for the GPU. Default: spin.", generation_only=True)
    ] = "spin"
    gap_budget: Annotated[
        float | None,
        Setting(
            "The most seconds that new prompts add to the gap between tokens. Default: one step.",
            generation_only=True,
        ),
    ] = None
    reuse_cache: Annotated[
        bool,
        Setting(
            "Prefix caching: skip what a prompt shares with earlier ones. Default: on.",
            vllm_name="enable_prefix_caching",
            generation_only=True,
        ),
    ] = True
    speculate: Annotated[
        str | PathLike[str] | None,
        Setting(
            "Speculative decoding with: ngram, mtp, a draft head, or a smaller draft model.",
            generation_only=True,
        ),
    ] = None
    num_draft_tokens: Annotated[
        int | None,
        Setting(
            f"With --speculate, a fixed number of draft tokens, from 1 to {MAX_DRAFT_TOKENS}.",
            vllm_name="num_speculative_tokens",
            generation_only=True,
        ),
    ] = None
    images: Annotated[
        bool | None,
        Setting("Load the model's vision encoder, so that chats may have images."),
    ] = None
    adapters: Annotated[
        Mapping[str, str | PathLike[str]] | None,
        Setting(
            "A LoRA adapter to serve, from a folder or a hub id. May be repeated.",
            vllm_name="lora_modules",
            generation_only=True,
        ),
    ] = None
    max_adapters: Annotated[
        int | None,
        Setting(
            "The most adapters on the device at once. Default: all, but from 4 to 16.",
            vllm_name="max_loras",
            generation_only=True,
        ),
    ] = None
    max_adapter_rank: Annotated[
        int | None,
        Setting(
            "The largest rank of an adapter. Default: that of the given ones, and at least 16.",
            vllm_name="max_lora_rank",
            generation_only=True,
        ),
    ] = None
    tokenizer: Annotated[
        str | Any | None,  # In Python it may be a path, or a tokenizer of transformers.
        Setting("For your own export: a hub id or a folder.", generation_only=True),
    ] = None
    chat_template: Annotated[
        str | PathLike[str] | None,
        Setting("A Jinja file, in place of the model's template.", generation_only=True),
    ] = None

    def __post_init__(self) -> None:
        if self.wait not in get_args(Wait):
            raise ArgumentError(f'wait must be "spin" or "sleep", not {self.wait!r:.80}.')
        if not isinstance(self.images, bool | None):
            raise ArgumentError(f"images must be True or False, not {self.images!r:.80}.")
        if self.kv_cache_dtype not in get_args(KVCacheDType):
            raise ArgumentError(
                f'kv_cache_dtype must be "auto", "int8" or "fp8", not {self.kv_cache_dtype!r:.80}.'
            )
        if self.gap_budget is not None:
            _check_gap_budget(self.gap_budget)
        if self.kv_cache_memory is not None:
            _check_kv_cache_memory(self.kv_cache_memory)
        if self.num_draft_tokens is not None:
            whole_number("num_draft_tokens", self.num_draft_tokens, 1, MAX_DRAFT_TOKENS)
            if self.speculate is None:
                raise ArgumentError("num_draft_tokens needs speculate, which proposes the tokens.")
        self._check_adapters()

    @property
    def serves_adapters(self) -> bool:
        return (self.adapters, self.max_adapters, self.max_adapter_rank) != (None, None, None)

    def _check_adapters(self) -> None:
        if not isinstance(self.adapters, Mapping | None):
            raise ArgumentError(
                f"adapters must map names to folders or hub ids, not be {self.adapters!r:.80}."
            )
        for name, source in (self.adapters or {}).items():
            check_adapter(name, source)
        if self.max_adapters is not None:
            whole_number("max_adapters", self.max_adapters, 1, MAX_ADAPTERS)
        if self.max_adapter_rank is not None:
            whole_number("max_adapter_rank", self.max_adapter_rank, 1, MAX_ADAPTER_RANK)


class LoadSettings(TypedDict, total=False):
    """`Generator`'s keyword arguments for type checkers. A test compares them with `LoadConfig`."""

    max_context: int | None
    max_batch: int | None
    kv_cache_memory: float | None
    kv_cache_dtype: KVCacheDType
    dtype: str | None
    quantize: str | None
    wait: Wait
    gap_budget: float | None
    reuse_cache: bool
    speculate: str | PathLike[str] | None
    num_draft_tokens: int | None
    images: bool | None
    adapters: Mapping[str, str | PathLike[str]] | None
    max_adapters: int | None
    max_adapter_rank: int | None
    tokenizer: str | Any | None
    chat_template: str | PathLike[str] | None


def _declared_settings() -> dict[str, Setting]:
    settings = {}
    for field in fields(LoadConfig):
        annotation, setting = get_args(field.type)
        settings[field.name] = setting._replace(type=annotation)
    return settings


SETTINGS = _declared_settings()


def check_adapter(name: object, source: object) -> None:
    if not (isinstance(name, str) and name and name.isprintable()):
        raise ArgumentError(f"An adapter's name must be a line of text, not {name!r:.80}.")
    if not (isinstance(source, str | PathLike) and source):
        raise ArgumentError(
            f"The adapter {name!r:.80} needs a folder or a hub id, not {source!r:.80}."
        )


def _check_gap_budget(seconds: object) -> None:
    if not (isinstance(seconds, Real) and float(seconds) >= 0):
        raise ArgumentError(f"gap_budget must be 0 or more seconds, not {seconds!r:.80}.")


def _check_kv_cache_memory(memory: Any) -> None:
    """Refuse a bad `kv_cache_memory`. That includes 1, which could mean a byte or all memory."""
    if isinstance(memory, Real):
        is_share = 0 < memory < 1  # type: ignore[operator]
        is_bytes = 1 < memory < 2**63 and float(memory).is_integer()  # type: ignore[operator]
        if is_share or is_bytes:
            return
    raise ArgumentError(
        "kv_cache_memory must be a whole number of bytes, or a share of the free memory "
        f"between 0 and 1, not {memory!r:.80}."
    )
