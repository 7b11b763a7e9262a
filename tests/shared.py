"""Sharing built plans and kernels between the tests and the workers of a run."""

import hashlib
import os
import pickle
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from filelock import FileLock, Timeout

from trtgen.backends import tensorrt
from trtgen.child import Worker


class SharedBuilds:
    """Builds each recipe once for all processes that use `folder`.

    A child takes longer to start than to build a tiny plan, so the children stay until `close`.
    """

    def __init__(self, folder):
        self._folder = folder
        # A child keeps the setting for TF32 with which it started, so that setting is the key.
        self._idle_children = defaultdict(list)

    def build_all(self, recipes, target, children):
        """Stand in for `compiler.build_all`."""
        paths = [self.path_of(recipe, target) for recipe in recipes]
        missing = dict(zip(paths, recipes, strict=True))
        build = partial(self._build_in_a_child if children else _build_here, target=target)
        pool = ThreadPoolExecutor(max(children, 1))
        try:
            # The first round skips what another worker is building, and the second waits for it.
            for timeout in 0, -1:
                missing = {path: recipe for path, recipe in missing.items() if not path.exists()}
                list(pool.map(partial(_store, build, timeout), missing, missing.values()))
        finally:
            pool.shutdown(cancel_futures=True)
        return [pickle.loads(path.read_bytes()) for path in paths]

    def path_of(self, recipe, target):
        return self._folder / target.name / hashlib.sha256(recipe.key()).hexdigest()

    def close(self):
        for children in self._idle_children.values():
            while children:
                children.pop().close()

    def _build_in_a_child(self, recipe, target):
        idle = self._idle_children[os.getenv(tensorrt.TF32)]
        try:
            child = idle.pop()
        except IndexError:
            child = Worker(cure=tensorrt.CURE)
        try:
            built = child.call(recipe.build, target)
        except BaseException:  # A failure may have harmed the child.
            child.close()
            raise
        idle.append(child)
        return built


def _build_here(recipe, target):
    return recipe.build(target)


def _store(build, timeout, path, recipe):
    path.parent.mkdir(parents=True, exist_ok=True)
    with suppress(Timeout), FileLock(path.with_suffix(".lock"), timeout=timeout):
        if not path.exists():
            path.with_suffix(".partial").write_bytes(pickle.dumps(build(recipe)))
            path.with_suffix(".partial").replace(path)
