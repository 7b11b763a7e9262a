import pickle
from queue import SimpleQueue
from types import SimpleNamespace

import msgspec
import pytest

from tests.core.simulation import Simulation, text
from trtgen.inputs.processor import Input
from trtgen.sampling_params import SamplingParams
from trtgen.serve import loop_process


@pytest.mark.parametrize(("limit", "prompt_logprobs"), [(9, None), (9, 0), (0, 0)])
def test_nothing_is_lost_when_the_alarm_drives_during_a_send(limit, prompt_logprobs, monkeypatch):
    monkeypatch.setattr(loop_process, "QUIET_SECONDS", 0)
    loop, received = Simulation().loop, []

    def send(message):
        for _, samples, _ in msgspec.msgpack.decode(message, type=loop_process.News):
            received.extend(sample.token for sample in samples)
        if not loop.load:
            raise EOFError
        for _ in range(30):
            loop.wait_for_a_step()

    prompt, params = text(900), SamplingParams(prompt_logprobs=prompt_logprobs)
    parent = SimpleNamespace(messages=SimpleQueue(), send=send)
    monkeypatch.setattr(loop.executor, "spare_rows", lambda: 0)  # so that scoring takes some steps
    parent.messages.put(pickle.dumps({0: Input(prompt, params, limit, True, False)}))
    with pytest.raises(EOFError):
        loop_process.Relay(loop, parent, None).run()
    scored = [] if prompt_logprobs is None else prompt[1:]
    assert received == scored + Simulation().run(prompt, limit).tokens[len(prompt) :]
