"""Who gets room when the server is full."""

from contextlib import ExitStack, suppress

import pytest
from starlette.requests import HTTPConnection

from trtgen.serve.admission import Admission
from trtgen.serve.auth import Client
from trtgen.serve.errors import ApiError


@pytest.mark.parametrize(("n", "expected"), [(128, [512, 128, 0]), (1, [512, 86, 57])])
def test_clients_that_take_all_they_can_leave_room_for_another(n, expected):
    admission = Admission(max_batch=256, max_queue=256)
    taken = [0, 0, 0]
    with ExitStack() as admitted:
        for client in range(3):
            with suppress(ApiError):
                while True:
                    admitted.enter_context(admission.admit(str(client), n))
                    taken[client] += n
        assert taken == expected
        admitted.enter_context(admission.admit("a newcomer", 8))
    assert admission.num_open == 0 and not admission._num_open_by_client


def test_nobody_waits_without_a_queue():
    admission = Admission(max_batch=2, max_queue=0)
    with admission.admit("a", 2), pytest.raises(ApiError, match="queue is full"):
        admission.check_room("b", 1)


def test_behind_a_proxy_a_client_cannot_pass_for_several():
    def queue_key(headers):
        raw = [(name.encode(), value.encode()) for name, value in headers.items()]
        http = HTTPConnection({"type": "http", "client": ("127.0.0.1", 1), "headers": raw})
        return Client.of(http, "the key", "all").queue_key

    honest = queue_key({"x-forwarded-for": "a"})
    assert honest != queue_key({"x-forwarded-for": "b"})
    assert honest == queue_key({"x-forwarded-for": "b, a", "x-real-ip": "c", "x-api-key": "d"})
