import numpy as np

from trtgen.core.pacing import DRIFT, MARGIN, Pacer


def released(sampled, ready):
    pacer = Pacer()
    return np.maximum(
        ready, [pacer.release_time(*times) for times in zip(sampled, ready, strict=True)]
    )


def test_uneven_host_work_is_hidden_although_the_clocks_drift():
    sampled = np.arange(5000) * 400e-6
    ready = 77 + sampled * (1 + 50e-6) + np.random.default_rng(0).uniform(0, 0.8 * MARGIN, 5000)
    times = released(sampled, ready)
    assert np.diff(times).max() <= 400e-6 + DRIFT + 1e-9
    assert (times - ready)[1:].max() <= MARGIN + 1e-9
    assert times[0] - ready[0] <= MARGIN + 1e-9


def test_late_tokens_are_not_held():
    sampled = np.arange(100) * 400e-6
    ready = sampled + np.where(np.arange(100) < 50, 0, 5e-3)
    np.testing.assert_array_equal(released(sampled, ready)[50:], ready[50:])
