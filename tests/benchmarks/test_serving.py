from harness.request_rate import highest_rate
from harness.traffic import Outcome, summarize


def test_serving_runs_small_and_every_request_has_one_ending(run, llama):
    rows = run("serving", llama, "--seconds 0.3 --streams 4 --good 2 --processes 2 --soak 200")
    counts = {"length": 180, "cancelled": 10, "refused": 10, "other": 0, "counted": 200, "open": 0}
    assert counts.items() <= [row for row in rows if "counted" in row][-1].items()
    got = {row["beside"]: row.get("they got") for row in rows if "beside" in row}
    assert len(got) == 7 and got["unfinished-headers"] == "unread x200"
    assert not any("200 x" in got[kind] for kind in ("invalid-body", "looping-template"))


def test_a_stall_counts_when_the_client_leaves_during_it():
    stalled = Outcome(0, ended=3, token_times=[0.5, 0.75, 1], endings=["cancelled"])
    assert summarize([stalled])["ITL max"] == 2000


def test_the_highest_rate_is_the_last_that_stays_steady():
    def send_at(traffic, rate):
        gap = 0.001 if rate < 100 else 0.004
        return [Outcome(0, 1, token_times=[0.1, 0.1 + gap], endings=["length"])]

    assert 100 / 1.17 < highest_rate("", 1024, 1.0, send_at)["rate"] < 100
