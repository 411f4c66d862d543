"""Names and downloads, against a local server that answers as the Hub does."""

import hashlib
import http.server
import json
import threading
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest
from huggingface_hub import constants

from args import UsageError
from optimist.data import tokenizer
from optimist.errors import RunError
from optimist.storage import hub

NAME, OLD, NEW = "someone/model", "a" * 40, "b" * 40
SMALL, WEIGHTS = ["*.json"], ["model*.safetensors"]
FILES = ("config.json", "tokenizer.json", "model-1.safetensors", "model-2.safetensors", "onnx/config.json")
STAGES = ("listing", "HEAD", "GET")


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server, path = self.server, urlsplit(self.path).path
        is_listing = path.startswith("/api/models/")
        owner, model, *rest = path.removeprefix("/api/models").strip("/").split("/", 4)
        stage, revision = "listing" if is_listing else self.command, unquote(rest[1]) if rest else "main"
        server.requests.append(stage)
        fault = server.faults[stage].pop(0) if server.faults[stage] else None
        commit = server.refs.get(revision, revision)
        if fault == "drop":
            return
        if isinstance(fault, tuple):
            return self.answer(*fault)
        if f"{owner}/{model}" != NAME:
            return self.answer(401, {"X-Error-Code": "RepoNotFound"})
        if commit not in server.commits:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        if is_listing:
            listing = {"id": NAME, "sha": commit, "siblings": [{"rfilename": name} for name in FILES]}
            return self.answer(200, {}, json.dumps(listing).encode())
        body = f"{rest[2]} at {commit}".encode()
        self.answer(200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(body).hexdigest()}, body, fault == "cut")

    do_HEAD = do_GET

    def answer(self, status, headers, body=b"", is_cut=False):
        self.send_response(status)
        for key, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:5] if is_cut else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch, tmp_path):
    """`faults` holds the next answers at each stage."""
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.commits, server.refs = {OLD, NEW}, {"main": NEW, "step1": OLD, "refs/pr/1": OLD}
        server.requests, server.faults = [], {stage: [] for stage in STAGES}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        for module in ("utils._http", "file_download"):
            monkeypatch.setattr(f"huggingface_hub.{module}.time", SimpleNamespace(sleep=lambda seconds: None))
        yield server
        server.shutdown()


@pytest.fixture(params=["HF_HUB_OFFLINE", "no answer"])
def go_offline(request, server, monkeypatch):
    if request.param == "HF_HUB_OFFLINE":
        return lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return lambda: (server.shutdown(), server.server_close())


def locate(name=NAME, files=SMALL, **options):
    return hub.locate(name, files, "checkpoint_dir", **options)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


def small_files(commit):
    return {name: f"{name} at {commit}" for name in ("config.json", "tokenizer.json")}


@pytest.mark.parametrize(("suffix", "commit"), [("", NEW), ("@step1", OLD), ("@refs/pr/1", OLD), (f"@{OLD}", OLD)])
def test_a_revisions_top_level_files_are_fetched_once(server, suffix, commit):
    folder = locate(NAME + suffix)
    assert contents(folder) == small_files(commit)
    server.requests.clear()
    assert hub.pinned_name(NAME + suffix, folder) == f"{NAME}@{commit}"
    assert locate(NAME + suffix) == locate(f"{NAME}@{commit}") == locate(NAME + suffix, ["*.bin"]) == folder
    assert not server.requests


def test_huggingface_hub_can_use_the_cache_too(server):
    folder = locate(f"{NAME}@step1")
    found = huggingface_hub.hf_hub_download(NAME, "config.json", revision="step1", local_files_only=True)
    assert Path(found) == folder / "config.json"
    assert not huggingface_hub.scan_cache_dir(constants.HF_HUB_CACHE).warnings


@pytest.mark.newest
def test_a_partial_snapshot_is_completed_and_so_is_one_that_lost_a_file(server):
    huggingface_hub.hf_hub_download(NAME, "tokenizer.json")
    folder = locate(is_enough=lambda folder: True)
    assert contents(folder) == small_files(NEW)
    (folder / "config.json").resolve().unlink()
    assert contents(locate()) == small_files(NEW)


def test_a_branch_stays_at_its_cached_commit_while_the_hub_has_that(server):
    folder = locate()
    server.refs["main"] = OLD
    assert locate(files=["model-1.safetensors"]) == folder
    assert (folder / "model-1.safetensors").read_text().endswith(NEW)
    server.commits.remove(NEW)
    assert locate(files=WEIGHTS).name == OLD and contents(locate()).items() > small_files(OLD).items()


def test_offline_a_snapshot_that_may_be_partial_gets_one_warning(server, go_offline, capsys):
    folder = Path(huggingface_hub.hf_hub_download(NAME, "tokenizer.json")).parent
    go_offline()
    assert locate() == locate(files=WEIGHTS) == folder
    assert capsys.readouterr().err.count("may lack files: Hugging Face is unreachable") == 1


def test_offline_a_listed_snapshot_is_known_to_be_whole_or_not(server, go_offline, capsys):
    folder = locate()
    go_offline()
    assert locate() == folder and "warning" not in capsys.readouterr().err
    with pytest.raises(UsageError, match=r"lacks model-1\.safetensors, model-2\.safetensors, and .* unreachable"):
        locate(files=WEIGHTS)
    assert locate(files=WEIGHTS, is_enough=lambda folder: True) == folder
    assert "which lacks model-1.safetensors" in capsys.readouterr().err
    with pytest.raises(UsageError, match="not a folder, and Hugging Face is unreachable"):
        locate(f"{NAME}@step1")


@pytest.mark.parametrize("stage", ["HEAD", "GET"])
def test_a_files_download_outlasts_a_busy_hub(server, stage):
    server.faults[stage] = [(429, {"RateLimit": '"api";r=0;t=20'})] * 2
    assert contents(locate()) == small_files(NEW)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize(("status", "message"), [(503, "is down"), (429, "is limiting requests")])
def test_a_partial_snapshot_does_not_hide_that_the_hub_is_busy(server, stage, status, message):
    huggingface_hub.hf_hub_download(NAME, "tokenizer.json")
    server.faults[stage] = [(status, {})] * 50
    with pytest.raises(RunError, match=message):
        locate(is_enough=lambda folder: True)


def test_a_download_that_is_cut_short_is_not_used(server):
    server.faults["GET"] = ["cut"] * 50
    with pytest.raises(RunError, match="connection to Hugging Face dropped"):
        locate(files=WEIGHTS)


def test_a_gated_model_is_told_apart_when_its_config_is_cached(server):
    locate()
    server.faults["HEAD"] = [(401, {"X-Error-Code": "GatedRepo"})]
    with pytest.raises(UsageError, match="is gated"):
        locate(files=WEIGHTS)


def test_a_cached_model_that_has_become_private_is_used_with_a_warning(server, capsys):
    folder = Path(huggingface_hub.hf_hub_download(NAME, "config.json")).parent
    server.faults["listing"] = [(401, {"X-Error-Code": "RepoNotFound"})] * 2
    assert locate(is_enough=lambda folder: True) == folder and "refused it (401)" in capsys.readouterr().err
    with pytest.raises(UsageError, match="needs HF_TOKEN"):
        locate(is_enough=lambda folder: False)


@pytest.mark.parametrize(
    ("name", "stage", "fault", "status", "message"),
    [
        (NAME, "listing", (403, {"X-Error-Code": "GatedRepo"}), 2, "is gated"),
        (NAME, "HEAD", (403, {"X-Error-Code": "GatedRepo"}), 2, "is gated"),
        (NAME, "HEAD", (404, {"X-Error-Code": "EntryNotFound"}), 2, "config.json, but does not supply it"),
        (NAME, "listing", (403, {}), 2, "refused it (403)"),
        (NAME, "listing", (200, {}, b"<html>Log in</html>"), 2, "unreachable"),
        (NAME, "listing", (503, {}), 1, "is down (503)"),
        (NAME, "listing", "drop", 1, "dropped"),
        ("someone/other", "listing", None, 2, "neither a folder nor"),
        (f"{NAME}@step2", "listing", None, 2, "has no branch, tag or commit step2"),
        (f"{NAME}@", "listing", None, 2, "is not a branch, tag or commit"),
        (f"{NAME}@../main", "listing", None, 2, "is not a branch, tag or commit"),
    ],
)
def test_a_model_that_the_hub_does_not_supply_is_told_apart(server, optimist, name, stage, fault, status, message):
    server.faults[stage] = [fault] * 50
    assert message in optimist("finetune", "--checkpoint_dir", name, "--data.built_in", status=status)


def test_a_revision_may_be_given_apart_from_the_name():
    assert hub.with_revision(NAME, None) == NAME and hub.split_revision(NAME) == (NAME, None)
    assert hub.with_revision(NAME, "v1") == hub.with_revision(f"{NAME}@v1", "v1") == f"{NAME}@v1"
    assert hub.split_revision(f"{NAME}@refs/pr/1") == (NAME, "refs/pr/1")
    assert hub.absolute_name("gpt2@v1") == "openai-community/gpt2@v1"
    with pytest.raises(UsageError, match="names another") as caught:
        hub.with_revision(f"{NAME}@v1", "v2")
    assert caught.value.option == "revision"


def test_a_local_folder_has_no_revisions_and_may_have_an_at_sign(tmp_path):
    for name in ("run@2", "plain"):
        Path(name).mkdir()
        assert hub.split_revision(name) == (name, None)
        assert hub.pinned_name(name, locate(name)) == str(tmp_path / name)
        with pytest.raises(UsageError, match="is a local folder"):
            hub.with_revision(name, "v1")
    with pytest.raises(UsageError, match="has no revisions"):
        locate("plain@v1")


def test_a_mirror_that_describes_only_the_main_branch_still_gives_its_commit(server):
    server.faults["listing"] = [(404, {})]
    assert contents(locate(f"{NAME}@{NEW}")) == small_files(NEW)
    server.faults["listing"] = [(404, {})]
    with pytest.raises(UsageError, match=f"has no branch, tag or commit {OLD}"):
        locate(f"{NAME}@{OLD}")


def test_named_chat_templates_are_fetched_from_their_folder(server, monkeypatch):
    template = "additional_chat_templates/tool_use.jinja"
    monkeypatch.setitem(globals(), "FILES", (*FILES, template))
    assert template in contents(locate(files=tokenizer.FILES))
