"""The queue of jobs, with workers that answer when a test tells them to."""

import asyncio
from types import SimpleNamespace

import pytest

from trtgen.serve import limits
from trtgen.serve.errors import ApiError
from trtgen.serve.processes.jobs import PrepareJob, ValidateJob
from trtgen.serve.processes.worker_pool import WorkerPool
from trtgen.serve.processes.worker_process import Reply
from trtgen.serve.responses_api.store import StoredItems


class HeldWorker:
    """It answers a job with the job's text, once for each item in `permits`."""

    process = SimpleNamespace(poll=lambda: None)

    def __init__(self):
        self.texts = []
        self.permits = asyncio.Queue()

    def send(self, assignment):
        self.texts.append(assignment.job.text)

    async def receive(self):
        await self.permits.get()
        return Reply(self.texts[-1])


async def one_worker_with_jobs(texts):
    """Return a worker that has begun the first of these jobs, and the task of each."""
    pool, worker = WorkerPool(1, None, pytest.fail), HeldWorker()
    pool._add_worker = lambda: asyncio.sleep(0, worker)
    await pool.start()
    tasks = [asyncio.create_task(pool.run(ValidateJob(None, text, []))) for text in texts]
    while not worker.texts:
        await asyncio.sleep(0)
    return worker, tasks


@pytest.fixture(autouse=True)
def no_memory_checks(monkeypatch):
    monkeypatch.setattr("trtgen.serve.processes.worker_pool._resident_bytes", lambda _: 0)


def test_a_worker_gets_its_next_job_in_the_turn_that_reads_its_reply():
    async def main():
        worker, tasks = await one_worker_with_jobs("abc")
        for num_sent in 2, 3, 3:
            worker.permits.put_nowait(None)
            await asyncio.sleep(0)
            assert len(worker.texts) == num_sent
        assert await asyncio.gather(*tasks) == list("abc")

    asyncio.run(main())


def test_only_a_job_that_has_begun_goes_on_after_its_client_has_left():
    async def main():
        worker, (begun, waiting, last) = await one_worker_with_jobs("abc")
        begun.cancel()
        waiting.cancel()
        for _ in range(2):
            worker.permits.put_nowait(None)
        assert await last == "c"
        assert worker.texts == ["a", "c"]

    asyncio.run(main())


def test_the_limit_on_waiting_refuses_only_jobs_that_have_not_begun(monkeypatch):
    async def main():
        worker, (begun, waiting) = await one_worker_with_jobs("ab")
        with pytest.raises(ApiError, match="wait to be tokenized"):
            await waiting
        worker.permits.put_nowait(None)
        assert await begun == "a"

    monkeypatch.setattr(limits, "WORKER_WAIT_SECONDS", 0.2)
    asyncio.run(main())


def test_a_body_with_many_photos_gets_more_time():
    job = PrepareJob(None, bytes(limits.MAX_BODY_BYTES), "model", None)
    assert job.max_seconds() == 10
    assert job._replace(body=bytes(96 * 2**20)).max_seconds() == 34
    assert job._replace(stored={"resp_a": StoredItems(bytes(94 * 2**20), b"")}).max_seconds() == 34
