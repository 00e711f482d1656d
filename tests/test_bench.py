"""What the benchmark reports. Nothing here depends on a time."""

import json
from functools import partial

import numpy as np
import pytest
import torch
from support import TEXT, flags

from nanocope import bench, cope, train
from nanocope.analysis import scratch_heads
from nanocope.cli.errors import UserError
from nanocope.experiments import save_heads
from nanocope.training import loading
from nanocope.training.gates import gate_summary
from nanocope.training.runtime import DeviceOptions, Runtime

pytest_plugins = ["support"]


@pytest.fixture
def rt():
    return Runtime(DeviceOptions(device="cpu"))


@pytest.fixture
def run_bench(monkeypatch):
    monkeypatch.setattr(bench, "wall_ms", lambda job, rt: 2.0)
    return lambda **keys: bench.main(flags(**dict(repeats=1, device="cpu", step=False, extras="") | keys))["rows"]


def test_a_race_takes_turns_and_reports_medians_and_peaks(rt):
    jobs = {"big": lambda: [torch.empty(10**6) is None for _ in range(3)], "small": lambda: None}
    times = iter([5, 0.2, 1, 0.4, 90, 0.1])
    cells = bench.race(jobs, lambda job, rt: next(times), 3, rt)
    assert cells["big"] == dict(ms=5, min_ms=1, max_ms=90, peak_mb=4)
    assert cells["small"] == dict(ms=0.2, min_ms=0.1, max_ms=0.4, peak_mb=0)
    assert "0.04 x big" in bench.describe({"what": "forward", "cells": cells})


def test_a_method_may_lack_memory_or_a_kernel_but_ours_may_not_fail(rt):
    def fail():
        raise RuntimeError("No available kernel")

    jobs = {"compiled": partial(torch.empty, 2**55), "cudnn": fail, "cope": lambda: None}
    text = bench.describe({"what": "forward", "cells": bench.race(jobs, bench.wall_ms, 1, rt)})
    assert "out of memory" in text and "No available kernel" in text and "1.00 x cope" in text
    with pytest.raises(RuntimeError, match="No available kernel"):
        bench.race({"cope": fail}, bench.wall_ms, 1, rt)


def test_every_regime_and_pass_has_a_row(run_bench, tmp_path):
    run_bench(lengths=256, tokens=256, npos=8, extras="correction,decoding", context=300, json=tmp_path / "b.json")
    result = json.loads((tmp_path / "b.json").read_text())
    *rows, correction, decoding = result["rows"]
    assert result["environment"]["torch"]
    assert [(row["what"], list(row["cells"])) for row in rows] == 3 * [
        ("both passes", ["sdpa", "cope"]),
        ("forward", ["sdpa", "cope"]),
    ]
    assert {row["regime"]: row["band_share"] for row in rows} == dict(sparse=0.85, typical=0.7, shut=1)
    assert rows[0]["cells"]["cope"]["peak_mb"] > rows[1]["cells"]["cope"]["peak_mb"] > 0
    assert list(correction["cells"]) == ["cope", "corrected"] and decoding["shape"] == [1, 2, 300, 64]


@pytest.mark.parametrize("queries", [1, 20])
def test_sdpa_sees_the_same_keys_as_cope(queries):
    q, k, v = torch.randn(3, 1, 2, 20, 8, generator=torch.Generator().manual_seed(0))
    inputs = q[:, :, -queries:], k, v, torch.zeros(4, 8)
    torch.testing.assert_close(bench.sdpa(*inputs), cope.cope_attention(*inputs))


@pytest.mark.parametrize("name", ["reference", pytest.param("x-transformers", marks=pytest.mark.heavy)])
def test_the_other_methods_compute_the_same_function(name, rt):
    torch.manual_seed(0)
    inputs = *torch.randn(3, 2, 2, 50, 16), torch.randn(8, 16)
    torch.testing.assert_close(
        bench.methods([name], rt)[name](*inputs), bench.whole_equations(*inputs), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("npos, share", [(16, 0.7), (64, 0.9)])
def test_sparse_gates_have_the_band_of_real_heads(npos, share):
    q, k, v = scratch_heads.draw("sparse", (1, 12, 1024, 64), torch.device("cpu"))
    assert gate_summary(cope.make_call(q, k, v, torch.zeros(npos, 64)))[1] == pytest.approx(share, abs=0.04)


def test_the_step_is_that_of_train_py(run_bench, monkeypatch):
    losses, step, configure = {}, train.train_step, bench.configure

    def recorded(model, *rest):
        figures, _ = step(model, *rest)
        losses.setdefault(model.config.pos, []).append(figures["loss"])

    tiny = {train.TrainConfig: flags(n_layer=1, n_embd=16, block_size=8)}
    monkeypatch.setattr(bench, "configure", lambda cls, argv: configure(cls, argv + tiny.get(cls, [])))
    monkeypatch.setattr(train, "train_step", recorded)
    (row,) = run_bench(lengths="", step=True)
    assert list(losses) == ["rope", "cope"] and all(first == second for first, second in losses.values())
    assert row["cells"]["cope"]["tokens_per_s"] == 2 * 8 / 2e-3 and row["path"] == "eager"


def test_a_models_own_heads_are_saved_and_timed(run_bench, fit, tmp_path):
    checkpoint, text, out = fit(n_kv_head=1, max_iters=1) / "ckpt.pt", tmp_path / "text.txt", tmp_path / "heads"
    text.write_text(TEXT, encoding="utf-8")
    save_heads.main([str(text), *flags(init_from=checkpoint, out=out, length=40)])
    rows = run_bench(heads=out, lengths="", tokens=160)
    assert [(row["regime"], row["shape"]) for row in rows] == 2 * [("real", [4, 2, 40, 16])]

    # The second layer's heads are the file's last, and each head fills an equal part of the batch.
    state = loading.load_state(checkpoint)
    model, given = loading.restore(state, torch.device("cpu")), []
    model.h[0].attn.cope.register_forward_pre_hook(lambda _, heads: given.append(heads))
    model(torch.tensor([save_heads.from_spec(state["tokenizer"]).prompt(TEXT)[:40]]))
    with np.load(out) as file:
        q, k = torch.tensor(file["q"]), torch.tensor(file["k"])
    torch.testing.assert_close((q[2:], k[2:]), (given[1][0][0].half(), given[1][1][0].expand(2, -1, -1).half()))
    batch = scratch_heads.read(out, 160, 2)[0].flatten(0, 1)
    assert [sum(head.equal(own.float()) for head in batch) for own in q] == [2] * 4


@pytest.mark.parametrize(
    "write",
    [
        lambda file: None,
        lambda file: file.write(b"some text"),
        lambda file: np.save(file, np.zeros(3)),
        lambda file: np.savez(file, q=np.zeros((1, 4, 8))),
        lambda file: np.savez(file, q=np.zeros((4, 8)), k=np.zeros((4, 8))),
    ],
)
def test_a_file_that_holds_no_heads_is_refused(run_bench, tmp_path, write):
    with open(tmp_path / "heads.npz", "wb") as file:
        write(file)
    with pytest.raises(UserError, match="heads=.*q and k"):
        run_bench(heads=tmp_path / "heads.npz")
