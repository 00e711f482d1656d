"""The worked changes of docs/hacking.md, each applied to a copy of the source and run."""

import re
import shutil

import pytest
import torch
from support import ROOT, curve, load, python

pytest_plugins = ["support"]
PAGE = (ROOT / "docs/hacking.md").read_text("utf-8")
RUNS = """
import sys, types
from nanocope import train

def fit(name, *flags):
    train.main([*sys.argv[1:], f"--out_dir={name}", *flags])

run = types.SimpleNamespace(log=lambda record, step: print("wandb", sorted(record)), finish=lambda: None)
sys.modules["wandb"] = types.SimpleNamespace(init=lambda **_: run)
fit("plain", "--wandb_log")
fit("normed", "--qk_norm")
fit("tuned", "--init_from=normed/best.pt")
fit("from_older", "--init_from=older/best.pt")
fit("sgd", "--optimizer=sgd")
fit("halves", "--optimizer=sgd", "--max_iters=3")
fit("halves", "--optimizer=sgd", "--init_from=resume")
fit("one_step", "--max_iters=1", "--warmup_iters=3")
fit("star", "--task=after_star", "--task_size=8")
"""


@pytest.fixture
def clone(tmp_path):
    ignore = shutil.ignore_patterns(".*", "out", "out-*", "build", "*.bin", "*.egg-info")
    return shutil.copytree(ROOT, tmp_path / "clone", ignore=ignore)


def diffs(heading):
    section = PAGE.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    return re.findall(r"^```diff\n(.*?)^```", section, re.S | re.M)


def apply(diff, clone):
    for hunk in re.split(r"^--- ", diff, flags=re.M)[1:]:
        name, *lines = hunk.splitlines(keepends=True)
        old, new = ("".join(line[1:] for line in lines if line[0] in kinds) for kinds in (" -", " +"))
        path = clone / name.strip()
        source = path.read_text("utf-8")
        assert source.count(old) == 1, hunk
        path.write_text(source.replace(old, new), "utf-8")


def test_an_option_an_optimizer_a_group_a_figure_and_a_task(clone, fit, run_flags):
    for heading in re.findall(r"^## (A new (?!gate).*|Another.*)", PAGE, re.M):
        (diff,) = diffs(heading)
        apply(diff, clone)
    fit("clone/older")
    screen = python("-c", RUNS, *run_flags(), cwd=clone)

    assert curve(clone / "normed") != curve(clone / "plain")
    assert [load(clone / name)["model_args"]["qk_norm"] for name in ("tuned", "from_older")] == [True, False]

    assert "momentum_buffer" in load(clone / "sgd")["optimizers"][0][0]
    assert curve(clone / "sgd") == curve(clone / "halves")

    # Adam's first update moves each weight by its learning rate, here a quarter of the peak.
    weights = load(clone / "one_step")["model"]
    torch.testing.assert_close(weights["h.0.attn.cope.pos_emb"].abs().max().item(), 0.025, rtol=1e-2, atol=0)
    torch.testing.assert_close((weights["ln_f.weight"] - 1).abs().max().item(), 0.0025, rtol=1e-2, atol=0)

    assert len(curve(clone / "plain", "embedding_norm")) == 6
    assert re.search(r"step 6/6: .*embedding_norm \d", screen) and re.search(r"wandb .*'embedding_norm'", screen)

    assert len(curve(clone / "star", "error/sparse")) == 2


def test_a_new_gate(clone, launcher):
    check = "-m", "pytest", "-q", "tests/test_attention.py", "-k", "test_accuracy and typical and float32"
    equations, fast_paths = diffs("A new gate")
    apply(equations, clone)
    assert "2 failed, 1 passed" in python(*check, cwd=clone, code=1)
    apply(fast_paths, clone)
    assert "3 passed" in python(*check, cwd=clone)
