"""Checking messages, tools and the other options of a chat."""

import numpy as np
import pytest
from pydantic import BaseModel

from tests.checkpoints import HI
from tests.inputs.templates import (
    TOOLS,
)
from tests.parsing.scripted import (
    calling,
    model_of,
)
from trtgen import TrtgenError


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": TOOLS[0]}, "tools must be a list"),
        ({"tools": np.array(TOOLS)}, "tools must be a list"),
        ({"tools": TOOLS, "tool_choice": np.array(["a", "b"])}, "tool_choice must be"),
        ({"chat_template_kwargs": np.arange(2)}, "must be a dict"),
        ({"reasoning_effort": np.array(["low", "high"])}, "must be one of"),
        ({"suffix": np.array(["a", "b"])}, "suffix must be text"),
        ({"tools": [{"type": "web_search"}]}, "must be a function with a name"),
        ({"tools": [lambda: 0]}, "cannot be a tool"),
        ({"tools": TOOLS * 2}, "Two tools have the name launch"),
        ({"tools": [{"name": "f", "parameters": {"type": "array"}}]}, "schema of an object"),
        ({"tools": TOOLS, "tool_choice": "sink"}, r"one of the tools \(launch, launch_all\)"),
        ({"tool_choice": "required"}, "there are no tools"),
        (
            {"tools": [{"name": "f", "strict": True, "parameters": {"allOf": [False]}}]},
            "allows no text",
        ),
        ({"messages": "a", "tools": TOOLS}, "tools needs chat messages"),
        ({"messages": calling("{]")}, "arguments of a call of f are not JSON"),
        ({"messages": calling("{} {}")}, "arguments of a call of f are not JSON"),
        ({"tools": TOOLS, "tool_choice": {"type": "allowed_tools"}}, "needs the mode"),
        ({"messages": calling("[1]")}, "an object as arguments"),
        ({"reasoning_effort": "some"}, "must be one of none"),
        ({"chat_template_kwargs": {"chat_template": "a"}}, "cannot set chat_template"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "only one of"),
        ({"continue_final_message": "yes"}, "True or False"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(TrtgenError, match=message):
        model_of().input(**options)


def test_a_function_as_a_tool():
    def launch(masts: int):
        """Launch a ship.

        Args:
            masts: How many it has.
        """

    assert "How many it has" in model_of().tokenizer.decode(model_of().input(tools=[launch]).prompt)


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        *(({"messages": wrong}, '"messages" must be a list') for wrong in ("Hi", [], [1, 2])),
        ({"prompt": "a", "stop": "\udcff"}, "This stop cannot be used"),
        ({"prompt": "a", "json_schema": "ship.json"}, "'ship.json' is not JSON"),
        ({"prompt": "a", "json_schema": BaseModel}, "has no json_schema"),
        ({"prompt": "a", "json_schema": {"name": "a", "schema": {}}}, "any JSON"),
        ({"prompt": "a", "json_schema": TOOLS[0]["function"]}, "any JSON"),
        ({"prompt": "a", "json_schema": {"name": "string"}}, "any JSON"),
    ],
)
def test_what_would_run_as_something_else_is_refused(prompt, message):
    with pytest.raises(TrtgenError, match=message):
        model_of().input(prompt)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"content": [{"type": "input_audio", "input_audio": {}}]}, "the type 'input_audio'"),
        ({"content": [{"type": "video", "video": "a.mp4", "text": "a"}]}, "the type 'video'"),
        ({"content": [{"image": "a.png"}]}, "the part {'image'"),
        ({"images": ["a.png"]}, "the field images"),
        ({"audio": np.zeros(2)}, "the field audio"),
    ],
)
def test_only_text_and_images_are_taken(fields, words):
    with pytest.raises(TrtgenError, match=f"{words}.* only text"):
        model_of().input([HI[0] | fields])


def test_an_image_needs_an_encoder():
    content = [{"type": "text", "text": "a"}, {"type": "image"}]
    with pytest.raises(TrtgenError, match=r"has an image, and .* no vision encoder"):
        model_of().input([HI[0] | {"content": content}])


def test_parts_of_text_are_joined():
    parts = [{"type": "text", "text": text} for text in "ab"]
    prompt = model_of().input([{"role": "user", "content": parts, "images": []}]).prompt
    assert prompt == model_of().input([{"role": "user", "content": "a\nb"}]).prompt
