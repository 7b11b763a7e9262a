"""Requests with grammars on their way to the model process, and their outputs on the way back."""

import asyncio

import pytest

from tests.loaders import with_plans
from trtgen import Generator
from trtgen.inputs.processor import InputProcessor
from trtgen.serve.processes import model_process
from trtgen.serve.processes.channel import Child
from trtgen.serve.processes.model_client import ModelClient

PROMPT = "A text."
MIXES = [
    {"regex": "[a-z]{7}"},
    {"bad_words": ["a", "b"], "max_new_tokens": 5},
    {"max_new_tokens": 5},
]


async def run_mixes(model, processor):
    def reader(**options):
        (given,) = processor.process(PROMPT, options, streamed=False)
        return given.output_processor(processor.tokenizer, 0)

    async def read(groups):
        async for _ in model.generate(groups):
            pass

    dropped = asyncio.create_task(read([[reader(choices=list(map(str, range(999))))]]))
    await asyncio.sleep(0)
    dropped.cancel()  # Its grammar is still being compiled.
    with pytest.raises(ValueError, match="No token is allowed after 'a'"):
        await read([[reader(regex="ab", bad_words="b")]])
    readers = [reader(**mix) for mix in MIXES]
    await read([each] for each in readers)
    return [(each.text, each.finish_reason) for each in readers]


def test_the_results_are_those_of_a_generator(spelling_engine, device):
    with_plans(spelling_engine, device)

    async def remotely():
        child = await Child.start(model_process.main)
        try:
            model = ModelClient(child)
            arguments = {"engine": spelling_engine, "device": device, "kv_cache_memory": 3e7}
            processor = InputProcessor(await model.load(arguments))
            receiving = asyncio.create_task(model.receive_outputs())
            results = await run_mixes(model, processor)
            assert not receiving.done()
            return results
        finally:
            child.kill()

    with Generator(spelling_engine, device) as generator:
        expected = [generator.generate(PROMPT, **mix) for mix in MIXES]
    results = asyncio.run(asyncio.wait_for(remotely(), 300))
    assert results == [(each.text, each.finish_reason) for each in expected]
