"""The LoRA adapters that a generator serves, by name. All of them are kept in host memory."""

from collections.abc import Iterator
from os import PathLike, fspath

from trtgen.config import MAX_ADAPTER_RANK, LoadConfig, check_adapter
from trtgen.engine.adapter import LoraAdapter, read_adapter
from trtgen.engine.family import family_of
from trtgen.engine.folder import Engine
from trtgen.errors import ArgumentError
from trtgen.graph.adapter_pool import PAGE_RANK, PageLayout, pages_for

# By default there is a slot for each adapter of the load, but within these bounds.
MIN_DEFAULT_SLOTS = 4
MAX_DEFAULT_SLOTS = 16


class Adapters:
    """The loaded adapters, by name.

    Any thread may call any method. A request keeps the adapter that it got from `find`.
    """

    def __init__(self, engine: Engine, config: LoadConfig, has_encoder: bool = False) -> None:
        """Read the adapters of the setting `adapters`, and choose the limits that were not set."""
        self._family = family_of(engine.manifest)
        self._layout = PageLayout(engine.config)
        self._dtype = engine.dtype
        self._has_encoder = has_encoder
        self._by_name: dict[str, LoraAdapter] = {}

        self.max_rank = config.max_adapter_rank or MAX_ADAPTER_RANK
        for name, source in (config.adapters or {}).items():
            self.load(name, source)
        if config.max_adapter_rank is None:
            ranks = [adapter.rank for adapter in self._by_name.values()]
            self.max_rank = pages_for(max(ranks, default=1)) * PAGE_RANK
        default_slots = min(max(len(self._by_name), MIN_DEFAULT_SLOTS), MAX_DEFAULT_SLOTS)
        self.num_slots = config.max_adapters or default_slots

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._by_name))

    def load(self, name: str, source: str | PathLike[str]) -> None:
        check_adapter(name, source)
        self._by_name[name] = read_adapter(
            fspath(source),
            self._family,
            self._layout,
            self._dtype,
            self.max_rank,
            self._has_encoder,
        )

    def unload(self, name: str) -> None:
        self.find(name)
        self._by_name.pop(name, None)

    def find(self, name: str) -> LoraAdapter:
        if isinstance(name, str) and (adapter := self._by_name.get(name)):
            return adapter
        loaded = ", ".join(map(repr, self)) or "none"
        raise ArgumentError(f"There is no adapter {name!r:.80}. Loaded are: {loaded:.400}.")


def require_adapters(adapters: Adapters | None) -> Adapters:
    if adapters is None:
        raise ArgumentError(
            "This model was loaded without memory for adapters. Load it with "
            "adapters={name: source}, or with max_adapters to add them later."
        )
    return adapters
