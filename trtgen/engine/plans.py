"""The plan cache. Anything in it can be lost: a missing, stale or damaged plan is built again."""

import hashlib
import os
import re
import uuid
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Generic, TypeVar

from trtgen.backends import tensorrt
from trtgen.backends.tensorrt import Plan
from trtgen.engine import compiler
from trtgen.reporting import in_parallel, log

K = TypeVar("K")


class PlanCache(Generic[K]):
    """Plans for one model of GPU. `graphs` has what each is built from, or what identifies that."""

    def __init__(self, folder: Path, gpu_name: str, graphs: Mapping[K, bytes]) -> None:
        self.folder = folder / re.sub(r"\W+", "-", gpu_name)
        self._graphs = graphs
        self._target = f"{tensorrt.version()} on {gpu_name}, {os.getenv(tensorrt.TF32)}".encode()

    def read(self, name: K) -> Plan | None:
        # Damage to a zip file's header can surface as nearly any exception.
        with suppress(Exception), zipfile.ZipFile(self._path(name)) as file:
            if file.read("key") == self._key(name):
                return Plan(*map(file.read, Plan._fields))
        return None

    def build(self, names: list[K], gpu_uuid: str, workers: int) -> dict[K, Plan]:
        def compile_one(name: K) -> Plan:
            return compiler.compile_plan(self._graphs[name], gpu_uuid)

        plans = in_parallel(compile_one, names, "Building plans", workers)
        return dict(zip(names, plans, strict=True))

    def write(self, plans: dict[K, Plan]) -> None:
        """Keep plans that have passed their check. A folder that we cannot write to is no error."""
        partial = self.folder / f"{uuid.uuid4().hex}.partial"
        try:
            for name, plan in plans.items():
                self.folder.mkdir(parents=True, exist_ok=True)
                with zipfile.ZipFile(partial, "w") as file:
                    for part, content in {"key": self._key(name), **plan._asdict()}.items():
                        file.writestr(part, content)
                partial.replace(self._path(name))
        except OSError as error:
            log.warning(f"The plans will be built again next time, as saving them failed: {error}")
            with suppress(OSError):
                partial.unlink()

    def _key(self, name: K) -> bytes:
        return self._target + b" " + hashlib.sha256(self._graphs[name]).hexdigest().encode()

    def _path(self, name: K) -> Path:
        return self.folder / f"{name}.plan"
