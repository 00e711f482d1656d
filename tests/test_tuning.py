"""The tuner, on a CPU that passes for a GPU and with a faked clock, and the gates on which it times."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from test_dispatch import CPU, SMALL, attend, forget, kernels, spoil  # noqa: F401

from nanocope import cope
from nanocope.analysis.probe import band_share
from nanocope.kernels import dispatch, gates, tuning

pytest_plugins = ["support"]


@pytest.fixture
def card(kernels, launcher, monkeypatch, tmp_path):  # noqa: F811
    """Four candidates. The default takes 4 ms, `best` 1, `second` 2 and the last 3."""
    tiles = [launcher.default_tiles(16, torch.float32, 90)._replace(stages=n) for n in (1, 2, 3, 4)]
    card = SimpleNamespace(name="Fake 1", best=tiles[1], second=tiles[2], default=tiles[0], timed=[], calls=kernels)
    card.folder = tmp_path / "cache/nanocope/tiles"

    def device_seconds(call, times, device):
        call()
        card.timed.append(kernels[-1][1])
        return dict(zip(tiles, (4e-3, 1e-3, 2e-3, 3e-3), strict=True))[card.timed[-1]]

    monkeypatch.setattr(launcher, "default_tiles", lambda *_: tiles[0])
    monkeypatch.setattr(launcher, "candidates", lambda *_: tiles[1:] + tiles[:1])
    monkeypatch.setattr(tuning, "card_name", lambda _: card.name)
    monkeypatch.setattr(tuning, "device_seconds", device_seconds)
    monkeypatch.setattr(tuning, "SCRATCH", (1, 1, 8))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("NANOCOPE_TUNE", raising=False)
    return card


def new_process(card, variant=SMALL):
    """The tiles that it takes, and whether it timed any."""
    forget()
    card.timed.clear()
    text = dispatch.choose("auto", variant).tiles
    return tuple(json.loads(text)) if text else None, bool(card.timed)


def test_a_first_call_tunes_and_both_passes_take_the_winner(card, capsys):
    attend().sum().backward()
    assert card.calls[-2:] == [("forward", card.best), ("backward", card.best)]
    assert "NANOCOPE_TUNE=0" in capsys.readouterr().err
    assert new_process(card) == (card.best, False)
    assert ("backward", card.best) == card.calls[-1], "stored tiles are checked again"
    assert capsys.readouterr().err == ""


def test_what_the_choice_is_kept_by(card, launcher, monkeypatch):
    new_process(card)
    assert new_process(card, SMALL._replace(grouped=True, reach=True)) == (card.best, False)
    for change in dict(dtype=torch.float16), dict(head_size=8), dict(npos=4), dict(gate_keys=True):
        assert new_process(card, SMALL._replace(**change)) == (card.best, True)
    card.name = "Fake 2"
    assert new_process(card) == (card.best, True)
    for version in "torch.__version__", "triton.__version__":
        with monkeypatch.context() as patch:
            patch.setattr(version, "99.0")
            assert new_process(card) == (card.best, True)
    monkeypatch.setattr(launcher, "candidates", lambda *_: [card.best])
    assert new_process(card) == (card.best, True)


@pytest.mark.parametrize("damage", [b"", b"\xff\x00{", b"[]", b"{}", b'{"tiles": {"block": 7}}'])
def test_a_damaged_cache_is_mended(card, damage):
    new_process(card)
    next(card.folder.iterdir()).write_bytes(damage)
    assert new_process(card) == (card.best, True)
    assert new_process(card) == (card.best, False)


def test_a_cache_that_cannot_be_written_costs_one_tuning_a_process(card, tmp_path, capsys):
    (tmp_path / "cache").write_text("a file in the way, which stops root too")
    assert new_process(card) == (card.best, True)
    assert "XDG_CACHE_HOME" in capsys.readouterr().err
    card.timed.clear()
    assert dispatch.choose("auto", SMALL._replace(reach=True)).tiles and not card.timed


def test_ranks_that_store_together_leave_one_whole_file(card, monkeypatch, capsys):
    together, replace = threading.Barrier(4, timeout=60), tuning.Path.replace

    def replace_together(draft, path):
        together.wait()
        return replace(draft, path)

    monkeypatch.setattr(tuning.Path, "replace", replace_together)
    with ThreadPoolExecutor(4) as ranks:
        list(ranks.map(lambda tiles: tuning._store(SMALL, tiles), [card.second] * 4))
    assert capsys.readouterr().err.count("kept") == 4 and len(list(card.folder.iterdir())) == 1
    assert new_process(card) == (card.second, False)


def test_a_wrong_candidate_cannot_win(card, launcher, monkeypatch, capsys):
    spoil(monkeypatch, launcher, when=lambda _, tiles: tiles == card.best)
    assert new_process(card) == (card.second, True)
    assert f"{card.best}: left out, since the Triton kernels differ" in capsys.readouterr().err


def test_a_candidate_that_does_not_fit_is_left_out(card, launcher, monkeypatch):
    def too_large(_, tiles):
        if tiles == card.best:
            raise pytest.importorskip("triton").OutOfResources(300_000, 101_376, "shared memory")

    spoil(monkeypatch, launcher, when=too_large)
    assert new_process(card) == (card.second, True)


def test_a_variant_that_fails_with_the_winner_takes_the_default(card, launcher, monkeypatch):
    spoil(monkeypatch, launcher, when=lambda inputs, tiles: tiles == card.best and inputs[8] is not None)
    assert new_process(card) == (card.best, True)
    choice = dispatch.choose("auto", SMALL._replace(reach=True))
    assert (choice.name, choice.tiles, choice.fault) == ("triton", "", None)


def test_a_full_card_keeps_the_default_and_stores_nothing(card, monkeypatch, capsys):
    def draw(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(gates, "draw", draw)
    assert new_process(card) == (None, False) and not card.folder.exists()
    assert dispatch.choose("auto", SMALL).name == "triton" and "out of memory" in capsys.readouterr().err


@pytest.mark.parametrize("seconds_each, tried", [(100, 1), (20, 2), (11, 4)])
def test_no_candidate_starts_that_would_pass_the_time_limit(card, monkeypatch, seconds_each, tried):
    monkeypatch.setattr(tuning, "time", SimpleNamespace(monotonic=lambda: seconds_each * len(set(card.timed))))
    assert new_process(card)[0] == (card.default if tried == 1 else card.best)
    assert len(set(card.timed)) == tried


def test_the_switch_ignores_the_cache_too(card, monkeypatch):
    new_process(card)
    monkeypatch.setenv("NANOCOPE_TUNE", "0")
    assert new_process(card) == (None, False)


def test_cpu_tensors_take_the_default(kernels, monkeypatch):  # noqa: F811
    monkeypatch.delenv("NANOCOPE_TUNE", raising=False)
    attend()
    assert {tiles for _, tiles in kernels} == {None}


@pytest.mark.parametrize("stored", [False, True])
def test_a_trace_times_nothing_but_takes_a_stored_choice(card, stored):
    if stored:
        new_process(card)
    forget()
    card.timed.clear()
    torch.compiler.reset()
    q, k, v = torch.randn(3, 1, 2, 20, 16).requires_grad_()
    compiled = torch.compile(cope.cope_attention, backend="aot_eager", fullgraph=True, dynamic=True)
    compiled(q, k, v, torch.randn(8, 16)).sum().backward()
    tiles = card.best if stored else None
    assert card.calls[-4:] == 2 * [("forward", tiles), ("backward", tiles)], "the check, and then the call"
    assert not card.timed


def test_training_tunes_before_it_compiles(card, fit, monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", lambda f, compile=torch.compile: compile(f, backend="eager"))
    fit(compile=True, n_layer=1, max_iters=1)
    assert [tiles for name, tiles in card.calls if name == "backward"][-1] == card.best


@pytest.mark.parametrize("shape", [(1, 12, 1024, 64), (3, 2, 1024, 32)])
def test_sparse_gates_have_the_band_of_real_heads(shape):
    q, k, _ = gates.draw("sparse", shape, CPU)
    assert band_share(q, k, 16) == pytest.approx(0.7, abs=0.04)
    assert band_share(q, k, 64) == pytest.approx(0.9, abs=0.04)
