import shutil
import sqlite3
from contextlib import closing

import pytest
from rich.console import Console

from tests.cli.command import trtgen
from trtgen.diagnostics.profile import profile
from trtgen.diagnostics.timeline import read_timeline


def test_without_nsys_it_says_how_to_get_it(tiny_engine, monkeypatch):
    monkeypatch.setenv("PATH", "")
    done = trtgen("profile", tiny_engine)
    assert done.returncode == 1 and "developer.nvidia.com/nsight-systems" in done.stderr


def test_the_arithmetic_of_a_timeline(tmp_path):
    """Two chunks of a prompt and three decode steps, written in the tables of nsys's export."""
    with closing(sqlite3.connect(tmp_path / "export")) as connection:
        connection.executescript("""
            CREATE TABLE StringIds (id, value);
            INSERT INTO StringIds VALUES (1, 'sample'), (2, 'Sum_0x12'), (3, 'launch'),
                (4, 'cuMemAlloc_v2'), (5, 'cuMemcpyHtoDAsync_v2'), (6, 'cudaMemcpy_v3020'),
                (7, 'prefill');
            CREATE TABLE NVTX_EVENTS (eventType, domainId, text, textId, start, end);
            INSERT INTO NVTX_EVENTS VALUES (75, 1, 'trtgen', NULL, 0, NULL),
                (59, 0, 'other', NULL, 0, 9),
                (59, 1, NULL, 3, 0, 1000), (59, 1, NULL, 3, 0, 2000), (59, 1, NULL, 3, 0, 3000);
            CREATE TABLE CUPTI_ACTIVITY_KIND_KERNEL (shortName, start, end);
            INSERT INTO CUPTI_ACTIVITY_KIND_KERNEL VALUES (7, 0, 40000), (1, 40000, 41000),
                (7, 42000, 80000), (1, 80000, 81000),
                (2, 90000, 99000), (1, 99000, 100000), (2, 102000, 109000), (1, 109000, 110000),
                (2, 115000, 123000), (1, 123000, 124000);
            CREATE TABLE CUPTI_ACTIVITY_KIND_RUNTIME (nameId);
            INSERT INTO CUPTI_ACTIVITY_KIND_RUNTIME VALUES (4), (4), (5), (6);
        """)
    timeline = read_timeline(tmp_path / "export", new_tokens=4)
    assert timeline.ranges == {"launch": [1, 2, 3]}
    assert timeline.kernels == {"Sum": [7, 8], "sample": [1, 1]}
    assert (timeline.steps, timeline.idle) == ([10, 14], [2, 5])
    assert len(read_timeline(tmp_path / "export", new_tokens=9).steps) == 3  # as with speculation
    console = Console(record=True)
    console.print(timeline)
    assert (
        "Allocations: 2 x cuMemAlloc_v2\nSynchronous copies: 1 x cudaMemcpy"
        in console.export_text()
    )


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("nsys"), reason="needs nsys")
def test_nsys_sees_no_allocation_and_no_synchronous_copy(tiny_engine, tmp_path):
    report = tmp_path / "100% of it.nsys-rep"
    timeline = profile(
        str(tiny_engine), {"device": "cuda"}, report, prompt_tokens=240, new_tokens=300, batch=2
    )
    assert report.stat().st_size
    assert {"tokenize", "launch", "detokenize"} <= set(timeline.ranges)  # a late host never waits
    assert len(timeline.steps) == len(timeline.kernels["sample"]) == 298
    assert len(timeline.ranges["launch"]) == 300
    assert len(timeline.kernels) > 5
    assert timeline.kernels.keys() & {"prepare", "prefill", "decode"} == {"prepare", "decode"}
    assert not timeline.allocations and not timeline.synchronous_copies
