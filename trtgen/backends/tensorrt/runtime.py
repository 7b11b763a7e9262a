"""Loading a plan onto a GPU, and running it."""

import hashlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from trtgen.backends.tensorrt.flavour import is_rtx, library, version
from trtgen.backends.tensorrt.logger import checked, logger
from trtgen.backends.tensors import DYNAMIC, Profile, Size, Tensor
from trtgen.errors import TrtgenError

DTYPES = {"FLOAT": "float32", "HALF": "float16", "BF16": "bfloat16"}
DTYPES |= {name: name.lower() for name in ("INT8", "UINT8", "INT32", "INT64", "BOOL")}

# TensorRT-RTX's runtime caches, by the GPU's ordinal and the digest of the kernels in them.
_runtime_caches: dict[tuple[int, bytes], Any] = {}


class Plan(NamedTuple):
    engine: bytes
    kernels: bytes = b""  # What TensorRT-RTX compiled for this GPU when it first loaded the plan.


class Loaded:
    """A plan on the current GPU. In place of the plan's bytes it may take a user's ICudaEngine.

    Every method needs the GPU's CUDA context to be current.
    """

    def __init__(self, plan: Plan, ordinal: int) -> None:
        trt = library()
        self._runtime: Any = None
        self._engine: Any = plan.engine
        if isinstance(plan.engine, bytes):
            self._runtime = checked(trt.Runtime(logger()), "start")
            engine = self._runtime.deserialize_cuda_engine(plan.engine)
            self._engine = checked(engine, "load a plan")
        if not isinstance(self._engine, trt.ICudaEngine):
            raise TrtgenError(f"The engine is not from {version()}, which trtgen uses here.")
        self._contexts: list[Context] = []

        # Only TensorRT-RTX has runtime configs, each of which must outlive its contexts.
        self._runtime_cache: Any = None
        # The key tells whether the config specialises its kernels.
        self._shared_configs: dict[bool, Any] = {}
        self._private_configs: list[Any] = []  # These do not use the runtime cache.
        if is_rtx():
            config = self._new_config(specialised=True)
            self._runtime_cache = _runtime_cache(config, plan, ordinal)
            config.set_runtime_cache(self._runtime_cache)
            self._shared_configs[True] = config

    @property
    def scratch_bytes(self) -> int:
        return int(self._engine.device_memory_size_v2)

    def tensors(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Return the inputs and the outputs. An input's axis is dynamic if the profiles vary it."""
        profiles = self.profiles()
        inputs = {}
        outputs = {}
        for name in self._engine:
            dtype = self._plain_dtype(name)
            if name in profiles[0]:
                bounds = [shape for profile in profiles for shape in profile[name]]
                axes = zip(*bounds, strict=True)
                shape = tuple(axis[0] if len(set(axis)) == 1 else DYNAMIC for axis in axes)
                inputs[name] = Tensor(dtype, shape)
            else:
                outputs[name] = Tensor(dtype, tuple(self._engine.get_tensor_shape(name)))
        return inputs, outputs

    def profiles(self) -> list[Profile]:
        engine = self._engine
        input_mode = library().TensorIOMode.INPUT
        inputs = [name for name in engine if engine.get_tensor_mode(name) == input_mode]

        def bounds(name: str, profile: int) -> tuple[Size, Size]:
            min_shape, _, max_shape = engine.get_tensor_profile_shape(name, profile)
            return tuple(min_shape), tuple(max_shape)

        return [
            {name: bounds(name, profile) for name in inputs}
            for profile in range(engine.num_optimization_profiles)
        ]

    def context(self, specialised: bool = True, shares_kernels: bool = True) -> "Context":
        """Make an execution context. The arguments matter only to TensorRT-RTX.

        It takes about a second to compile `specialised` kernels for a shape. Its fallback kernels
        are slower, and run any shape at once. Without `shares_kernels`, the context compiles
        fallback kernels of its own.
        """
        if not is_rtx():
            config = _user_managed()
        elif shares_kernels:
            config = self._shared_config(specialised)
        else:
            config = self._new_config(specialised=False)
            self._private_configs.append(config)
        created = checked(self._engine.create_execution_context(config), "use the GPU")
        context = Context(created, list(self._engine), self.scratch_bytes)
        self._contexts.append(context)
        return context

    def kernels(self) -> bytes:
        """Serialize the kernels that TensorRT-RTX has compiled so far."""
        if self._runtime_cache is None:
            return b""
        return bytes(self._runtime_cache.serialize() or b"")

    def close(self) -> None:
        """Free TensorRT's objects, each before the ones that it was made from."""
        for context in self._contexts:
            context.close()
        self._shared_configs.clear()
        self._private_configs.clear()
        self._runtime_cache = None
        self._engine = None
        self._runtime = None

    def _plain_dtype(self, name: str) -> np.dtype[Any]:
        """Return a tensor's dtype, and refuse a tensor that is no linear array on the GPU."""
        trt = library()
        engine = self._engine
        dtype = DTYPES.get(engine.get_tensor_dtype(name).name)
        on_gpu = engine.get_tensor_location(name) == trt.TensorLocation.DEVICE
        profiles = range(engine.num_optimization_profiles)
        formats = {engine.get_tensor_format(name, profile) for profile in profiles}
        if not (dtype and on_gpu and formats == {trt.TensorFormat.LINEAR}):
            raise TrtgenError(f"The engine's {name} is no plain array of a usual type on the GPU.")
        return np.dtype(dtype)

    def _shared_config(self, specialised: bool) -> Any:
        if specialised not in self._shared_configs:
            config = self._new_config(specialised)
            config.set_runtime_cache(self._runtime_cache)
            self._shared_configs[specialised] = config
        return self._shared_configs[specialised]

    def _new_config(self, specialised: bool) -> Any:
        trt = library()
        config = self._engine.create_runtime_config()
        config.set_execution_context_allocation_strategy(_user_managed())
        config.cuda_graph_strategy = trt.CudaGraphStrategy.DISABLED  # trtgen captures its own.
        strategies = trt.DynamicShapesKernelSpecializationStrategy
        strategy = strategies.EAGER if specialised else strategies.NONE
        config.dynamic_shapes_kernel_specialization_strategy = strategy
        return config


class Context:
    """An execution context, whose caller provides the memory of its tensors and its scratch."""

    def __init__(self, context: Any, tensor_names: list[str], scratch_bytes: int) -> None:
        self._context = context
        self._tensor_names = tensor_names
        self._scratch_bytes = scratch_bytes

    def fix_shapes(self, profile: int, inputs: Mapping[str, Size], stream: int) -> None:
        """Choose the profile and the input shapes of a plan that has dynamic shapes."""
        self.use_profile(profile, stream)
        self.reshape(inputs)
        self.sizes()  # This raises if the outputs' shapes do not follow from those of the inputs.

    def use_profile(self, profile: int, stream: int) -> None:
        checked(self._context.set_optimization_profile_async(profile, stream), "use a profile")

    def reshape(self, inputs: Mapping[str, Size]) -> None:
        for name, shape in inputs.items():
            checked(self._context.set_input_shape(name, shape), f"give {name} the shape {shape}")

    def sizes(self) -> dict[str, Size]:
        """Return the current shape of each input and output."""
        shapes = {name: self._context.get_tensor_shape(name) for name in self._tensor_names}
        # An invalid shape has the length -1, for which `len` would raise.
        known = all(dims.__len__() >= 0 and min(dims, default=0) >= 0 for dims in shapes.values())
        checked(known, "work out the shapes of the outputs from those of the inputs")
        return {name: tuple(dims) for name, dims in shapes.items()}

    def bind(self, address_of: Callable[[str], int], scratch: int) -> None:
        self._context.set_device_memory(scratch, self._scratch_bytes)
        for name in self._tensor_names:
            checked(self._context.set_tensor_address(name, address_of(name)), f"bind {name}")

    def enqueue(self, stream: int) -> None:
        checked(self._context.execute_async_v3(stream), "run a plan")

    def close(self) -> None:
        self._context = None


def _user_managed() -> Any:
    return library().ExecutionContextAllocationStrategy.USER_MANAGED


def _runtime_cache(config: Any, plan: Plan, ordinal: int) -> Any:
    """Return a runtime cache that holds the plan's compiled kernels.

    TensorRT-RTX never frees the kernels that it loads, so a process loads each set only once.
    Users' ICudaEngines bring no kernels, and share one cache for those that they compile.
    """
    if isinstance(plan.engine, bytes) and not plan.kernels:
        return config.create_runtime_cache()  # What it compiles will be saved with this plan.
    key = (ordinal, hashlib.sha256(plan.kernels).digest())
    if key not in _runtime_caches:
        cache = config.create_runtime_cache()
        if plan.kernels:
            checked(cache.deserialize(plan.kernels), "reuse its compiled kernels")
        _runtime_caches[key] = cache
    return _runtime_caches[key]
