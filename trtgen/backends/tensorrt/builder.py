"""Compiling an ONNX graph into a TensorRT plan."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trtgen.backends.tensorrt.flavour import is_rtx, library
from trtgen.backends.tensorrt.logger import checked, logger
from trtgen.backends.tensors import Profile, Size

PARSE = "parse the graph"  # The action that a `Rejected` names if the parser refuses a graph.


def build_plan(
    graph: bytes | Path,
    profiles: Sequence[Mapping[str, Size]] = (),
    ranges: Sequence[Profile] = (),
    origin: Path | None = None,
) -> bytes:
    """Compile an ONNX graph. TensorRT-RTX needs no GPU for this.

    Each of `profiles` gives the input shapes of one optimization profile. They are fixed, unless
    `ranges` widens them. A graph in bytes may have external weights beside the file `origin`.
    """
    trt = library()
    builder = checked(trt.Builder(logger()), "start")
    # The versions in which every network is strongly typed lack this flag.
    strongly_typed = getattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)
    network = builder.create_network(0 if strongly_typed is None else 1 << int(strongly_typed))
    parser = trt.OnnxParser(network, logger())  # It owns the weights, so it outlives the build.
    _parse(parser, graph, origin)

    config = builder.create_builder_config()
    config.clear_flag(trt.BuilderFlag.TF32)
    config.max_aux_streams = 0  # A step is one chain of kernels.
    if is_rtx() and not profiles:
        # Capturing a CUDA graph needs this flag. With dynamic shapes it crashes TensorRT-RTX 1.6.
        config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)
    for index, shapes in enumerate(profiles):
        profile = builder.create_optimization_profile()
        for name, shape in shapes.items():
            min_shape, max_shape = ranges[index][name] if ranges else (shape, shape)
            profile.set_shape(name, min_shape, shape, max_shape)
        config.add_optimization_profile(profile)
    return bytes(checked(builder.build_serialized_network(network, config), "build a plan"))


def _parse(parser: Any, graph: bytes | Path, origin: Path | None) -> None:
    if isinstance(graph, Path):
        parsed = parser.parse_from_file(str(graph))
    else:
        parsed = parser.parse(graph, origin and str(origin))
    if parsed:
        return
    errors = map(parser.get_error, range(parser.num_errors))
    by_operator = {error.node_operator(): error.desc() for error in errors}
    causes = [
        f"It lacks the operator {operator}, or this use of it ({cause})." if operator else cause
        for operator, cause in by_operator.items()
    ]
    checked(False, PARSE, causes)
