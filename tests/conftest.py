import gc
import json
import multiprocessing
import os
import random
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import yaml
from hypothesis import settings

# The suite runs on every core already, and a thread count changes how sums round.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

ROOT = Path(__file__).parent.parent
WORDS = "the a cat dog bird sees likes finds small green naïve river café stone and then".split()  # noqa: SIM905
TIMINGS = ("tokens_per_s", "step_time_s", "memory_gb")


def sentences(count, seed=0):
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS, k=rng.randint(5, 40))) + "." for _ in range(count)]


def write_jsonl(path, texts):
    return write_rows(path, [{"text": text} for text in texts])


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def instructions(count, seed=0):
    """Of unequal lengths. The reply is the instruction's first words, so there is something to learn."""
    texts = [text[: 20 + len(text) % 37] for text in sentences(count, seed)]
    return [{"instruction": text, "output": text[: 3 + len(text) % 17]} for text in texts]


def questions(count, seed=0):
    """The right option is always the cat."""
    rng, rows = random.Random(seed), []
    for text in sentences(count, seed):
        options = rng.sample(["the cat", "a dog", "green stone", "river"], 4)
        rows.append({"question": text[:30] + "?", "choices": options, "answer": "ABCD"[options.index("the cat")]})
    return rows


def records(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def metrics(folder, without=()):
    """A run's metrics, without those that depend on the clock, and those whose names start with any of `without`."""
    rows = records(Path(folder) / "metrics.jsonl")
    return [{k: v for k, v in row.items() if not k.startswith((*TIMINGS, *without))} for row in rows]


def losses(folder, name="loss"):
    """A run that validates first, as finetuning does, has None for the training loss of step 0."""
    return [row[name] for row in metrics(folder) if name in row]


def weights(folder, checkpoint="final"):
    import torch

    (path,) = Path(folder, checkpoint).glob("lit_model.pth*")
    return torch.load(path, weights_only=True)


def assert_same_run(one, other, without=()):
    import torch

    assert metrics(one, without) == metrics(other, without)
    torch.testing.assert_close(weights(one), weights(other), rtol=0, atol=0)


def claim_version(checkpoint, version):
    from optimist.utils.files import fingerprint

    path = Path(checkpoint, "checkpoint.json")
    manifest = json.loads(path.read_text()) | {"format_version": version}
    del manifest["checksum"]
    path.write_text(json.dumps(manifest | {"checksum": fingerprint(manifest)}))


def start(*words, **options):
    command = [sys.executable, "-m", "optimist", *map(str, words)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)


def finish(process, status=0, timeout=600):
    try:
        output, _ = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert process.returncode == status, output
    return output


@contextmanager
def full_disk(largest_file):
    """Python would store a module that it imports meanwhile cut short, and fail on that in every later run."""
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with mock.patch.object(sys, "dont_write_bytecode", True):
        resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, limits[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["OPTIMIST_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def quick_collections():
    gc.freeze()  # or every full collection would walk all that the tests imported


@pytest.fixture(scope="session", autouse=True)
def quick_workers():
    """A study's workers come from one process that has imported everything. Studies in subprocesses spawn theirs."""
    multiprocessing.set_forkserver_preload(["pretrain", "optimist.study.pool"])
    with mock.patch("optimist.study.pool.START_METHOD", "forkserver"):
        yield


@pytest.fixture(scope="session", autouse=True)
def built_kernel():
    """A process builds it once, which must not be in a test that fills the disk or hides the compiler."""
    from optimist.kernels import avx2_loss

    avx2_loss.library()


@pytest.fixture(autouse=True)
def no_plot(request, monkeypatch):
    """Drawing loss.png takes longer than a tiny run."""
    if not request.node.get_closest_marker("plots"):
        monkeypatch.setattr("optimist.callbacks.loggers.plot_losses", lambda folder: None)


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A config whose run takes a fraction of a second."""
    folder = tmp_path_factory.mktemp("tiny")
    config = {
        "model_name": "optimist-tiny",
        "model_config": dict(
            n_layer=2, n_embd=32, n_query_groups=2, intermediate_size=48, block_size=32, vocab_size=300
        ),
        "data": {"path": str(write_jsonl(folder / "corpus.jsonl", sentences(200)))},
        "train": dict(global_batch_size=10, micro_batch_size=10, max_steps=6, max_seq_length=16, lr_warmup_steps=2),
        "optim": {"name": "oftrl", "learning_rate": 0.01},
        "derive_defaults": False,
        "eval": {"max_new_tokens": 0},
        "logger_name": "none",
    }
    (folder / "tiny.yaml").write_text(yaml.safe_dump(config))
    return folder / "tiny.yaml"


@pytest.fixture
def optimist(capsys):
    """Runs a command line in this process, and returns what it printed."""
    from optimist.cli.main import main

    def call(*words, status=0):
        capsys.readouterr()
        try:
            found = main([str(word) for word in words])
        except SystemExit as exit:
            found = exit.code
        output = "".join(capsys.readouterr())
        assert found == status, output
        return output

    return call


@pytest.fixture
def run(optimist, tiny):
    """Pretrains the tiny config in `out_dir`, with more flags."""

    def call(out_dir, flags="", status=0):
        return optimist("pretrain", "--config", tiny, "--out_dir", out_dir, *flags.split(), status=status)

    return call


@pytest.fixture(scope="session")
def base(tiny, own_cache):
    """A tiny pretrained model with grouped queries and a tied head."""
    from optimist.cli.main import main

    flags = "--model_config.block_size 256 --train.tie_embeddings --train.max_steps 20"
    assert main(["pretrain", "--config", str(tiny), "--out_dir", str(tiny.with_name("base")), *flags.split()]) == 0
    return tiny.with_name("base") / "final"


@pytest.fixture(scope="session")
def tiny_finetune(base):
    folder = base.parent.parent
    config = {
        "checkpoint_dir": str(base),
        "data": {"path": str(write_rows(folder / "instructions.jsonl", instructions(30))), "split": "23,7"},
        "train": dict(global_batch_size=5, micro_batch_size=5, max_steps=7, lr_warmup_steps=1),
        "optim": {"learning_rate": 0.01},
        "eval": {"max_new_tokens": 0},
        "logger_name": "none",
    }
    (folder / "finetune.yaml").write_text(yaml.safe_dump(config))
    return folder / "finetune.yaml"


@pytest.fixture
def tune(optimist, tiny_finetune):
    """Finetunes the tiny base in `out_dir`, with more flags."""

    def call(out_dir, flags="", status=0):
        return optimist("finetune", "--config", tiny_finetune, "--out_dir", out_dir, *flags.split(), status=status)

    return call


@pytest.fixture
def finetune(optimist):
    """Finetunes a model for three steps on rows.jsonl, and validates on a copy of it."""
    quick = "--train.max_steps 3 --train.global_batch_size 3 --train.lr_warmup_steps 0 --optim.learning_rate 0.01"
    quick += " --eval.max_new_tokens 0 --logger_name none --data.path rows.jsonl --data.val_path copy.jsonl"

    def call(out_dir, flags="", model="model", status=0):
        if not Path("copy.jsonl").exists() or Path("copy.jsonl").read_bytes() != Path("rows.jsonl").read_bytes():
            shutil.copy("rows.jsonl", "copy.jsonl")
        return optimist("finetune", model, "--out_dir", out_dir, *quick.split(), *flags.split(), status=status)

    return call


@pytest.fixture(scope="session")
def s3_address():
    import s3_server

    if not s3_server.SERVER.exists():
        pytest.skip("`make test` installs the server")
    with s3_server.running(), s3_server.proxied() as address:
        yield address


@pytest.fixture
def quick_retries(monkeypatch):
    monkeypatch.setattr("optimist.storage.stores.RETRY_SECONDS", (0.01,) * 4)
    monkeypatch.setattr("optimist.storage.remote._listed", {})


@pytest.fixture
def s3(s3_address, quick_retries):
    """Holds an empty bucket named data."""
    import s3_server

    with s3_server.bucket(s3_address) as system:
        system.retries = 1
        yield system


def from_the_hub(name):
    """Skips the test on a machine that cannot reach Hugging Face."""
    from args import UsageError
    from optimist.errors import RunError
    from optimist.model.loading.backends import LoadOptions
    from optimist.model.loading.checkpoints import find_model

    try:
        return find_model(name, "checkpoint", LoadOptions())
    except (UsageError, RunError) as error:
        if any(words in str(error) for words in ("unreachable", "refused it", "is down", "is limiting", "dropped")):
            pytest.skip(str(error))
        raise
