"""Merged decoders: one ONNX file with a branch for an empty past, and one for a past."""

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from trtgen.exports.signature import BRANCH


def take_the_past_branch(graph: onnx.GraphProto) -> dict[str, NDArray[np.bool_]]:
    """Remove the `If`, which a CUDA graph cannot capture. Return the inputs that are now fixed."""
    flag = next((value for value in graph.input if value.name == BRANCH), None)
    if flag is None:
        return {}
    true_value = np.ones([1] * len(flag.type.tensor_type.shape.dim), bool)
    graph.initializer.append(numpy_helper.from_array(true_value, BRANCH))
    graph.input.remove(flag)
    for index, node in reversed(list(enumerate(graph.node))):
        if node.op_type == "If" and node.input[0] == BRANCH:
            branch = helper.get_node_attr_value(node, "then_branch")
            names = zip((x.name for x in branch.output), node.output, strict=True)
            renames = [helper.make_node("Identity", [a], [b]) for a, b in names if a != b]
            graph.initializer.extend(branch.initializer)
            for offset, inner in enumerate([*branch.node, *renames], 1):
                graph.node.insert(index + offset, inner)
            del graph.node[index]
    return {BRANCH: true_value}
