"""Choosing how to drive an export: the first mode that passes the probe."""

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
    """What `attempt` returns for the first mode that it does not refuse."""
    refusals: dict[Mode, CannotDrive] = {}
    for mode in modes:
        if mode.chunks == "never" and any(isinstance(e, Inconsistent) for e in refusals.values()):
            continue  # single tokens would pass only as nothing is left to compare them with
        try:
            return attempt(mode)
        except CannotDrive as error:
            refusals[mode] = error.with_traceback(None)
        except TrtgenError as error:  # its class is lost if it comes from the builder's process
            if isinstance(error, DeviceError) or f"could not {PARSE}" in str(error):
                raise  # no other shape would help
            refusals[mode] = CannotDrive(str(error).removesuffix(CURE).strip().rstrip("."))
        log.debug("The export does not run in %s: %s.", mode, refusals[mode].reason)

    padded = refusals.pop(PADDED)
    # Otherwise the plainest modes say the most, as they ask the least.
    plainest = [e for mode, e in refusals.items() if mode.chunks == "never" and not mode.least_past]
    exact = [e for e in refusals.values() if isinstance(e, Inconsistent)][:1] or plainest
    reasons = "; or ".join(dict.fromkeys(error.reason for error in exact))
    raise CannotDrive(
        f"with a padded past, {padded.reason}. At its exact length, {reasons}", exact[-1].way_out
    )


def try_out(signature: Signature, shapes: Shapes, run: Run) -> Logits:
    """Probe from the host. The shortest padded past is enough to choose by."""
    if not isinstance(shapes, ExactShapes):
        shapes = Shapes(1, min(shapes.max_context, FIRST_WINDOW), shapes.chunk)
    executor = CpuExecutor(model := OnHost(signature, shapes, run))
    executor.start(replace(model.limits, blocks=1))
    return check_export(executor, shapes, shapes.decodes, signature)
