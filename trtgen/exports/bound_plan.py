"""A user's TensorRT plan, bound once to one buffer for each of its tensors."""

import math
from contextlib import ExitStack

from trtgen.backends.tensorrt import Context, Loaded
from trtgen.executor.cuda.driver import Gpu
from trtgen.exports.on_host import Arrays
from trtgen.exports.shapes import ExactShapes, Shapes
from trtgen.exports.signature import Shape, Signature


class BoundPlan:
    """A loaded plan with its buffers and its execution contexts.

    With a padded past, each shape has an execution context of its own.

    At the exact length, all shapes of an optimization profile share one context.
    """

    def __init__(
        self, gpu: Gpu, loaded: Loaded, signature: Signature, shapes: Shapes, cleanup: ExitStack
    ) -> None:
        self._gpu = gpu
        self._loaded = loaded
        self._signature = signature
        self._profiles = loaded.profiles()
        self._profile_contexts: list[Context] = []
        self._shape_contexts: dict[Shape, Context] = {}
        # The buffers get an owner of their own, so a mode that is refused leaves none behind.
        memory = Gpu(gpu.target.ordinal)
        cleanup.callback(memory.close)

        def new_context(profile: int, specialised: bool) -> Context:
            context = loaded.context(specialised)
            cleanup.callback(context.close)
            context.use_profile(profile, gpu.stream)
            return context

        if isinstance(shapes, ExactShapes):
            for profile in range(len(self._profiles)):
                self._profile_contexts.append(new_context(profile, specialised=False))
        else:
            for shape in shapes.all:
                self._shape_contexts[shape] = new_context(self._profile(shape), specialised=True)

        sizes = [self._tensor_bytes(shape) for shape in shapes.all]
        largest = {name: max(size[name] for size in sizes) for name in sizes[0]}
        # `run` downloads whole words, so each size is rounded up.
        self.addresses = {name: memory.zeros(size // 4 * 4 + 4) for name, size in largest.items()}
        self._workspace = memory.zeros(loaded.scratch_bytes)
        memory.synchronize()
        for context in (*self._shape_contexts.values(), *self._profile_contexts):
            context.bind(self.addresses.__getitem__, self._workspace)

    def context(self, shape: Shape) -> Context:
        """Return a context that is set to `shape` until the next call."""
        context = self._shape_contexts.get(shape) or self._profile_contexts[self._profile(shape)]
        context.reshape(self._signature.input_shapes(shape))
        return context

    def isolate(self, shapes: list[Shape]) -> None:
        """From now on, run these shapes on kernels that no other shape has used."""
        for profile in set(map(self._profile, shapes)):
            context = self._loaded.context(specialised=False, shares_kernels=False)
            context.use_profile(profile, self._gpu.stream)
            context.bind(self.addresses.__getitem__, self._workspace)
            for shape in shapes:
                if self._profile(shape) == profile:
                    self._shape_contexts[shape] = context

    def run(self, shape: Shape, inputs: Arrays) -> Arrays:
        """Run once on arrays from the host. The checks in probe.py use this."""
        context = self.context(shape)
        for name, array in inputs.items():
            if array.size:
                self._gpu.upload(self.addresses[name], array.reshape(-1).view("uint8"))
        context.enqueue(self._gpu.stream)
        outputs = {}
        for name, size in self._signature.output_shapes(shape).items():
            dtype = self._signature.outputs[name].dtype
            count = math.prod(size)
            words = self._gpu.download(self.addresses[name], math.ceil(count * dtype.itemsize / 4))
            outputs[name] = words.view(dtype)[:count].reshape(size)
        return outputs

    def _tensor_bytes(self, shape: Shape) -> dict[str, int]:
        sizes = self.context(shape).sizes()
        self._signature.check_outputs(shape, sizes)
        tensors = {**self._signature.inputs, **self._signature.outputs}
        return {name: math.prod(sizes[name]) * x.dtype.itemsize for name, x in tensors.items()}

    def _profile(self, shape: Shape) -> int:
        return self._signature.find_profile(shape, self._profiles) or 0
