import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from tests.checkpoints import ABC_NEXT, HI_NEXT, NUM_NEXT, save, with_tokenizer
from tests.inputs.templates import tokenizer_for

EXPECTED = {
    "chat.py": HI_NEXT,
    "evaluate.py": "2 of 2 right",
    "generate.py": f"{ABC_NEXT}\n{NUM_NEXT} (length)",
    "many_streams.py": f"{ABC_NEXT}\n 5, 6, 7,",
    "measure_gaps.py": "on the device: p50",
    "nvtx_ranges.py": ABC_NEXT,
    "tool_loop.py": "}) gave 17:42",
    "typed_answer.py": "City(name='Paris'",
}
FOLDER = Path(__file__).parents[1] / "examples"
TRAINING = "reinforce.py"


@pytest.mark.parametrize("name", sorted({p.name for p in FOLDER.glob("*.py")} - {TRAINING}))
def test_example(name, real_engine, smollm_engine, tmp_path):
    chats = name in ("chat.py", "typed_answer.py")
    engine = smollm_engine if chats else real_engine("distilbert/distilgpt2")
    command = [sys.executable, FOLDER / name, engine]
    if name == "tool_loop.py":  # this model's own template has no tools
        (template := tmp_path / "tools.jinja").write_text(tokenizer_for("Hermes").chat_template)
        command[-1:] = smollm_engine, template
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert EXPECTED[name] in done.stdout


def test_the_training_loop_raises_its_reward(model, tmp_path, monkeypatch, capsys):
    """The tiny model's words are numbers, and some of them have a 7."""
    folder = with_tokenizer(save(model, tmp_path / "model"))
    monkeypatch.setattr(sys, "argv", [TRAINING, str(folder), "0.01"])
    runpy.run_path(str(FOLDER / TRAINING))
    rewards = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert rewards[0] < 0.6 and min(rewards[-2:]) > 0.9
