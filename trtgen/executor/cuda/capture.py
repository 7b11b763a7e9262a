"""Capturing a step as a CUDA graph, with hints for the L2 cache.

Without hints, the weights evict from the L2 cache everything that the next step reads again:
biases, working memory, and a short text's keys and values. A kernel then waits for each of those to
come from memory. So the weights, which are too large to stay, are marked as the first to be
evicted.
"""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any

from cuda.bindings import driver as cu

from trtgen.errors import DeviceError
from trtgen.executor.cuda.driver import Gpu, call, call_holding_gil

HINT = cu.CUkernelNodeAttrID.CU_LAUNCH_ATTRIBUTE_ACCESS_POLICY_WINDOW
KERNEL = cu.CUgraphNodeType.CU_GRAPH_NODE_TYPE_KERNEL


class CudaGraph:
    def __init__(self, gpu: Gpu, handle: Any) -> None:
        self.handle = handle
        executable = call(cu.cuGraphInstantiate, handle, 0)
        gpu.on_close(cu.cuGraphExecDestroy, executable)
        self.launch = partial(call_holding_gil, "cuGraphLaunch", int(executable), gpu.stream)
        self.launch()  # The driver finishes its set-up in the first launch.


def capture(gpu: Gpu, enqueue: Callable[[], None], read_once: Sequence[range] = ()) -> CudaGraph:
    """Record what `enqueue` puts on the stream. Addresses in `read_once` get the eviction hint."""
    enqueue()  # TensorRT finishes its set-up in the first run, which cannot be captured.
    mode = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
    call(cu.cuStreamBeginCapture, gpu.stream, mode)
    try:
        enqueue()
    except BaseException:
        cu.cuStreamEndCapture(gpu.stream)
        raise
    graph = call(cu.cuStreamEndCapture, gpu.stream)
    gpu.on_close(cu.cuGraphDestroy, graph)
    if read_once and gpu.largest_hint:
        for node in nodes(graph):
            with suppress(DeviceError):  # A copy's node takes no hint. No result depends on one.
                _hint(node, read_once, gpu.largest_hint)
    return CudaGraph(gpu, graph)


def join(gpu: Gpu, graphs: Sequence[CudaGraph]) -> CudaGraph:
    """Make one graph that runs these graphs one after another."""
    joined = call(cu.cuGraphCreate, 0)
    gpu.on_close(cu.cuGraphDestroy, joined)
    before: list[Any] = []
    for graph in graphs:
        before = [call(cu.cuGraphAddChildGraphNode, joined, before, len(before), graph.handle)]
    return CudaGraph(gpu, joined)


def start_early(gpu: Gpu) -> None:
    """In a graph, let the next kernel start once all blocks of the one before it have started.

    This is programmatic dependent launch, in the form that needs no signal from TensorRT's kernels.
    """
    _, _, _, before, _, num_before = call(cu.cuStreamGetCaptureInfo, gpu.stream)
    if num_before == 1 and call(cu.cuGraphNodeGetType, before[0]) == KERNEL:
        edge = cu.CUgraphEdgeData()
        edge.from_port = cu.CU_GRAPH_KERNEL_NODE_PORT_LAUNCH_ORDER
        edge.type = cu.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC
        replace = cu.CUstreamUpdateCaptureDependencies_flags.CU_STREAM_SET_CAPTURE_DEPENDENCIES
        call(cu.cuStreamUpdateCaptureDependencies, gpu.stream, before, [edge], 1, replace)


def nodes(graph: Any) -> list[Any]:
    _, num_nodes = call(cu.cuGraphGetNodes, graph)
    return list(call(cu.cuGraphGetNodes, graph, num_nodes)[0])


def _hint(node: Any, read_once: Sequence[range], largest: int) -> None:
    """Mark the weights that a kernel reads, from the lowest address among its arguments.

    A kernel takes one hint, for about 128 MiB. The rest of a larger matrix, such as Llama's
    lm_head, still flushes the cache.
    """
    largest -= 2**13  # A hint of exactly the largest size is accepted, and has no effect.
    words = list(_argument_words(call(cu.cuGraphKernelNodeGetParams, node)))
    for weights in read_once:
        if start := min((word for word in words if word in weights), default=0):
            value = cu.CUkernelNodeAttrValue()
            window = value.accessPolicyWindow
            window.base_ptr = start
            window.num_bytes = min(largest, weights.stop - start)
            window.hitRatio = 1
            window.hitProp = cu.CUaccessProperty.CU_ACCESS_PROPERTY_STREAMING
            call(cu.cuGraphKernelNodeSetAttribute, node, HINT, value)


def _argument_words(kernel: Any) -> Iterator[int]:
    """Yield a kernel's arguments as words of 64 bits, since an address may be part of a struct."""
    if not kernel.kernelParams:
        return
    for index in count():
        no_more, _, size = cu.cuFuncGetParamInfo(kernel.func, index)
        if no_more:
            return
        address = ctypes.c_uint64.from_address(kernel.kernelParams + 8 * index).value
        yield from (ctypes.c_uint64 * (size // 8)).from_address(address)
