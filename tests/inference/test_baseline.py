"""`evaluate --baseline`, against transformers' losses and scipy's intervals."""

import json
import shutil
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import instructions, losses, questions, sentences, write_rows
from helpers import LORA, ONE_STEP
from model_helpers import build, first_and_last, loaded, loss_of
from scipy import stats

import optimist as api
from optimist.inference.comparison import paired

ROWS = [
    {"prompt": text[:20] + " ", "completion": text.encode("ascii", "replace")[:9].decode()} for text in sentences(40)
]


def figures(optimist, *words):
    return json.JSONDecoder().raw_decode(optimist("evaluate", *words, "--json"))[0]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, text):
        self.texts += [text.strip()] * bool(text.strip())


@pytest.mark.parametrize("flags", ["", LORA])
def test_with_replies_of_one_length_the_interval_is_the_paired_t_tests(finetune, optimist, flags):
    build("llama", rows=ROWS)
    finetune("run", flags)
    optimist("export", "run", "out")
    after, before = ([loss_of(model, rows=[row]).expected for row in ROWS] for model in map(loaded, ("out", "model")))
    found = figures(optimist, "run", "--baseline", "base")
    expected = [
        np.mean(before),
        np.mean(after) - np.mean(before),
        *stats.ttest_rel(after, before).confidence_interval(),
    ]
    names = ("baseline_loss", "difference", "difference_low", "difference_high")
    assert [found[name] for name in names] == pytest.approx(expected, abs=1e-4)
    assert (found["baseline_loss"], found["loss"]) == pytest.approx(first_and_last("run"), abs=1e-4)

    titles = [text for text in Page(found["page"]).texts if text.startswith("example ")]
    largest = np.argsort(-np.abs(np.subtract(after, before)))[:5]
    assert titles[:5] == [f"example {row + 1}" for row in largest]


def test_the_intervals_cover_the_truth():
    rng, covered = np.random.default_rng(0), np.zeros(2)
    for _ in range(1000):
        lengths = rng.integers(5, 200, 50)
        before = lengths * rng.normal(3, 1, 50)
        ratio = paired.of_ratios(before + lengths * rng.normal(-0.2, 0.3, 50), lengths, before, lengths)
        right = rng.random(50) < 0.5
        share = paired.of_means(1.0 * (right | (rng.random(50) < 0.1)), 1.0 * right)
        covered += [ratio.low <= -0.2 <= ratio.high, share.low <= 0.05 <= share.high]
    assert all((covered > 920) & (covered < 980))


def test_each_set_has_its_verdict_and_the_page_keeps_text_as_text(tune, optimist):
    write_rows("task.jsonl", [row | {"output": "green stone"} for row in instructions(40)])
    write_rows("new.jsonl", [row | {"output": "green stone"} for row in instructions(12, seed=1)])
    write_rows("old.jsonl", [{"text": "<b> " + text[:150]} for text in sentences(12, seed=2)])
    write_rows("quiz.jsonl", questions(9))
    tune("run", "--data.path task.jsonl --train.max_steps 30")
    sets = [word for name in ("new", "old", "quiz") for word in (f"--data.val_path.{name}", f"{name}.jsonl")]
    lines = optimist("evaluate", "run", "--baseline", "base", *sets, "--out", "page.html").splitlines()
    verdicts = {tuple(line.split()[:2]): line.split()[-1] for line in lines if line.strip()}
    assert (verdicts["new", "loss"], verdicts["old", "loss"]) == ("better", "worse") and (
        "quiz",
        "accuracy",
    ) in verdicts
    page = Page("page.html")
    assert "b" not in page.tags and any("<b>" in text for text in page.texts)
    assert page.texts.count("green stone") >= 16  # as the reference, and as the model's reply

    alone = figures(optimist, "run", "--data.path", "old.jsonl")
    assert figures(optimist, "run", "--baseline", "base", *sets)["sets"]["old"]["loss"] == pytest.approx(alone["loss"])
    assert "no page of evaluate's" in optimist("evaluate", "run", "--baseline=base", "--out=new.jsonl", status=2)


def test_two_runs_get_their_curves_and_the_settings_that_differ(tune, optimist):
    tune("slow", "--optim.learning_rate 0.001")
    tune("fast")
    found = figures(optimist, "fast", "--baseline", "slow")
    assert found["difference"] == pytest.approx(
        losses("fast", "val_loss")[-1] - losses("slow", "val_loss")[-1], abs=1e-4
    )
    page = Page(found["page"])
    at = page.texts.index("optim.learning_rate")
    assert page.texts[at + 1 : at + 3] == ["0.001", "0.01"] and "img" in page.tags and "seed" not in page.texts
    assert "no clear change" in optimist("evaluate", "fast", "--baseline", "fast")


def test_pairs_have_an_accuracy_and_a_margin(finetune, optimist):
    pairs = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": "No."} for row in ROWS[:12]]
    build("llama", rows=pairs)
    finetune("run", "--objective.name dpo")
    optimist("export", "run", "out")

    def margins(model):
        def log_probability(row, side):
            loss = loss_of(model, rows=[{"prompt": row["prompt"], "completion": row[side]}]).expected
            return -loss * (len(row[side].encode()) + 1)

        return np.array([log_probability(row, "chosen") - log_probability(row, "rejected") for row in pairs])

    after, before = margins(loaded("out")), margins(loaded("model"))
    output = optimist("evaluate", "run", "--data.path", "rows.jsonl", "--json")
    alone = json.JSONDecoder().raw_decode(output)[0]
    assert (alone["accuracy"], alone["margin"]) == pytest.approx((np.mean(after > 0), after.mean()), abs=1e-3)
    assert "Warning" not in output
    found = figures(optimist, "run", "--baseline", "base")
    bounds = [found["margin_difference_low"], found["margin_difference_high"]]
    assert bounds == pytest.approx(stats.ttest_rel(after, before).confidence_interval(), abs=1e-2)
    assert found["reward_accuracy"] == pytest.approx(np.mean(after > before))


def test_a_base_that_has_changed_or_never_was_is_refused(finetune, optimist, base):
    build("llama")
    finetune("run")
    model = loaded("model")
    with torch.no_grad():
        model.lm_head.weight *= 2
    model.save_pretrained("model")
    assert "no longer has the weights" in optimist("evaluate", "run", "--baseline", "base", status=2)
    shutil.rmtree("model")
    assert "the baseline" in optimist("evaluate", "run", "--baseline", "base", status=2)
    assert "has none" in optimist("evaluate", base, "--baseline", "base", status=2)


def test_models_with_other_tokenizers_are_compared_on_the_same_text(base):
    rows = [{"text": text[:60]} for text in sentences(12, seed=5)]
    ours, theirs = api.load(base), api.load(build("llama", rows=rows))
    found, alone = ours.evaluate("rows.jsonl", baseline=theirs), theirs.evaluate("rows.jsonl")
    assert found["targets"] != alone["targets"]
    assert found["baseline_loss"] * found["targets"] == pytest.approx(alone["loss"] * alone["targets"])


def test_two_pretraining_runs_are_compared_on_what_they_held_out(run, optimist):
    run("short", "--train.max_steps 3")
    run("long", "--train.max_steps 30")
    found = figures(optimist, "long", "--baseline", "short")
    assert found["difference_high"] < 0
    assert found["loss"] == pytest.approx(losses("long", "val_loss")[-1], abs=0.3)  # the windows start elsewhere


def test_a_resumed_run_still_shows_the_reply_from_before(tune, optimist):
    whole = tune("whole", "--eval.max_new_tokens 8")
    tune("parts", f"--eval.max_new_tokens 8 {ONE_STEP}", status=75)
    resumed = optimist("finetune", "--out_dir", "parts", "--resume", "true")
    shown = [text[text.index("A sample:") :].split("\n\n\n")[0].splitlines() for text in (whole, resumed)]
    end = shown[0].index("The reply after:") + 2
    assert shown[0][:end] == shown[1][:end] and "The reply before:" in shown[0][:end]
