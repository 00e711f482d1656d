"""What the benchmark reports. Nothing here depends on a time."""

import itertools
import json
import sys

import pytest
import torch
from support import flags

from nanocope import bench, train
from nanocope.analysis import measure
from nanocope.cli.errors import UserError
from nanocope.kernels import clock

pytest_plugins = ["support"]

CPU = torch.device("cpu")


@pytest.fixture
def run_bench(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(measure, "SAMPLE_SECONDS", 1e-9)
    return lambda **keys: bench.main(flags(**dict(repeats=1, device="cpu") | keys))["rows"]


def test_it_refuses_to_time_the_interpreter(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with pytest.raises(UserError, match="interpreter"):
        bench.main([])


def test_a_race_takes_turns_and_reports_medians(monkeypatch):
    now, order = [0.0], []
    seconds = {  # the warm-up, the peak's call and the calibration, and then the rounds
        "slow": iter([99, 99, 1, 0.5, 0.1, 9.0]),
        "quick": itertools.chain([99, 99, 0.015], [0.002] * 3, [0.004] * 3, [0.001] * 3),
    }

    def call(name):
        now[0] += next(seconds[name])
        order.append(name)

    monkeypatch.setattr(clock.time, "perf_counter", lambda: now[0])
    cells = measure.race({name: lambda name=name: call(name) for name in seconds}, 3, CPU)
    assert cells["slow"] == pytest.approx(dict(ms=500, min_ms=100, max_ms=9000, peak_mb=0))
    assert cells["quick"] == pytest.approx(dict(ms=2, min_ms=1, max_ms=4, peak_mb=0))
    assert order[6:] == 3 * ["slow", "quick", "quick", "quick"]


def test_a_gpus_clock_starts_after_the_head_start(monkeypatch):
    """A faked GPU, whose queue takes 40 ms for the spin and 2 ms for a call."""
    queued = []

    class Event:
        def __init__(self, enable_timing):
            self.synchronize = lambda: None

        def record(self):
            self.at = sum(queued)

        def elapsed_time(self, end):
            return end.at - self.at

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "device", lambda _: torch.no_grad())
    monkeypatch.setattr(torch.cuda, "_sleep", lambda _: queued.append(40))
    assert clock.device_seconds(lambda: queued.append(2), 1000, torch.device("cuda")) == pytest.approx(2e-3)
    assert queued == [40] + [2] * clock.MOST_QUEUED


def test_every_regime_and_pass_has_a_row(run_bench, fit, tmp_path):
    keys = dict(lengths=256, tokens=256, npos=8, methods="sdpa,cope", step=False, json=tmp_path / "b.json")
    run_bench(**keys, out_dir=fit(n_kv_head=1), extras="grouped,reach,shut_row,decoding")
    result = json.loads((tmp_path / "b.json").read_text())
    rows, extras = result["rows"][:8], result["rows"][8:]
    assert result["environment"]["torch"]
    assert [row["what"] for row in rows] == 4 * ["forward", "forward + backward"]
    assert {row["regime"]: row["near_share"] for row in rows} == dict(sparse=0.85, typical=0.7, shut=1, trained=0.7)
    assert [list(row["cells"])[-1] for row in extras] == ["cope, copies", "cope, reach", "one shut row", "cope"]


def test_the_step_is_that_of_train_py(run_bench, monkeypatch):
    losses, step = {}, train.train_step

    def recorded(loss_of, batches, state, *rest):
        figures, stop = step(loss_of, batches, state, *rest)
        losses.setdefault(state.id, []).append(figures["loss"])
        return figures, stop

    from_recipe, tiny = bench.from_recipe, dict(n_layer=1, n_embd=16, block_size=8)
    monkeypatch.setattr(bench, "from_recipe", lambda *given, **changes: from_recipe(*given, **changes | tiny))
    monkeypatch.setattr(train, "train_step", recorded)
    (row,) = run_bench(lengths="", extras="", methods="sdpa,cope,reference")
    fast, reference = losses.values()
    assert fast == pytest.approx(reference) and len(set(fast)) == 1, "one function, and the weights stay"
    assert row["cells"]["cope"]["tokens_per_s"] == round(2 * 8 * 1e3 / row["cells"]["cope"]["ms"])


@pytest.mark.skipif(sys.platform != "linux", reason="it sets a Linux memory limit")
def test_peak_memory_and_running_out_of_it(capsys):
    calls = {"big": lambda: torch.empty(10**9), "small": lambda: [torch.empty(10**6) is None for _ in range(3)]}
    with measure.memory_limit(1):
        cells = measure.race(calls, 1, CPU)
    assert cells["big"] == "out of memory" and cells["small"]["peak_mb"] == 4
    bench.show({"what": "forward", "cells": cells})
    assert "out of memory" in capsys.readouterr().out


@pytest.mark.heavy
def test_x_transformers_computes_the_same_function():
    torch.manual_seed(0)
    inputs = *torch.randn(3, 2, 2, 50, 16), torch.randn(8, 16)
    methods = bench.named_methods(["cope", "x-transformers"])
    torch.testing.assert_close(methods["x-transformers"](*inputs), methods["cope"](*inputs), atol=1e-4, rtol=0)
