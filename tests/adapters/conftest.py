import pytest

from tests.adapters.trained import tuned
from tests.checkpoints import save, tiny_model, with_tokenizer
from trtgen import build

SETTINGS = {
    "all": {},
    "attention": {"r": 24, "use_rslora": True, "target_modules": ["q_proj", "v_proj"]},
    "uneven": {
        "target_modules": ["k_proj", "up_proj", "down_proj"],
        "rank_pattern": {"up_proj": 17, "layers.1.self_attn.k_proj": 1},
        "alpha_pattern": {"down_proj": 9},
    },
}


@pytest.fixture(scope="package")
def base():
    return tiny_model("llama")


@pytest.fixture(scope="package")
def checkpoint(base, tmp_path_factory):
    return with_tokenizer(save(base, tmp_path_factory.mktemp("base")))


@pytest.fixture(scope="package")
def engine(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapted") / "engine"
    return build(checkpoint, folder, dtype="float32", max_context=128, max_batch=4)


@pytest.fixture(scope="package")
def adapters(base, tmp_path_factory):
    """Adapters of different ranks, on different matrices."""
    folder = tmp_path_factory.mktemp("adapters")
    return {name: tuned(base, folder / name, **settings) for name, settings in SETTINGS.items()}


@pytest.fixture(scope="package")
def sources(adapters):
    return {name: adapter.folder for name, adapter in adapters.items()}


@pytest.fixture(scope="package")
def references(base, adapters):
    return {None: base} | {name: adapter.model for name, adapter in adapters.items()}
