"""The steps that are queued on the device.

A masked step is one that samples under grammar masks. It needs the tokens of the step before it,
but only for sampling. So it is submitted without its masks, and they are computed while its forward
pass runs. Readers get the earlier tokens first, so that a slow mask does not show in their gaps.
"""

from collections import deque

from trtgen.core.scheduler import Scheduler
from trtgen.core.sequence import Sequence
from trtgen.core.step import Step
from trtgen.executor.protocol import Executor

# A host that is late because it has so many tokens to hand out would only get later with a deeper
# queue, and hand them out in bursts.
MAX_SAMPLES_IN_FLIGHT = 1024


class StepQueue:
    """Submits a scheduler's steps to an executor, and gives the scheduler their results.

    After an exception in any method, the executor must be reset and this queue replaced.
    """

    def __init__(self, executor: Executor, scheduler: Scheduler) -> None:
        self._executor = executor
        self._scheduler = scheduler
        self.steps: deque[Step] = deque()  # They are submitted and not yet collected.
        self.seconds = 0.0  # An estimate of their time on the device.
        self.needs_masks = False  # The last step waits for masks, so none can be queued after it.

    def collect(self, unfinished: dict[int, Sequence]) -> int:
        """Collect the finished steps and return their number.

        The sequences that end with those steps are removed from `unfinished`.
        """
        if self.needs_masks:
            self._send_masks()
        num_collected = 0
        while len(self.steps) > self.needs_masks and self._executor.ready():
            step = self.steps.popleft()
            self.seconds -= step.seconds
            for sequence in self._scheduler.update(step, self._executor.collect()):
                unfinished.pop(sequence.request.id, None)
            num_collected += 1
        return num_collected

    def fill(self, seconds: float) -> None:
        """Submit steps until the device has this much work, and at least two steps."""
        steps = self.steps
        depth_before = len(steps)
        while len(steps) < self._executor.depth and not self.needs_masks:
            if steps and steps[-1].batch.borrows_logits:
                break
            if len(steps) >= 2 and self.seconds >= seconds:
                break
            if len(steps) > 2 and len(steps) * len(steps[-1].sequences) >= MAX_SAMPLES_IN_FLIGHT:
                break
            if len(steps) > depth_before + 1 and self._executor.ready():
                break  # Tokens that have arrived meanwhile go before a deeper queue.
            step = self._scheduler.schedule()
            if not step:
                break
            self._executor.submit(step.batch)
            steps.append(step)
            self.seconds += step.seconds
            if step.batch.masked:
                self._send_masks()

    def _send_masks(self) -> None:
        """Send the last step's masks, unless earlier steps have yet to be collected."""
        self.needs_masks = len(self.steps) > 1
        if not self.needs_masks:
            self._executor.sample(self.steps[0].masks(self._executor.drafts))
