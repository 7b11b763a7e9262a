import shutil

import numpy as np
import pytest

from tests.checkpoints import CONFIGS, real, save, tiny_model
from tests.cli.command import trtgen
from tests.loaders import LOADERS, break_bucket
from trtgen import build
from trtgen.diagnostics.verify import verify
from trtgen.engine.folder import Engine
from trtgen.graph.builder import FLOAT32
from trtgen.graph.modules import Modules
from trtgen.loading import Loader


@pytest.fixture
def small(checkpoint, tmp_path):
    return build(checkpoint, tmp_path / "engine", max_context=64, max_batch=2)


def test_real_weights_pass(gpt2_engine, device):
    report = verify(Engine(gpt2_engine), LOADERS[device], 40 if device == "cpu" else 1024)
    assert report.passed and report.divergence is None, report
    steps = {"text", "decode-1", "decode-8", "decode-64", "mixed-8", "mixed-1024"}
    assert steps <= {c.step for c in report.comparisons}
    assert np.mean([c.top1 for c in report.comparisons]) > 0.9


@pytest.mark.gpu
def test_real_smollm_passes(smollm_engine):
    report = verify(Engine(smollm_engine), LOADERS["cuda"], 1024)
    assert report.passed and report.divergence is None, report


def test_real_pythia_passes_in_its_default_precision(device, tmp_path):
    engine = build(real("EleutherAI/pythia-70m"), tmp_path, max_context=256, max_batch=1)
    report = verify(Engine(engine), LOADERS[device], 256)
    assert report.passed, report


@pytest.mark.parametrize("family", [*CONFIGS, "granite"])
def test_the_layers_of_every_family_can_be_compared(family, tmp_path):
    engine = build(save(tiny_model(family), tmp_path), max_context=32, max_batch=1)
    report = verify(Engine(engine), Loader(), 32)
    assert report.passed and report.divergence is None, report


def test_a_wrong_weight_is_traced_to_its_layer(checkpoint, device, tmp_path):
    model = tiny_model("llama")
    model.model.layers[1].self_attn.o_proj.weight.data[:4] = 0
    small = build(save(model, tmp_path / "model"), max_context=32, max_batch=1)
    done = trtgen("verify", small, "--device", device, "--checkpoint", checkpoint)
    assert done.returncode == 1
    assert "first diverges in layer 1," in done.stdout
    assert not list(small.glob("plans/*/*"))


def test_a_norm_in_float16_is_caught(real_engine, monkeypatch):
    """The hidden values of distilgpt2 pass 256, so their squares overflow."""

    def norm(self, x, module, materialize=False):
        x -= x.mean()
        squares = (x * x).cast(np.float16).cast(FLOAT32)
        x /= (squares.mean() + self.config.norm_epsilon).op("Sqrt")
        return x * self.vectors[f"{module}.weight"] + self.vectors[f"{module}.bias"]

    engine = Engine(real_engine("distilbert/distilgpt2"))
    monkeypatch.setattr(Modules, "norm", norm)
    report = verify(engine, Loader(), 8)
    assert not report.passed
    assert "first diverges in layer" in report.verdict


def test_a_fault_in_one_size_of_step_alone_is_caught(small, monkeypatch):
    engine = Engine(small)
    break_bucket(monkeypatch, 8)
    report = verify(engine, Loader(), 64)
    assert [c.step for c in report.comparisons if not c.passed] == ["decode-8", "mixed-8"]
    assert "the failed steps' plans are at fault" in report.verdict


@pytest.mark.parametrize(
    ("family", "dtype"), [("mixtral", "bfloat16"), ("qwen3_5_moe_text", "float16")]
)
def test_experts_and_states_pass_in_16_bits(family, dtype, tmp_path):
    model = tiny_model(family, std=0.1)
    engine = build(save(model, tmp_path), dtype=dtype, max_context=130, max_batch=1)
    report = verify(Engine(engine), Loader(), 130)
    assert report.passed and report.divergence is None, report


def test_a_checkpoint_that_has_moved(tmp_path):
    engine = build(save(tiny_model("gpt2"), tmp_path / "old"), max_context=64, max_batch=2)
    shutil.move(tmp_path / "old", tmp_path / "new")
    done = trtgen("verify", engine, "--device", "cpu")
    assert done.returncode == 1 and "--checkpoint" in done.stderr
    done = trtgen("verify", engine, "--device", "cpu", "--checkpoint", tmp_path / "new")
    assert done.returncode == 0 and "PASSED" in done.stdout
