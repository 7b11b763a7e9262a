"""When a step speculates. The device proposes and accepts, and the host learns the result later.

A speculative step is paid for in advance, as if all its proposals were rejected, and each accepted
one earns a step back. Without credit, steps are plain. That bounds the loss, whatever the text.
"""

from trtgen.graph.shapes import Shape
from trtgen.runtime.executor import Executor
from trtgen.runtime.prospects import ALLOWANCE
from trtgen.runtime.request import Slot


def choose(executor: Executor, running: list[Slot], plain: Shape) -> Shape:
    """The shape of the next step, for which the slots are charged."""
    buckets = executor.buckets
    length = max(slot.reach for slot in running) + 1 + buckets.proposals
    # The steps that are launched before its result is known must stay within the limits too.
    room = min(min(slot.valid_up_to for slot in running), buckets.max_context) - executor.depth
    shape = buckets.verify(len(running), length) if length < room else None
    if shape and _may_pay(executor, running, cost := _cost(executor, shape, plain)):
        for slot in running:
            slot.prospects.earn(1 - cost)
            slot.unsure += buckets.proposals
        return shape
    for slot in running:
        slot.prospects.earn(ALLOWANCE)
    return plain


def settle(slot: Slot, shape: Shape, accepted: int) -> None:
    slot.prospects.earn(accepted)
    slot.cached += accepted
    slot.unsure -= shape.tokens - 1
    if not slot.request.done:
        slot.request.proposed += shape.tokens - 1
        slot.request.accepted += accepted


def _cost(executor: Executor, shape: Shape, plain: Shape) -> float:
    """In plain steps. Until both have been timed, it is worth a try."""
    seconds = executor.seconds
    return seconds[shape] / seconds[plain] if shape in seconds and plain in seconds else 1


def _may_pay(executor: Executor, running: list[Slot], cost: float) -> bool:
    most = min(1 + executor.buckets.proposals, max(slot.remaining for slot in running))
    if most <= cost or sum(slot.prospects.credit for slot in running) < 0:
        return False
    return executor.drafts or any(slot.prospects.repeats(slot.tokens) for slot in running)
