"""The cache of TensorRT plans and compiled kernels in an engine folder.

Each entry is a zip file with the members "key", "code" and "extra". An entry that is missing, stale
or damaged is built again, so deleting the cache costs only time.
"""

import hashlib
import re
import uuid
import zipfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from trtgen.engine import compiler
from trtgen.engine.compiler import Built, Recipe
from trtgen.errors import TrtgenError
from trtgen.kernels.compile import Target
from trtgen.reporting import log


class PlanCache:
    """The plans and compiled kernels for one model of GPU."""

    def __init__(self, folder: Path, target: Target, children: int) -> None:
        self.folder = folder / re.sub(r"\W+", "-", target.name)
        self._target = target
        self._children = children
        # Each new entry's key and content, by name.
        self._unsaved: dict[str, tuple[bytes, Built]] = {}

    @property
    def is_new(self) -> bool:
        """Tell whether something was built that has not been saved."""
        return bool(self._unsaved)

    def load(self, recipes: Mapping[str, Recipe], use: Callable[[str, Built], None]) -> None:
        """Call `use` with each recipe's result. A cached result that `use` refuses is rebuilt."""
        keys = {name: hashlib.sha256(recipe.key()).digest() for name, recipe in recipes.items()}
        missing = dict(recipes)
        for name, key in keys.items():
            if saved := self._read(name, key):
                with suppress(TrtgenError):  # For example, after a change of driver.
                    use(name, saved)
                    del missing[name]
        results = compiler.build_all(list(missing.values()), self._target, self._children)
        for name, built in zip(missing, results, strict=True):
            use(name, built)
            self._unsaved[name] = keys[name], built

    def save(self, extras: Mapping[str, Callable[[], bytes]]) -> None:
        """Write the new entries. Call this only after their results have passed the check at load.

        For a plan, `extras` gives the kernels that TensorRT-RTX has compiled for it by now. A
        read-only folder gives only a warning.
        """
        unsaved = self._unsaved
        self._unsaved = {}
        partial = self.folder / f"{uuid.uuid4().hex}.partial"
        try:
            for name, (key, (code, extra)) in unsaved.items():
                if name in extras:
                    extra = extras[name]() or extra
                self.folder.mkdir(parents=True, exist_ok=True)
                with zipfile.ZipFile(partial, "w") as file:
                    file.writestr("key", key)
                    file.writestr("code", code)
                    file.writestr("extra", extra)
                partial.replace(self.folder / f"{name}.plan")
        except OSError as error:
            log.warning(f"The plans will be built again next time, as saving them failed: {error}")
            with suppress(OSError):
                partial.unlink()

    def _read(self, name: str, key: bytes) -> Built | None:
        # Damage to a zip file's header can surface as nearly any exception.
        with suppress(Exception), zipfile.ZipFile(self.folder / f"{name}.plan") as file:
            if file.read("key") == key:
                return file.read("code"), file.read("extra")
        return None
