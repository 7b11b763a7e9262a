import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.checkpoints import random_tokens
from trtgen import Generator, TrtgenError


@pytest.fixture(params=[True, False], ids=["polling", "in-a-thread"])
def generator(tiny, request, monkeypatch):
    """Both ways to wait work on both executors."""
    monkeypatch.setattr(tiny._streams.async_loop, "_polls", request.param)
    return tiny


def ask(seed):
    options = {"max_new_tokens": 3 + seed % 9, "temperature": seed % 2, "seed": seed}
    return {"prompt": random_tokens([1, 20, 300][seed % 3], seed), **options}


async def tokens_of(stream):
    return [chunk.token_id async for chunk in stream]


def test_tasks_loops_and_threads_share_a_batch(generator):
    async def one(seed):
        if seed % 4:
            return await tokens_of(generator.astream(**ask(seed)))
        return (await generator.agenerate(**ask(seed))).token_ids

    async def many():
        return await asyncio.gather(*map(one, range(12)))

    def plain():
        return [generator.generate(**ask(seed)).token_ids for seed in range(12)]

    expected = plain()
    with ThreadPoolExecutor(3) as pool:
        runs = [
            pool.submit(asyncio.run, many()),
            pool.submit(asyncio.run, many()),
            pool.submit(plain),
        ]
    assert [run.result() for run in runs] == [expected] * 3
    assert asyncio.run(
        generator.agenerate([[5], [6]], **{"max_new_tokens": 2})
    ) == generator.generate([[5], [6]], max_new_tokens=2)


def test_a_stream_may_move_to_another_event_loop(generator):
    stream, tokens = generator.astream([5], max_new_tokens=40), []
    with asyncio.Runner() as one, asyncio.Runner() as other:
        for runner in [one, other] * 20:
            tokens.append(runner.run(asyncio.wait_for(anext(stream), 20)).token_id)
    assert tokens == generator.generate([5], max_new_tokens=40).token_ids


def test_a_slow_reader_holds_nobody_up(generator):
    async def run():
        slow = [generator.astream([5], max_new_tokens=30) for _ in range(generator.max_batch + 1)]
        firsts = [await anext(stream) for stream in slow]
        expected = await tokens_of(generator.astream([5], max_new_tokens=30))
        for first, stream in zip(firsts, slow, strict=True):
            assert [first.token_id, *await tokens_of(stream)] == expected

    asyncio.run(run())


def test_streams_go_on_without_polling_while_a_thread_prepares_a_prompt(generator, monkeypatch):
    expected = generator.generate([5], max_new_tokens=20).token_ids
    may_end = threading.Event()

    async def run():
        work = asyncio.create_task(generator._streams.async_loop.to_thread(may_end.wait))
        await asyncio.sleep(0)
        with monkeypatch.context() as patch:
            patch.setattr(generator._loop, "poll", poll_outside_the_event_loop)
            try:
                return await tokens_of(generator.astream([5], max_new_tokens=20))
            finally:
                may_end.set()
                await work

    def poll_outside_the_event_loop(poll=generator._loop.poll):
        assert threading.current_thread() is not threading.main_thread()
        poll()

    assert asyncio.run(run()) == expected
    assert not generator._streams.async_loop._thread_calls


def test_cancelling_or_leaving_frees_the_slot(generator):
    async def run():
        tasks = [asyncio.create_task(generator.agenerate([5], max_new_tokens=590)) for _ in "12"]
        async for _ in generator.astream([6], max_new_tokens=590):
            break
        for task in tasks:
            task.cancel()
        await generator.agenerate([7], max_new_tokens=9)
        assert all(task.cancelled() for task in tasks) and generator._loop.num_requests == 0

    asyncio.run(run())
    assert not generator._streams.async_loop._driving_tasks


def test_bad_input_is_refused(generator):
    with pytest.raises(ValueError, match="top_p"):
        asyncio.run(generator.agenerate([5], top_p=2))
    with pytest.raises(ValueError, match="one prompt"):
        asyncio.run(tokens_of(generator.astream([[5], [6]])))


def test_closing_gives_every_waiting_task_an_error(tiny_engine, device):
    async def run(generator):
        tasks = [
            asyncio.create_task(generator.agenerate([5], max_new_tokens=590)) for _ in range(5)
        ]
        await asyncio.sleep(0)
        generator.close()
        return await asyncio.gather(*tasks, return_exceptions=True)

    errors = asyncio.run(run(Generator(tiny_engine, device)))
    assert all(isinstance(error, TrtgenError) and "closed" in str(error) for error in errors)
