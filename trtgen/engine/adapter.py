"""Converting a PEFT adapter into the pages that an engine serves it from."""

from hashlib import sha256
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trtgen.errors import TrtgenError
from trtgen.graph.adapter_pool import PAGE_RANK, PageLayout, pages_for
from trtgen.graph.builder import DType
from trtgen.models import source
from trtgen.models.adapter import MERGE_INSTEAD, Adapter, LowRank
from trtgen.models.config import ModelConfig
from trtgen.models.family import Family


class LoraAdapter(NamedTuple):
    """An adapter in host memory. The device gets a copy while requests use it."""

    pages: NDArray[Any]  # The shape is [pages, page size], and the dtype is the engine's.
    rank: int  # The largest rank among the adapter's matrices.
    # A hash of the pages. It identifies the adapter in the slots and in the prefix cache.
    digest: bytes


class Segment(NamedTuple):
    """The rows of one of our matrices that come from one of the checkpoint's matrices."""

    source: str
    rows: NDArray[Any]  # The indices of those rows in the checkpoint's matrix.


def read_adapter(
    location: str,
    family: Family,
    layout: PageLayout,
    dtype: DType,
    max_rank: int,
    has_encoder: bool,
) -> LoraAdapter:
    """Read the adapter in a folder or at a hub id. Refuse one that does not fit the layout."""
    saved = Adapter(source.locate_adapter(location))
    if has_encoder and saved.changes_vision_encoder(family):
        raise TrtgenError(
            f"The adapter {location} also changes the vision encoder, which a served adapter "
            f"cannot. To serve it for text alone, pass images=False. {MERGE_INSTEAD}"
        )
    factors = saved.low_rank_factors(family)
    _refuse_other_modules(location, factors, family, layout)
    rank = max(len(each.a) for each in factors.values())
    if rank > max_rank:
        raise TrtgenError(
            f"The adapter {location} has the rank {rank}, and max_adapter_rank is {max_rank}."
        )

    pages = np.zeros((pages_for(rank), layout.page_size), dtype)
    tensors = layout.tensors_in(pages)
    for name, matrix in layout.matrices.items():
        try:
            segments = _segments(name, factors, family, layout)
        except ValueError as error:
            raise TrtgenError(f"The adapter {location} is for another model: {error}.") from None
        start = 0
        for index, (size, segment) in enumerate(zip(matrix.segments, segments, strict=True)):
            if segment:
                a, b = factors[segment.source]
                _store(a, tensors[f"{name}.lora_a"][:, index], location)
                b_pages = tensors[f"{name}.lora_b"][:, :, start : start + size]
                _store(b[segment.rows].T, b_pages, location)
            start += size
    return LoraAdapter(pages, rank, sha256(pages.view(np.uint8).data).digest())


def _refuse_other_modules(
    location: str, factors: dict[str, LowRank], family: Family, layout: PageLayout
) -> None:
    config = layout.config

    def sources(weight: str) -> list[str]:
        return family.stored_names(weight, config, factors)

    served = [weight for name in layout.matrices for weight in layout.weights_of(name)]
    others = factors.keys() - {name for weight in served for name in sources(weight)}
    if not others:
        return
    weights = ["head.weight", *config.weight_shapes()]
    if unknown := others - {name for weight in weights for name in sources(weight)}:
        raise TrtgenError(
            f"The adapter {location} is for another architecture: it adapts "
            f"{min(unknown).removesuffix('.weight')}, which this model does not have."
        )
    raise TrtgenError(
        f"The adapter {location} adapts {min(others).removesuffix('.weight')}, and a served "
        f"adapter can only change the layers' dense matrices. {MERGE_INSTEAD}"
    )


def _segments(
    name: str, factors: dict[str, LowRank], family: Family, layout: PageLayout
) -> list[Segment | None]:
    """Find where each segment of an adapted matrix comes from, or None if it is not adapted.

    Families stack and reorder the checkpoint's matrices. Doing the same to the numbers of their
    rows shows where each row of a B belongs. ValueError means that the sizes do not fit.
    """
    config = layout.config
    matrix = layout.matrices[name]
    weights = layout.weights_of(name)
    sizes_per_weight = np.reshape(matrix.segments, (len(weights), -1))
    segments: list[Segment | None] = []
    for weight, sizes in zip(weights, sizes_per_weight.tolist(), strict=True):
        sources = family.stored_names(weight, config, factors)
        adapted = [each for each in sources if each in factors]
        if not adapted:
            segments += [None] * len(sizes)
            continue

        if len(sources) == 1:
            num_rows = [len(factors[sources[0]].b)]
        else:  # Attention's output gate has no matrix of its own. The queries' matrix holds it.
            num_rows = sizes[: len(sources)]
            num_rows[0] += sum(sizes[len(sources) :])
        origins = _arranged_origins(weight, num_rows, family, config)
        for each in adapted:
            a, b = factors[each]
            fits = (len(b), a.shape[1]) == (num_rows[sources.index(each)], matrix.in_features)
            if not fits or origins.shape != (sum(sizes), 2):
                module = each.removesuffix(".weight")
                raise ValueError(f"its {module} has {a.shape[1]} inputs and {len(b)} outputs")
        for part in np.split(origins, np.cumsum(sizes[:-1], dtype=int)):
            (origin,) = {sources[index] for index in part[:, 0].tolist()}
            segments.append(Segment(origin, part[:, 1]) if origin in factors else None)
    return segments


def _arranged_origins(
    weight: str, num_rows: list[int], family: Family, config: ModelConfig
) -> NDArray[Any]:
    """For each row of our weight, return the index of its source, and its row in that source."""
    sources = np.repeat(np.arange(len(num_rows)), num_rows)
    rows = np.concatenate([np.arange(count) for count in num_rows])
    origins = np.stack([sources, rows], axis=1)
    try:
        return family.arrange(weight, origins.T if family.fan_in_fan_out else origins, config)
    except ValueError:  # The caller finds that this shape does not fit.
        return origins[:0]


def _store(values: NDArray[np.float32], pages: NDArray[Any], location: str) -> None:
    """Write a row for each rank into an array of [pages, PAGE_RANK, columns]."""
    with np.errstate(over="ignore"):
        rounded = values.astype(pages.dtype)
    if not np.isfinite(rounded).all():
        raise TrtgenError(
            f"The adapter {location} has values that are not finite in {pages.dtype.name}."
        )
    for page, start in enumerate(range(0, len(rounded), PAGE_RANK)):
        rows = rounded[start : start + PAGE_RANK]
        pages[page, : len(rows)] = rows
