"""Runs random sequences of commands on tiny models, among the user's own files, and kills some of them.

    python tests/command_sequences.py --commands 2000 --seed 0

After every command, each of the user's files must be unchanged, and each model that was reported finished, and that the
user has not deleted, must load and give the loss that it gave. A kill comes just before a randomly chosen change to a
file or request to the S3 server. `make test` installs that server, and runs a short form of this.
"""

import argparse
import collections
import contextlib
import dataclasses
import hashlib
import io
import itertools
import json
import os
import random
import shutil
import signal
import sys
import tempfile
import traceback
from pathlib import Path
from unittest import mock

import s3_server
import torch
import torch.nn.functional as F
from conftest import instructions, sentences, write_jsonl, write_rows

import optimist
from optimist.cli.main import main as command_line
from optimist.storage import stores
from optimist.utils import console

COMMON = (
    "--train.global_batch_size 2 --train.save_interval 1 --train.keep_checkpoints 2 --train.lr_warmup_steps 0 "
    "--optim.name adamw --optim.learning_rate 0.03 --optim.schedule constant --eval.interval 1 --eval.max_iters 1 "
    "--eval.keep_best val_loss --eval.max_new_tokens 0 --logger_name none --compile false"
)
MODEL = (
    "--model_name optimist-tiny --model_config.n_layer 1 --model_config.n_head 2 --model_config.n_embd 8 "
    "--model_config.intermediate_size 8 --model_config.vocab_size 257 --train.max_seq_length 8 --data.path text.jsonl"
)
ADAPTER = "--lora.r 2 --data.path examples.jsonl --data.split 3,1"
USERS_FOLDERS = {
    "project": ["notes.txt", "code/train.py", ".step-notes/a.txt", "discarded/idea.txt", "base/a.txt"],
    "with-best": ["best/notes.txt"],
    "with-final": ["final/lit_model.pth"],
    "with-plot": ["loss.png"],
    "with-config": ["config.yaml", "tokenizer.json"],
}
WEIGHTS = dict(train=3, adapt=3, extend=6, branch=2, restore=2, export=2, rearrange=3, leave_a_note=2)
FILE_CHANGES = {"os.rename", "os.link", "os.remove", "os.rmdir", "os.mkdir", "shutil.copyfile"}
IDS = torch.arange(40, 48)[None]
KILLED, REFUSED, STOPPED = -signal.SIGKILL, 2, 75


@dataclasses.dataclass
class Run:
    recipe: str
    steps: int
    mirror: str | None = None
    """The one that it is known to own."""
    finished: dict = dataclasses.field(default_factory=dict)
    """The loss of each model that was reported finished, by the hash of its weights."""
    is_sound: bool = False
    """Whether it has a checkpoint and none of the user's files in its way, so that it must resume."""


def loss_of(folder):
    with console.muted(), torch.no_grad():
        logits = optimist.load(folder).module(IDS.size(1))(IDS)
    return F.cross_entropy(logits[0, :-1].float(), IDS[0, 1:]).item()


def hash_of_weights(checkpoint):
    paths = sorted(Path(checkpoint).glob("lit_model.pth*"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, paths))).hexdigest()


def assert_holds(folder, finished):
    manifests = [*Path(folder).glob("final*/checkpoint.json"), *Path(folder).glob("discarded/final*/checkpoint.json")]
    found = {hash_of_weights(manifest.parent): manifest.parent for manifest in manifests}
    for weights, loss in finished.items():
        assert weights in found, f"{folder} has lost a finished model"
        assert loss_of(found[weights]) == loss, found[weights]


def run_command(words, kill_at):
    """Returns the exit status and the output. One that is to be killed runs in a forked process."""
    if kill_at is None:
        with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.redirect_stderr(output):
            return command_line(words), output.getvalue()
    with tempfile.TemporaryFile("w+") as output:
        if (child := os.fork()) == 0:
            sys.stdout = sys.stderr = output
            status = 70
            try:
                kill_before_change(kill_at)
                status = command_line(words)
            except BaseException:
                traceback.print_exc()
            output.flush()
            os._exit(status)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        output.seek(0)
        return status, output.read()


def kill_before_change(number):
    changes, retrying = itertools.count(1), stores.retrying

    def count():
        if next(changes) == number:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(lambda event, _: count() if event in FILE_CHANGES else None)
    stores.retrying = lambda action, url: count() or retrying(action, url)


class Workspace:
    """A state machine in the working directory, whose commands and their details follow from a seed.

    It is not Hypothesis's, which repeats a few rules by design, and could not shrink a sequence with kills anyway.
    """

    def __init__(self, seed, s3, outcomes):
        self.rng, self.names, self.history = random.Random(seed), itertools.count(), []
        self.s3, self.outcomes = s3, outcomes
        self.bucket = f"s3://data/{Path.cwd().name}"
        self.runs, self.mirrors, self.exports, self.users_files, self.checked_mirrors = {}, {}, {}, {}, {}
        for path in (write_jsonl("text.jsonl", sentences(60)), write_rows("examples.jsonl", instructions(12))):
            self.users_files[path] = Path(path).read_bytes()
        for folder, names in USERS_FOLDERS.items():
            for name in names:
                self.write_users_file(f"{folder}/{name}")
                if self.s3:
                    self.write_users_file(f"{self.bucket}/{folder}/{name}")

    def run(self, length):
        self.start_run("pretrain", f"{MODEL} --seed 0", self.new_name(), None, may_kill=False)
        for action in self.rng.choices(list(WEIGHTS), list(WEIGHTS.values()), k=length):
            getattr(self, action)()
            self.the_users_files_are_unchanged()
            self.finished_models_give_their_losses()
            self.so_do_the_mirrored_ones()

    # What the user does

    def train(self):
        out_dir = self.sometimes([*USERS_FOLDERS, *self.exports], self.new_name())
        self.start_run("pretrain", f"{MODEL} --seed {next(self.names)}", out_dir, self.some_mirror())

    def adapt(self):
        if base := self.some_checkpoint():
            out_dir = self.sometimes([*USERS_FOLDERS, base], self.new_name())
            backend = self.rng.choice(["auto", "auto", "transformers"])
            flags = f"{ADAPTER} --checkpoint_dir {base} --model_backend {backend} --seed {next(self.names)}"
            self.start_run("finetune", flags, out_dir, self.some_mirror())

    def extend(self):
        if not self.runs:
            return
        name, run = self.rng.choice(sorted(self.runs.items()))
        run.steps += self.rng.randint(0, 3)
        way = self.rng.choice([f"--out_dir {name} --resume true", f"--resume {name}", "config", "back"])
        steps = sorted(Path(name).glob("step-*/checkpoint.json"))
        if way == "config":
            way = f"--config {name}/config.yaml --resume true"
        elif way == "back":
            way = f"--out_dir {name} --resume {steps[0].parent if steps else 'true'}"
            way += f" --optim.weight_decay {self.rng.random()}"
        mirror = self.sometimes([self.some_mirror(), self.some_mirror()], run.mirror)
        line = f"{run.recipe} {way} --train.max_steps {run.steps} --mirror {mirror or 'false'}"
        self.train_command("extend", line, name, run, mirror, must_work=run.is_sound and mirror in (None, run.mirror))

    def branch(self):
        if source := self.some_checkpoint():
            parent, name = self.runs[Path(source).parts[0]], self.sometimes(list(self.runs), self.new_name())
            if name != Path(source).parts[0]:
                run = Run(parent.recipe, parent.steps + 2)
                line = f"{run.recipe} --resume {source} --out_dir {name} --train.max_steps {run.steps}"
                self.train_command("branch", line, name, run, None, must_work=name not in self.runs)

    def restore(self):
        """From a mirror, as on a new machine. The folder that it was trained in may still be there."""
        if not self.mirrors:
            return
        mirror, (recipe, steps, _) = self.rng.choice(sorted(self.mirrors.items()))
        name, run = self.sometimes(["with-best", "with-config"], self.new_name()), Run(recipe, steps + 1)
        line = f"{recipe} --out_dir {name} --resume true --mirror {mirror} --train.max_steps {run.steps}"
        self.train_command("restore", line, name, run, mirror, must_work=name not in USERS_FOLDERS)

    def export(self):
        if not (source := self.some_checkpoint()):
            return
        target = self.rng.choice([self.new_name(), self.new_name(), "private", *self.exports, *list(self.runs)[:1]])
        if target == "private":
            target = self.new_name()
            self.write_users_file(f"{target}/README.md")
            Path(target).chmod(0o700)
        was_free = target not in self.runs and self.exports.get(target) is None
        before = Path(target).stat() if Path(target).exists() else None
        is_adapter = self.runs[Path(source).parts[0]].recipe == "finetune"
        form = self.rng.choice(["transformers", "litgpt", *["peft"] * is_adapter])
        status = self.command("export", f"export {source} {target} --format {form}", must_work=was_free, changes=60)
        assert was_free or status in (REFUSED, KILLED)
        if before:
            assert (Path(target).stat().st_ino, Path(target).stat().st_mode) == (before.st_ino, before.st_mode)
        if was_free:
            is_there = any(
                Path(target, name).exists() for name in ("config.json", "adapter_config.json", "lit_model.pth")
            )
            assert is_there or status == KILLED
            self.exports[target] = loss_of(source) if is_there else None

    def rearrange(self):
        how = self.rng.choice(["copy", "copy", "move", "move", "delete"])
        names = sorted(set(self.runs) - set(USERS_FOLDERS))
        if not names:
            return
        old, new = self.rng.choice(names), self.new_name()
        self.note(how, f"{how} {old} {new}", 0)
        inside = {path: content for path, content in self.users_files.items() if path.startswith(f"{old}/")}
        if how != "delete":
            (shutil.copytree if how == "copy" else shutil.move)(old, new)
            run = self.runs[old]
            self.runs[new] = dataclasses.replace(run, finished=dict(run.finished))
            self.runs[new].mirror = run.mirror if how == "move" else None
            self.users_files |= {new + path.removeprefix(old): content for path, content in inside.items()}
        if how != "copy":
            shutil.rmtree(old, ignore_errors=True)
            del self.runs[old]
            self.users_files = {path: content for path, content in self.users_files.items() if path not in inside}

    def leave_a_note(self):
        """In a run or a mirror, and mostly in one of its checkpoints."""
        places = [*self.runs, *self.mirrors]
        if places:
            folder = self.rng.choice(["", "/final", "/final", "/best", *(f"/step-{step:08d}" for step in (2, 3, 4))])
            place = self.rng.choice(places)
            self.write_users_file(f"{place}{folder}/note-{next(self.names)}.txt")
            self.history.append(f"a note in {place}{folder}")

    # What must hold

    def the_users_files_are_unchanged(self):
        for path, content in self.users_files.items():
            found = self.s3.cat_file(path, max_concurrency=1) if path.startswith("s3://") else Path(path).read_bytes()
            assert found == content, path

    def finished_models_give_their_losses(self):
        for name, run in self.runs.items():
            assert_holds(name, run.finished)
        for name, loss in self.exports.items():
            assert loss is None or abs(loss_of(name) - loss) < 1e-4, name

    def so_do_the_mirrored_ones(self):
        for url, (_, _, finished) in self.mirrors.items():
            if not url.startswith("s3://"):
                assert_holds(url, finished)
                continue
            self.s3.invalidate_cache()
            state = {name: info["ETag"] for name, info in self.s3.find(url, detail=True).items()}, dict(finished)
            if self.checked_mirrors.get(url) != state:
                with tempfile.TemporaryDirectory() as folder:
                    self.s3.get(url, f"{folder}/copy", recursive=True)
                    assert_holds(f"{folder}/copy", finished)
            self.checked_mirrors[url] = state

    # The commands

    def start_run(self, recipe, flags, out_dir, mirror, may_kill=True):
        run = Run(recipe, self.rng.randint(1, 3))
        line = f"{recipe} {COMMON} {flags} --out_dir {out_dir} --train.max_steps {run.steps}"
        is_new = not mirror or (Path(mirror).name.startswith("new-") and mirror not in self.mirrors)
        must_work = is_new and not Path(out_dir).exists()
        line += f" --mirror {mirror}" if mirror else ""
        self.train_command(
            "train" if recipe == "pretrain" else "adapt", line, out_dir, run, mirror, must_work, may_kill
        )

    def train_command(self, kind, line, name, run, mirror, must_work, may_kill=True):
        stops = may_kill and self.rng.random() < 0.1
        line += " --train.max_time 1e-9" if stops else ""
        status = self.command(kind, line, must_work, changes=may_kill and (400 if mirror else 130))
        if status == REFUSED:
            return
        if status == KILLED:
            if name in self.runs:
                self.runs[name].mirror = run.mirror if mirror == run.mirror else None
            elif any(Path(name).glob("step-*/checkpoint.json")):
                self.runs[name] = dataclasses.replace(run, is_sound=kind != "restore")
            for other in self.runs.values():  # a restore may have got far enough to take the mirror over
                other.mirror = None if kind == "restore" and other.mirror == mirror else other.mirror
            return
        for other in self.runs.values():
            other.mirror = None if other.mirror == mirror else other.mirror
        self.runs[name], run.mirror, run.is_sound = run, mirror, True
        reported = {} if status == STOPPED else {hash_of_weights(f"{name}/final"): loss_of(name)}
        run.finished |= reported
        if mirror:
            self.mirrors[mirror] = run.recipe, run.steps, self.mirrors.get(mirror, (0, 0, {}))[2] | reported

    def command(self, kind, line, must_work, changes):
        kill_at = self.rng.randint(1, changes) if changes and self.rng.random() < 0.4 else None
        status, output = run_command(line.split(), kill_at)
        self.note(kind, line.replace(COMMON, "...").replace(MODEL, "...") + f" (kill at {kill_at})", status)
        assert status in (0, STOPPED, KILLED) or (status == REFUSED and not must_work), output
        return status

    def note(self, kind, line, status):
        outcome = {0: "done", STOPPED: "stopped", KILLED: "killed", REFUSED: "refused"}.get(status, "failed")
        self.outcomes[kind, outcome] += 1
        self.history.append(f"{line}: {outcome}")

    # Choices

    def new_name(self):
        return f"new-{next(self.names)}"

    def sometimes(self, rare, usual):
        return self.rng.choice(rare) if rare and self.rng.random() < 0.15 else usual

    def some_mirror(self):
        folder = self.sometimes([name for name in USERS_FOLDERS if name != "project"], self.new_name())
        new = self.rng.choice([None, folder, f"{self.bucket}/{folder}" if self.s3 else None])
        return self.sometimes(sorted(self.mirrors), new)

    def some_checkpoint(self):
        manifests = [path for name in sorted(self.runs) for path in sorted(Path(name).glob("[sfb]*/checkpoint.json"))]
        folders = [path.parent for path in manifests if not path.parent.name.startswith("base-")]
        if not folders:
            return None
        folder = self.rng.choice(folders)
        return str(folder.parent if folder.name == "final" and self.rng.random() < 0.5 else folder)

    def write_users_file(self, path):
        content = self.users_files[path] = f"mine {self.rng.random()}".encode()
        if path.startswith("s3://"):
            return self.s3.pipe(path, content)
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_bytes(content)


def run_sequences(commands, seed, s3=None, length=30):
    """Returns how many commands of each kind ended in each way."""
    outcomes = collections.Counter()
    with mock.patch("optimist.callbacks.loggers.plot_losses", lambda folder: json.dumps(os.listdir(folder)).encode()):
        for sequence in itertools.count():
            if outcomes.total() >= commands:
                return outcomes
            with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
                workspace = Workspace(f"{seed} {sequence}", s3, outcomes)
                try:
                    workspace.run(length)
                except Exception as error:
                    error.add_note("\n".join([f"Sequence {sequence} of seed {seed}:", *workspace.history]))
                    raise


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--commands", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as cache, s3_server.running() as address, s3_server.bucket(address) as s3:
        os.environ["OPTIMIST_CACHE"] = cache
        torch.set_num_threads(1)
        outcomes = run_sequences(options.commands, options.seed, s3)
    kinds = ("done", "stopped", "refused", "killed")
    print(f"{'':<8}", *(f"{outcome:>8}" for outcome in kinds))
    for kind in sorted({kind for kind, _ in outcomes}):
        print(f"{kind:<8}", *(f"{outcomes[kind, outcome]:>8}" for outcome in kinds))
    print(f"{outcomes.total():,} commands, and nothing was lost.")


if __name__ == "__main__":
    main()
