from queue import SimpleQueue
from types import SimpleNamespace

import msgspec
import pytest

from tests.core.simulation import Simulation, text
from trtgen.errors import ArgumentError
from trtgen.request import Request
from trtgen.sampling_params import SamplingParams
from trtgen.serve.processes.model_process import Command, LoopRunner, StepMessage
from trtgen.serve.processes.pickled import Pickled


def outputs_of(loop, requests, grammars=None, after_each_send=lambda: None):
    """Run the requests to their ends, and return the outputs that the front end would get."""
    outputs = []

    def send(message):
        outputs.extend(msgspec.msgpack.decode(message, type=StepMessage).outputs)
        if sum(bool(output.ending) for output in outputs) == len(requests):
            raise EOFError
        after_each_send()

    parent = SimpleNamespace(messages=SimpleQueue(), send=send)
    for request in requests:
        parent.messages.put(Pickled.of(Command(add=(request,))))
    with pytest.raises(EOFError):
        LoopRunner(loop, parent, grammars).run()
    return outputs


@pytest.mark.parametrize(("limit", "prompt_logprobs"), [(9, None), (9, 0), (0, 0)])
def test_nothing_is_lost_when_the_alarm_drives_during_a_send(limit, prompt_logprobs, monkeypatch):
    loop = Simulation().loop
    # Scoring then takes several steps.
    monkeypatch.setattr(loop.executor, "extra_scoring_rows", lambda: 0)
    prompt = text(900)
    params = SamplingParams(max_new_tokens=limit, prompt_logprobs=prompt_logprobs)

    def drive():
        for _ in range(30):
            loop.wait_for_a_step()

    outputs = outputs_of(loop, [Request(prompt=prompt, params=params)], after_each_send=drive)
    received = [sample.token for output in outputs for sample in (*output.scores, *output.samples)]
    scored = [] if prompt_logprobs is None else prompt[1:]
    assert received == scored + Simulation().run(prompt, limit).tokens[len(prompt) :]


def test_a_grammar_that_fails_in_this_process_ends_only_its_own_request():
    def refuse(params):
        raise ArgumentError("It is too large.")

    masked = Request(prompt=text(5), params=SamplingParams(grammar='start: "a"'))
    plain = Request(prompt=text(5), params=SamplingParams(max_new_tokens=3))
    outputs = outputs_of(Simulation().loop, [masked, plain], SimpleNamespace(guide=refuse))
    endings = {output.request_id: output.ending for output in outputs}
    assert endings == {masked.id: "too_complex", plain.id: "length"}
