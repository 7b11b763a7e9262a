"""A user's ONNX export on the CPU, in ONNX Runtime."""

from trtgen.backends.ort import open_file
from trtgen.errors import TrtgenError
from trtgen.exports.export import Export
from trtgen.exports.modes import first_mode, probe_from_host
from trtgen.exports.on_host import Arrays, OnHost
from trtgen.exports.shapes import Mode, Shapes
from trtgen.exports.signature import Shape


class ExportOnCpu(OnHost):
    def __init__(self, export: Export) -> None:
        if not (export.path and export.onnx):
            raise TrtgenError(
                "A TensorRT engine runs only on a GPU. On the CPU, use its ONNX file."
            )
        signature = export.onnx
        session = open_file(export.path)

        def run(shape: Shape, inputs: Arrays) -> Arrays:
            return session(inputs | export.fixed_inputs)

        def attempt(mode: Mode) -> Shapes:
            shapes = export.shapes(signature, [signature.widest_profile], mode)
            probe_from_host(signature, shapes, run)
            return shapes

        super().__init__(signature, first_mode(attempt), run)
