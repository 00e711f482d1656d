"""Choose the Triton kernels' tiles by timing a few on this card, and keep the choice on disk.

NANOCOPE_TUNE=0 turns it off. The launcher's default tiles are then used, as they are where no gradient is wanted.
"""

import contextlib
import hashlib
import json
import os
from pathlib import Path

import torch
import triton

from nanocope.cli.errors import warn
from nanocope.kernels import scratch_heads, self_check, tiles, triton_launch
from nanocope.kernels.call import Variant


def tune(variant: Variant, gate: str) -> None:
    """Have the launcher take the fastest tiles that are right, for calls of this kind."""
    call, _ = self_check.inputs(variant, gate)
    kind = triton_launch.kind_of(call.to(variant.dtype), variant.device)
    options = tiles.candidates(kind.arch, kind.dtype, kind.head_size)
    if len(options) == 1 or kind in triton_launch.tuned or os.environ.get("NANOCOPE_TUNE") == "0":
        return

    key = json.dumps([torch.cuda.get_device_name(variant.device), triton.__version__, str(kind), options])
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "nanocope")
    path = folder / f"tiles-{hashlib.sha256(key.encode()).hexdigest()[:16]}"
    with contextlib.suppress(OSError, ValueError, IndexError):  # there is none, or it is damaged
        triton_launch.tuned[kind] = options[int(path.read_text())]
        return

    warn(f"timing {len(options)} tile sizes for attention, once for this GPU. NANOCOPE_TUNE=0 skips it")
    times = {}
    for number, option in enumerate(options):
        triton_launch.tuned[kind] = option
        if self_check.check("triton", variant, gate):  # some do not fit the card
            continue
        try:
            with self_check.stop_on_a_crash("triton", variant.device):
                times[number] = milliseconds(variant, gate)
        except torch.OutOfMemoryError:  # the next process will try again
            return
    fastest = min(times, key=times.__getitem__, default=0)
    triton_launch.tuned[kind] = options[fastest]
    with contextlib.suppress(OSError):  # a read-only cache costs only time
        folder.mkdir(parents=True, exist_ok=True)
        path.write_text(str(fastest))


def milliseconds(variant: Variant, gate: str) -> float:
    """Both passes, on gates like real heads', and enough of them to fill a large card many times."""
    shape = 8, 12, 1024, variant.head_size
    q, k, v = scratch_heads.draw("sparse", shape, variant.device)
    small, _ = self_check.inputs(variant, gate)
    call = small._replace(
        q=q,
        k=k,
        v=v,
        pos_emb=small.pos_emb.to(variant.device),
        k_gate=k if variant.k_gate else None,
        q_pos=q if variant.q_pos else None,
        first_key=q.new_zeros(8, 1024, dtype=torch.int64) if variant.first_key else None,
    ).to(variant.dtype)

    def both_passes() -> None:
        triton_launch.backward(call, gate, call.v, *triton_launch.forward(call, gate))

    with torch.cuda.device(variant.device):
        return triton.testing.do_bench(both_passes, return_mode="median")
