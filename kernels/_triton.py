"""The launcher of the Triton kernels, and their tile sizes."""

from typing import Any, NamedTuple

import numpy
import torch
import triton
from torch import Tensor

from . import empty_heads
from ._triton_backward import band_backward_kernel, far_backward_kernel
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


def launch(kernel: Any, heads: list[Tensor], rest: list, T: int, gate_keys: bool = False, ramp: bool = False) -> None:
    """Run one program per head and block of T tokens. `heads` are the (B, H, T, D) arguments, q first."""
    q = heads[0]
    B, H, _, D = q.shape
    with torch.cuda.device_of(q):
        if INTERPRETED:
            check_interpreter(q.dtype)
            backend, arch = "interpreter", 90
        else:
            target = triton.runtime.driver.active.get_current_target()
            backend, arch = target.backend, target.arch
        t = tiles(D, q.dtype, arch)
        # Six bfloat16 products keep all 24 bits of float32 and still use the tensor cores.
        precision = "bf16x6" if q.dtype == torch.float32 and not INTERPRETED else "ieee"
        width = max(16, triton.next_power_of_2(D))
        constants = Constants(t.block, t.band, t.far, D, width, gate_keys, ramp, backend == "cuda", precision)
        stages = 1 if kernel is band_backward_kernel else t.stages
        grid = (B * H * triton.cdiv(T, t.block),)  # only this axis goes past 65,535
        strided = [(x, *x.stride()[:3]) for x in heads]
        kernel[grid](*strided, *rest, constants, num_warps=t.warps, num_stages=stages)


def dense(*tensors: Tensor) -> list[Tensor]:
    """The kernels take any strides but the last."""
    return [x if x.stride(3) == 1 else x.contiguous() for x in tensors]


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
    launch(forward_kernel, heads, [z, stats, H, Tq, Tk, z.shape[3], float(scale)], Tq, k_gate is not None)
    return out, stats


def backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, z: Tensor, k_gate: Tensor | None,
    out: Tensor, stats: Tensor, scale: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None]:  # fmt: skip
    (B, H, Tq, _), Tk, table = q.shape, k.shape[2], two_rows(z)
    P, gate_keys, scale = table.shape[3], k_gate is not None, float(scale)
    q, k, v, gate, out, dout = dense(q, k, v, k if k_gate is None else k_gate, out, dout)
    dq, dk, dv, delta = empty_heads(q), empty_heads(k), empty_heads(v), z.new_empty(B, H, Tq)
    band = z.new_zeros(2 + gate_keys, *k.shape).unbind()  # the band's dk, dv and dk_gate
    ramp = q.dtype != torch.float32 and P <= RAMP_ROWS
    dz = torch.empty_like(table) if ramp else torch.zeros_like(table)
    scratch = torch.empty_like(table) if ramp else dz

    heads = [q, k, v, gate, out, dout, dq, band[0], band[1], band[-1]]
    rest = [table, dz, scratch, stats, delta, H, Tq, Tk, P, scale]
    launch(band_backward_kernel, heads, rest, Tq, gate_keys, ramp)
    heads = [q, k, v, dout, dq, dk, dv, band[0], band[1]]
    launch(far_backward_kernel, heads, [stats, delta, H, Tq, Tk, scale], Tk)
    dk_gate = torch.mul(band[2], scale, out=empty_heads(k)) if gate_keys else None
    return dq, dk, dv, dz if table is z else torch.zeros_like(z), dk_gate
