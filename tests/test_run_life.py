"""Do to a tiny run what people do, in random order. LIVES=100 runs the long version."""

import contextlib
import io
import os
import random
import re
import shlex
import shutil
import signal
from pathlib import Path
from unittest import mock

import pytest
import torch
from ranks import codes, fork_ranks
from support import TEXT, flags, load, log, prepare

from nanocope import train
from nanocope.cli.errors import UserError
from nanocope.training import checkpoint, loading, used_folder

RECIPE = """
n_layer = n_head = 1
n_embd = block_size = 8
npos = 4
batch_size = gradient_accumulation_steps = 2
learning_rate = 3e-2
min_lr = 0.0
warmup_iters = 1
max_iters = lr_decay_iters = 4
eval_interval = eval_iters = 2
keep_interval = 3
dataset = "a"
device = "cpu"
"""
CHANGES = [
    dict(learning_rate=1e-5), dict(learning_rate=1.0), dict(min_lr=1e-3), dict(min_lr=0), dict(batch_size=1),
    dict(eval_iters=5), dict(block_size=12), dict(seed=3), dict(n_layer=2), dict(optimizer="muon"),
    dict(lr_decay_iters=2), dict(keep_interval=1), dict(dataset="a"), dict(dataset="b"), dict(dataset="a:1,b:2"),
]  # fmt: skip


class Killed(BaseException):
    pass


def follow(advice, argv):
    """The command line after doing what a refusal says first."""
    if "drop it" in advice:
        key = re.match(r"(?:--)?(\w+)", advice)[1]
        return [arg for arg in argv if not arg.startswith(f"--{key}")]
    remedy = re.search(r"(?:with|pass) (--[^;]*)", advice)
    assert remedy, advice
    return [*argv, *shlex.split(remedy[1])]


class Life:
    """A project folder, and the person who works in it."""

    def __init__(self, root, rng):
        self.root, self.rng, self.out, self.said = root, rng, Path("run"), ""

    def train(self, *argv):
        """Run the command, and follow each refusal's advice until it runs."""
        argv, refusals = [f"--out_dir={self.out}", *argv], []
        while True:
            self.out = Path([arg for arg in argv if arg.startswith("--out_dir=")][-1].partition("=")[2])
            try:
                with contextlib.redirect_stdout(screen := io.StringIO()):
                    return train.main(argv)
            except UserError as error:
                assert str(error) not in refusals, f"the advice goes in a circle: {refusals}"
                refusals.append(str(error))
                argv = follow(str(error), argv)
            finally:
                self.said += screen.getvalue()

    def further(self, steps):
        return f"--max_iters={log(self.out)[-1]['step'] + steps}"

    # What people do

    def start(self):
        self.train("recipe.py", f"--max_iters={self.rng.randint(2, 7)}", *flags(**self.rng.choice(CHANGES)))

    def resume(self):
        self.train("recipe.py", "--init_from=auto")

    def extend(self):
        self.train("--init_from=resume", self.further(3))

    def change_a_flag(self):
        self.train("--init_from=resume", self.further(2), *flags(**self.rng.choice(CHANGES)))

    def stop(self):
        step = train.train_step
        with (
            mock.patch.object(train, "train_step", lambda *args: signal.raise_signal(signal.SIGTERM) or step(*args)),
            pytest.raises(SystemExit),
        ):
            self.extend()

    def be_killed(self):
        """Just before or just after one of the next few writes."""
        save, countdown, after = checkpoint.save, iter(range(self.rng.randrange(4), -99, -1)), self.rng.random() < 0.5

        def dying(*args):
            last = next(countdown) == 0
            if after or not last:
                save(*args)
            if last:
                raise Killed

        action = self.rng.choice([self.extend, self.overwrite, self.go_back])
        with mock.patch.object(checkpoint, "save", dying), contextlib.suppress(Killed):
            action()
        self.check_states(action == self.overwrite)
        self.change_a_flag()

    def change_the_ranks(self):
        if (self.out / "ckpt.pt").exists():
            steps = load(self.out)["iter_num"] + 2
            keys = dict(max_iters=steps, lr_decay_iters=steps, sequence_parallel=self.rng.choice([1, 2]))
            assert codes(*fork_ranks(flags(init_from="resume", out_dir=self.out.resolve(), **keys))) == [0, 0]

    def replace_the_data(self):
        for old, new in ("a", "c"), ("b", "a"), ("c", "b"):
            Path("data", old).rename(Path("data", new))
        self.extend()

    def move_the_project(self):
        self.root = self.root.rename(used_folder.unused(self.root))
        os.chdir(self.root)
        self.extend()

    def overwrite(self):
        self.train("recipe.py", "--overwrite", f"--seed={self.rng.randrange(99)}")

    def fail_at_the_start(self):
        target = self.rng.choice(
            ["nanocope.train.evaluate", "nanocope.train.train_step", "nanocope.training.run_folder.Log"]
        )
        with mock.patch(target, side_effect=Killed), pytest.raises(Killed):
            self.rng.choice([self.overwrite, self.extend])()

    def fine_tune(self):
        self.train(f"--init_from={self.rng.choice(checkpoint.checkpoints(self.out))}", "--max_iters=5")

    def go_back(self):
        if kept := list(checkpoint.kept_states(self.out)):
            step = self.rng.choice(kept)
            self.train("--init_from=resume", f"--from_step={step}", f"--max_iters={step + 2}")

    def lose_the_latest(self):
        if (self.out / "best.pt").exists():
            (self.out / "ckpt.pt").unlink()
            self.states = self.resumable()
            self.extend()

    # What must hold

    def resumable(self):
        """Each whole state in the project, as its run, its step and its weights, with the files that hold it."""
        states = {}
        for path in Path().rglob("*.pt"):
            if "optimizers" in (state := torch.load(path)):
                key = state["id"], state["iter_num"], state["model"]["wte.weight"].sum().item()
                states.setdefault(key, []).append(path)
        return states

    def check_states(self, may_overwrite):
        now = self.resumable()
        for (run, step, weights), paths in self.states.items():
            was_kept = any(path.name != "ckpt.pt" for path in paths)
            went_on = not was_kept and any(other == run and later > step for other, later, _ in now)
            overwritten = may_overwrite and load(self.out)["id"] != run and all(p.parent == self.out for p in paths)
            assert (run, step, weights) in now or went_on or overwritten, paths
        self.states = now

    def val_loss(self, *argv):
        with (
            mock.patch("nanocope.training.feeding.Text.report", return_value="") as report,
            contextlib.redirect_stdout(io.StringIO()),
        ):
            train.main([f"--out_dir={self.out}", "--eval_only", *argv])
        return report.call_args.args[1]["val_loss"]

    def check_log_and_best(self, lines_before):
        latest, lines = load(self.out), log(self.out)
        assert [line["step"] for line in lines] == list(range(len(lines))) and len(lines) > latest["iter_num"]

        # Every rate, and the validation losses on the present data since the windows on that data last changed
        windows_on, losses_on = {}, {}
        for line in lines:
            if "run" in line:
                config, data = line["run"]["config"], line["run"]["data"]
                windows = config["block_size"], config["batch_size"] * config["eval_iters"]
                if windows != windows_on.get(data):
                    windows_on[data], losses_on[data] = windows, []
                losses, peak = losses_on[data], config["learning_rate"]
            if line["step"] and line not in lines_before:
                assert 0 < line["lr"] <= peak or (line["lr"] == 0 and "lr_decay_iters" in self.said), line
            if line["step"] and "val_loss" in line:
                losses.append(line["val_loss"])

        self.val_loss("--init_from=resume")  # it opens
        if losses:
            config = loading.read(self.out / "ckpt.pt")["config"]
            same = flags(**{key: config[key] for key in ("dataset", "block_size", "batch_size", "eval_iters")})
            best = self.val_loss(f"--init_from={self.out / 'best.pt'}", *same)
            assert best <= min(losses) + 1e-5 and best == pytest.approx(latest["best_val_loss"], abs=1e-5)
            assert load(self.out, "best.pt")["data"] == latest["data"]


ACTIONS = [
    Life.start, Life.resume, Life.extend, Life.change_a_flag, Life.change_a_flag, Life.stop, Life.be_killed,
    Life.change_the_ranks, Life.replace_the_data, Life.move_the_project, Life.overwrite, Life.fail_at_the_start,
    Life.fine_tune, Life.go_back, Life.lose_the_latest,
]  # fmt: skip


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    root = tmp_path_factory.mktemp("project")
    (root / "data").mkdir()
    (root / "recipe.py").write_text(RECIPE)
    prepare(root / "data/a", TEXT[:3000], "byte")
    prepare(root / "data/b", TEXT[:3000].upper(), "byte")
    return root


@pytest.mark.heavy
@pytest.mark.parametrize("seed", range(int(os.environ.get("LIVES", 1))))
def test_a_runs_life(seed, project, tmp_path, monkeypatch):
    life = Life(shutil.copytree(project, tmp_path / "project"), random.Random(seed))
    monkeypatch.chdir(life.root)
    life.start()
    life.states = life.resumable()
    for action in life.rng.sample(ACTIONS, len(ACTIONS)):
        print(action.__name__)
        life.said, lines_before = "", log(life.out)
        action(life)
        life.check_states(may_overwrite=action == Life.overwrite)
        life.check_log_and_best(lines_before)
