"""The formats that a checkpoint declares itself."""

import pytest
from tokenizers import AddedToken

from tests.inputs.kinds import make
from tests.inputs.templates import (
    TOOLS,
)
from tests.parsing.scripted import (
    ALL,
    STRICT,
    Model,
    summary,
)
from trtgen import TrtgenError

DECLARED = {
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "thinking": {"open": "<hm>", "close": "</hm>"},
        "content": {"close": "<|im_end|>"},
        "tool_calls": {
            "open_pattern": r"\s*<\|call\|>(?P<name>\w+)",
            "close": "<|done|>",
            "repeats": True,
            "content": "kv-lines",
            "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
        },
    },
}


@pytest.mark.parametrize("thinking", [{"open": "<hm>"}, {"open_pattern": "<hm+>"}])
def test_a_format_that_the_checkpoint_declares(thinking):
    fields = DECLARED["fields"] | {"thinking": thinking | {"close": "</hm>"}}
    added = [AddedToken(name, special=True) for name in ("<|call|>", "<|done|>")]
    template = "{{ tools }}<|im_start|>assistant\n<hm>"
    settings = {"eos_token": "<|im_end|>", "response_template": DECLARED | {"fields": fields}}
    model = Model(make("byte level", template, added, **settings))
    answer = "a</hm>So.\n<|call|>launch\nmasts: 2\nname: 7<|done|><|call|>launch_all<|done|>"
    calls = [("launch", {"masts": 2, "name": "7"}), ALL]
    assert summary(model.says(answer, tools=TOOLS)) == ("a", "So.", calls, "tool_calls")
    assert (model.chunks[0].reasoning == "a") == ("open" in thinking)
    assert "<|call|>sink<|done|>" in model.says("a</hm><|call|>sink<|done|>", tools=TOOLS).text
    assert summary(model.says("a</hm>b")) == ("a", "b", [], "stop")
    with pytest.raises(TrtgenError, match="cannot enforce"):
        model.input(tools=STRICT)
