import numpy as np
import pytest

from trtgen import TrtgenError
from trtgen.engine.folder import Engine
from trtgen.executor.devices import open_executor
from trtgen.executor.checks import check_plan, without_outliers


def test_only_a_rare_and_finite_error_is_an_outlier():
    assert without_outliers([0.1, 9, 0.2]) == 0.2
    assert without_outliers([0.1] * 990 + [9] * 10) == 0.1
    assert without_outliers([0.1] * 989 + [9] * 11) == 9
    assert np.isnan(without_outliers([0.1] * 999 + [np.inf]))


def test_the_check_reaches_late_positions(tiny_engine):
    engine = Engine(tiny_engine)
    executor = open_executor(engine, None)
    executor._network._constants["rope.sin"][520:] = 0
    for shape in engine.buckets.shapes:
        if shape.window <= 520:
            check_plan(executor, engine, shape)
        else:
            with pytest.raises(TrtgenError, match=f"{shape} is refused"):
                check_plan(executor, engine, shape)
