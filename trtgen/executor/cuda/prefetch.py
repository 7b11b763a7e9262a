"""Choosing how many bytes of later weights a kernel prefetches. kernels/prefetch.py has the reason.

The sizes come from timing whole layers on an H100. Fetching more than fits into a pause makes the
step slower.
"""

from trtgen.graph.subgraphs import Subgraph
from trtgen.kernels.compile import Arguments, Launch
from trtgen.step.model import Model
from trtgen.step.ops import Attend

MATRICES_END = "matrices_end"  # This names the address behind a model's last matrix.
MAX_TOKENS = 16  # A larger step gains nothing.

MAX_AFTER_MATMUL = 8 * 2**20
BYTES_PER_HIDDEN_FEATURE = 2**11  # A narrower model has smaller matrices, so its matmuls get less.
# TensorRT's GEMMs are further from the memory's bandwidth than its GEMVs, so they gain more.
BEFORE_GEMV = 12 * 2**20
BEFORE_GEMM = 24 * 2**20


def matmul_with_prefetch(launch: Launch, model: Model, subgraph: Subgraph) -> Launch:
    """Let a quantized matmul fetch the start of the matrix behind its own."""
    layer = model.config.layer(subgraph.layer)
    precedes_experts = layer.sparse and subgraph.kind == "mlp"  # Most experts will not be read.
    if precedes_experts or not subgraph.tokens or subgraph.tokens > MAX_TOKENS:
        return launch
    return _with_prefetch(launch, min(MAX_AFTER_MATMUL, BYTES_PER_HIDDEN_FEATURE * layer.hidden))


def attention_with_prefetch(launch: Launch, op: Attend) -> Launch:
    """Let attention fetch the matrices that follow it in its layer, if TensorRT runs those."""
    model = op.model
    layer = f"layers.{op.layer}"
    if op.shape.num_tokens > MAX_TOKENS or f"{layer}.out" in model.precision.packings:
        return launch
    shapes = model.matrix_shapes
    later = [shapes.get(f"{layer}.{name}", (0, 0)) for name in ("out", "gate", "up", "down")]
    later_bytes = sum(rows * columns for rows, columns in later) * model.precision.dtype.itemsize
    most = BEFORE_GEMV if op.shape.num_tokens == 1 else BEFORE_GEMM
    return _with_prefetch(launch, min(most, later_bytes), next_matrix="layer.out.weight")


def _with_prefetch(launch: Launch, num_bytes: int, **pointers: str) -> Launch:
    """Add the arguments for prefetching. A kernel that lacks these parameters ignores them."""
    added: Arguments = {"prefetch_bytes": num_bytes, "matrices_end": MATRICES_END, **pointers}
    return launch._replace(arguments={**launch.arguments, **added})
