"""The eager path's branches and memory, and how `auto` protects a run from a bad kernel."""

import pytest
import torch
from test_attention import GATES, check, draw

from nanocope import bench, cope
from nanocope.kernels import dispatch, eager


@pytest.mark.parametrize("dtype", dispatch.TOLERANCE, ids=str)
@pytest.mark.parametrize(
    "gates, separate", [("typical", False), ("typical", True), ("rare", False), ("mostly open", True)]
)
def test_far_keys_go_to_the_flash_kernel(dtype, gates, separate):
    x = draw(1500, D=16, npos=5, logits=GATES[gates], separate=separate)
    with torch.autograd.profiler.profile() as profile:
        check(x, dtype, "eager", "cpu")
    assert any("flash_attention_for_cpu_backward" in event.key for event in profile.key_averages())


@pytest.mark.parametrize("flash_from", [1, 10**9])
@pytest.mark.parametrize("rows", [1, 7, 64, 1024])
@pytest.mark.parametrize("npos", [1, 12])
def test_any_block_size_gives_the_same_function(monkeypatch, flash_from, rows, npos):
    """Other devices take larger blocks than a CPU, and never its flash kernel."""
    monkeypatch.setattr(eager, "FLASH_FROM", flash_from)
    monkeypatch.setattr(eager, "block_rows", lambda *_: rows)
    x = draw(150, npos=npos, H=2, logits=GATES["mostly open"])
    x["q"][0, 1, 140, 0] = -2  # one row needs a wider window than the first guess
    check(x, torch.float32, "eager", "cpu")


@pytest.mark.parametrize("gates", ["typical", "shut"])
def test_no_tensor_grows_with_the_square_of_the_length(gates):
    def peak(T):
        x = {name: t.requires_grad_() for name, t in draw(T, D=16, logits=GATES[gates]).items()}
        return bench._peak_mb(lambda: cope.cope_attention(**x).sum().backward(), torch.device("cpu"))

    assert 0 < peak(4096) < min(2.5 * peak(2048), 4096**2 * 4 / 1e6 / 2)


@pytest.fixture
def choose(launcher, device, monkeypatch):
    """Chooses as on a GPU, even in the interpreter."""
    monkeypatch.setattr(dispatch, "obstacle", lambda *_: None)
    monkeypatch.setattr(dispatch, "interpreting", lambda: False)
    dispatch.fault.cache_clear()
    yield lambda dtype=torch.float16: cope.choose("auto", torch.device(device), dtype, 16, 8, False)
    dispatch.fault.cache_clear()


@pytest.mark.parametrize("dtype", dispatch.TOLERANCE, ids=str)
def test_auto_takes_a_kernel_that_agrees_and_checks_it_once(choose, launcher, monkeypatch, dtype):
    state = torch.get_rng_state()
    assert choose(dtype)[0] == "triton"
    monkeypatch.setattr(launcher, "forward", None)
    assert choose(dtype)[0] == "triton" and torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("index, factor", [(0, 1.02), (3, 0.0), (2, float("nan"))])
def test_auto_leaves_a_kernel_with_a_wrong_gradient(choose, launcher, monkeypatch, index, factor):
    def spoilt(*args, backward=launcher.backward):
        grads = backward(*args)
        grads[index].mul_(factor)
        return grads

    monkeypatch.setattr(launcher, "backward", spoilt)
    with pytest.warns(RuntimeWarning, match="FALLING BACK.*differ"):
        assert choose()[0] == "eager"


def test_auto_leaves_a_kernel_that_does_not_compile(choose, launcher, monkeypatch):
    monkeypatch.setattr(launcher, "forward", lambda *_: 1 / 0)
    with pytest.warns(RuntimeWarning, match="ZeroDivisionError"):
        assert choose()[0] == "eager"


def test_deterministic_algorithms_rule_the_kernels_out(launcher, device):
    arguments = torch.device(device), torch.float32, 16, 8, False
    torch.use_deterministic_algorithms(True)
    try:
        path, reason = cope.choose("auto", *arguments)
        assert path == "eager" and "deterministic" in reason
        with pytest.raises(ValueError, match="deterministic"):
            cope.choose("triton", *arguments)
    finally:
        torch.use_deterministic_algorithms(False)


def test_without_triton_the_reason_is_given(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda _: None)
    assert cope.choose("auto", torch.device("cuda"), torch.float16, 64, 64, False) == (
        "eager",
        "Triton is not installed",
    )
