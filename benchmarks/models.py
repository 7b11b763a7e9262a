"""The models that the benchmarks run."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors.numpy import save_file

from trtgen.models.catalog import describe

WORK = Path(__file__).parents[1] / "engines" / "benchmarks"

# Shapes that get random weights: a step takes the same time whatever the weights are.
SANTACODER = {
    "model_type": "gpt_bigcode",
    "vocab_size": 49280,
    "n_positions": 2048,
    "n_layer": 24,
    "n_embd": 2048,
    "n_head": 16,
    "bos_token_id": 49152,
    "eos_token_id": 49152,
}
SHAPES = {"santacoder": (SANTACODER, "float32")}
HUB_IDS = {"gpt2": "openai-community/gpt2"}


class Model(NamedTuple):
    name: str
    source: str
    dtype: str


def find_model(name: str, dtype: str | None) -> Model:
    """`name` is one of the names above, a hub id or a checkpoint folder."""
    if name not in SHAPES:
        return Model(Path(name).name, HUB_IDS.get(name, name), dtype or "float16")
    config, usual = SHAPES[name]
    if not (WORK / name / "config.json").exists():
        write_random_checkpoint(config, WORK / name)
    return Model(name, str(WORK / name), dtype or usual)


def write_random_checkpoint(config: dict[str, object], folder: Path) -> None:
    family, spec = describe(config)
    shapes = spec.weight_shapes()

    def tensor(seed: int, name: str) -> tuple[str, np.ndarray]:
        values = np.random.default_rng(seed).standard_normal(shapes[name], np.float32) * 0.02
        (stored,) = family.stored_names(name)
        return family.prefixes[0] + stored, (values + name.endswith("norm.weight")).astype(
            np.float16
        )

    with ThreadPoolExecutor() as pool:
        tensors = dict(pool.map(tensor, range(len(shapes)), shapes))
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))  # last, as it marks the folder as whole
