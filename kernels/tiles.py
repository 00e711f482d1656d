"""The sizes of the Triton kernels' tiles."""

from typing import NamedTuple

import torch


class Tiles(NamedTuple):
    block: int  # tokens that a program owns; the band ends on a multiple of it. 128 would have too many lines
    forward_band: int  # keys per step in the forward pass's band: from `band` to `block`
    band: int  # the same in the backward pass
    far: int  # tokens per step in the far region, at most `block`
    stages: int = 3  # of the loops' pipelines; with two, a step waits for the loads that the last has only just begun
    warps: int = 4
    forward_registers: int | None = None  # at most; with 168 for each thread, three programs fit a multiprocessor


def candidates(arch: int | str, dtype: torch.dtype, head_size: int) -> list[Tiles]:
    """The default, then others that are worth timing. `arch` is Triton's name for the GPU, such as 90 or "gfx942"."""
    if arch == "interpreter":
        return [Tiles(64, 64, 32, 64)]
    if dtype == torch.float32:
        return [Tiles(32 if head_size <= 64 or arch in (80, 90, 100) else 16, 16, 16, 16, stages=1)]
    if isinstance(arch, str):  # AMD has 64 KB of shared memory
        return [Tiles(64, 32 if head_size <= 64 else 16, 16, 32, stages=2)]
    if 100 <= arch < 120:  # before 3.9, Triton cannot pipeline a loop around our PTX for these
        return [Tiles(64, 32, 32 if head_size <= 64 else 16, 64, stages=1)]
    if head_size > 64:  # the other cards have 99 KB of shared memory
        return [Tiles(64, 32, 16, 32) if arch in (80, 90) else Tiles(32, 32, 16, 32, warps=2)]
    if arch == 90:
        return [
            Tiles(64, 64, 32, 64, forward_registers=168),  # the fewest instructions
            Tiles(64, 32, 32, 64, forward_registers=168),  # less shared memory, so more programs at once
            Tiles(64, 32, 32, 32, forward_registers=128),
        ]
    return [Tiles(64, 32, 32, 32), Tiles(64, 32, 16, 32), Tiles(64, 32, 32, 64)]
