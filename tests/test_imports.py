"""What importing and using trtgen needs, and what it leaves behind."""

import os
import subprocess
import sys

GENERATE = "Generator(sys.argv[1], 'cpu').generate([1], max_new_tokens=2).token_ids"


def python(script, *arguments, **variables):
    """Run without the variables that would turn telemetry off or move its files."""
    kept = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
    command = [sys.executable, "-c", script, *arguments]
    return subprocess.check_output(command, env=kept | variables, text=True).strip()


def test_nothing_is_written_under_the_home_folder(tiny_engine, tmp_path):
    script = f"""
import os, sys
from trtgen import Generator
assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"  # so that a failing test sends nothing either
print(len({GENERATE}))
"""
    assert python(script, tiny_engine, HOME=str(tmp_path)) == "2"
    assert not list(tmp_path.iterdir())


def test_the_users_choice_of_telemetry_stays():
    script = "import os; from trtgen import Generator; print(os.environ['ORT_DISABLE_TELEMETRY'])"
    assert python(script, ORT_DISABLE_TELEMETRY="true") == "true"


def test_macos_needs_no_nvtx(tiny_engine):
    script = f"""
import sys, numpy, onnx, filelock, psutil, rich.progress  # these must see the real platform
sys.modules["nvtx"], platform, sys.platform = None, sys.platform, "darwin"
from trtgen import Generator
sys.platform = platform
print(len({GENERATE}))
"""
    assert python(script, tiny_engine) == "2"
