"""Choosing the executor for a device."""

import importlib.util
import re
from contextlib import ExitStack
from functools import partial

from trtgen.backends import tensorrt
from trtgen.engine.folder import WEIGHTS, Engine
from trtgen.errors import ArgumentError, DamagedEngine, DeviceError, TrtgenError
from trtgen.exports.export import Export
from trtgen.graph.builder import FLOAT32
from trtgen.reporting import log
from trtgen.runtime.cpu.engine import EngineNetwork
from trtgen.runtime.cpu.executor import CpuExecutor
from trtgen.runtime.cpu.export import ExportNetwork
from trtgen.runtime.drivable import check_export
from trtgen.runtime.executor import Executor, Wait
from trtgen.runtime.replay import check_plan


def gpu_count() -> int:
    """Zero without a driver or a GPU. A driver that is there and broken is an error."""
    if not (importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.bindings")):
        return 0
    from trtgen.runtime.cuda.driver import device_count

    return device_count()


def choose_gpu(device: str) -> int | None:
    """The number of the GPU that `device` names, or None for the CPU."""
    if not isinstance(device, str) or not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device):
        raise ArgumentError(f'device must be "auto", "cpu", "cuda" or "cuda:N", not {device!r}.')
    if device == "cpu":
        return None
    ordinal, count = int(device.partition(":")[2] or 0), gpu_count()
    if ordinal < count:
        return ordinal
    if device != "auto":
        raise TrtgenError(
            f"There is no {device}: the NVIDIA driver shows {count} GPUs, or is not installed. "
            'Run `trtgen doctor`, or use device="cpu".'
        )
    log.warning("No NVIDIA GPU was found, so trtgen runs on the CPU, which is much slower.")
    return None


def open_executor(
    model: Engine | Export,
    gpu: int | None,
    wait: Wait = "spin",
    check_plans: bool = True,
    draft: Engine | None = None,
) -> Executor:
    executor = (
        _on_cpu(model, draft) if gpu is None else _on_gpu(model, gpu, wait, check_plans, draft)
    )
    with ExitStack() as on_failure:
        on_failure.callback(executor.close)
        if check_plans and isinstance(model, Engine) and not model.checksummed:
            _check_reference(executor, model)
        on_failure.pop_all()
    return executor


def _check_reference(executor: Executor, engine: Engine) -> None:
    """Without checksums, only the logits that the build stored can show damage."""
    try:
        check_plan(executor, engine, engine.buckets.score)
    except DeviceError:
        raise
    except TrtgenError as error:
        cause = "it does not give the logits in reference.safetensors, or trtgen.json was edited"
        raise DamagedEngine(engine.data / WEIGHTS, cause) from error


def _on_gpu(
    model: Engine | Export, gpu: int, wait: Wait, check_plans: bool, draft: Engine | None
) -> Executor:
    from trtgen.runtime.cuda import engine, export
    from trtgen.runtime.cuda.executor import CudaExecutor

    if isinstance(model, Export):
        with tensorrt.loading(bool(model.onnx and model.onnx.pasts[0].dtype == FLOAT32)):
            return CudaExecutor(lambda gpu: export.ExportNetwork(gpu, model), gpu, wait)
    with tensorrt.loading(model.dtype == FLOAT32):
        load = partial(engine.EngineNetwork, check_plans=check_plans)
        load_draft = partial(load, engine=draft) if draft else None
        return CudaExecutor(partial(load, engine=model), gpu, wait, load_draft)


def _on_cpu(model: Engine | Export, draft: Engine | None) -> Executor:
    if isinstance(model, Engine):
        return CpuExecutor(EngineNetwork(model), EngineNetwork(draft) if draft else None)
    if model.onnx is None:
        raise TrtgenError("A TensorRT engine runs only on a GPU. On the CPU, use its ONNX file.")
    executor = CpuExecutor(ExportNetwork(model))
    check_export(executor, executor.buckets.decodes[-1:], model.onnx)
    return executor
