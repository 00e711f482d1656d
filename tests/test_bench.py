"""What the benchmark reports. Nothing here depends on a time."""

import json
import sys

import pytest
import torch
from support import flags

from nanocope import bench
from nanocope.cli.errors import UserError

pytest_plugins = ["support"]


def test_it_refuses_to_time_the_interpreter(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with pytest.raises(UserError, match="interpreter"):
        bench.main([])


def test_every_regime_and_pass_has_a_row(fit, tmp_path, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    keys = dict(lengths=256, tokens=256, npos=8, methods="sdpa,cope", repeats=2, step=False, device="cpu")
    bench.main(flags(**keys, out_dir=fit(), json=tmp_path / "b.json"))
    result = json.loads((tmp_path / "b.json").read_text())
    assert result["environment"]["torch"] and len(result["rows"]) == 6
    assert {row["regime"]: row["near_share"] for row in result["rows"]} == dict(typical=0.7, shut=1, trained=0.7)
    assert all(c["min_ms"] <= c["ms"] <= c["max_ms"] for row in result["rows"] for c in row["cells"].values())


@pytest.mark.skipif(sys.platform != "linux", reason="it sets a Linux memory limit")
def test_peak_memory_and_running_out_of_it(capsys):
    calls = {"big": lambda: torch.empty(10**9), "small": lambda: [torch.empty(10**6) is None for _ in range(3)]}
    with bench._memory_limit(1):
        cells = bench.race(calls, 1, torch.device("cpu"))
    assert cells["big"] == "out of memory" and cells["small"]["peak_mb"] == 4
    bench._show({"what": "forward", "cells": cells})
    assert "out of memory" in capsys.readouterr().out


@pytest.mark.heavy
def test_x_transformers_computes_the_same_function():
    torch.manual_seed(0)
    inputs = *torch.randn(3, 2, 2, 50, 16), torch.randn(8, 16)
    methods = bench._methods(["cope", "x-transformers"])
    torch.testing.assert_close(methods["x-transformers"](*inputs), methods["cope"](*inputs), atol=1e-4, rtol=0)
