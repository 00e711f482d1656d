"""Choose the Triton kernels' tiles by timing a few on this card, and keep the choice on disk.

NANOCOPE_TUNE=0 turns it off. The launcher's default tiles are then used, as they are where no gradient is wanted.
"""

import contextlib
import hashlib
import json
import os
from pathlib import Path
from typing import Any

import torch
import triton
from torch import Tensor

from nanocope.cli.errors import warn
from nanocope.kernels import self_check, tiles, triton_launch
from nanocope.kernels.call import Variant


def tune(variant: Variant, gate: str) -> None:
    """Have the launcher take the fastest tiles that are right, for calls of this kind."""
    kind = triton_launch.kind_of(variant)
    options = tiles.candidates(triton_launch.arch_of(kind.device), kind.dtype, kind.head_size)
    if len(options) == 1 or kind in triton_launch.tuned or os.environ.get("NANOCOPE_TUNE") == "0":
        return

    key = json.dumps([torch.cuda.get_device_name(variant.device), triton.__version__, str(kind[1:]), options])
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "nanocope")
    path = folder / f"tiles-{hashlib.sha256(key.encode()).hexdigest()[:16]}"
    with contextlib.suppress(OSError, ValueError, IndexError):  # there is none, or it is damaged
        triton_launch.tuned[kind] = options[int(path.read_text())]
        return

    warn(f"timing {len(options)} tile sizes for attention, once for this GPU. NANOCOPE_TUNE=0 skips it")
    times = {}
    for number, option in enumerate(options):
        triton_launch.tuned[kind] = option
        try:
            if not self_check.check("triton", variant, gate):  # some do not fit the card
                with self_check.stop_on_a_crash("triton", variant.device):
                    times[number] = milliseconds(variant, gate)
        except torch.OutOfMemoryError:  # the next process will try again
            triton_launch.tuned[kind] = options[0]
            return
    fastest = min(times, key=times.__getitem__, default=0)
    triton_launch.tuned[kind] = options[fastest]
    with contextlib.suppress(OSError):  # a read-only cache costs only time
        folder.mkdir(parents=True, exist_ok=True)
        path.write_text(str(fastest))


def milliseconds(variant: Variant, gate: str) -> float:
    """Both passes, on enough heads to fill a large card many times."""
    call, _ = self_check.inputs(variant, gate, Tk=1024)
    call.q[..., 0] *= 2  # which shuts every other head, so that most tiles are in the band, as with real heads
    heads = {name: x for name, x in call._asdict().items() if isinstance(x, Tensor) and name != "pos_emb"}
    batch: dict[str, Any] = {name: torch.cat([x.to(variant.device)] * 24) for name, x in heads.items()}
    call = call._replace(**batch, pos_emb=call.pos_emb.to(variant.device)).to(variant.dtype)

    def both_passes() -> None:
        triton_launch.backward(call, gate, call.v, *triton_launch.forward(call, gate))

    with torch.cuda.device(variant.device):
        return triton.testing.do_bench(both_passes, return_mode="median")
