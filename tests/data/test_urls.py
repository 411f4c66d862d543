"""Data on a real web server, and the credentials in its URLs."""

import gzip
import hashlib
import http.server
import re
import threading
from pathlib import Path

import numpy as np
import pytest
from conftest import assert_same_run, instructions, sentences, write_jsonl, write_rows
from helpers import ONE_STEP, contents, parquet, table, written

from optimist.data.ranges import RangeReader
from optimist.errors import RunError
from optimist.storage.remote import as_path
from optimist.utils.urls import without_credentials

pytestmark = pytest.mark.usefixtures("quick_retries")


class Files(http.server.BaseHTTPRequestHandler):
    """Serves the folder www. Its server's attributes say how."""

    protocol_version, wbufsize = "HTTP/1.1", -1

    def do_GET(self):
        server, (name, _, query) = self.server, self.path.partition("?")
        server.requests.append(self.path)
        path = Path(f"www{name}")
        if server.failures > 0:
            server.failures -= 1
            return self.reply(503)
        if server.signature and server.signature not in query:
            return self.reply(403)
        if not path.is_file():
            return self.reply(404)
        content = path.read_bytes()
        headers = {"ETag": hashlib.sha256(content).hexdigest()} if server.has_versions else {}
        headers["Content-Type"] = "text/html" if content.startswith(b"<") else "application/octet-stream"
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if not (asked and server.has_ranges):
            return self.reply(200, content, headers)
        start, stop = int(asked[1]), min(int(asked[2]) + 1, len(content))
        self.reply(206, content[start:stop], headers | {"Content-Range": f"bytes {start}-{stop - 1}/{len(content)}"})

    def reply(self, status, content=b"", headers=None):
        self.send_response_only(status)
        for name, value in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)


@pytest.fixture
def web():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Files) as server:
        vars(server).update(requests=[], failures=0, signature=None, has_ranges=True, has_versions=True)
        server.url, server.handle_error = f"http://127.0.0.1:{server.server_port}", lambda *_: None
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        write_jsonl(written("www/a.jsonl", ""), sentences(100))
        yield server
        server.shutdown()


def assert_is_nowhere(secret, output, *folders):
    assert secret not in output
    for folder in folders:
        assert [name for name, content in contents(folder).items() if secret.encode() in content] == []


@pytest.mark.parametrize(("has_ranges", "has_versions"), [(True, True), (False, True), (False, False)])
@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.csv?download=true", "a.parquet", "a.bin"])
def test_a_url_gives_the_same_run_as_the_file(run, web, name, has_ranges, has_versions):
    web.has_ranges, web.has_versions = has_ranges, has_versions
    written("www/a.jsonl.gz", gzip.compress(Path("www/a.jsonl").read_bytes()))
    written("www/a.csv", table([["id", "text"], *enumerate(sentences(100))]))
    written("www/a.parquet", parquet({"text": sentences(100)}))
    written("www/a.bin", np.random.default_rng(0).integers(300, size=20_000).astype("<u2").tobytes())
    flags = "--train.max_steps 2 --eval.max_iters 1" + " --data.token_dtype uint16" * (name == "a.bin")
    run("local", f"{flags} --data.path www/{name.partition('?')[0]}")
    run("remote", f"{flags} --data.path {web.url}/{name}")
    assert_same_run("local", "remote")


@pytest.mark.parametrize("recipe", ["pretrain", "finetune"])
def test_a_signature_is_not_kept_so_resuming_asks_for_the_url_and_takes_a_new_one(run, tune, optimist, web, recipe):
    train = run if recipe == "pretrain" else tune
    if recipe == "finetune":
        write_rows("www/a.jsonl", instructions(30))
    train("local", "--data.path www/a.jsonl")
    web.signature = "FIRST-SECRET"
    url = f"{web.url}/a.jsonl?X-Amz-Signature="
    said = train("run", f"--data.path {url}FIRST-SECRET --data.cache_dir cache --mirror mirror {ONE_STEP}", status=75)
    resume = [recipe, "--resume", "run", "--mirror", "mirror"]
    said += optimist(*resume, status=2)
    assert "Give the URL again with --data.path" in said

    web.signature = "SECOND-SECRET"
    said += optimist(*resume, "--data.path", f"{url}FIRST-SECRET", status=2)
    assert "403" in said
    said += optimist(*resume, "--data.path", f"{url}SECOND-SECRET")
    said += optimist("evaluate", "run", "--data.path", f"{url}SECOND-SECRET", "--json")
    assert_same_run("local", "run")
    assert_is_nowhere("SECRET", said, "run", "mirror", "cache")


@pytest.mark.parametrize(
    "command", ["plan", "pretrain --print_config", "pretrain --data.format csv", "pretrain --nosuch"]
)
def test_no_command_prints_a_credential(capsys, tiny, web, command):
    from optimist.cli.main import main

    for url in (f"{web.url}/a.jsonl?key=SECRET", web.url.replace("://", "://me:SECRET@") + "/missing.jsonl"):
        try:
            main([*command.split(), f"--config={tiny}", f"--data.path={url}", f"--data.val_path={url}"])
        except SystemExit as exit:
            assert exit.code in (0, 2)
        said = "".join(capsys.readouterr())
        assert said and "SECRET" not in said


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://host/a.csv?download=true", "https://host/a.csv?download=true"),
        ("https://host/a.csv?download=true&t=x", "https://host/a.csv?REDACTED"),
        ("https://host/a.csv?x", "https://host/a.csv?REDACTED"),
        ("https://token@host/a.csv", "https://REDACTED@host/a.csv"),
        ("s3://key:secret@bucket/a.csv", "s3://REDACTED@bucket/a.csv"),
        ("abfs://container@account/a.csv", "abfs://container@account/a.csv"),
        ("hf://datasets/a/b@main/c.csv", "hf://datasets/a/b@main/c.csv"),
        ("s3://bucket/part-?.bin", "s3://bucket/part-?.bin"),
        ("what?a=b.txt", "what?a=b.txt"),
    ],
)
def test_what_counts_as_a_credential(url, shown):
    assert without_credentials(url) == shown


def test_an_outage_is_not_a_missing_file(run, web):
    web.failures = 2
    run("run", f"--data.path {web.url}/a.jsonl")
    assert "there is no file" in run("other", f"--data.path {web.url}/b.jsonl", status=2)
    web.failures = 100
    assert "503" in run("other", f"--data.path {web.url}/a.jsonl", status=1)


def test_a_failed_fetch_is_not_remembered_and_each_read_is_one_request(web):
    path, reader, content = as_path(f"{web.url}/a.jsonl"), RangeReader(), Path("www/a.jsonl").read_bytes()
    assert path.is_file()
    web.failures = 100
    with pytest.raises(RunError, match="cannot reach"):
        reader.read(path, 10, 10)
    web.failures, web.requests = 0, []
    assert [reader.read(path, start, 10) for start in (10, 20, 10)] == [content[10:20], content[20:30], content[10:20]]
    assert len(web.requests) == 2


@pytest.mark.parametrize("has_versions", [True, False])
def test_a_changed_file_is_not_taken_from_the_cache(run, web, has_versions):
    web.has_versions = has_versions
    run("first", f"--data.path {web.url}/a.jsonl")
    written("www/a.jsonl", Path("www/a.jsonl").read_bytes().replace(b"cat", b"cow"))
    run("second", f"--data.path {web.url}/a.jsonl")
    run("local", "--data.path www/a.jsonl")
    assert_same_run("local", "second")


def test_a_login_page_is_not_trained_on(run, web):
    written("www/book.txt", "<!DOCTYPE html>" + "<p>Please sign in.</p>" * 500)
    assert "is a web page" in run("run", f"--data.path {web.url}/book.txt", status=2)
