"""gpu_check.py: what survives a stage that crashes or hangs, and the verdict."""

import json
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support import ROOT, python

from nanocope import gpu_check
from nanocope.analysis.stages import Stage
from nanocope.cli.errors import UserError

SEND = "from nanocope.analysis.stages import row, send; "


@pytest.fixture
def check(monkeypatch, tmp_path):
    """Rehearse with these waves of stages, each as (seconds, code, ...), and return the file."""
    pytest.importorskip("triton")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(gpu_check.signal, "signal", lambda *_: None)

    def check(*waves):
        plan = [(seconds, [Stage("stage", SEND + code, {}) for code in codes]) for seconds, *codes in waves]
        monkeypatch.setattr(gpu_check, "plan", lambda *_: plan)
        gpu_check.main(["--device=cpu"])

    return check


def saved():
    report = json.loads(Path("gpu-check.json").read_text())
    return report["verdict"], [(row["name"], row["status"]) for row in report["rows"]]


def test_a_row_is_on_disk_while_its_stage_still_runs(check, tmp_path, capsys):
    waits = (
        f"\nimport pathlib, time\nwhile 'first' not in pathlib.Path({str(tmp_path)!r}, 'gpu-check.json').read_text():"
    )
    code = f"print('half a line', end=''); send([row('first', 'one')]){waits} time.sleep(0.01)"
    check((120, code + "\nsend([row('second', 'two', minor=True)])"))
    assert saved() == ("REHEARSAL PASSED", [("first", "ok"), ("second", "ok")])
    output = capsys.readouterr().out
    table = output.split("```")[1]
    assert "first" in table and "second" not in table
    assert gpu_check.REHEARSAL in table and output.startswith(gpu_check.REHEARSAL)


def test_a_crash_keeps_the_rows_before_and_after_it(check):
    crash = "import os; send([row('before', '')]); print('illegal access'); os.kill(os.getpid(), 9)"
    with pytest.raises(UserError, match="a row failed"):
        check((120, crash), (120, "send([row('after', '')])"))
    assert saved() == ("REHEARSAL FAILED", [("before", "ok"), ("stage", "FAILED"), ("after", "ok")])
    assert "illegal access" in Path("gpu-check.json").read_text()


def test_a_hang_is_stopped_with_its_children(check, monkeypatch, tmp_path):
    import fcntl

    held = tmp_path / "held"  # locked for as long as the stage or its child lives
    hang = f"import fcntl, os, time; f = open({str(tmp_path / 'lock')!r}, 'w'); fcntl.flock(f, fcntl.LOCK_EX)"
    hang += f"; os.fork(); open({str(held)!r}, 'w'); time.sleep(100)"
    clock = SimpleNamespace(monotonic=lambda: time.monotonic() + 1000 * held.exists(), sleep=time.sleep)
    monkeypatch.setattr(gpu_check.stages, "time", clock)
    with pytest.raises(UserError, match="time ran out"):
        check((120, hang), (500, "send([row('late', '')])"))
    assert saved() == ("REHEARSAL INCOMPLETE", 2 * [("stage", "NO TIME")])
    with open(tmp_path / "lock") as lock:
        for _ in range(1000):
            time.sleep(0.01)
            try:
                return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                pass
    pytest.fail("the stage's child lives on")


@pytest.mark.parametrize("count, message", [(1, "driver cannot run this torch"), (0, "sees no GPU")])
def test_a_gpu_that_torch_cannot_use_stops_it(monkeypatch, count, message):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(gpu_check, "NVIDIA_DRIVER", ROOT)
    with pytest.raises(UserError, match=message):
        gpu_check.main([])


@pytest.mark.parametrize(
    "triton, status", [([5.5, 4.01, 3], "ok"), ([5.5, 4.1, 3], "FAILED"), ([5.5, 5.4, 5.3], "FAILED")]
)
def test_a_training_must_learn_and_stay_with_the_eager_path(monkeypatch, tmp_path, triton, status):
    def train(argv, ranks):
        losses = triton if "--attn=triton" in argv or triton[-1] > 5 else [5.5, 4, 3]
        folder = next(Path(flag.partition("=")[2]) for flag in argv if flag.startswith("--out_dir"))
        folder.mkdir(parents=True)
        (folder / "log.jsonl").write_text("".join(json.dumps({"loss": loss}) + "\n" for loss in losses))

    monkeypatch.setattr(gpu_check, "run_training", train)
    (row,) = gpu_check.compare_training(SimpleNamespace(cuda=True, device="cuda:0"), "run", tmp_path, [], 1)
    assert row["status"] == status


@pytest.mark.heavy
def test_the_whole_rehearsal(launcher, tmp_path):
    assert "REHEARSAL PASSED" in python(ROOT / "gpu_check.py", "--device=cpu", cwd=tmp_path)
    rows = json.loads((tmp_path / "gpu-check.json").read_text())["rows"]
    assert {"sampling", "training on two gloo ranks", "small step, RoPE"} < {row["name"] for row in rows}
