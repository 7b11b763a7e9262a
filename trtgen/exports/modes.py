"""Choosing how to run an export: the first `Mode` that passes the checks in probe.py."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from trtgen.backends.tensorrt import CURE, PARSE
from trtgen.errors import DeviceError, TrtgenError
from trtgen.executor.cpu.executor import CpuExecutor
from trtgen.exports.on_host import OnHost, Run
from trtgen.exports.probe import Inconsistent, Logits, check_export
from trtgen.exports.shapes import FIRST_WINDOW, MODES, PADDED, ExactShapes, Mode, Shapes
from trtgen.exports.signature import CannotDrive, Signature
from trtgen.reporting import log

T = TypeVar("T")


def first_mode(attempt: Callable[[Mode], T], modes: Sequence[Mode] = MODES) -> T:
    """Return the result of `attempt` for the first mode that it does not refuse."""
    refusals: dict[Mode, CannotDrive] = {}
    for mode in modes:
        if mode.chunks == "never" and any(isinstance(e, Inconsistent) for e in refusals.values()):
            continue  # Single tokens would pass only because nothing is left to compare them with.
        try:
            return attempt(mode)
        except CannotDrive as error:
            refusals[mode] = error.with_traceback(None)
        except TrtgenError as error:  # An error from the builder's process has lost its class.
            if isinstance(error, DeviceError) or f"could not {PARSE}" in str(error):
                raise  # No other shape would help.
            refusals[mode] = CannotDrive(str(error).removesuffix(CURE).strip().rstrip("."))
        log.debug("The export does not run in %s: %s.", mode, refusals[mode].reason)
    raise _summary(refusals)


def _summary(refusals: dict[Mode, CannotDrive]) -> CannotDrive:
    """Explain why neither a padded past nor the exact length works."""
    padded = refusals.pop(PADDED)
    inconsistent = [error for error in refusals.values() if isinstance(error, Inconsistent)]
    # The plainest modes ask the least of an export, so their refusals say the most.
    plainest = [e for mode, e in refusals.items() if mode.chunks == "never" and not mode.min_past]
    exact = inconsistent[:1] or plainest
    reasons = "; or ".join(dict.fromkeys(error.reason for error in exact))
    return CannotDrive(
        f"with a padded past, {padded.reason}. At its exact length, {reasons}", exact[-1].way_out
    )


def probe_from_host(signature: Signature, shapes: Shapes, run: Run) -> Logits:
    """Probe an export through arrays on the host. The shortest padded past is enough."""
    if not isinstance(shapes, ExactShapes):
        shapes = Shapes(1, min(shapes.max_context, FIRST_WINDOW), shapes.chunk)
    model = OnHost(signature, shapes, run)
    executor = CpuExecutor(model)
    executor.start(replace(model.limits, num_blocks=1))
    return check_export(executor, shapes, shapes.decodes, signature)
