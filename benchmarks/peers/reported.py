"""The work in NVIDIA/TensorRT issue 3085: an engine of its form, with 256 positions."""

from pathlib import Path

from filelock import FileLock

from trtgen.graph.builder import DTYPES
from trtgen.models.checkpoint import Checkpoint

from peers import usual_export
from peers.streaming import Workload

PROMPT_TOKENS, NEW_TOKENS = 56, 200


class Reported(Workload):
    def usual_engine(self) -> Path:
        onnx, plan = self.folder / "reported.onnx", self.folder / "reported.engine"
        with FileLock(self.folder / "reported.lock"):
            checkpoint = Checkpoint(self.model.source)
            if not onnx.exists():
                usual_export.export(checkpoint, DTYPES[self.model.dtype], onnx, reported=True)
            if self.model.device != "cpu" and not plan.exists():
                sizes = self.prompt_tokens, self.prompt_tokens + self.new_tokens
                plan.write_bytes(usual_export.build_plan(onnx, checkpoint.spec, *sizes, True))
        return onnx if self.model.device == "cpu" else plan
