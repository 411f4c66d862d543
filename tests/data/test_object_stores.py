"""Data and checkpoints on a real S3 server, behind a proxy that counts bytes and drops connections."""

import collections
import shutil
from pathlib import Path

import numpy as np
import pytest
from conftest import ROOT, assert_same_run, instructions, sentences, write_jsonl, write_rows
from helpers import ONE_STEP, parquet, written
from s3_server import Proxy

import optimist as api
from optimist.callbacks import prefetch
from optimist.config.parse import parse
from optimist.errors import RunError

pytestmark = pytest.mark.slow


def upload(s3, folder):
    s3.put(str(folder), f"data/{Path(folder).name}", recursive=True)


def write_tokens(seed=0):
    for index in range(3):
        ids = np.random.default_rng([seed, index]).integers(300, size=500_000).astype("<u2")
        written(f"tokens/{index}.bin", ids.tobytes())


BARE = "--data.token_dtype uint16 --train.max_seq_length 32 --eval.max_iters 1"


def test_token_files_are_fetched_by_range_and_dropped_connections_are_retried(s3, run):
    write_tokens()
    upload(s3, "tokens")
    run("local", f"--data.path tokens {BARE}")
    Proxy.drops = 3
    run("remote", f"--data.path s3://data/tokens/ {BARE}")
    assert_same_run("local", "remote")
    trained = 6 * 10 * 32 * 2
    sampled = 3 * 4096  # each file's start shows whether its ids have 16 bits
    assert trained < Proxy.sent - sampled <= 2 * trained and Proxy.drops <= 0


def test_a_changed_object_is_noticed(s3, tiny, monkeypatch):
    class Replace(api.Callback):
        def on_step_end(self, trainer, metrics):
            if trainer.state.step == 1:
                write_tokens(seed=1)
                s3.put("tokens/*", "data/tokens/")

    monkeypatch.setattr(prefetch, "SAMPLES_AHEAD", 0)
    write_tokens()
    upload(s3, "tokens")
    args = parse(["--config", str(tiny), "--data.path=s3://data/tokens/*.bin", *BARE.split()])
    with pytest.raises(RunError, match=r"s3://data/tokens/\d\.bin has changed"):
        api.pretrain(args, callbacks=[Replace()])


def test_text_and_indexed_files_are_read_as_local_ones(s3, run, tune, optimist):
    write_jsonl(written("text/a.jsonl", ""), sentences(60))
    written("text/more/b.parquet", parquet({"text": sentences(30, seed=1)}))
    write_rows(written("examples/rows.jsonl", ""), instructions(30))
    for folder in ("text", "examples", ROOT / "tests/stored/token-files/megatron"):
        upload(s3, folder)
    shutil.copytree(ROOT / "tests/stored/token-files/megatron", "megatron")
    for index, (train, path) in enumerate([(run, "text"), (run, "megatron/1"), (tune, "examples")]):
        train(f"local-{index}", f"--data.path {path} --train.max_steps 2")
        train(f"remote-{index}", f"--data.path s3://data/{path} --train.max_steps 2")
        assert_same_run(f"local-{index}", f"remote-{index}")
    assert "no file or folder s3://data/missing" in run("run", "--data.path s3://data/missing", status=2)
    assert "cannot open nosuch://a" in run("run", "--data.path nosuch://a", status=2)


def test_a_run_resumes_from_its_mirror_on_a_machine_that_has_nothing(s3, run, optimist):
    flags = "--train.save_interval 1 --train.keep_checkpoints 2 --train.save_in_background false"
    run("whole", flags)
    for _ in range(4):
        run("first", f"{flags} --mirror s3://data/run --resume auto {ONE_STEP}", status=75)
    assert [name for name in s3.ls("data/run", refresh=True) if "step-" in name] == [
        f"data/run/step-0000000{n}" for n in (3, 4)
    ]
    assert "already holds a run" in run("other", "--mirror s3://data/run", status=2)
    shutil.rmtree("first")
    s3.pipe("data/run/step-00000005/lit_model.pth", b"an upload that was cut off")
    output = optimist("pretrain", "--out_dir=second", "--mirror=s3://data/run", "--resume=true")
    assert "after step 4" in output and s3.exists("data/run/final/checkpoint.json")
    assert_same_run("whole", "second")


def test_a_presigned_url_is_a_data_path(s3, run):
    s3.put(str(write_jsonl("a.jsonl", sentences(60))), "data/a.jsonl")
    url = s3.sign("data/a.jsonl")
    run("local", "--data.path a.jsonl")
    said = run("remote", f"--data.path {url}")
    assert_same_run("local", "remote")
    assert "Signature" in url and "Signature" not in said + Path("remote/config.yaml").read_text()


@pytest.mark.parametrize("path", ["tokens/0.bin", "tokens", "tokens/*.bin"])
def test_an_outage_is_not_a_missing_file(s3, run, path):
    write_tokens()
    upload(s3, "tokens")
    Proxy.fails = lambda *_: True
    assert "cannot reach s3://data/tokens" in run("run", f"--data.path s3://data/{path} {BARE}", status=1)


def test_a_longer_run_makes_no_more_listings(s3, run):
    write_tokens()
    upload(s3, "tokens")
    counts = []
    for steps in (2, 12):
        Proxy.requests.clear()
        run(f"run-{steps}", f"--data.path s3://data/tokens {BARE} --train.max_steps {steps}")
        counts.append(collections.Counter(is_ranged for _, _, is_ranged in Proxy.requests))
    assert counts[1][True] >= counts[0][True] + 50 and counts[1][False] <= counts[0][False] < 20
