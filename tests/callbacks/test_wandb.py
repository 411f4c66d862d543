"""What Weights & Biases is told, read from the file of an offline run."""

import struct
import sys
from pathlib import Path

import pytest

import optimist as api

pytestmark = pytest.mark.slow


@pytest.fixture
def train(tiny, monkeypatch):
    import wandb

    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")

    def call(*callbacks, **options):
        args = api.load_config("pretrain", tiny, overrides={"out_dir": "run", "logger_name": "wandb", **options})
        api.pretrain(args, callbacks=callbacks)

    wandb.teardown()  # it keeps the command line and the variables of its first use
    yield call
    wandb.teardown()


def exit_codes(folder):
    """The file is a LevelDB log: after a header, records in pieces, within blocks of 32 KB."""
    from wandb.proto.wandb_internal_pb2 import Record

    (path,) = Path(folder).glob("wandb/offline-run-*/*.wandb")
    content, position, pieces, found = path.read_bytes(), 7, b"", []
    while position < len(content):
        if -position % 32768 < 7:
            position += -position % 32768
        _, size, kind = struct.unpack_from("<IHB", content, position)
        pieces += content[position + 7 : position + 7 + size]
        position += 7 + size
        if kind in (1, 4):  # a whole record, or its last piece
            found.append(Record.FromString(pieces))
            pieces = b""
    return [record.exit.exit_code for record in found if record.HasField("exit")]


def test_a_crashed_run_is_not_shown_as_finished(train):
    class Crash(api.Callback):
        def on_step_end(self, trainer, metrics):
            raise KeyError

    with pytest.raises(KeyError):
        train(Crash())
    train(out_dir="finished")
    assert (exit_codes("run"), exit_codes("finished")) == ([1], [0])


def test_the_callers_run_stays_open(train):
    import wandb

    with wandb.init(dir=".") as own:
        train()
        assert wandb.run is own
        own.log({"afterward": 1})
    assert exit_codes(".") == [0] and not Path("run/wandb").exists()


def test_the_command_line_loses_its_credentials(train, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["optimist", "--data.path=https://host/a.txt?token=SECRET"])
    train()
    stored = b"".join(path.read_bytes() for path in Path("run/wandb").rglob("*") if path.is_file())
    assert b"a.txt?REDACTED" in stored and b"SECRET" not in stored
