"""Running one of trtgen's functions in a fresh Python process."""

import os
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence


def run_in_child(
    function: Callable[..., None],
    *arguments: str,
    stdin: bytes = b"",
    variables: Mapping[str, str] = {},
    under: Sequence[str] = (),
    timeout: float | None = None,
) -> subprocess.CompletedProcess[bytes]:
    """The child ends with status 1 and the message alone if `function` raises a TrtgenError."""
    script = (
        f"import sys, trtgen, {function.__module__} as module\n"
        f"try: module.{function.__name__}(*sys.argv[1:])\n"
        "except trtgen.TrtgenError as error: sys.exit(str(error))"
    )
    return subprocess.run(
        [*under, sys.executable, "-P", "-c", script, *arguments],
        input=stdin,
        capture_output=True,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **variables},
        timeout=timeout,
    )


def failure(child: subprocess.CompletedProcess[bytes]) -> str:
    """Why a child failed."""
    message = child.stderr.decode(errors="replace").strip()[-2000:]
    return (
        message if child.returncode == 1 else f"It died with status {child.returncode}. {message}"
    )
