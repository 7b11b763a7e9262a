from types import SimpleNamespace

from tests.core.simulation import HashModel
from trtgen.executor.cpu.executor import CpuExecutor
from trtgen.executor.limits import Limits
from trtgen.kernels.span import Span, own_blocks
from trtgen.step.batch import Batch


def test_one_late_step_does_not_make_the_model_seem_slow(monkeypatch):
    """A draft model that seems slow never runs again, and so is never timed again."""
    executor = CpuExecutor(HashModel(limits := Limits(64, 1, blocks=1), mistakes=False))
    executor.start(limits)
    for seconds in (2, 2, 2, 2, 90):
        # The forward pass and the sampler take half each. The wait between does not count.
        clock = SimpleNamespace(
            perf_counter=iter([0, seconds / 2, 100, 100 + seconds / 2]).__next__
        )
        monkeypatch.setattr("trtgen.executor.cpu.executor.time", clock)
        executor.submit(Batch([Span([1], 0, own_blocks(1), 1)]))
    assert executor.seconds(1) == 2
