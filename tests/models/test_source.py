"""The hub's settings are read on import, so these run trtgen in a process of its own."""

import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

from tests.checkpoints import save, tiny_model
from tests.cli.test_commands import trtgen
from trtgen.engine.manifest import Manifest


def test_revisions_offline_from_the_cache(tmp_path, monkeypatch):
    repository = tmp_path / "hub" / "models--owner--model"
    (repository / "refs").mkdir(parents=True)
    for revision, layers in ("main", 1), ("v2", 2):
        (repository / "refs" / revision).write_text(commit := str(layers) * 40)
        save(tiny_model("gpt2", n_layer=layers), repository / "snapshots" / commit)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    for name, layers in ("owner/model", 1), ("owner/model@v2", 2):
        assert trtgen("build", name, tmp_path / "engine", "--device", "cpu").returncode == 0
        assert Manifest.read(tmp_path / "engine").spec.layers == layers
    assert "'owner/model@v3' is not a folder" in trtgen("build", "owner/model@v3").stderr


def test_a_gated_checkpoint_says_what_to_do(tmp_path, monkeypatch):
    class Gate(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(403)
            self.send_header("X-Error-Code", "GatedRepo")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Gate) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for name in [name for name in os.environ if name.startswith("HF_")]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("HF_HOME", str(tmp_path))
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        done = trtgen("build", "owner/model", "--device", "cpu")
        server.shutdown()
    assert done.stderr.startswith("Error: owner/model is gated. Accept its terms")
