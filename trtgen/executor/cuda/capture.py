"""Capturing a step as a CUDA graph, with hints for the L2 cache.

Left alone, the weights push out all that the next step reads again: biases, working memory, a short
text's keys and values. Each of those is then a trip to memory that a kernel waits for. So what is
too large to stay is marked as the first to go.
"""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any

from cuda.bindings import driver as cu

from trtgen.errors import DeviceError
from trtgen.executor.cuda.driver import Gpu, call, quickly

HINT = cu.CUkernelNodeAttrID.CU_LAUNCH_ATTRIBUTE_ACCESS_POLICY_WINDOW
KERNEL = cu.CUgraphNodeType.CU_GRAPH_NODE_TYPE_KERNEL


def capture(
    gpu: Gpu, enqueue: Callable[[], None], read_once: range | None = None
) -> Callable[[], object]:
    """Record what `enqueue` puts on the stream, and return a function that launches it."""
    enqueue()  # TensorRT finishes its set-up in the first run, which cannot be captured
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
            with suppress(DeviceError):  # such as a copy's node. No result depends on a hint.
                _hint(node, read_once, gpu.largest_hint)
    executable = call(cu.cuGraphInstantiate, graph, 0)
    gpu.on_close(cu.cuGraphExecDestroy, executable)
    launch = partial(quickly, "cuGraphLaunch", int(executable), gpu.stream)
    launch()  # and the driver in the first launch
    return launch


def start_early(gpu: Gpu) -> None:
    """In a graph, let the next kernel start once all blocks of the one before it have started.

    This is programmatic dependent launch, in the form that needs no signal from TensorRT's kernels.
    """
    _, _, _, before, _, count = call(cu.cuStreamGetCaptureInfo, gpu.stream)
    if count == 1 and call(cu.cuGraphNodeGetType, before[0]) == KERNEL:
        edge = cu.CUgraphEdgeData()
        edge.from_port = cu.CU_GRAPH_KERNEL_NODE_PORT_LAUNCH_ORDER
        edge.type = cu.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC
        replace = cu.CUstreamUpdateCaptureDependencies_flags.CU_STREAM_SET_CAPTURE_DEPENDENCIES
        call(cu.cuStreamUpdateCaptureDependencies, gpu.stream, before, [edge], 1, replace)


def nodes(graph: Any) -> list[Any]:
    _, size = call(cu.cuGraphGetNodes, graph)
    return list(call(cu.cuGraphGetNodes, graph, size)[0])


def _hint(node: Any, read_once: range, largest: int) -> None:
    """A kernel takes one hint, for about 128 MiB, so it starts where the kernel's arguments point.

    The rest of a larger matrix, such as Llama's head, still flushes the cache.
    """
    largest -= 2**13  # a hint of exactly that size is accepted, and has no effect
    words = _arguments(call(cu.cuGraphKernelNodeGetParams, node))
    if start := min((word for word in words if word in read_once), default=0):
        value = cu.CUkernelNodeAttrValue()
        window = value.accessPolicyWindow
        window.base_ptr, window.num_bytes = start, min(largest, read_once.stop - start)
        window.hitRatio, window.hitProp = 1, cu.CUaccessProperty.CU_ACCESS_PROPERTY_STREAMING
        call(cu.cuGraphKernelNodeSetAttribute, node, HINT, value)


def _arguments(kernel: Any) -> Iterator[int]:
    """As words of 64 bits, since an address may be part of a struct."""
    for index in count() if kernel.kernelParams else ():
        no_more, _, size = cu.cuFuncGetParamInfo(kernel.func, index)
        if no_more:
            return
        address = ctypes.c_uint64.from_address(kernel.kernelParams + 8 * index).value
        yield from (ctypes.c_uint64 * (size // 8)).from_address(address)
