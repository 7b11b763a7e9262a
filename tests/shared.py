"""Sharing built plans between the tests and the workers of a run."""

import hashlib
import pickle
from contextlib import ExitStack, suppress

from filelock import FileLock, Timeout


def built_once(folder, build_all, recipes, target, children):
    """`build_all`, for only those recipes that no worker has built or is building."""
    folder.mkdir(parents=True, exist_ok=True)
    keys = (target.name.encode() + recipe.key() for recipe in recipes)
    paths = [folder / hashlib.sha256(key).hexdigest() for key in keys]
    while missing := {p: r for p, r in zip(paths, recipes, strict=True) if not p.exists()}:
        with ExitStack() as locks:
            mine = {}
            for path, recipe in missing.items():
                with suppress(Timeout):  # it waits only while it holds no lock
                    wait = 0 if mine or path != next(reversed(missing)) else -1
                    lock = FileLock(path.with_suffix(".lock"), timeout=wait)
                    with ExitStack() as held:
                        held.enter_context(lock)
                        if not path.exists():
                            mine[path] = recipe
                            locks.push(held.pop_all())
            for path, built in zip(
                mine, build_all([*mine.values()], target, children), strict=True
            ):
                path.with_suffix(".partial").write_bytes(pickle.dumps(built))
                path.with_suffix(".partial").replace(path)
    return [pickle.loads(path.read_bytes()) for path in paths]
