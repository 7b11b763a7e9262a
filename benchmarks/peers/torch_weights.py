"""A checkpoint as torch tensors, for the peers that are written by hand."""

from collections.abc import Iterable

import torch
from torch.nn import functional

from trtgen.kernels.layers import rotary_angles
from trtgen.models.checkpoint import Checkpoint
from trtgen.models.families import gpt2, gpt_bigcode, llama

from harness.steps import Setup

Weights = dict[str, torch.Tensor]


class WeightsOnDevice:
    def __init__(self, setup: Setup) -> None:
        self.checkpoint = Checkpoint(setup.model.source)
        self.spec = spec = self.checkpoint.spec
        if self.checkpoint.family not in (gpt2.FAMILY, gpt_bigcode.FAMILY, llama.FAMILY):
            raise ValueError("This peer runs GPT-2, GPTBigCode and Llama models only.")
        self.place = {"device": setup.model.device, "dtype": getattr(torch, setup.model.dtype)}
        self.tables = {}
        for angles in rotary_angles(spec, setup.max_context).values():
            cos, sin = torch.from_numpy(angles).to(setup.model.device).chunk(2, 1)
            self.tables = {"cos": torch.hstack([cos, cos]), "sin": torch.hstack([-sin, sin])}
        self.outer = self._read(n for n in spec.weight_shapes() if not n.startswith("layers."))
        head = self.outer["embedding.weight" if spec.tied else "head.weight"]
        self.outer["head.weight"] = functional.pad(head, (0, 0, 0, -len(head) % 64))  # for cuBLAS

    def layer_weights(self, index: int) -> Weights:
        prefix = f"layers.{index}."
        read = self._read(name for name in self.spec.weight_shapes() if name.startswith(prefix))
        weights = {name.removeprefix(prefix): tensor for name, tensor in read.items()}
        if self.spec.gated:
            halves = weights.pop("gate.weight"), weights.pop("up.weight")
            weights["gate_up.weight"] = torch.cat(halves)
        return weights

    def cache(self, batch: int, window: int) -> list[torch.Tensor]:
        """One layer's keys and values."""
        size = batch, self.spec.kv_heads, window, self.spec.head_dim
        return [torch.zeros(size, **self.place) for _ in range(2)]

    def _read(self, names: Iterable[str]) -> Weights:
        arrays = {name: self.checkpoint.read(name) for name in names}
        return {n: torch.from_numpy(a).to(**self.place).contiguous() for n, a in arrays.items()}
