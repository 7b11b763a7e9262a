"""Requests and their outputs, as messages between processes, and how a request gets its seed."""

import math

import msgspec
import pytest

from tests.core.simulation import Simulation, text
from trtgen.generator import core_of
from trtgen.inputs.processor import InputProcessor
from trtgen.kernels.sampling.sampler import Sample
from trtgen.request import Request, RequestOutput, RequestStats
from trtgen.sampling_params import SamplingParams


def sent(message, kind):
    return msgspec.msgpack.decode(msgspec.msgpack.encode(message), type=kind)


@pytest.fixture
def inputs(tiny):
    return InputProcessor(core_of(tiny)[1])


def test_a_request_survives_serialisation_and_cannot_be_changed(inputs):
    options = {"max_new_tokens": 10**30, "min_new_tokens": 10**30, "stop_token_ids": [3]}
    options |= {"temperature": 1, "seed": -1, "logit_bias": {4: -math.inf}, "logprobs": 2}
    (given,) = inputs.process([5, 6], options, streamed=True, client="a")
    assert sent(given.request, Request) == given.request
    assert given.params.max_new_tokens == inputs.model.max_context - 2
    with pytest.raises(AttributeError):
        given.request.streamed = False


def test_outputs_read_after_serialisation_give_the_result_of_generate(tiny, inputs):
    options = {"max_new_tokens": 5, "logprobs": 2, "prompt_logprobs": 1}
    (given,) = inputs.process([5, 6, 7], options, streamed=False)
    loop, outputs = core_of(tiny)[0], []
    loop.add_request(sent(given.request, Request), outputs.append)
    while loop.num_requests:
        loop.wait_for_a_step()
    reader = given.output_processor(inputs.tokenizer, started=0)
    for output in sent(outputs, list[RequestOutput]):
        reader.add(output)
        reader.add(output)
    reader.catch_up()
    assert reader.result() == tiny.generate([5, 6, 7], **options)


def test_logits_are_an_output_like_any_other():
    simulation, outputs = Simulation(), []
    request = Request(prompt=text(70), params=SamplingParams(max_new_tokens=0), returns_logits=True)
    simulation.loop.add_request(request, outputs.append)
    simulation.step(2)
    received = sent(outputs, list[RequestOutput])
    assert [(each.start, each.ending) for each in received] == [(0, None), (64, "length")]
    assert [bytes(each.logits) for each in received] == [bytes(each.logits) for each in outputs]


def test_the_tokens_before_an_error_in_the_same_output_are_read_first(inputs):
    (given,) = inputs.process([5, 6], {}, streamed=True)
    reader = given.output_processor(inputs.tokenizer, started=0)
    samples = [Sample(7, 0.0), Sample(8, 0.0)]
    reader.add(RequestOutput(given.request.id, 0, samples, 1.0, RequestStats(), "not_finite"))
    assert [reader.read().token_id for _ in samples] == [7, 8] and reader.arrival == 1.0
    reader.catch_up()
    assert "not finite at position 3" in str(reader.error)


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_prompts_of_one_length_draw_independently_with_one_seed(tiny, seed):
    prompts = [[5, token] for token in range(100)]
    coin = {"temperature": 100, "logit_bias": {1: 1e4, 2: 1e4}, "max_new_tokens": 1, "seed": seed}
    tosses = [result.token_ids[0] for result in tiny.generate(prompts, **coin)]
    assert 35 <= tosses.count(1) <= 65 and {*tosses} == {1, 2}
    assert [tiny.generate(prompt, **coin).token_ids[0] for prompt in prompts[:10]] == tosses[:10]
