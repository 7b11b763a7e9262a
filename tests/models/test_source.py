"""Checkpoints from the hub, for which a server on this machine stands in."""

import json
import socket
import threading
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants

from tests.checkpoints import edit_json, rename_shards, save, tiny_model, with_tokenizer
from tests.models.adapters import adapt, assert_runs_as
from trtgen import TrtgenError, build
from trtgen.models.checkpoint import Checkpoint
from trtgen.models.source import fingerprint, locate_checkpoint

COMMITS = {"main": "1" * 40, "v2": "2" * 40}


class Hub(BaseHTTPRequestHandler):
    """Serves the folder NAME as owner/NAME, and NAME-v2 as its revision v2."""

    def do_GET(self):
        parts = unquote(urlsplit(self.path).path).removeprefix("/api/models").split("/")[2:]
        if self.server.fault:
            return self.server.fault(self)
        name, action, revision, *file = [*parts, "revision", "main"] if len(parts) == 1 else parts
        commit = COMMITS.get(revision, revision)
        folder = self.server.root / (f"{name}-v2" if commit == COMMITS["v2"] else name)
        if action == "resolve":
            self.server.fetched.add("/".join([name, *file]))
            content = folder.joinpath(*file).read_bytes()
            return self.reply(200, content, ETag=sha1(content).hexdigest(), X_Repo_Commit=commit)
        files = {p.relative_to(folder).as_posix(): p.read_bytes() for p in folder.rglob("*.*")}
        tree = [
            {"type": "file", "path": path, "size": len(content), "oid": sha1(content).hexdigest()}
            for path, content in files.items()
        ]
        info = {"id": name, "sha": commit, "siblings": [{"rfilename": path} for path in files]}
        return self.reply(200, json.dumps(tree if action == "tree" else info).encode())

    do_HEAD = do_GET

    def reply(self, status, content=b"", **headers):
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(content)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    def log_message(self, *_):
        pass


def use_hub(monkeypatch, port):
    monkeypatch.setattr(constants, "ENDPOINT", endpoint := f"http://127.0.0.1:{port}")
    template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root, server.fetched, server.fault = tmp_path, set(), None
        use_hub(monkeypatch, server.server_port)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("template", ["part [{}].safetensors", "weights/{}.safetensors"])
def test_exactly_the_files_that_are_read_are_fetched(hub, template, tmp_path):
    folder = save(model := tiny_model("gpt2"), tmp_path / "model", max_shard_size="200KB")
    with_tokenizer(rename_shards(folder, template))
    wanted = {path.relative_to(tmp_path).as_posix() for path in folder.rglob("*.*")}
    (folder / "original").mkdir()
    for name in "model-old.safetensors", "pytorch_model.bin", "modeling.py", "original/x.model":
        (folder / name).write_text("not read")
    assert_runs_as("owner/model", model)
    assert hub.fetched == wanted
    assert fingerprint(locate_checkpoint("owner/model")) == fingerprint(folder)


def test_an_adapter_and_a_revision_of_its_base(hub, tmp_path):
    folder, model = adapt(tiny_model("llama"), tmp_path)
    edit_json(folder / "adapter_config.json", base_model_name_or_path="owner/base", revision="v2")
    (tmp_path / "base").rename(tmp_path / "base-v2")
    save(tiny_model("llama", seed=1), tmp_path / "base")
    assert_runs_as("owner/adapter", model)


def test_a_base_that_cannot_run_is_refused_before_its_download(hub, tmp_path):
    folder, _ = adapt(tiny_model("llama"), tmp_path)
    edit_json(folder / "adapter_config.json", base_model_name_or_path="owner/base")
    edit_json(tmp_path / "base" / "config.json", quantization_config={"bits": 4})
    with pytest.raises(TrtgenError, match="is quantized"):
        build(folder)
    assert hub.fetched == {"base/config.json"}


def test_gguf_on_the_hub_is_refused_before_its_download(hub, tmp_path):
    (tmp_path / "model-GGUF").mkdir()
    (tmp_path / "model-GGUF" / "model-Q4_K_M.gguf").write_bytes(b"GGUF")
    with pytest.raises(TrtgenError, match="is quantized with GGUF"):
        build("owner/model-GGUF")
    assert not hub.fetched


def test_revisions_offline_from_the_cache(hub, tmp_path, monkeypatch):
    save(tiny_model("gpt2", n_layer=1), tmp_path / "model")
    save(tiny_model("gpt2", n_layer=2), tmp_path / "model-v2")
    for offline in False, True:
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        assert [Checkpoint(f"owner/model{at}").config.layers for at in ("", "@v2")] == [1, 2]
    with pytest.raises(TrtgenError, match="'owner/model@v3' is not a folder"):
        build("owner/model@v3")


def test_only_downloads_are_shown(hub, tmp_path, monkeypatch, capsys, caplog):
    save(tiny_model("gpt2"), tmp_path / "model")
    monkeypatch.setenv("TQDM_POSITION", "-1")  # draw bars as on a terminal
    capsys.readouterr()
    locate_checkpoint("owner/model")
    assert "100%" in capsys.readouterr().err
    locate_checkpoint("owner/model")
    assert not capsys.readouterr().err.strip() and not caplog.messages


FAULTS = {
    "gated": (lambda h: h.reply(403, X_Error_Code="GatedRepo"), "is gated. Accept its terms"),
    "absent": (lambda h: h.reply(404, X_Error_Code="RepoNotFound"), "Repository Not Found"),
    "hangs-up": (lambda h: None, "RemoteProtocolError"),
    "login-page": (lambda h: h.reply(200, b"<html>"), "JSONDecodeError"),
    "garbled": (lambda h: h.reply(200, b"{}", Content_Encoding="gzip"), "DecodingError"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_failing_hub(hub, fault):
    hub.fault, message = FAULTS[fault]
    with pytest.raises(TrtgenError, match=f"(?s)owner/model.*{message}"):
        build("owner/model")


def test_a_hub_that_cannot_be_reached(hub, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        use_hub(monkeypatch, closed.getsockname()[1])
        with pytest.raises(TrtgenError, match=r"could not be fetched.*ConnectError"):
            build("owner/model")
