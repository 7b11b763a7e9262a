"""Getting a user's export onto the GPU: as it is if it is an engine, or else by building it."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from trtgen.backends.tensorrt import Loaded, Plan, Rejected
from trtgen.engine import compiler
from trtgen.engine.folder import PLANS
from trtgen.engine.locations import default_folder
from trtgen.engine.plans import PlanCache
from trtgen.engine.signature import Signature, Size
from trtgen.errors import TrtgenError
from trtgen.exports.export import Export
from trtgen.graph.shapes import Buckets
from trtgen.reporting import log


def load_export(export: Export, gpu_name: str, gpu_uuid: str) -> tuple[Loaded, Callable[[], None]]:
    """The engine, and a function that saves what was compiled, for when it has proved right."""
    if (path := export.path) is None:
        return Loaded(Plan(export.engine), gpu_uuid), lambda: None
    profiles = []
    if export.onnx:
        profiles = profiles_for(export.onnx, export.buckets(export.onnx, [export.onnx.anything]))
    states = [(file.stat().st_size, file.stat().st_mtime_ns) for file in export.files]
    recipe = repr((profiles, states)).encode()
    cache = PlanCache(default_folder(str(path)) / PLANS, gpu_name, {"export": recipe})

    def load(plan: Plan) -> Loaded:
        """A user's own plan file is not copied into the cache. Only its kernels are."""
        return Loaded(Plan(plan.engine or _read(path), plan.kernels), gpu_uuid)

    if cached := cache.read("export"):
        with suppress(TrtgenError):  # such as after a change of driver
            return load(cached), lambda: None
    if export.onnx:
        log.warning(f"Building a TensorRT engine for {path}, which is then kept.")
    built = compiler.compile_file(path, profiles, gpu_uuid) if export.onnx else Plan(b"")
    try:
        loaded = load(built)
    except Rejected as error:
        raise TrtgenError(
            f"{path}: {error.args[0]}\nA plan runs only on the TensorRT flavour and version "
            "that built it. Install that one, build it again with this one, or give trtgen its "
            "ONNX file."
        ) from error
    return loaded, lambda: cache.write({"export": Plan(built.engine, loaded.kernels())})


def profiles_for(signature: Signature, buckets: Buckets) -> list[dict[str, Size]]:
    """One for each shape, as TensorRT's kernels for fixed shapes are the fastest."""
    return [signature.input_shapes(shape) for shape in buckets.decodes + buckets.prefills]


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise TrtgenError(f"Cannot read {path}: {error}") from error
