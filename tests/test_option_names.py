import pickle

import pytest

from trtgen.errors import FieldError
from trtgen.option_names import translate_options

SCHEMA = {"type": "null"}


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({"max_tokens": 0, "seed": 1, "stop": None}, {"max_new_tokens": 0, "seed": 1}),
        ({"max_tokens": 1, "max_completion_tokens": 2}, {"max_new_tokens": 2}),
        ({"min_tokens": 2, "top_k": -1}, {"min_new_tokens": 2, "top_k": 0}),
        ({"logprobs": True, "top_logprobs": 2}, {"logprobs": 2}),
        ({"logprobs": False, "top_logprobs": 0}, {"logprobs": False}),
        ({"top_logprobs": 0}, {}),
        ({"logit_bias": {"5": 1, "x": 2}}, {"logit_bias": {5: 1, "x": 2}}),
        ({"guided_choice": ["a"]}, {"choices": ["a"]}),
        ({"guided_json": SCHEMA, "response_format": {"type": "text"}}, {"json_schema": SCHEMA}),
        ({"response_format": {"type": "json_schema", "schema": SCHEMA}}, {"json_schema": SCHEMA}),
        ({"structured_outputs": {"regex": "a", "json": None}}, {"regex": "a"}),
        ({"structured_outputs": {"json_object": True}}, {"json_schema": {"type": "object"}}),
        (
            {"enable_thinking": False, "chat_template_kwargs": {"a": 1}},
            {"chat_template_kwargs": {"a": 1, "enable_thinking": False}},
        ),
    ],
)
def test_foreign_names_become_ours(fields, options):
    assert translate_options(fields) == options


@pytest.mark.parametrize(
    "fields",
    [
        {"max_tokens": 1, "max_new_tokens": 2},
        {"top_logprobs": 1, "logprobs": False},
        {"response_format": {"type": "json_object"}, "json_schema": SCHEMA},
        {"response_format": "json"},
        {"structured_outputs": {"whitespace_pattern": " "}},
        {"structured_outputs": "a"},
        {"enable_thinking": "no"},
        {"enable_thinking": True, "chat_template_kwargs": {"enable_thinking": False}},
    ],
)
def test_an_error_names_the_first_field_in_any_process(fields):
    with pytest.raises(FieldError) as raised:
        translate_options(fields)
    error = pickle.loads(pickle.dumps(raised.value))
    assert error.field == next(iter(fields)) and str(error).startswith(error.field)
