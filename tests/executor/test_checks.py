from dataclasses import replace
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest

from tests.checkpoints import logits_of, save, tiny_model
from tests.loaders import LOADERS, break_bucket, opened
from trtgen import TrtgenError, build
from trtgen.backends import tensorrt
from trtgen.config import LoadConfig
from trtgen.engine.folder import Engine
from trtgen.errors import DamagedEngine
from trtgen.executor.checks import (
    check_engine,
    relative_error,
    replay,
    run,
    without_outliers,
)
from trtgen.executor.limits import BUCKETS
from trtgen.kernels.span import BLOCK_SIZE

FORMAT_1 = Path(__file__).parents[1] / "engine" / "format1"


def test_only_a_rare_and_finite_error_is_an_outlier():
    assert without_outliers(enumerate([0.1, 9, 0.2])) == 0.2
    assert without_outliers(enumerate([0.1] * 990 + [9] * 10)) == 0.1
    assert without_outliers(enumerate([0.1] * 989 + [9] * 11)) == 9
    assert np.isnan(without_outliers(enumerate([0.1] * 999 + [np.inf])))
    assert without_outliers([(7, 9), (7, 8), (8, 0.1), (9, 0.2)]) == 0.2


def test_where_tokens_are_rerouted_most_positions_must_be_wrong():
    assert without_outliers(enumerate([0.1] * 50 + [9] * 50), rerouted=True) == 0.1
    assert without_outliers(enumerate([0.1] * 48 + [9] * 52), rerouted=True) == 9
    assert np.isnan(without_outliers(enumerate([0.1] * 9 + [np.nan]), rerouted=True))


def test_outliers_that_meet_in_a_step_refuse_no_plan(tiny_engine):
    engine = Engine(tiny_engine)
    engine.reference.logits[-4:] *= 2  # under a hundredth of the text, and much of a mixed step
    with opened(LOADERS["cpu"], engine, BUCKETS) as executor:
        check_engine(executor, engine, new_plans=True)
        engine.reference.logits[-40:] *= 2
        with pytest.raises(TrtgenError, match="refused"):
            check_engine(executor, engine, new_plans=True)


def test_the_check_reaches_late_positions(tiny_engine):
    engine = Engine(tiny_engine)
    tokens, columns, expected = engine.reference
    with opened(LOADERS["cpu"], engine, BUCKETS) as executor:
        check_engine(executor, engine, new_plans=True)
        executor.model.memory.arrays["rope"][520:] = 0
        with pytest.raises(TrtgenError, match="refused: in the check text"):
            check_engine(executor, engine, new_plans=True)
        for name, replayed in replay(executor, tokens.tolist()):
            assert max(relative_error(x[columns], expected[at]) for at, x in replayed) > 0.01, name


@pytest.mark.parametrize("size", [1, 8, 16, 64, 128, 384, 2048])
def test_a_fault_in_one_bucket_is_refused(size, checkpoint, monkeypatch):
    """The text is as short as that of a large model."""
    monkeypatch.setattr("trtgen.engine.reference.MAX_MULTIPLICATIONS", 0)
    engine = Engine(build(checkpoint, dtype="float32"))
    assert len(engine.reference.tokens) >= 3 * BLOCK_SIZE
    break_bucket(monkeypatch, size)
    with opened(LOADERS["gpu-lowering"], engine, BUCKETS) as executor:
        check_engine(executor, engine, new_plans=False)
        with pytest.raises(TrtgenError, match="plans are refused"):
            check_engine(executor, engine, new_plans=True)


def test_experts_that_a_token_does_not_meet_do_not_shorten_the_text(tmp_path, monkeypatch):
    monkeypatch.setattr("trtgen.engine.reference.MAX_MULTIPLICATIONS", 2e7)
    folder = save(tiny_model("mixtral", num_local_experts=16), tmp_path)
    attention, experts, router, norms = 192 * 64, 2 * 3 * 32 * 64, 16 * 64, 2 * 64
    met = 2 * (attention + experts + router + norms) + 211 * 64
    assert len(Engine(build(folder)).reference.tokens) == 2e7 // met


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_other_experts_refuse_no_plan_and_a_fault_still_does(dtype, device, tmp_path, monkeypatch):
    model = tiny_model("mixtral", 2, num_local_experts=8, num_hidden_layers=4)
    engine = Engine(build(save(model, tmp_path), dtype=dtype, max_context=256, max_batch=2))
    tokens, columns, expected = engine.reference
    expected[:] = logits_of(model, tokens.tolist())[:, columns]  # FP32 chooses other experts
    with opened(LOADERS["gpu-lowering" if device == "cpu" else device], engine) as executor:
        check_engine(executor, engine, new_plans=True)
    break_bucket(monkeypatch, 1)
    refusal = pytest.raises(TrtgenError, match="refused: in the check decode-1,")
    with opened(LOADERS["gpu-lowering"], engine) as executor, refusal:
        check_engine(executor, engine, new_plans=True)


def test_a_wrong_plan_is_not_blamed_on_a_sound_folder_without_checksums(monkeypatch):
    engine = Engine(FORMAT_1 / "llama-int8")
    monkeypatch.setattr("trtgen.executor.checks.run", wrong_run)
    with pytest.raises(TrtgenError, match="right logits on the CPU") as raised:
        opened(LOADERS["gpu-lowering"], engine)
    assert not isinstance(raised.value, DamagedEngine)
    assert tensorrt.version() in str(raised.value)
    assert f"triton {metadata.version('triton')}" in str(raised.value)

    engine.reference.logits[:] *= -1  # Now the CPU disagrees with the folder too.
    monkeypatch.undo()
    with pytest.raises(DamagedEngine, match=r"weights\.bin is damaged"):
        opened(LOADERS["gpu-lowering"], engine)


def wrong_run(executor, *steps):
    """Run the steps as a kernel that overflows would."""
    return ((position, logits * np.nan) for position, logits in run(executor, *steps))


def test_steps_that_verify_drafts_are_checked(tiny_engine, device):
    engine = Engine(tiny_engine)
    tokens, columns, expected = engine.reference
    loader = replace(LOADERS[device], config=LoadConfig(speculate="ngram", num_draft_tokens=4))
    with opened(loader, engine) as executor:
        steps = {name: list(replayed) for name, replayed in replay(executor, tokens.tolist())}
        choices = executor.drafter.choices
    assert max(choices) == 4
    for num_drafts in choices:
        replayed = steps[f"verify-{num_drafts}"]
        assert len(replayed) == 3 * (1 + num_drafts)
        assert max(relative_error(x[columns], expected[at]) for at, x in replayed) < 0.01
