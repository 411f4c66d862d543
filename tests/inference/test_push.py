"""`export --push`, against a local server that answers the requests that huggingface_hub's `HfApi` makes."""

import base64
import hashlib
import http.server
import json
import threading
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import torch
from helpers import LORA
from huggingface_hub import constants
from model_helpers import build, loaded

COMMIT = "c" * 40


class Handler(http.server.BaseHTTPRequestHandler):
    """As in hf_api.py, _commit_api.py and lfs.py. Weights go through Git LFS, and the rest within the commit."""

    def handle_any(self):
        hub, path = self.server, urlsplit(self.path).path
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        name = "/".join(path.removeprefix("/api/models").strip("/").split("/")[:2])
        if path.startswith("/storage/"):
            hub.objects[hashlib.sha256(body).hexdigest()] = body
            return self.answer({})
        if self.headers.get("Authorization") != "Bearer hf_good":
            return self.answer({"error": "Invalid credentials"}, 401)
        if path == "/api/whoami-v2":
            return self.answer({"name": "someone"})
        if path == "/api/validate-yaml":
            return self.answer({"errors": [], "warnings": []})
        if path == "/api/repos/create":
            return self.create(json.loads(body))
        if path.endswith("/info/lfs/objects/batch"):
            actions = {"actions": {"upload": {"href": f"{constants.ENDPOINT}/storage/object"}}}
            objects = [each | actions for each in json.loads(body)["objects"]]
            return self.answer({"transfer": "basic", "objects": objects})
        if name not in hub.repositories:
            return self.answer({"error": "Repository not found"}, 404, {"X-Error-Code": "RepoNotFound"})
        repository = hub.repositories[name]
        if path.endswith("/preupload/main"):
            paths = [each["path"] for each in json.loads(body)["files"]]
            modes = ["lfs" if each.endswith((".safetensors", ".gguf")) else "regular" for each in paths]
            files = [dict(path=p, uploadMode=mode, shouldIgnore=False) for p, mode in zip(paths, modes, strict=True)]
            return self.answer({"files": files})
        if path.endswith("/commit/main"):
            return self.commit(name, repository["files"], map(json.loads, body.splitlines()))
        siblings = [{"rfilename": each} for each in repository["files"]]
        return self.answer({"id": name, "sha": COMMIT, "private": repository["private"], "siblings": siblings})

    do_GET = do_POST = do_PUT = handle_any

    def create(self, asked):
        name = f"{asked['organization']}/{asked['name']}"
        status = 409 if name in self.server.repositories else 200
        is_private = asked.get("private") or asked.get("visibility") == "private"
        self.server.repositories.setdefault(name, {"private": is_private, "files": {}})
        self.answer({"url": f"{constants.ENDPOINT}/{name}"}, status)

    def commit(self, name, files, lines):
        if self.server.is_full:
            return self.answer({"error": "Storage limit reached"}, 403)
        for kind, value in ((line["key"], line["value"]) for line in lines):
            if kind == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif kind == "lfsFile":
                files[value["path"]] = self.server.objects[value["oid"]]
            elif kind == "deletedFile":
                del files[value["path"]]
        self.answer({"commitUrl": f"{constants.ENDPOINT}/{name}/commit/{COMMIT}", "commitOid": COMMIT})

    def answer(self, value, status=200, headers=None):
        body = json.dumps(value).encode()
        self.send_response(status)
        for key, text in {**(headers or {}), "Content-Length": len(body), "Content-Type": "application/json"}.items():
            self.send_header(key, str(text))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def hub(monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.repositories, server.objects, server.is_full = {}, {}, False
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", "no-token")
        monkeypatch.setenv("HF_TOKEN", "hf_good")
        build("llama")
        yield server
        server.shutdown()


def test_the_export_alone_arrives_in_a_private_repository(hub, optimist):
    Path("out").mkdir()
    for name in ("notes.txt", "README.md"):
        Path("out", name).write_text("Not for others")
    assert "private repository" in optimist("export", "model", "out", "--push", "tuned")
    repository = hub.repositories["someone/tuned"]
    assert repository["private"] and b"Not for others" not in b"".join(repository["files"].values())
    assert repository["files"]["README.md"] == Path("out/MODEL_CARD.md").read_bytes()
    Path("downloaded").mkdir()
    for name, content in repository["files"].items():
        Path("downloaded", name).write_bytes(content)
    torch.testing.assert_close(loaded("downloaded").state_dict(), loaded("model").state_dict())


def test_a_public_repository_needs_the_flag_and_loses_its_earlier_weights(hub, optimist):
    files = dict.fromkeys(["model.safetensors.index.json", "model-00001-of-00002.safetensors", "LICENSE"], b"old")
    hub.repositories["team/tuned"] = {"private": False, "files": files}
    assert "add --public" in optimist("export", "model", "out", "--push", "team/tuned", status=2)
    assert not Path("out").exists() and len(files) == 3
    assert "public repository" in optimist("export", "model", "out", "--push", "team/tuned", "--public")
    assert [name for name, content in files.items() if content == b"old"] == ["LICENSE"]
    optimist("export", "model", "tuned.gguf", "--format", "gguf", "--push", "team/tuned-gguf", "--public")
    assert hub.repositories["team/tuned-gguf"]["files"]["tuned.gguf"] == Path("tuned.gguf").read_bytes()
    assert not hub.repositories["team/tuned-gguf"]["private"]


def test_what_would_fail_is_found_first_and_a_late_failure_keeps_the_export(hub, finetune, optimist, monkeypatch):
    finetune("run", LORA)
    assert "Push it merged" in optimist("export", "run", "out", "--format", "peft", "--push", "a", status=2)
    assert "a name such as" in optimist("export", "run", "out", "--push", "a/b/c", status=2)
    for token, status, message in (("", 2, "needs a token"), ("hf_bad", 1, "Nothing was exported")):
        with monkeypatch.context() as patch:
            patch.setenv("HF_TOKEN", token)
            assert message in optimist("export", "run", "out", "--push", "a", status=status)
    assert not hub.repositories and not Path("out").exists()
    hub.is_full = True
    assert "`hf upload` can send it" in optimist("export", "run", "out", "--push", "a", status=1)
    assert loaded("out")
