"""A user's plan, bound once to one buffer for each of its tensors."""

import math
from contextlib import ExitStack

from trtgen.backends.tensorrt import Context, Loaded
from trtgen.executor.cuda.driver import Gpu
from trtgen.exports.on_host import Arrays
from trtgen.exports.shapes import ExactShapes, Shapes
from trtgen.exports.signature import BRANCH, Shape, Signature


class Bound:
    """With a padded past, each shape has an execution context.

    At the exact length, each profile has two that are given new shapes: one that graphs are
    captured from, which nothing touches afterwards, and one for the shapes that have no graph.
    """

    def __init__(
        self, gpu: Gpu, loaded: Loaded, signature: Signature, shapes: Shapes, cleanup: ExitStack
    ) -> None:
        self._gpu, self._signature, self._profiles = gpu, signature, loaded.profiles()
        self._fixed: dict[Shape, Context] = {}
        self._reshaped: dict[tuple[int, bool], Context] = {}  # by profile, and whether for graphs
        memory = Gpu(gpu.target.ordinal)  # of its own, so that a mode that is refused leaves none
        cleanup.callback(memory.close)

        def context(profile: int, specialised: bool) -> Context:
            cleanup.callback((made := loaded.context(specialised)).close)
            made.use_profile(profile, gpu.stream)
            return made

        if isinstance(shapes, ExactShapes):
            keys = ((n, graphs) for n in range(len(self._profiles)) for graphs in (False, True))
            self._reshaped = {key: context(key[0], specialised=False) for key in keys}
        else:
            for shape in shapes.all:
                self._fixed[shape] = context(self._profile(shape), specialised=True)
                self._fixed[shape].reshape(signature.input_shapes(shape))

        needs = [self._bytes(shape) for shape in shapes.all]
        self.at = {  # in whole words, for `run`
            name: memory.zeros(max(need[name] for need in needs) // 4 * 4 + 4) for name in needs[0]
        }
        if BRANCH in self.at:
            memory.fill(self.at[BRANCH], 1, 1)
        scratch = memory.zeros(loaded.scratch_bytes)
        memory.synchronize()
        for each in (*self._fixed.values(), *self._reshaped.values()):
            each.bind(self.at.__getitem__, scratch)

    def context(self, shape: Shape, for_a_graph: bool = False) -> Context:
        """One that is set to `shape`, until the next call."""
        if self._fixed:
            return self._fixed[shape]
        context = self._reshaped[self._profile(shape), for_a_graph]
        context.reshape(self._signature.input_shapes(shape))
        return context

    def run(self, shape: Shape, inputs: Arrays) -> Arrays:
        """From the host and back, for the probe."""
        gpu, context = self._gpu, self.context(shape)
        for name, array in inputs.items():
            if array.size:
                gpu.upload(self.at[name], array.reshape(-1).view("uint8"))
        context.enqueue(gpu.stream)
        outputs = {}
        for name, size in self._signature.output_shapes(shape).items():
            dtype, count = self._signature.outputs[name].dtype, math.prod(size)
            words = gpu.download(self.at[name], math.ceil(count * dtype.itemsize / 4))
            outputs[name] = words.view(dtype)[:count].reshape(size)
        return outputs

    def _bytes(self, shape: Shape) -> dict[str, int]:
        signature, context = self._signature, self.context(shape)
        tensors, bounds = {**signature.inputs, **signature.outputs}, {}
        if BRANCH in signature.inputs:  # the branch that is taken decides the outputs' shapes
            sizes = signature.input_shapes(shape) | signature.output_shapes(shape)
            bounds = {name: context.most_bytes(name) for name in signature.outputs}
        else:
            signature.check_outputs(shape, sizes := context.sizes())
        return {
            name: max(math.prod(sizes.get(name, ())) * tensor.dtype.itemsize, bounds.get(name, 0))
            for name, tensor in tensors.items()
        }

    def _profile(self, shape: Shape) -> int:
        return self._signature.find_profile(shape, self._profiles) or 0
