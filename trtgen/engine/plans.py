"""The plan cache. Anything in it can be lost: a missing, stale or damaged plan is built again."""

import hashlib
import re
import uuid
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import repeat
from pathlib import Path

from trtgen.engine import compiler, tensorrt
from trtgen.engine.folder import Engine
from trtgen.engine.tensorrt import Plan
from trtgen.graph.shapes import Shape
from trtgen.reporting import log, progress


class PlanCache:
    """An engine's plans for one model of GPU."""

    def __init__(self, engine: Engine, gpu_name: str) -> None:
        self.folder = engine.folder / "plans" / re.sub(r"\W+", "-", gpu_name)
        self._graphs = {s: engine.graph(s).SerializeToString() for s in engine.buckets.shapes}
        self._target = f"{tensorrt.version()} on {gpu_name}".encode()

    def read(self, shape: Shape) -> Plan | None:
        # Damage to a zip file's header can surface as nearly any exception.
        with suppress(Exception), zipfile.ZipFile(self._path(shape)) as file:
            if file.read("key") == self._key(shape):
                return Plan(*map(file.read, Plan._fields))
        return None

    def build(self, shapes: list[Shape], gpu_uuid: str, free_bytes: int) -> dict[Shape, Plan]:
        graphs = [self._graphs[shape] for shape in shapes]
        pool = ThreadPoolExecutor(compiler.workers(free_bytes))
        try:
            built = pool.map(compiler.compile_plan, graphs, repeat(gpu_uuid))
            return dict(zip(shapes, progress(built, "Building plans", len(shapes)), strict=True))
        finally:
            pool.shutdown(cancel_futures=True)

    def write(self, plans: dict[Shape, Plan]) -> None:
        """Keep plans that have passed their check. A folder that we cannot write to is no error."""
        partial = self.folder / f"{uuid.uuid4().hex}.partial"
        try:
            for shape, plan in plans.items():
                self.folder.mkdir(parents=True, exist_ok=True)
                with zipfile.ZipFile(partial, "w") as file:
                    for name, content in {"key": self._key(shape), **plan._asdict()}.items():
                        file.writestr(name, content)
                partial.replace(self._path(shape))
        except OSError as error:
            log.warning(f"The plans will be built again next time, as saving them failed: {error}")
            with suppress(OSError):
                partial.unlink()

    def _key(self, shape: Shape) -> bytes:
        return self._target + b" " + hashlib.sha256(self._graphs[shape]).hexdigest().encode()

    def _path(self, shape: Shape) -> Path:
        return self.folder / f"{shape}.plan"
