"""Do the Triton kernels give the right answer on this card? Both passes are compared with the eager path in float64."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from nanocope.kernels import eager, gates

# The largest ‖got - ref‖ / ‖ref‖ allowed against float64, for the output and every gradient.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 3e-3, torch.bfloat16: 2e-2}
RESULTS = ["out", "dq", "dk", "dv", "dk_gate", "dpos_emb", "dz_extra"]
MOST_ROWS = 1024  # a larger table runs the same code

_Result = TypeVar("_Result")


class Variant(NamedTuple):
    """All that decides which kernels a call runs. The flags say which arguments it has."""

    device: torch.device
    dtype: torch.dtype
    head_size: int
    npos: int
    gate_keys: bool = False
    grouped: bool = False
    pos_emb: bool = True
    z_extra: bool = False
    needs_dz: bool = False
    first_key: bool = False
    reach: bool = False


def isolated(device: torch.device, work: Callable[[], _Result]) -> _Result:
    """Run in a new thread, which none of the caller's modes reach: autocast, torch.func, a trace's fake tensors."""

    def on_device() -> _Result:
        with torch.cuda.device(device if device.type == "cuda" else -1):
            return work()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(on_device).result()


@functools.cache
def fault(variant: Variant, tiles: Any = None) -> str | None:
    """What is wrong with the kernels, if anything, with these tiles or the default ones."""
    try:
        from nanocope.kernels.triton_launch import RAMP_ROWS

        found = isolated(variant.device, lambda: errors(variant, tiles))
    except Exception as failure:  # the compiler's errors share no narrower class
        return f"the Triton kernels failed with {type(failure).__name__}: {' '.join(str(failure).split())[-300:]}"
    if problem := judge(variant, found):
        return problem
    # A short call drops the rows that it cannot reach, and a table that small has a backward kernel of its own.
    return fault(variant._replace(npos=RAMP_ROWS), tiles) if variant.npos > RAMP_ROWS else None


def judge(variant: Variant, found: dict[str, float]) -> str | None:
    allowed = TOLERANCE[variant.dtype]
    if variant.npos > 64:  # long sums round more
        allowed = max(allowed, 1e-3)
    wrong = [f"{error:.1e} in {name}" for name, error in found.items() if not error <= allowed]  # a NaN too
    return f"the Triton kernels differ from the eager path by {', '.join(wrong)}" if wrong else None


def errors(variant: Variant, tiles: Any = None) -> dict[str, float]:
    """The relative error of the output and of each gradient."""
    from nanocope.kernels import triton_launch

    heads, tables, first_key, reach = _inputs(variant)

    def results(backend: ModuleType, device: torch.device, dtype: torch.dtype, **options: Any) -> dict[str, Tensor]:
        wide = torch.promote_types(dtype, torch.float32)
        dout, *qkv = (None if x is None else x.to(device, dtype) for x in heads)
        pos_emb, z_extra = (None if x is None else x.to(device, wide) for x in tables)
        oldest = None if first_key is None else first_key.to(device)
        inputs = *qkv, pos_emb, z_extra, oldest, variant.head_size**-0.5, reach
        out, stats = backend.forward(*inputs, **options)
        grads = backend.backward(dout, out, stats, *inputs, variant.needs_dz, **options)
        return {name: x.cpu().double() for name, x in zip(RESULTS, (out, *grads), strict=True) if x is not None}

    got = results(triton_launch, variant.device, variant.dtype, tiles=tiles)
    expected = results(eager, torch.device("cpu"), torch.float64)
    return {name: float((got[name] - x).norm() / x.norm().clamp(min=1e-6)) for name, x in expected.items()}


def _inputs(variant: Variant) -> tuple[list[Tensor | None], list[Tensor | None], Tensor | None, int | None]:
    """On the CPU: [dout, q, k, v, k_gate], [pos_emb, z_extra], first_key and reach."""
    D, P = variant.head_size, min(variant.npos, MOST_ROWS)
    H, H_kv = (4, 2) if variant.grouped else (2, 2)
    T = min(1024, 128 * (2 + P // 48)) + 37  # the largest tiles get a far region, and the last block is ragged
    generator = torch.Generator().manual_seed(0)  # leaves the run's own random numbers alone

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32)

    # Every other head has its gates mostly shut, and so a wide band.
    dout, q = normal(2, 1, H, T, D)
    k, v, k_gate = normal(3, 1, H_kv, T, D)
    gates.shift_gates(q[:, 0::2], 0.0)
    gates.shift_gates(q[:, 1::2], -2.5)
    (k_gate if variant.gate_keys else k)[..., 0] += gates.KEY_LEVEL
    dout, q, k, v, k_gate = (x.to(variant.dtype).double() for x in (dout, q, k, v, k_gate))

    # The slope jumps at whole counts, so rows within rounding of one take no part in the gradients.
    gate_keys = (k_gate if variant.gate_keys else k).repeat_interleave(H // H_kv, 1)
    counts = (q @ gate_keys.mT * D**-0.5).sigmoid().tril().flip(-1).cumsum(-1)
    on_a_jump = ((counts - counts.round()).abs() < 1e-4) & (counts > 0.5) & (counts < P - 0.5)
    dout[on_a_jump.any(-1)] = 0

    pos_emb, z_extra = normal(P, D) * D**-0.5, normal(1, H, T, P)
    z_extra[..., -1] = 0
    first_key = (torch.arange(T) >= 21)[None] * 21  # a second document, which starts inside a tile
    return (
        [dout, q, k, v, k_gate if variant.gate_keys else None],
        [pos_emb if variant.pos_emb else None, z_extra if variant.z_extra else None],
        first_key if variant.first_key else None,
        70 if variant.reach else None,
    )
