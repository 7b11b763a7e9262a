"""The time limits on compiling and validating, and the child processes that enforce them."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.structured.masks import params_of, sentencepiece_processor
from trtgen.errors import ArgumentError, TrtgenError
from trtgen.inputs.processor import InputProcessor
from trtgen.structured import compiler, matchers, sandbox
from trtgen.structured.sandbox import Sandbox
from trtgen.structured.stack import start_with_deep_stack
from trtgen.structured.validation import answer_schemas

SLOW_SCHEMA = {"patternProperties": {f"^{n}x.*y{n}$": {"const": 1} for n in range(900)}}
SLOW_GRAMMAR = f"start: %json {json.dumps(SLOW_SCHEMA)}"


@pytest.fixture(scope="module")
def processor():
    processor = InputProcessor(sentencepiece_processor().model)
    yield processor
    processor.grammars.close()


def worker_after(processor, regex):
    params_of(processor, regex=regex)
    (worker,) = processor.grammars.sandbox._workers
    return worker


def test_a_grammar_past_the_time_limit_leaves_nothing_running(processor, monkeypatch):
    worker = worker_after(processor, "before")
    for module in compiler, sandbox:
        monkeypatch.setattr(module, "MAX_COMPILE_SECONDS", 0.2)
    before = set(threading.enumerate())
    with pytest.raises(ArgumentError, match=r"grammar takes over 0\.2 s"):
        params_of(processor, grammar=SLOW_GRAMMAR)
    assert set(threading.enumerate()) <= before and not worker.alive


def test_validation_past_the_time_limit_is_an_error(processor, monkeypatch):
    """Each level of the schema applies the next level twice, so the last is applied 2**60 times."""
    levels = {f"{n}": {"allOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(60)}
    schema = {"$defs": levels | {"60": {"minimum": 0}}, "$ref": "#/$defs/0"}
    schemas = answer_schemas(json.dumps(schema), {})
    worker = worker_after(processor, "earlier")
    monkeypatch.setattr(sandbox, "MAX_VALIDATION_SECONDS", 0.3)
    with pytest.raises(ArgumentError, match="Validating the answer against its schema takes over"):
        processor.grammars.sandbox.validate(schemas, "1", [])
    assert not worker.alive


def test_calls_share_a_child_until_it_dies(processor):
    first = worker_after(processor, "one")
    with pytest.raises(ArgumentError, match="type"):
        processor.grammars.sandbox.validate(answer_schemas('{"type": "null"}', {}), "1", [])
    assert worker_after(processor, "two") is first
    first.process.kill()
    first.process.wait()
    assert worker_after(processor, "three") is not first


def test_a_slow_grammar_holds_up_no_other_and_is_not_compiled_after_a_close():
    box = Sandbox()
    with ThreadPoolExecutor() as threads:
        slow = threads.submit(box.compiles_in_time, SLOW_GRAMMAR)
        while not box._workers:
            time.sleep(0.01)
        assert box.compiles_in_time("start: /quick/")
        workers = list(box._workers)
        assert not slow.done() and len(workers) == 2
        box.close()
        assert isinstance(slow.exception(), TrtgenError)
    assert not any(worker.alive for worker in workers)


def test_a_disposable_process_makes_no_trial_and_says_when_it_is_stuck(processor, monkeypatch):
    disposable = InputProcessor(processor.model, disposable=True)
    end = threading.Event()
    monkeypatch.delattr(Sandbox, "_call")
    assert params_of(disposable, regex="quick").grammar and not disposable.grammars.stuck
    monkeypatch.setattr(compiler, "MAX_COMPILE_SECONDS", 0.01)
    monkeypatch.setattr(matchers, "_new_matcher", lambda *_: end.wait(60))
    with pytest.raises(ArgumentError, match=r"regex takes over 0\.01 s"):
        params_of(disposable, regex="endless")
    end.set()
    assert disposable.grammars.stuck


def test_a_grammar_is_tried_and_compiled_once(processor, monkeypatch):
    params_of(processor, regex="known")
    monkeypatch.delattr(Sandbox, "_call")
    monkeypatch.delattr(matchers, "_new_matcher")
    assert params_of(processor, regex="known").grammar == "start: /known/\n"


def test_an_exit_waits_for_a_grammar_that_still_compiles():
    assert start_with_deep_stack(lambda: threading.current_thread().daemon).result() is False
