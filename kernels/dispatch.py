"""Which back end a call takes. On a GPU, the first call of each kind tunes the Triton kernels and checks them."""

import functools
import importlib.util
import json
import operator
import os
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._guards import detect_fake_mode

from nanocope.kernels import self_check, tuning
from nanocope.kernels.self_check import Variant


class Choice(NamedTuple):
    name: str  # of the back end
    reason: str
    fault: str | None = None  # why the kernels failed their self-check, if they did
    tiles: str = ""  # Triton's, as JSON, which an op's argument can hold; "" for the default ones


_checked: dict[Variant, Choice] = {}  # what auto takes


def backend_for(
    impl: str,
    q: Tensor,
    k: Tensor,
    k_gate: Tensor | None,
    pos_emb: Tensor | None,
    z_extra: Tensor | None,
    first_key: Tensor | None,
    reach: int | None,
    npos: int,
) -> tuple[str, str]:
    """The name and tiles for this call. `operator.index` makes a size a constant, even when compiled."""
    return _constant_choice(
        impl,
        device=q.device,
        dtype=q.dtype,
        head_size=operator.index(q.size(3)),
        npos=operator.index(npos),
        gate_keys=k_gate is not None,
        grouped=operator.index(q.size(1)) != operator.index(k.size(1)),
        pos_emb=pos_emb is not None,
        z_extra=z_extra is not None,
        needs_dz=z_extra is not None and z_extra.requires_grad,
        first_key=first_key is not None,
        reach=reach is not None,
    )


@torch.compiler.assume_constant_result  # torch.compile runs this while it traces, and keeps the answer
def _constant_choice(impl: str, **variant: Any) -> tuple[str, str]:
    choice = choose(impl, Variant(**variant))
    if choice.fault:
        _warn_once(choice)
    return choice.name, choice.tiles


@functools.cache
def _warn_once(choice: Choice) -> None:
    outcome = "FALLING BACK TO THE SLOWER EAGER ATTENTION" if choice.name == "eager" else "RUNNING TRITON AS ASKED, BUT"
    warnings.warn(f"{outcome}: {choice.fault}", RuntimeWarning, stacklevel=2)


def choose(impl: str, variant: Variant) -> Choice:
    if impl not in ("auto", "triton", "eager", "reference"):
        raise ValueError(f"impl must be auto, triton, eager or reference, not {impl!r}")
    if impl in ("eager", "reference"):
        return Choice(impl, "as asked")
    if problem := obstacle(variant.device, variant.dtype, variant.head_size):
        if impl == "triton":
            raise ValueError(f"triton attention cannot run: {problem}. Use auto or eager")
        return Choice("eager", problem)
    if interpreting():
        if impl == "triton":
            return Choice("triton", "as asked, in the interpreter")
        return Choice("eager", "Triton's interpreter is for tests")

    if variant not in _checked:
        if capturing(variant.device):  # nothing may wait for the GPU, as the check and the eager path do
            return Choice("triton", "unchecked, since a CUDA graph is being captured")
        _checked[variant] = _tune_and_check(variant)
    choice = _checked[variant]
    return choice._replace(name="triton") if impl == "triton" else choice


def _tune_and_check(variant: Variant) -> Choice:
    """The tuner times the plainest kernels. Those of this variant may not fit its tiles, and then take the default."""
    tiles = tuning.tiles_for(variant, may_time=not tracing())
    if tiles and not self_check.fault(variant, tiles):
        return Choice("triton", "it matched the eager path on this GPU, with tuned tiles", tiles=json.dumps(tiles))
    if problem := self_check.fault(variant):
        return Choice("eager", problem, problem)
    return Choice("triton", "it matched the eager path on this GPU, with the default tiles")


def obstacle(device: torch.device, dtype: torch.dtype, head_size: int) -> str | None:
    """Why the kernels cannot run, if they cannot."""
    if device.type != "cuda" and not (device.type == "cpu" and interpreting()):
        return f"Triton needs a GPU and the device is {device.type}"
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        return "Triton has no tensor cores on GPUs before Ampere"
    if dtype not in self_check.TOLERANCE:
        return f"the kernels do not take {dtype}"
    if head_size > 128:
        return f"the kernels take head sizes up to 128, not {head_size}"
    if torch.are_deterministic_algorithms_enabled():
        return "deterministic algorithms are on, and the kernels add gradients with atomics"
    return None


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def tracing() -> bool:
    """Under torch.compile, torch.export or torch.jit.trace. The first two always have fake tensors."""
    return detect_fake_mode() is not None or torch.jit.is_tracing()
