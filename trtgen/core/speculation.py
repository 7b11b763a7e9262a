"""The speculation policy: how many draft tokens a step should have."""

from trtgen.executor.protocol import DrafterInfo, Executor

PRIOR_RATE = 0.7  # The acceptance rate that is assumed until one has been measured.
PRIOR_WEIGHT = 1.0  # The number of measurements that this assumption counts as.
# The number of measurements that a draft position inherits from the position before it.
INHERITED_WEIGHT = 8.0
DECAY = 0.99  # What is left of a measurement's weight after each step that speculates.
MARGIN = 1.05  # Another number of drafts must be this much better, so that steps keep their shape.
TRUSTED_WEIGHT = 16.0  # The number of measurements that show a drafter to be good.

PROBE_STEPS = 4  # A probe has this many steps. The first only proposes, and the others verify.
PROBE_SHARE = 0.015  # Probes take at most this share of the decoding time.
MAX_BACKOFF = 4  # Probes become up to this many times rarer while they fail.


class Acceptance:
    """Recent acceptance by draft position, each given that all earlier drafts were accepted."""

    def __init__(self, max_drafts: int) -> None:
        self._num_tried = [0.0] * max_drafts
        self._num_accepted = [0.0] * max_drafts

    @property
    def weight(self) -> float:
        return self._num_tried[0]

    def observe(self, num_drafts: int, num_accepted: int) -> None:
        for position in range(num_accepted):
            self._num_tried[position] += 1
            self._num_accepted[position] += 1
        if num_accepted < num_drafts:
            self._num_tried[num_accepted] += 1

    def fade(self, factor: float) -> None:
        self._num_tried = [count * factor for count in self._num_tried]
        self._num_accepted = [count * factor for count in self._num_accepted]

    def expected(self) -> list[float]:
        """Return the expected number of accepted drafts for each number of drafts from 0 on.

        A position with few measurements is assumed to be like the position before it.
        """
        totals = [0.0]
        rate = PRIOR_RATE
        weight = PRIOR_WEIGHT
        chance = 1.0
        for num_tried, num_accepted in zip(self._num_tried, self._num_accepted, strict=True):
            rate = (num_accepted + rate * weight) / (num_tried + weight)
            weight = INHERITED_WEIGHT
            chance *= rate
            totals.append(totals[-1] + chance)
        return totals


class SpeculationPolicy:
    """Chooses the number of drafts that gives the most tokens per second, which may be none.

    While drafts do not pay, a short probe now and then measures the acceptance again.
    """

    def __init__(self, executor: Executor, drafter: DrafterInfo) -> None:
        self._executor = executor
        self._drafter = drafter
        self._acceptance = Acceptance(max(drafter.choices))
        self._expected = self._acceptance.expected()
        self._is_outdated = False  # There are measurements that `_expected` lacks.
        self._is_good = False  # Drafts are known to pay for a lone sequence.
        self._num_drafts = 0

        self._probe_credit = 0.0  # The seconds that probes may still spend.
        self._probe_steps_left = 0
        self._backoff = 1

    def observe(self, num_drafts: int, num_accepted: int) -> None:
        """Note the result of one span that verified drafts."""
        self._acceptance.observe(num_drafts, num_accepted)
        self._is_outdated = True

    def max_drafts(self, num_sequences: int) -> int:
        """Return the largest choice for which a step has the rows of logits, or 0."""
        return max(self._choices(num_sequences), default=0)

    def keeps_drafter_updated(self) -> bool:
        """Whether steps without drafts should still fill the drafter's cache, for later use."""
        return self._is_good or self._drafter.is_fixed or self._drafter.looks_up

    def choose(
        self, num_sequences: int, share_with_drafts: float = 1.0, after_prompt: bool = False
    ) -> int:
        """Return the number of drafts for the next step. Call this once for each step."""
        choices = self._choices(num_sequences)
        if not choices:
            return 0
        if self._drafter.is_fixed:
            return choices[0]
        if self._is_outdated:
            self._update_estimates()

        costs = {count: self._cost(num_sequences, count) for count in choices}
        speedups = {0: 1.0}
        for count, cost in costs.items():
            speedups[count] = (1 + share_with_drafts * self._expected[count]) / cost
        best = max(speedups, key=speedups.__getitem__)
        current = speedups.get(self._num_drafts, 0.0)
        if current < 1 or speedups[best] > MARGIN * current:
            self._num_drafts = best
        if self._num_drafts:
            self._probe_steps_left = 0
            return self._num_drafts

        # Probe with the fewest drafts that would pay if they were all accepted.
        self._probe_credit += PROBE_SHARE * self._executor.seconds(num_sequences)
        for count, cost in costs.items():
            if 1 + share_with_drafts * count > MARGIN * cost:
                return count if self._probes(num_sequences, cost, after_prompt) else 0
        return 0

    def _choices(self, num_sequences: int) -> list[int]:
        rows_each = self._executor.limits.max_rows // num_sequences
        return [count for count in self._drafter.choices if count < rows_each]

    def _cost(self, num_sequences: int, num_drafts: int) -> float:
        """Return the time of a speculative step, in plain steps."""
        seconds = self._executor.speculative_seconds(num_sequences, num_drafts)
        return seconds / self._executor.seconds(num_sequences)

    def _update_estimates(self) -> None:
        self._is_outdated = False
        self._acceptance.fade(DECAY)
        self._expected = self._acceptance.expected()
        pays = any(1 + self._expected[n] > MARGIN * self._cost(1, n) for n in self._choices(1))
        self._is_good = pays and (self._is_good or self._acceptance.weight >= TRUSTED_WEIGHT)
        if self._is_good:
            self._backoff = 1

    def _probes(self, num_sequences: int, cost: float, after_prompt: bool) -> bool:
        """Whether this step is part of a probe, which the plain steps before it have paid for."""
        if not self._probe_steps_left:
            price = PROBE_STEPS * (cost - 1) * self._executor.seconds(num_sequences)
            # The drafter's cache has no holes right after a prompt, so that is the best moment.
            patience = self._backoff if after_prompt else 2 * self._backoff
            if self._probe_credit < patience * price:
                return False
            self._probe_credit = 0.0
            self._probe_steps_left = PROBE_STEPS
            self._backoff = min(2 * self._backoff, MAX_BACKOFF)
            # Old measurements must not outweigh the few that the probe makes.
            self._acceptance.fade(PROBE_STEPS / max(self._acceptance.weight, PROBE_STEPS))
        self._probe_steps_left -= 1
        return True
