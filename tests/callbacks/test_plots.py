"""loss.png and TensorBoard, as a researcher reads them."""

import json
import shutil
from pathlib import Path

import pytest
from conftest import losses, sentences, write_jsonl
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

from optimist.callbacks.loss_plot import loss_figure, short_names


def curve(axes, label=None):
    line = next(line for line in axes.lines if label in (None, line.get_label()))
    return line.get_xdata().tolist(), line.get_ydata().tolist()


def test_a_branch_is_drawn_by_tokens_after_its_parents(run):
    run("runs/parent", "--train.save_interval 2")
    run("runs/child", "--resume runs/parent/step-00000002 --optim.learning_rate 0.02 --train.save_interval 2")
    run("runs/grandchild", "--resume runs/child/step-00000004 --train.global_batch_size 5")
    shutil.move("runs", "moved")
    loss, rate = loss_figure(Path("moved/grandchild")).axes

    def joined(name):
        return [value for each in ("parent", "child", "grandchild") for value in losses(f"moved/{each}", name)[:2]]

    assert curve(loss, "training") == ([160, 320, 480, 640, 720, 800], joined("loss"))
    assert curve(rate)[1] == joined("lr")
    shutil.rmtree("moved/parent")
    assert curve(loss_figure(Path("moved/grandchild")).axes[0], "training")[0] == [480, 640, 720, 800]


@pytest.mark.filterwarnings("error:Glyph")
@pytest.mark.plots
def test_tensorboard_gets_hyperparameters_and_short_tags(run):
    paths = [str(write_jsonl(Path.cwd() / name, sentences(60, len(name)))) for name in ("web.jsonl", "书籍.jsonl")]
    mixture = json.dumps([{"path": path, "weight": 1} for path in paths], separators=",:")
    run("run", f"--logger_name tensorboard --data.path {mixture}")
    events = EventAccumulator("run/tensorboard").Reload()
    assert {"val_loss/web.jsonl", "val_loss/书籍.jsonl"} < set(events.Tags()["scalars"])
    assert [each.value for each in events.Scalars("val_loss")] == pytest.approx(losses("run", "val_loss"))
    start = metadata.parse_session_start_info_plugin_data(
        events.PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    )
    assert start.hparams["optim.learning_rate"].number_value == 0.01 and Path("run/loss.png").exists()


def test_short_names_stay_apart():
    names = [
        "loss",
        "tasks/a/acc",
        "val_loss//data/en/val/",
        "val_bpb//data/de/val/",
        "val_loss/de/val",
        "val_loss/x/y",
    ]
    short = ["loss", "tasks/a/acc", "val_loss/en/val", "val_bpb/data/de/val", "val_loss/de/val", "val_loss/y"]
    assert list(short_names(names).values()) == short
