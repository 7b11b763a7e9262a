"""The heads that the benchmarks write must be in the published formats."""

import pytest
import torch

from tests.checkpoints import HYBRID, LLAMA, random_tokens
from tests.draft_heads.checkpoints import write_target
from trtgen import Generator

from harness import dflash_training
from harness.draft_heads import KINDS, write_random_head
from harness.random_weights import write_random_checkpoint


@pytest.mark.parametrize("kind", [*KINDS, "mtp"])
def test_random_heads_draft(kind, tmp_path):
    if kind == "mtp":
        config = HYBRID | {"model_type": "qwen3_5_text", "mtp_num_hidden_layers": 1}
    else:
        config = LLAMA | {"model_type": "llama", "num_hidden_layers": 6}
    config["vocab_size"] = 500
    write_random_checkpoint(config, tmp_path / "target")
    speculate = "mtp" if kind == "mtp" else write_random_head(kind, config, tmp_path / "head")
    with Generator(tmp_path / "target", "cpu", speculate=speculate, num_draft_tokens=3) as fast:
        result = fast.generate([1, 2, 3], max_new_tokens=8, ignore_eos=True)
    assert result.timings.acceptance_rate is not None


def test_a_head_that_has_learned_an_answer_drafts_it(tmp_path):
    checkpoint, prompt = write_target(tmp_path / "target"), random_tokens(10)
    with Generator(checkpoint, "cpu") as plain:
        answer = plain.generate(prompt, max_new_tokens=17).token_ids
    trainer = dflash_training.Trainer(str(checkpoint), [(prompt, answer)], "cpu")
    optimizer = torch.optim.Adam(trainer.head.parameters(), lr=4e-3)
    for _ in range(100):
        optimizer.zero_grad()
        trainer.loss(batch_size=1).backward()
        optimizer.step()
    trainer.save(tmp_path / "head")
    with Generator(checkpoint, "cpu", speculate=tmp_path / "head", num_draft_tokens=7) as fast:
        assert fast.generate(prompt, max_new_tokens=17).timings.acceptance_rate == 1
