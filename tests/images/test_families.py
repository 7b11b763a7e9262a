"""Each family's vision encoder, and its way into the decoder, against transformers."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import trtgen
from tests.checkpoints import real
from tests.images.checkpoints import CASES, GREEDY
from tests.images.pictures import noise, shape, user
from tests.loaders import each_way, opened
from trtgen import Generator
from trtgen.config import LoadConfig
from trtgen.core.scheduler import Scheduler, Totals
from trtgen.core.sequence import Sequence
from trtgen.diagnostics.verify import TOLERANCES, verify
from trtgen.engine.folder import Engine
from trtgen.executor.checks import relative_error
from trtgen.inputs.tokenizer import Tokenizer
from trtgen.loading import Loader
from trtgen.models.source import locate_checkpoint
from trtgen.request import Request
from trtgen.sampling_params import SamplingParams

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
PICTURES = [noise(70, 40, seed=1), noise(25, 90, seed=2), noise(17, 17, seed=3)]
MESSAGES = [user("Look:", PICTURES[0], "and", PICTURES[1], PICTURES[2], "What differs?")]


@pytest.mark.parametrize("case", CASES)
def test_logits_and_an_answer_agree_with_transformers(case, tiny):
    model = tiny(case)
    with Generator(model.engine, "cpu") as generator:
        tokens = generator.encode(MESSAGES)
        np.testing.assert_allclose(
            generator.logits(MESSAGES), model.logits(tokens, PICTURES), atol=2e-3
        )
        answer = generator.chat(MESSAGES, max_new_tokens=6, **GREEDY)
    model.assert_greedy(tokens, PICTURES, answer.token_ids)


@pytest.mark.parametrize(
    ("loader", "case", "dtype"),
    each_way(
        [
            ("qwen3_vl", "float16"),
            ("qwen3_5", "float16"),
            ("gemma4-large", "float16"),
            ("idefics3", "bfloat16"),
        ],
        ways=("gpu-lowering", "cuda"),
    ),
)
def test_the_gpus_graphs_in_16_bits(loader, case, dtype, tiny):
    """Two prompts run together, in chunks that cut through their images, and then decode."""
    model = tiny(case, dtype)
    engine = Engine(model.engine)
    loader = replace(loader, config=LoadConfig(images=True, max_batch=2, max_context=512))
    with opened(loader, engine, sizes=(1, 128)) as executor:
        tokenizer = Tokenizer(loader.conventions(engine, executor), executor.vocabulary, 512)
        pictures = [PICTURES[:2], [noise(96, 80)]]
        prompts = [tokenizer.encode([user("Look:", *each, "Well?")]) for each in pictures]
        answers = answers_with_logits(executor, prompts, num_new_tokens=4)
    for prompt, own_pictures, (new, logits) in zip(prompts, pictures, answers, strict=True):
        expected = model.logits([*prompt, *new[:-1]], own_pictures)[len(prompt) - 1 :]
        errors = list(map(relative_error, logits, expected))
        assert len(errors) == 4
        assert max(errors) < TOLERANCES[dtype].relative_error


def answers_with_logits(executor, prompts, num_new_tokens):
    """Return the new tokens of each prompt, and the logits that each was sampled from."""
    params = SamplingParams.resolve(
        GREEDY | {"max_new_tokens": num_new_tokens}, {}, executor.vocabulary
    )
    scheduler = Scheduler(executor, gap_budget=None, prefix_caching=True, totals=Totals())
    logits = {}
    for prompt in prompts:
        request = Request(prompt=list(prompt), params=params, crops=prompt.crops)
        sequence = Sequence(request, receiver=lambda output: None, guide=None)
        scheduler.waiting.add(sequence)
        logits[sequence] = []
    while step := scheduler.schedule():
        step.batch.returns_logits = True
        executor.submit(step.batch)
        output = executor.collect()
        scheduler.update(step, output)
        spans = zip(step.sequences, step.batch.spans, strict=True)
        sampling = [sequence for sequence, span in spans if span.num_samples]
        for sequence, row in zip(sampling, output.logits, strict=True):
            logits[sequence].append(row)
    return [(sequence.output_tokens, rows) for sequence, rows in logits.items()]


@pytest.mark.parametrize("case", ["qwen3_5", "gemma3"])
def test_verify_checks_an_image(case, tiny, monkeypatch):
    engine = Engine(tiny(case).engine)
    report = verify(engine, Loader(), length=8)
    assert report.passed
    assert report.comparisons[-1].step == "after an image"

    monkeypatch.setattr("trtgen.graph.encoder.activate", lambda activation, x: x)
    assert "vision encoder" in verify(engine, Loader(), length=8).verdict


def test_smolvlm_describes_pictures(tmp_path):
    """Without its further crops, each picture takes the CPU a few seconds and not a minute."""
    folder = shutil.copytree(
        locate_checkpoint(real(SMOLVLM)), tmp_path / "checkpoint", copy_function=link
    )
    settings = folder / "preprocessor_config.json"
    whole = json.loads(settings.read_text()) | {"do_image_splitting": False}
    settings.unlink()
    settings.write_text(json.dumps(whole))
    drawings = [
        (shape("ellipse", "red"), "red", "circle"),
        (shape("rectangle", "blue"), "blue", "square"),
    ]
    with Generator(trtgen.build(folder, tmp_path / "engine"), "cpu") as generator:
        for picture, colour, name in drawings:
            for question, word in (
                ("What colour is the shape?", colour),
                ("What shape is this?", name),
            ):
                answer = generator.chat([user(picture, question)], max_new_tokens=12, temperature=0)
                assert word in answer.text.lower()


def link(source, target):
    Path(target).symlink_to(Path(source).resolve())
