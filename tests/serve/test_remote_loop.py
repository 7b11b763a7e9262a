"""Grammars on their way to the loop's process, and their results."""

import asyncio

import pytest

from trtgen import Generator
from trtgen.inputs.processor import InputProcessor
from trtgen.parsing.output_processor import OutputQueue
from trtgen.serve import loop_process
from trtgen.serve.channel import Child
from trtgen.serve.remote_loop import RemoteLoop

PROMPT = "A text."
MIXES = [
    {"regex": "[a-z]{7}"},
    {"bad_words": ["a", "b"], "max_new_tokens": 5},
    {"max_new_tokens": 5},
]


def test_the_results_are_those_of_a_generator(spelling_engine, device):
    async def remotely():
        loop = RemoteLoop(child := await Child.start(loop_process.main))
        try:
            settings = {"engine": spelling_engine, "device": device, "kv_cache_memory": 3e7}
            processor = InputProcessor(await loop.open(settings))
            running = asyncio.create_task(loop.run())

            def queue(**options):
                (given,) = processor.process(PROMPT, options, streamed=False)
                return OutputQueue(given.sequence(), processor.tokenizer, 0)

            loop.submit(dropped := queue(choices=list(map(str, range(999)))).sequence)
            loop.cancel(dropped)  # while it compiles
            with pytest.raises(ValueError, match="No token is allowed after 'a'"):
                [_ async for _ in loop.read([[queue(regex="ab", bad_words="b")]])]
            queues = [queue(**mix) for mix in MIXES]
            [_ async for _ in loop.read([each] for each in queues)]
            assert not running.done()
            return [each.result() for each in queues]
        finally:
            child.kill()

    with Generator(spelling_engine, device) as generator:
        for mix, ours in zip(MIXES, asyncio.run(asyncio.wait_for(remotely(), 300)), strict=True):
            expected = generator.generate(PROMPT, **mix)
            assert (ours.text, ours.finish_reason) == (expected.text, expected.finish_reason)
