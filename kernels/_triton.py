"""The launcher of the Triton kernels, and their tile sizes."""

from typing import Any, NamedTuple

import numpy
import torch
import triton
import triton.language as tl
from torch import Tensor

from . import empty_heads
from ._triton_backward import key_kernel, query_kernel
from ._triton_forward import forward_kernel

INTERPRETED = not isinstance(forward_kernel, triton.JITFunction)
INTERPRETER_DTYPES = [torch.float32, torch.float16]  # it multiplies bfloat16 as if it were integers
RAMP_ROWS = 256  # above this, positions round too coarsely for the backward pass's ramp


class Tiles(NamedTuple):
    block: int  # tokens that a program owns; the band ends on a multiple of it
    band: int  # keys per step in the band
    far: int  # tokens per step in the far region
    warps: int
    stages: int  # of the far loops' pipeline


CANDIDATES = [
    Tiles(64, 32, 64, 4, 3),
    Tiles(64, 32, 64, 4, 2),
    Tiles(64, 16, 64, 4, 3),
    Tiles(64, 16, 32, 4, 2),
    Tiles(64, 64, 64, 4, 3),
    Tiles(128, 32, 64, 8, 3),
]


def tiles(head_size: int, dtype: torch.dtype, arch: int | str) -> Tiles:
    """To time one of CANDIDATES, replace this function for a forward pass and its backward pass."""
    if dtype == torch.float32:
        return Tiles(32, 16, 16, 4, 1)
    return Tiles(64, 32, 64, 4, 3) if head_size <= 64 else Tiles(64, 16, 32, 4, 2)


class Constants(NamedTuple):
    """What a kernel is compiled for."""

    block: int
    band: int
    far: int
    head_size: int
    width: int  # the head size, padded
    gate_keys: bool
    ramp: bool  # dz comes from stored running sums, not from atomics
    ptx: bool  # use the inline assembly, not its plain twin
    precision: str  # of float32 products


def check_interpreter(dtype: torch.dtype) -> None:
    if dtype not in INTERPRETER_DTYPES:
        raise ValueError(f"Triton's interpreter gets {dtype} wrong: use float32 or float16")
    if triton.__version__.startswith("3.6") and numpy.lib.NumpyVersion(numpy.__version__) >= "2.4.0":
        raise ValueError("Triton 3.6's interpreter cannot run loops under NumPy 2.4: pip install 'numpy<2.4'")


def configure(q: Tensor, gate_keys: bool = False, ramp: bool = False) -> tuple[Constants, dict[str, int]]:
    """A kernel's constants and launch options, for the current device."""
    if INTERPRETED:
        check_interpreter(q.dtype)
    target = None if INTERPRETED else triton.runtime.driver.active.get_current_target()
    D, ptx = q.shape[3], target is not None and target.backend == "cuda"
    block, band, far, warps, stages = tiles(D, q.dtype, target.arch if target else 90)
    # Six bfloat16 products keep all 24 bits of float32 and still use the tensor cores.
    precision = "bf16x6" if target and q.dtype == torch.float32 else "ieee"
    values = block, band, far, D, max(16, triton.next_power_of_2(D)), gate_keys, ramp, ptx, precision
    return Constants(*map(tl.constexpr, values)), {"num_warps": warps, "num_stages": stages}


def launch(kernel: Any, heads: list[Tensor], rest: list, T: int, **flags: bool) -> None:
    """Run one program per head and block of T tokens. `heads` are the (B, H, T, D) arguments, q first."""
    q = heads[0]
    with torch.cuda.device_of(q):
        constants, options = configure(q, **flags)
        grid = (q.shape[0] * q.shape[1] * triton.cdiv(T, int(constants.block)),)  # only this axis passes 65,535
        kernel[grid](*[(x, *x.stride()[:3]) for x in heads], *rest, constants, **options)


def dense(*tensors: Tensor) -> list[Tensor]:
    """Copy what the kernels cannot address: gaps between channels, or 2³¹ elements within a head."""
    return [x if x.stride(3) == 1 and x.stride(2) * x.shape[2] < 2**31 else x.contiguous() for x in tensors]


def two_rows(z: Tensor) -> Tensor:
    """Interpolation needs two rows. A table of one is all zeros, so a second changes nothing."""
    return z if z.shape[3] > 1 else z.repeat(1, 1, 1, 2)


def forward(
    q: Tensor, k: Tensor, v: Tensor, z: Tensor, k_gate: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    """The output, and per query: base-2 log-sum-exp, first key of its band, count there (high, low)."""
    (B, H, Tq, _), Tk, z = q.shape, k.shape[2], two_rows(z)
    out, stats = empty_heads(q), z.new_empty(B, H, 4, Tq)
    if scale < 0:  # the far loop scales the row maximum, not the whole tile
        q, scale = -q, -scale
    heads = [*dense(q, k, v, k if k_gate is None else k_gate), out]
    launch(forward_kernel, heads, [z, stats, H, Tq, Tk, z.shape[3], float(scale)], Tq, gate_keys=k_gate is not None)
    return out, stats


def backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, z: Tensor, k_gate: Tensor | None,
    out: Tensor, stats: Tensor, scale: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None]:  # fmt: skip
    (B, H, Tq, _), Tk, table = q.shape, k.shape[2], two_rows(z)
    P, gate_keys, scale = table.shape[3], k_gate is not None, float(scale)
    q, k, v, gate, out, dout = dense(q, k, v, k if k_gate is None else k_gate, out, dout)
    dq, dk, dv = empty_heads(q), empty_heads(k), empty_heads(v)
    padded = triton.cdiv(Tq, 128) * 128  # whole blocks
    rows = z.new_empty(B, H, 2, padded)
    band = z.new_zeros(2 + gate_keys, *k.shape).unbind()  # the band's dk, dv and dk_gate
    ramp = q.dtype != torch.float32 and P <= RAMP_ROWS
    dz = torch.empty_like(table) if ramp else torch.zeros_like(table)
    scratch = torch.empty_like(table) if ramp else dz

    heads = [q, k, v, gate, out, dout, dq]
    rest = [band[0], band[1], band[-1], table, dz, scratch, stats, rows, padded, H, Tq, Tk, P, scale]
    launch(query_kernel, heads, rest, Tq, gate_keys=gate_keys, ramp=ramp)
    heads = [q, k, v, dout, dk, dv]
    launch(key_kernel, heads, [band[0], band[1], stats, rows, padded, H, Tq, Tk, scale], Tk)
    dk_gate = torch.mul(band[2], scale, out=empty_heads(k)) if gate_keys else None
    return dq, dk, dv, dz if table is z else torch.zeros_like(z), dk_gate
