"""Changing an ONNX export, to get the forms that users have."""

import numpy as np
import onnx
from onnx import helper, numpy_helper


def edited(path, folder, edit):
    edit((proto := onnx.load(path)).graph)
    onnx.save(proto, folder / "edited.onnx")
    return folder / "edited.onnx"


def replace_input(graph, name, *nodes):
    """What read the input `name` reads the last of `nodes`."""
    for node in graph.node:
        node.input[:] = [nodes[-1].output[0] if x == name else x for x in node.input]
    for node in reversed(nodes):
        graph.node.insert(0, node)


def constant(name, value):
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(np.array(value)))


def value(graph, name):
    return next(x for x in (*graph.input, *graph.output) if x.name == name)
