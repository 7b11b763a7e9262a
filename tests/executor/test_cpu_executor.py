from types import SimpleNamespace

import numpy as np

from trtgen.executor.cpu.executor import CpuExecutor
from trtgen.executor.cpu.runner import OpaqueRunner
from trtgen.executor.limits import Limits
from trtgen.kernels.span import Span, own_blocks
from trtgen.step.batch import Batch


class Uniform(OpaqueRunner):
    vocabulary = 5
    limits = Limits(64, 1, num_blocks=1)

    def forward(self, spans):
        return np.zeros((len(spans), self.vocabulary), np.float32)


def test_one_late_step_does_not_make_the_model_seem_slow(monkeypatch):
    executor = CpuExecutor(Uniform())
    for seconds in (2, 2, 2, 2, 90):
        # The forward pass and the sampler take half each. The wait between does not count.
        clock = SimpleNamespace(
            perf_counter=iter([0, seconds / 2, 100, 100 + seconds / 2]).__next__
        )
        monkeypatch.setattr("trtgen.executor.cpu.executor.time", clock)
        executor.submit(Batch([Span([1], 0, own_blocks(1), 1)]))
    assert executor.seconds(1) == 2
