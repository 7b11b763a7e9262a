"""Getting a user's export onto the GPU: as it is if it is an engine, or else by building it."""

from pathlib import Path
from typing import NamedTuple

from trtgen.backends import tensorrt
from trtgen.backends.tensorrt import Loaded, Plan, Rejected
from trtgen.engine.compiler import Built, PlanRecipe, Recipe
from trtgen.engine.folder import PLANS
from trtgen.engine.locations import default_folder
from trtgen.errors import TrtgenError
from trtgen.executor.cuda.driver import Gpu
from trtgen.executor.cuda.programs import Programs
from trtgen.exports.export import Export
from trtgen.kernels.compile import Target
from trtgen.models.digests import digest

NAME = "export"
OBJECTS = "engine objects"  # they have no file to name a folder after. No hub id has a space.


class UsersPlan(NamedTuple):
    """A user's own plan file is not copied into the cache. Only its kernels are."""

    identity: bytes

    def key(self) -> bytes:
        return tensorrt.version().encode() + self.identity

    def build(self, target: Target) -> Plan:
        return Plan(b"")


def export_recipe(export: Export) -> Recipe:
    """An ONNX file gets a profile for each shape, as kernels for fixed shapes are the fastest."""
    identity = repr([digest(file) for file in export.files]).encode()
    if not (export.path and export.onnx):
        return UsersPlan(identity)
    shapes = export.shapes(export.onnx, [export.onnx.anything]).all
    return PlanRecipe(export.path, identity, list(map(export.onnx.input_shapes, shapes)))


def load_export(gpu: Gpu, export: Export) -> tuple[Programs, Loaded]:
    path = export.path
    programs = Programs(gpu, default_folder(str(path or OBJECTS)) / PLANS, weight_bytes=0)
    if path is None:
        return programs, programs.add_plan(NAME, Plan(export.engine))

    def use(name: str, built: Built) -> None:
        programs.add_plan(name, Plan(built[0] or _read(path), built[1]))

    try:
        programs.cache.load({NAME: export_recipe(export)}, use)
    except Rejected as error:
        raise TrtgenError(
            f"{path}: {error.args[0]}\nA plan runs only on the TensorRT flavour and version "
            "that built it. Install that one, build it again with this one, or give trtgen its "
            "ONNX file."
        ) from error
    return programs, programs.plans[NAME]


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise TrtgenError(f"Cannot read {path}: {error}") from error
