"""Getting a user's export onto the GPU: as it is if it is an engine, or else by building it."""

import hashlib
import os
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import onnx

from trtgen.backends import tensorrt
from trtgen.backends.tensorrt import Loaded, Plan, Rejected
from trtgen.backends.tensors import Profile, Size
from trtgen.engine.compiler import Built, Recipe, build_with_kernels
from trtgen.engine.folder import PLANS
from trtgen.engine.locations import default_folder, mark_used
from trtgen.errors import TrtgenError
from trtgen.executor.cuda.driver import Gpu
from trtgen.executor.cuda.programs import Programs
from trtgen.exports.export import Export
from trtgen.exports.merged import take_the_past_branch
from trtgen.exports.shapes import MODES, PADDED, ExactShapes, Mode
from trtgen.kernels.compile import Target

NAME = "export"
# This names the folder for engines without a file. No hub id has a space.
IN_MEMORY_ENGINES = "engine objects"


class UsersPlan(NamedTuple):
    """The recipe for a user's own plan file. The cache keeps its kernels, but not the plan."""

    identity: bytes

    def key(self) -> bytes:
        return tensorrt.version().encode() + self.identity

    def build(self, target: Target) -> Plan:
        return Plan(b"")


class OnnxRecipe(NamedTuple):
    path: Path
    identity: bytes
    merged: bool
    profiles: list[dict[str, Size]]
    ranges: list[Profile]  # This is empty if each profile is one fixed shape.

    def key(self) -> bytes:
        setting = f"{tensorrt.version()} {os.getenv(tensorrt.TF32)} {self.profiles} {self.ranges}"
        return setting.encode() + self.identity

    def build(self, target: Target) -> Plan:
        graph: bytes | Path = self.path
        if self.merged:
            model = onnx.load(self.path, load_external_data=False)
            take_the_past_branch(model.graph)
            graph = model.SerializeToString()
        build = partial(tensorrt.build_plan, graph, self.profiles, self.ranges, self.path)
        return build_with_kernels(build, target, self._use)

    def _use(self, loaded: Loaded) -> None:
        context = loaded.context(specialised=not self.ranges)
        for index, sizes in enumerate(self.profiles):
            context.fix_shapes(index, sizes, stream=0)


def export_recipe(export: Export, mode: Mode = PADDED) -> Recipe:
    """Return the recipe for an export's plan in this mode.

    A padded past gets a profile for each shape, as kernels for fixed shapes are the fastest.

    At the exact length there is one for single tokens, and one for chunks.
    """
    if not (export.path and export.onnx):
        return UsersPlan(export.identity)
    shapes = export.shapes(export.onnx, [export.onnx.widest_profile], mode)
    input_shapes = export.onnx.input_shapes
    optimal = shapes.all
    ranges: list[Profile] = []
    if isinstance(shapes, ExactShapes):
        optimal = []
        ends = [shapes.decodes, shapes.prefills] if shapes.chunk > 1 else [shapes.decodes]
        for shortest, longest in ends:
            optimal.append(shapes.at((shortest.past + longest.past) // 2, shortest.tokens))
            largest = input_shapes(longest)
            ranges.append({n: (size, largest[n]) for n, size in input_shapes(shortest).items()})
    return OnnxRecipe(
        path=export.path,
        identity=export.identity,
        merged=bool(export.fixed_inputs),
        profiles=[input_shapes(shape) for shape in optimal],
        ranges=ranges,
    )


class Plans:
    """Finds or builds the TensorRT plan for each mode of an export.

    An engine is one plan for all modes. An ONNX file is built for each mode that is tried.
    """

    def __init__(self, gpu: Gpu, export: Export) -> None:
        self._export = export
        folder = default_folder(str(export.path or IN_MEMORY_ENGINES)) / PLANS
        mark_used(folder.parent)
        self.programs = Programs(gpu, folder, weight_bytes=0)
        self._mode_file = self.programs.cache.folder / f"{NAME}.mode"
        if export.path is None:
            self.programs.add_plan(NAME, Plan(export.engine))
        elif not export.onnx:
            try:
                self._load(export.path, export_recipe(export))
            except Rejected as error:
                raise TrtgenError(
                    f"{export.path}: {error.args[0]}\nA plan runs only on the TensorRT flavour and "
                    "version that built it. Install that one, build it again with this one, or "
                    "give trtgen its ONNX file."
                ) from error

    def loaded(self, mode: Mode = PADDED) -> Loaded:
        if self._export.path and self._export.onnx:
            if refused := self.programs.plans.pop(NAME, None):
                refused.close()
            self._load(self._export.path, export_recipe(self._export, mode))
        return self.programs.plans[NAME]

    def modes(self) -> list[Mode]:
        """List the modes with the one that worked last time first, so no other is built again."""
        with suppress(OSError):
            last_mode = self._mode_file.read_bytes()
            return sorted(MODES, key=lambda mode: self._fingerprint(mode) != last_mode)
        return list(MODES)

    def save(self, mode: Mode) -> None:
        self.programs.save()
        if self._export.onnx:
            with suppress(OSError):
                self._mode_file.write_bytes(self._fingerprint(mode))

    def _fingerprint(self, mode: Mode) -> bytes:
        setting = f"{tensorrt.version()} {self._export!r} {mode}".encode()
        return hashlib.sha256(setting + self._export.identity).digest()

    def _load(self, path: Path, recipe: Recipe) -> None:
        def use(name: str, built: Built) -> None:
            engine, kernels = built
            self.programs.add_plan(name, Plan(engine or _read(path), kernels))

        self.programs.cache.load({NAME: recipe}, use)


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise TrtgenError(f"Cannot read {path}: {error}") from error
