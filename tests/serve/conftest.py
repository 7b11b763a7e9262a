import pytest

from tests.checkpoints import save, tiny_model, with_tokenizer
from tests.inputs.templates import tokenizer_for
from tests.loaders import with_plans
from tests.serve.servers import INFILL, ORIGIN, Script, serving
from trtgen import build

# Three messages make it run away: in Python, in one call that holds the GIL, or with memory.
TEMPLATE = """
{%- set text, kept = messages[0].content, namespace(list=[]) %}
{%- if text == "loop" %}
  {%- for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}
{%- elif text == "power" %}{{ 9 ** (text | length * 10 ** 8) }}
{%- elif text == "memory" %}
  {%- for a in range(200) %}{% set kept.list = kept.list + [text * 10 ** 6] %}{% endfor %}
  {%- for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}
{%- endif %}{{ text }}"""


@pytest.fixture(scope="session")
def chat_engine(model, tmp_path_factory):
    """A tiny model, with a chat template that can run away."""
    folder = with_tokenizer(save(model, tmp_path_factory.mktemp("checkpoint")))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return build(folder, tmp_path_factory.mktemp("engine"), dtype="float32", max_batch=3)


@pytest.fixture(scope="module")
def server(smollm_engine, device, tmp_path_factory):
    with serving(smollm_engine, device, tmp_path_factory.mktemp("server")) as server:
        yield server


@pytest.fixture(scope="session")
def speller():
    """A tokenizer with a token for each byte and marker, and a template for tools."""
    tokenizer = tokenizer_for("Hermes")
    tokenizer.add_tokens(INFILL, special_tokens=True)
    return tokenizer


@pytest.fixture(scope="session")
def spelling_server(spelling_model, speller, device, tmp_path_factory):
    """A tiny model with that tokenizer. The template comes from the command line."""
    folder = save(spelling_model, tmp_path_factory.mktemp("checkpoint"))
    speller.save_pretrained(folder)
    template = (folder / "chat_template.jinja").rename(folder / "tools.jinja")
    engine = build(folder, tmp_path_factory.mktemp("engine"), dtype="float32", max_batch=3)
    options = "--chat-template", template, "--allow-origin", f"{ORIGIN}/"
    with_plans(engine, device)
    with serving(engine, device, tmp_path_factory.mktemp("server"), *options) as server:
        yield server


@pytest.fixture
def agent(spelling_server):
    """A client that holds each response to OpenAI's types."""
    with spelling_server.client() as client:
        client._strict_response_validation = True
        yield client
    assert "Traceback" not in spelling_server.log.read_text()


@pytest.fixture
def saying(speller):
    """Options with which the model says these tokens, none of which may be in the prompt."""

    def options(*names):
        ids = speller.convert_tokens_to_ids(list(names))
        bias = {token: 85 - 15 * place for place, token in enumerate(ids)}
        # The prompt has the end token, so with the penalty it comes next.
        return {"logit_bias": bias | {speller.eos_token_id: 100}, "repetition_penalty": 4}

    return options


@pytest.fixture(scope="session")
def scripted_server(speller, tmp_path_factory):
    """A server without a key, whose context has room for an agent's tools."""
    model = tiny_model("llama", vocab_size=301, max_position_embeddings=4096)
    folder = save(model, tmp_path_factory.mktemp("checkpoint"))
    speller.save_pretrained(folder)
    engine = build(folder, tmp_path_factory.mktemp("engine"), dtype="float32", max_batch=3)
    with serving(engine, "cpu", tmp_path_factory.mktemp("server"), limits={}, key=None) as server:
        yield server


@pytest.fixture
def script(scripted_server, speller):
    script = Script(scripted_server, speller)
    yield script
    script.say()
    assert "Traceback" not in scripted_server.log.read_text()
