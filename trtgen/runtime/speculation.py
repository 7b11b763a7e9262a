"""When a step is a trial of proposals. The host learns its result only some steps later.

So a trial is paid for in advance, as if all its proposals were rejected, and each accepted one
earns a step back. Without credit, steps are plain. That keeps the loss small, whatever the text.
"""

from trtgen.graph.shapes import DRAFT_CHUNK, Shape, draft_shapes
from trtgen.runtime.executor import Executor
from trtgen.runtime.prospects import ALLOWANCE
from trtgen.runtime.request import Slot


def choose(executor: Executor, running: list[Slot], plain: Shape) -> Shape:
    """The shape of the next step. For a trial, the slots are charged and the draft catches up."""
    trial = _fitting_trial(executor, running)
    if not (trial and _may_pay(executor, running, cost := _cost(executor, trial, plain))):
        for slot in running:
            slot.prospects.earn(ALLOWANCE)
        return plain

    if executor.drafts:
        missed, (chunk, _) = max(slot.reach - slot.drafted for slot in running), draft_shapes(trial)
        for behind in range(missed // DRAFT_CHUNK * DRAFT_CHUNK, 0, -DRAFT_CHUNK):
            executor.catch_up(chunk, behind)
            cost += _cost(executor, chunk, plain)
    for slot in running:
        slot.prospects.earn(1 - cost)
        slot.drafted, slot.unsure = slot.cached, slot.unsure + trial.tokens - 1
    return trial


def settle(slot: Slot, trial: Shape, accepted: int) -> None:
    slot.prospects.earn(accepted)
    slot.cached += accepted
    slot.unsure -= trial.tokens - 1
    if not slot.request.done:
        slot.request.proposed += trial.tokens - 1
        slot.request.accepted += accepted


def _fitting_trial(executor: Executor, running: list[Slot]) -> Shape | None:
    """The steps that are launched before its result is known must stay within the limits too."""
    buckets = executor.buckets
    length = max(slot.reach for slot in running) + 1 + buckets.proposals
    limit = min(buckets.max_context, *(slot.valid_up_to for slot in running))
    allowed = length + executor.depth < limit and all(slot.request.speculates for slot in running)
    return buckets.trial(len(running), length) if allowed else None


def _cost(executor: Executor, shape: Shape, plain: Shape) -> float:
    """In plain steps. On the CPU, which times shapes as they run, those must come first."""
    if plain not in executor.seconds:
        return executor.buckets.proposals + 1
    return executor.seconds.get(shape, 2 * executor.seconds[plain]) / executor.seconds[plain]


def _may_pay(executor: Executor, running: list[Slot], cost: float) -> bool:
    most = min(1 + executor.buckets.proposals, max(slot.remaining for slot in running))
    if most <= cost or sum(slot.prospects.credit for slot in running) < 0:
        return False
    return executor.drafts or any(slot.prospects.repeats(slot.tokens) for slot in running)
