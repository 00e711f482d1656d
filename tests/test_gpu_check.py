"""gpu_check.py: what its stages accept, what survives one that crashes or hangs, and the verdict."""

import json
import multiprocessing
import os
import pickle
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support import ROOT, python

from nanocope import gpu_check
from nanocope.cli.errors import UserError
from nanocope.kernels.call import Variant
from nanocope.kernels.tiles import candidates

pytest.importorskip("triton")

GPU = SimpleNamespace(cuda=True, device=torch.device("cuda:0"))


def passes(rt):
    yield {"status": "ok", "text": "fine"}


def raises(rt):
    yield from passes(rt)
    raise RuntimeError("illegal access")


def crashes(rt, path):
    yield from passes(rt)
    while "crashes" not in path.read_text():  # its row is on disk while it still runs
        time.sleep(0.01)
    os._exit(7)


def hangs(rt):
    yield from passes(rt)
    time.sleep(100)


@pytest.fixture
def rehearse(monkeypatch, tmp_path):
    """With these waves of stages, forked so that they need no time to import."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(
        gpu_check.multiprocessing, "get_context", partial(lambda get, _: get("fork"), multiprocessing.get_context)
    )

    def rehearse(*waves):
        monkeypatch.setattr(gpu_check, "plan", lambda *_: waves)
        gpu_check.main(["--device=cpu", "--seconds=100"])

    return rehearse


def saved():
    report = json.loads(Path("gpu-check.json").read_text())
    return report["verdict"], [(row["stage"], row["status"]) for row in report["rows"]]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_crash_keeps_the_rows_before_and_after_it(rehearse, tmp_path, capsys):
    crash = partial(crashes, path=tmp_path / "gpu-check.json")
    with pytest.raises(UserError, match="a row failed"):
        rehearse((1, {"crashes": crash}), (1, {"raises": raises}), (1, {"after": passes}))
    rows = [("crashes", "ok"), ("crashes", "FAILED"), ("raises", "ok"), ("raises", "FAILED"), ("after", "ok")]
    assert saved() == ("REHEARSAL FAILED", rows)
    output = capsys.readouterr().out
    assert "code 7" in output and "illegal access" in output and output.count(gpu_check.REHEARSAL) == 2


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_hang_is_stopped_and_later_waves_still_run(rehearse):
    with pytest.raises(UserError, match="time ran out"):
        rehearse((0.01, {"hangs": hangs}), (0.01, {"late": passes}), (1, {"after": passes}))
    verdict, rows = saved()
    assert verdict == "REHEARSAL INCOMPLETE" and not multiprocessing.active_children()
    assert rows[-3:] == [("hangs", "NO TIME"), ("late", "NO TIME"), ("after", "ok")]


def test_without_a_gpu_it_does_not_rehearse_unasked(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(UserError, match="--device=cpu"):
        gpu_check.main([])


def test_on_a_gpu_all_that_is_timed_is_checked_first_and_timed_alone(monkeypatch, tmp_path):
    driver = SimpleNamespace(active=SimpleNamespace(get_current_target=lambda: SimpleNamespace(arch=90)))
    monkeypatch.setattr("triton.runtime.driver", driver)
    (_, first), (_, op), (_, step) = pickle.loads(pickle.dumps(gpu_check.plan(GPU, "", tmp_path)))
    assert len(op) == len(step) == 1 and gpu_check.measure not in [stage.func for stage in first.values()]
    checked = [(stage.keywords.get("variant"), stage.keywords.get("option")) for stage in first.values()]
    for cfg in op["the op"].keywords["configs"]:
        for option in None, *candidates(90, torch.bfloat16, cfg.head_size)[1:]:
            assert (Variant(GPU.device, torch.bfloat16, cfg.head_size, cfg.npos), option) in checked


@pytest.mark.parametrize("error, status", [(0.01, "ok"), (0.03, "FAILED"), (float("nan"), "FAILED")])
def test_every_error_must_be_within_the_tolerance(monkeypatch, error, status):
    monkeypatch.setattr(gpu_check.self_check, "errors", lambda *_: {"out": 0.001, "dq": error})
    (row,) = gpu_check.check_kernels(GPU, Variant(GPU.device, torch.bfloat16, 64, 16))
    assert row["status"] == status


@pytest.mark.parametrize(
    "triton, eager, status", [([5, 3.001], [5, 3], "ok"), ([5, 3.1], [5, 3], "FAILED"), ([5, 4.9], [5, 4.9], "FAILED")]
)
def test_a_training_must_learn_and_stay_with_the_eager_path(monkeypatch, tmp_path, triton, eager, status):
    def train(argv):
        attn, losses = ("triton", triton) if "--attn=triton" in argv else ("eager", eager)
        (tmp_path / attn).mkdir()
        (tmp_path / attn / "log.jsonl").write_text("".join(json.dumps({"loss": loss}) + "\n" for loss in losses))

    monkeypatch.setattr(gpu_check.train, "main", train)
    (row,) = gpu_check.check_training(GPU, tmp_path)
    assert row["status"] == status


def test_a_timing_that_fell_back_to_the_eager_path_fails(monkeypatch):
    rows = [{"what": "forward", "path": path, "cells": {"cope": {"ms": 1}}} for path in ("triton", "eager")]
    monkeypatch.setenv("NANOCOPE_TUNE", "0")  # so that it is put back
    monkeypatch.setattr(gpu_check, "bench", SimpleNamespace(rows=lambda *_: rows, describe=str))
    assert [row["status"] for row in gpu_check.measure(GPU, [None])] == ["ok", "FAILED"]


@pytest.mark.heavy
def test_the_whole_rehearsal(tmp_path):
    assert "REHEARSAL PASSED" in python(ROOT / "gpu_check.py", "--device=cpu", cwd=tmp_path)
    rows = json.loads((tmp_path / "gpu-check.json").read_text())["rows"]
    assert {row["stage"] for row in rows} == {"training", "errors", "speed"} and rows[-1]["what"] == "training step"
