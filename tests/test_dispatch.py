"""The self-check, and what `auto`, `triton` and a training run do when it fails."""

import json
import warnings

import pytest
import torch
from support import log

from nanocope import cope
from nanocope.cli.errors import UserError
from nanocope.kernels import dispatch, eager, self_check, tuning
from nanocope.kernels.self_check import Variant
from nanocope.model import GPT, GPTConfig
from nanocope.training.backend import training_variant

pytest_plugins = ["support"]

CPU = torch.device("cpu")
SMALL = Variant(CPU, torch.float32, 16, 8)
EVERYTHING = dict(gate_keys=True, grouped=True, z_extra=True, needs_dz=True, first_key=True, reach=True)


def forget():
    """As a new process would have."""
    dispatch._checked.clear()
    for function in self_check.fault, dispatch._warn_once, tuning._choose:
        function.cache_clear()


@pytest.fixture
def kernels(launcher, monkeypatch):
    """The CPU passes for a GPU, whose kernels are the eager path. Returns the list of (pass, tiles) that ran."""
    calls = []

    def stand_in(name):
        def run(*inputs, tiles=None):
            calls.append((name, tiles))
            return getattr(eager, name)(*inputs)

        return run

    monkeypatch.setattr(launcher, "forward", stand_in("forward"))
    monkeypatch.setattr(launcher, "backward", stand_in("backward"))
    monkeypatch.setattr(dispatch, "obstacle", lambda *_: None)
    monkeypatch.setattr(dispatch, "interpreting", lambda: False)
    forget()
    yield calls
    forget()


def spoil(monkeypatch, launcher, index=0, factor=1.02, when=lambda inputs, tiles: True):
    def spoilt(dout, out, stats, *inputs, tiles=None, backward=launcher.backward):
        grads = backward(dout, out, stats, *inputs, tiles=tiles)
        if when(inputs, tiles):
            grads[index].mul_(factor)
        return grads

    monkeypatch.setattr(launcher, "backward", spoilt)


def attend(impl="auto", **options):
    q, k, v = torch.randn(3, 1, 2, 20, 16).requires_grad_()
    return cope.cope_attention(q, k, v, torch.randn(8, 16), impl=impl, **options)


@pytest.mark.parametrize("dtype, flags", [(torch.float32, {}), (torch.bfloat16, EVERYTHING)])
def test_the_real_kernels_pass(launcher, device, dtype, flags):
    forget()
    assert self_check.fault(Variant(torch.device(device), dtype, 16, 8, **flags)) is None


def test_auto_checks_once_and_draws_no_random_numbers(kernels):
    state = torch.get_rng_state()
    assert dispatch.choose("auto", SMALL).name == dispatch.choose("auto", SMALL).name == "triton"
    assert kernels == [("forward", None), ("backward", None)]
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("index, factor", [(0, 1.02), (1, 0.0), (2, float("nan")), (3, 1.02), (4, 1.02), (5, -1)])
def test_any_wrong_gradient_is_found_and_named(kernels, launcher, monkeypatch, index, factor):
    spoil(monkeypatch, launcher, index, factor)
    choice = dispatch.choose("auto", SMALL._replace(**EVERYTHING))
    assert choice.name == "eager" and choice.fault.endswith(f" in {self_check.RESULTS[index + 1]}")


def test_a_large_table_is_also_checked_as_a_short_call_cuts_it(kernels, launcher, monkeypatch):
    spoil(monkeypatch, launcher, 4, 1.1, when=lambda inputs, tiles: len(inputs[4]) <= launcher.RAMP_ROWS)
    assert "dpos_emb" in dispatch.choose("auto", SMALL._replace(dtype=torch.bfloat16, npos=512)).fault


@pytest.mark.parametrize("flag, position", [("first_key", 6), ("reach", 8), ("z_extra", 5), ("gate_keys", 3)])
def test_a_kernel_that_ignores_an_argument_is_found(kernels, launcher, monkeypatch, flag, position):
    def forward(*inputs, tiles=None):
        return eager.forward(*inputs[:position], None, *inputs[position + 1 :])

    monkeypatch.setattr(launcher, "forward", forward)
    assert self_check.fault(SMALL) is None
    assert self_check.fault(SMALL._replace(**{flag: True}))


def test_a_kernel_that_pairs_the_wrong_heads_is_found(kernels, launcher, monkeypatch):
    def forward(q, k, v, *rest, tiles=None):
        group = q.size(1) // k.size(1)
        return eager.forward(q, k.repeat(1, group, 1, 1), v.repeat(1, group, 1, 1), *rest)

    monkeypatch.setattr(launcher, "forward", forward)
    assert self_check.fault(SMALL) is None
    assert self_check.fault(SMALL._replace(grouped=True))


def test_a_call_warns_once_and_falls_back_only_where_the_kernels_fail(kernels, launcher, monkeypatch):
    spoil(monkeypatch, launcher, when=lambda inputs, _: inputs[8] is not None)
    with pytest.warns(RuntimeWarning, match="FALLING BACK.*differ"):
        attend(reach=5)
    attend()
    kernels.clear()
    with warnings.catch_warnings(action="error"):
        attend(reach=5)
        assert not kernels
        attend()
        assert kernels
    with pytest.warns(RuntimeWarning, match="AS ASKED.*differ"):
        attend("triton", reach=5)
    assert len(kernels) == 2


def test_a_kernel_that_does_not_compile(kernels, launcher, monkeypatch):
    monkeypatch.setattr(launcher, "forward", lambda *_, **__: 1 / 0)
    assert dispatch.choose("auto", SMALL).name == "eager"
    assert "ZeroDivisionError" in dispatch.choose("auto", SMALL).fault


def test_the_callers_modes_do_not_reach_the_check(kernels):
    with torch.autocast("cpu", torch.bfloat16), torch.device("meta"), torch._subclasses.FakeTensorMode():
        assert dispatch.choose("auto", SMALL).fault is None


def test_nothing_runs_during_a_graph_capture(kernels, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(dispatch, "capturing", lambda _: True)
        assert dispatch.choose("auto", SMALL).name == "triton" and not kernels
    assert "matched" in dispatch.choose("auto", SMALL).reason and kernels


@pytest.mark.parametrize(
    "options",
    [
        {},
        dict(pos="cope+rope", n_kv_head=1, cope_reach=4, window=16),
        dict(cope_kind="alibi", cope_gate="separate", window=15, n_kv_head=2),
        dict(pos="cope+rope", cope_kind="alibi", cope_gate="values", cope_reach=0),
        dict(cope_kind="sinusoidal", mask_documents=True, length_correction=True),
        dict(length_correction=True, train_length=8),
    ],
    ids=json.dumps,
)
def test_training_checks_what_its_layers_will_ask_for(kernels, options):
    config = GPTConfig(n_layer=2, n_head=2, n_embd=32, block_size=16, npos=8, vocab_size=9, eot=0, **options)
    ids = torch.randint(9, (2, 16))
    GPT(config).loss(ids, ids)
    assert list(dispatch._checked) == [training_variant(config, CPU, torch.float32)]


def test_a_failed_check_is_repeated_at_every_evaluation(kernels, launcher, monkeypatch, fit, capsys):
    spoil(monkeypatch, launcher)
    with pytest.warns(RuntimeWarning, match="FALLING BACK"):
        lines = log(fit(max_iters=4, eval_interval=2))
    assert lines[0]["run"]["attention"] == "eager"
    faults = {line["step"]: line["attention_fault"] for line in lines if "attention_fault" in line}
    assert list(faults) == [0, 2, 4] and "2.0e-02 in dq" in faults[4]
    assert sum("WARNING" in line and faults[4] in line for line in capsys.readouterr().out.splitlines()) == 3


def test_a_failed_check_stops_a_run_that_asked_for_triton(kernels, launcher, monkeypatch, fit, tmp_path):
    spoil(monkeypatch, launcher)
    with pytest.raises(UserError, match=r"attn=triton failed its self-check.*in dq\.\nPass --attn=eager"):
        fit(attn="triton")
    assert not (tmp_path / "out").exists()


def test_deterministic_algorithms_rule_the_kernels_out(launcher, device):
    variant = SMALL._replace(device=torch.device(device))
    torch.use_deterministic_algorithms(True)
    try:
        choice = dispatch.choose("auto", variant)
        assert choice.name == "eager" and "deterministic" in choice.reason
        with pytest.raises(ValueError, match="deterministic"):
            dispatch.choose("triton", variant)
    finally:
        torch.use_deterministic_algorithms(False)


def test_without_triton_the_reason_is_given(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda _: None)
    choice = dispatch.choose("auto", SMALL._replace(device=torch.device("cuda")))
    assert choice == dispatch.Choice("eager", "Triton is not installed")
