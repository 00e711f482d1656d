"""Choosing a GPU, with the card and the build of torch faked."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from nanocope.cli.errors import UserError
from nanocope.model import GPT, GPTConfig
from nanocope.training.runtime import DeviceOptions, Runtime


@pytest.fixture
def card(monkeypatch):
    def card(capability, failure=None, name="Card"):
        chosen = []
        monkeypatch.setattr(torch, "ones", Mock(side_effect=failure))
        facts = SimpleNamespace(name=name, major=capability[0], total_memory=16e9)
        fakes = dict(device_count=lambda: 2, set_device=chosen.append, get_device_properties=lambda _: facts)
        for function, fake in fakes.items():
            monkeypatch.setattr(torch.cuda, function, fake)
        return chosen

    return card


@pytest.mark.parametrize(
    "capability, dtype", [((7, 5), torch.float16), ((8, 0), torch.bfloat16), ((8, 9), torch.bfloat16)]
)
def test_a_gpu_decides_the_precision_and_each_rank_takes_its_own(capability, dtype, card, monkeypatch):
    chosen = card(capability)
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_RANK", "1")
    rt = Runtime(DeviceOptions())
    assert (rt.dtype, rt.device, chosen) == (dtype, torch.device("cuda:1"), [1])
    monkeypatch.setattr("importlib.util.find_spec", lambda _: None)
    assert not rt.gpu.can_compile and rt.memory == 16e9


@pytest.mark.parametrize(
    "device, failure, advice",
    [
        ("auto", "The NVIDIA driver on your system is too old", "too old\n.*--device=cpu.*whl/cu126$"),
        ("cuda", "CUDA error: no kernel image is available\nand much more", "available\n.*upgrade torch"),
        ("cuda:1", "CUDA error: out of memory", "cuda:1 has no memory left"),
    ],
)
def test_a_gpu_that_torch_cannot_use_stops_a_run_and_does_not_send_it_to_the_cpu(card, device, failure, advice):
    card((9, 0), RuntimeError(failure))
    with pytest.raises(UserError, match=advice):
        Runtime(DeviceOptions(device=device))
    assert Runtime(DeviceOptions(device="cpu")).device.type == "cpu"


def test_the_peak_speed_is_of_known_gpus_only(card):
    model = GPT(GPTConfig(vocab_size=9, n_layer=2, n_head=2, n_embd=8, block_size=16, pos="abs"))
    weights = 9 * 8 + 2 * 12 * 8 * 8 + 5 * 8  # the output layer, the blocks and the norms, but not the positions
    peaks = {"A100-SXM4-40GB": 312, "H100 PCIe": 756, "H100 80GB HBM3": 989, "RTX A4000": 0, "RTX 4090 Laptop GPU": 0}
    for name, peak in peaks.items():
        card((9, 0), name=f"NVIDIA {name}")
        speed_limit = Runtime(DeviceOptions()).gpu.speed_limit(model) or 0
        assert speed_limit == pytest.approx(peak * 1e12 / (6 * weights + 12 * 2 * 8 * 16))


def test_a_torch_for_cpus_beside_an_nvidia_card_names_the_wheel(monkeypatch, capsys):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    for tool, device, warns in (
        (None, "auto", False),
        ("nvidia-smi.exe", "cpu", False),
        ("nvidia-smi.exe", "auto", True),
    ):
        monkeypatch.setattr("shutil.which", {"nvidia-smi": tool}.get)
        Runtime(DeviceOptions(device=device))
        assert ("whl/cu130" in capsys.readouterr().err) == warns


def test_denormals_are_flushed_unless_the_cpu_stands_in_for_a_gpu(monkeypatch):
    if not torch.set_flush_denormal(False):
        pytest.skip("this CPU cannot flush them")
    smallest = torch.tensor(1, dtype=torch.int32).view(torch.float32)
    for interpreted, bits in ("0", 0), ("1", 7):
        monkeypatch.setenv("TRITON_INTERPRET", interpreted)
        Runtime(DeviceOptions(device="cpu"))
        assert (7 * smallest).view(torch.int32) == bits
