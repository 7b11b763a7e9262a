"""The tokenizer's routes."""

import json

from tests.serve.servers import INFILL
from trtgen.serve.limits import MAX_BODY_BYTES

TEXT = "<|im_start|>A text, é and 語, that is repeated until it is too long. " * 40


def test_tokenize_and_detokenize(spelling_server, speller):
    def post(route, **fields):
        status, text = spelling_server.fetch(route, json.dumps(fields).encode())
        return json.loads(text) if status == 200 else json.loads(text)["error"]["message"]

    found = post("/tokenize", prompt=TEXT, add_special_tokens=False)
    assert found["tokens"] == speller.encode(TEXT)
    assert found["count"] == len(found["tokens"]) > found["max_model_len"]
    assert post("/detokenize", model="model", tokens=found["tokens"]) == {"prompt": TEXT}
    assert post("/tokenize", prompt="")["tokens"] == []
    assert post("/tokenize") == "Send either prompt or messages."
    assert "no model 'other'" in post("/tokenize", model="other", prompt="a")
    assert "token id" in post("/detokenize", tokens=[5, -1])
    many = speller.encode(INFILL[0]) * (MAX_BODY_BYTES // 6)
    assert "Send less at once" in post("/detokenize", tokens=many)
    assert json.loads(spelling_server.fetch("/tokenizer_info")[1])["eos_token"] == "<|im_end|>"
