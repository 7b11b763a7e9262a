"""A lowering of one token's layer that draws less power, for GPUs with very fast memory.

At over 4 TB/s, GEMVs with fused norms drive a GPU into its power cap. Its clock then swings, and
the gaps of a lone stream follow. Here each norm is computed once, in kernels of its own, and fewer
threads share each row's sum. That takes a few percent longer than the fused lowering at full
clock, and stays under the cap.
"""

from dataclasses import dataclass

from trtgen.graph.builder import Value
from trtgen.graph.inputs import Precision
from trtgen.graph.matmuls import Gemv
from trtgen.graph.modules import Modules
from trtgen.graph.subgraphs import Subgraph
from trtgen.models.config import ModelConfig

MIN_BANDWIDTH = 4e12  # This is in bytes a second. An H100 has less, and stays under its cap.
MIN_HIDDEN = 4096  # A narrower model pauses more often between its matmuls, and so draws less.

GEMV_AFTER_NORM = Gemv(min_slices=4)


def needs_low_power(
    config: ModelConfig, precision: Precision, subgraph: Subgraph, bandwidth: float
) -> bool:
    """Tell whether a GPU with this memory bandwidth should get the low-power lowering."""
    if subgraph.tokens != 1 or subgraph.kind not in ("qkv", "mlp") or subgraph.has_adapters:
        return False
    layer = config.layer(subgraph.layer)
    is_dense = not (precision.packings or layer.sparse or layer.recurrent)
    return is_dense and layer.hidden >= MIN_HIDDEN and bandwidth >= MIN_BANDWIDTH


@dataclass(frozen=True)
class LowPowerModules(Modules):
    def normed_gemvs(self, gemv: Gemv, x: Value, norm: str, *modules: str) -> list[Value]:
        x = self.norm(x, norm, materialize=True)
        results = []
        for module in modules:
            matrix = self.matrices[module]
            # As gate and up do, the halves of a lone matrix share their loads of `x`.
            in_halves = len(modules) == 1 and matrix.shape[0] % 2 == 0
            parts = matrix.row_halves() if in_halves else [matrix]
            y, *rest = (GEMV_AFTER_NORM.column(x, part) for part in parts)
            results.append(self._add_bias(y.concat(0, *rest).reshape(1, -1), module))
        return results
