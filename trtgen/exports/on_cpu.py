"""A user's ONNX export as the CPU executor's model."""

from trtgen.backends.ort import open_file
from trtgen.errors import TrtgenError
from trtgen.exports.export import Export
from trtgen.exports.modes import first_mode, try_out
from trtgen.exports.on_host import Arrays, OnHost
from trtgen.exports.shapes import Mode, Shapes
from trtgen.exports.signature import Shape


class ExportOnCpu(OnHost):
    def __init__(self, export: Export) -> None:
        if not (export.path and export.onnx):
            raise TrtgenError(
                "A TensorRT engine runs only on a GPU. On the CPU, use its ONNX file."
            )
        signature, session = export.onnx, open_file(export.path)

        def run(shape: Shape, inputs: Arrays) -> Arrays:
            return session(inputs | export.flags)

        def attempt(mode: Mode) -> Shapes:
            shapes = export.shapes(signature, [signature.anything], mode)
            try_out(signature, shapes, run)
            return shapes

        super().__init__(signature, first_mode(attempt), run)
