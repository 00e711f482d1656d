"""Tiny runs on real text, in this process or in others."""

import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from nanocope import train
from nanocope.data import prepare_text

ROOT = Path(__file__).resolve().parents[1]
TEXT = Path(contextlib.__file__).read_text()
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
TINY = dict(
    n_layer=2, n_head=2, n_embd=32, block_size=16, npos=8, batch_size=2, gradient_accumulation_steps=2,
    learning_rate=1e-2, warmup_iters=2, lr_decay_iters=20, max_iters=6, eval_interval=100, eval_iters=2,
    device="cpu",
)  # fmt: skip


def flags(**settings):
    return [f"--{key}={value}" for key, value in settings.items()]


def prepare(folder, text=TEXT, tokenizer="char"):
    source = folder.with_suffix(".txt")
    source.write_text(text, encoding="utf-8")
    prepare_text.main([str(source), *flags(out_dir=folder, tokenizer=tokenizer)])
    return folder


@pytest.fixture(scope="session")
def dataset(tmp_path_factory):
    return prepare(tmp_path_factory.mktemp("data") / "chars")


@pytest.fixture
def run_flags(dataset, tmp_path):
    """The command line of a tiny run into tmp_path / name."""
    return lambda name="out", **keys: flags(**TINY | dict(dataset=dataset, out_dir=tmp_path / name) | keys)


@pytest.fixture
def fit(run_flags, tmp_path):
    def fit(name="out", **keys):
        train.main(run_flags(name, **keys))
        return tmp_path / name

    return fit


def resume(out_dir, **keys):
    train.main(flags(init_from="resume", out_dir=out_dir, **keys))


def load(out_dir, name="ckpt.pt"):
    return torch.load(out_dir / name, weights_only=True)


def log(out_dir):
    return [json.loads(line) for line in (out_dir / "log.jsonl").read_text().splitlines()]


def curve(out_dir, key="loss"):
    return [(line["step"], line[key]) for line in log(out_dir) if key in line]


def assert_same_weights(a, b, tolerance=0.0):
    torch.testing.assert_close(load(a)["model"], load(b)["model"], rtol=0, atol=tolerance)


@contextlib.contextmanager
def started(*args, cwd=ROOT, env=None):
    """`python args` on one thread. It is stopped on leaving the block."""
    process = subprocess.Popen(
        [sys.executable, *map(str, args)],
        cwd=cwd,
        env=os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": LOOPBACK} | (env or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    try:
        yield process
    finally:
        process.terminate()
        process.wait(60)


def finish(process, code=0):
    out, err = process.communicate(timeout=600)
    assert process.returncode == code, out + err
    return out + err


def python(*args, code=0, **options):
    with started(*args, **options) as process:
        return finish(process, code)


def wait_for(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.002)


def logged_steps(out_dir):
    path = out_dir / "log.jsonl"
    return path.read_bytes().count(b"\n") - 1 if path.exists() else -1
