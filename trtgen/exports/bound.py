"""A user's plan, bound once to one buffer for each of its tensors."""

import math
from contextlib import ExitStack

from trtgen.backends.tensorrt import Context, Loaded
from trtgen.executor.cuda.driver import Gpu
from trtgen.exports.on_host import Arrays
from trtgen.exports.shapes import ExactShapes, Shapes
from trtgen.exports.signature import Shape, Signature


class Bound:
    """With a padded past, each shape has an execution context.

    At the exact length, each profile has one that is given new shapes.
    """

    def __init__(
        self, gpu: Gpu, loaded: Loaded, signature: Signature, shapes: Shapes, cleanup: ExitStack
    ) -> None:
        self._gpu, self._loaded, self._signature = gpu, loaded, signature
        self._profiles = loaded.profiles()
        self._shared: list[Context] = []  # by profile
        self._own: dict[Shape, Context] = {}
        memory = Gpu(gpu.target.ordinal)  # of its own, so that a mode that is refused leaves none
        cleanup.callback(memory.close)

        def context(profile: int, specialised: bool) -> Context:
            cleanup.callback((made := loaded.context(specialised)).close)
            made.use_profile(profile, gpu.stream)
            return made

        if isinstance(shapes, ExactShapes):
            self._shared = [context(n, specialised=False) for n in range(len(self._profiles))]
        else:
            self._own = {x: context(self._profile(x), specialised=True) for x in shapes.all}

        needs = [self._bytes(shape) for shape in shapes.all]
        self.at = {  # in whole words, for `run`
            name: memory.zeros(max(need[name] for need in needs) // 4 * 4 + 4) for name in needs[0]
        }
        self._scratch = memory.zeros(loaded.scratch_bytes)
        memory.synchronize()
        for each in (*self._own.values(), *self._shared):
            each.bind(self.at.__getitem__, self._scratch)

    def context(self, shape: Shape) -> Context:
        """One that is set to `shape`, until the next call."""
        context = self._own.get(shape) or self._shared[self._profile(shape)]
        context.reshape(self._signature.input_shapes(shape))
        return context

    def set_apart(self, shapes: list[Shape]) -> None:
        """From now on these run on kernels that no other shape has used."""
        for profile in set(map(self._profile, shapes)):
            context = self._loaded.context(specialised=False, shares_kernels=False)
            context.use_profile(profile, self._gpu.stream)
            context.bind(self.at.__getitem__, self._scratch)
            self._own |= {shape: context for shape in shapes if self._profile(shape) == profile}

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
        self._signature.check_outputs(shape, sizes := self.context(shape).sizes())
        tensors = {**self._signature.inputs, **self._signature.outputs}
        return {name: math.prod(sizes[name]) * x.dtype.itemsize for name, x in tensors.items()}

    def _profile(self, shape: Shape) -> int:
        return self._signature.find_profile(shape, self._profiles) or 0
