import numpy as np
import pytest
import torch

from tests.checkpoints import logits_of, save, tiny_model
from trtgen.diagnostics.original import decoder_layers, load_original

TOKENS = [5, 9, 2, 7]


@pytest.mark.parametrize("family", ["gpt2", "gptj", "mixtral"])
def test_one_layer_at_a_time_has_its_weights(family, tmp_path, capfd):
    whole = tiny_model(family)
    folder = save(whole, tmp_path)
    capfd.readouterr()
    model = load_original(folder)
    layers = decoder_layers(model)

    def loaded_layers():
        return [
            index
            for index, layer in enumerate(layers)
            if any(weight.untyped_storage().nbytes() > 4 for weight in layer.parameters())
        ]

    seen = [loaded_layers()]
    for layer in layers:
        layer.register_forward_pre_hook(lambda *_: seen.append(loaded_layers()))
    with torch.no_grad():
        logits = logits_of(model, TOKENS)
    assert [*seen, loaded_layers()] == [[], *([index] for index in range(len(layers))), []]
    np.testing.assert_allclose(logits, logits_of(whole, TOKENS), atol=1e-5)
    assert capfd.readouterr().err == ""
