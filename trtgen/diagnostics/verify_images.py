"""Comparing an engine's logits after an image with those of transformers."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from trtgen.core.scheduler import Scheduler, Totals
from trtgen.core.sequence import Sequence
from trtgen.diagnostics.comparison import Comparison, Floats, Tolerance, compare_logits
from trtgen.errors import ArgumentError
from trtgen.executor.protocol import Executor
from trtgen.inputs.chat_template import ChatIds
from trtgen.inputs.image_tokens import processor_class
from trtgen.inputs.tokenizer import Tokenizer
from trtgen.models.conventions import Conventions
from trtgen.models.encoders.config import EncoderConfig
from trtgen.reporting import log
from trtgen.request import Request
from trtgen.sampling_params import SamplingParams

if TYPE_CHECKING:
    from PIL.Image import Image

IMAGE_STEP = "after an image"
QUESTION = "Name the colours and the shapes in this picture, from the left to the right."
NUM_POSITIONS = 12  # The logits of this many last tokens are compared.


def compare_image(
    executor: Executor,
    conventions: Conventions,
    original: Any,
    folder: Path,
    tolerance: Tolerance,
    rerouted: bool,
) -> list[Comparison]:
    """Ask about a drawn picture. If the engine cannot take that chat, only say so."""
    assert conventions.encoder
    tokenizer = Tokenizer(conventions, executor.vocabulary, executor.limits.max_context - 1)
    try:
        picture = _drawn_picture()
        content = [{"type": "image", "image": picture}, {"type": "text", "text": QUESTION}]
        tokens = tokenizer.encode([{"role": "user", "content": content}])
    except (ArgumentError, ImportError) as error:
        log.warning(f"The vision encoder is not checked. {error}")
        return []
    assert isinstance(tokens, ChatIds)
    expected = _run_transformers(original, folder, conventions.encoder, tokens, picture)
    scheduler = Scheduler(executor, gap_budget=None, prefix_caching=True, totals=Totals())
    positions = range(max(tokens.crops[-1].end, len(tokens) - NUM_POSITIONS), len(tokens))
    replayed = ((at, _logits_at(scheduler, executor, tokens, at)) for at in positions)
    return [compare_logits(IMAGE_STEP, replayed, expected, tolerance, rerouted)]


def _drawn_picture() -> "Image":
    """Draw a test picture. It is wide and low, as some models cut a square into many crops."""
    from PIL import Image, ImageDraw

    picture = Image.linear_gradient("L").resize((640, 160)).convert("RGB")
    draw = ImageDraw.Draw(picture)
    draw.ellipse([40, 20, 160, 140], fill="red")
    draw.rectangle([250, 30, 380, 120], fill="green")
    draw.polygon([(470, 140), (600, 140), (535, 20)], fill="blue")
    return picture


def _logits_at(scheduler: Scheduler, executor: Executor, tokens: ChatIds, position: int) -> Floats:
    """Return the logits at a position, by running the prompt up to there as a request."""
    params = SamplingParams(max_new_tokens=1)
    request = Request(prompt=tokens[: position + 1], params=params, crops=tokens.crops)
    scheduler.waiting.add(Sequence(request, receiver=lambda output: None, guide=None))
    while True:
        step = scheduler.schedule()
        assert step
        step.batch.returns_logits = True
        executor.submit(step.batch)
        output = executor.collect()
        if scheduler.update(step, output):
            assert output.logits is not None
            return np.asarray(output.logits[-1])


def _run_transformers(
    model: Any, folder: Path, config: EncoderConfig, tokens: list[int], picture: "Image"
) -> Floats:
    """Return transformers' logits, with the checkpoint's own image processor and settings."""
    import torch

    inputs = dict(processor_class(config).from_pretrained(folder)([picture], return_tensors="pt"))
    for only_for_the_prompt in "num_crops", "num_soft_tokens_per_image":
        inputs.pop(only_for_the_prompt, None)
    ids = torch.tensor([list(tokens)])
    if config.processor != "idefics3":
        name = "token_type_ids" if config.processor == "gemma3" else "mm_token_type_ids"
        inputs[name] = (ids == config.image_token).long()
    with torch.no_grad():
        return np.asarray(model(input_ids=ids, use_cache=False, **inputs).logits[0].numpy())
