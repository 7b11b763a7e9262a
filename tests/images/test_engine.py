"""The vision encoder in an engine folder, and loading a model without it."""

import json
import shutil
from dataclasses import replace

import pytest

import trtgen
from tests.checkpoints import edit_json
from tests.images.pictures import noise, user
from trtgen import Generator
from trtgen.engine.folder import Engine
from trtgen.engine.manifest import MANIFEST
from trtgen.errors import ArgumentError, DamagedEngine
from trtgen.executor.limits import Limits
from trtgen.executor.memory_plan import plan_memory
from trtgen.executor.sizing import Sizing
from trtgen.loading import Loader

CHAT = [user(noise(20, 20), "Well?")]


def test_images_false_leaves_the_encoder_out(tiny):
    engine = tiny("qwen3_vl").engine
    with Generator(engine, "cpu") as whole, Generator(engine, "cpu", images=False) as text_only:
        assert (whole.logits("a text") == text_only.logits("a text")).all()
        with pytest.raises(ArgumentError, match="loaded without its vision encoder"):
            text_only.chat(CHAT)
        with pytest.raises(ArgumentError, match="loaded without its vision encoder"):
            text_only.generate(whole.encode(CHAT))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda path: path.unlink(), "has no preprocessor_config.json"),
        (lambda path: edit_json(path, do_pan_and_scan=True), "sets do_pan_and_scan to True"),
    ],
)
def test_an_encoder_that_cannot_run_leaves_a_text_engine(change, words, tiny, tmp_path, caplog):
    checkpoint = shutil.copytree(tiny("gemma3").checkpoint, tmp_path / "checkpoint")
    change(checkpoint / "preprocessor_config.json")
    engine = trtgen.build(checkpoint, tmp_path / "engine")
    assert words in caplog.text
    # Earlier releases refuse a manifest with this field, and wrote none.
    assert "encoder" not in json.loads((engine / MANIFEST).read_text())
    with Generator(engine, "cpu") as generator, pytest.raises(ArgumentError, match="build the"):
        generator.chat(CHAT)
    with pytest.raises(ArgumentError, match=r"images is True, and .* no vision encoder"):
        Generator(engine, "cpu", images=True)


def test_damage_to_the_encoders_weights_is_found(tiny, tmp_path):
    engine = shutil.copytree(tiny("gemma3").engine, tmp_path / "engine")
    (weights,) = engine.glob("*/encoder.bin")
    weights.write_bytes(b"\xff" * 4 + weights.read_bytes()[4:])
    with pytest.raises(DamagedEngine, match=r"encoder\.bin"):
        Generator(engine, "cpu")


def test_an_encoder_that_does_not_fit_is_left_out(tiny, caplog):
    engine = Engine(tiny("qwen3_vl").engine)
    stages = Loader()._stages(engine, draft=None)
    limits = replace(Limits.of_model(engine.config), max_batch=1)
    needed = sum(plan_memory(stages, limits, None, free=0).footprint)
    assert Sizing(None).without_encoder_if_short(stages, limits, free=2 * needed).encoder
    assert not Sizing(None).without_encoder_if_short(stages, limits, free=needed).encoder
    assert "images=True loads it" in caplog.text
