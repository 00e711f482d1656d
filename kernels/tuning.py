"""Choose the Triton kernels' tiles by timing them on this card, and keep the choice on disk.

NANOCOPE_TUNE=0 turns it off. The launcher's default tiles are then used, as they are for CPU tensors.
"""

import functools
import hashlib
import json
import os
import statistics
import sys
import time
import uuid
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from nanocope.kernels import gates, self_check
from nanocope.kernels.clock import device_seconds
from nanocope.kernels.self_check import Variant

if TYPE_CHECKING:  # importing this file must not import Triton
    from nanocope.kernels.triton_launch import Tiles

TIME_LIMIT = 45.0  # seconds, nearly all of them spent compiling
SCRATCH = 8, 12, 1024  # B, H and T of the timed inputs: enough to fill a large card many times


def tiles_for(variant: Variant, may_time: bool) -> "Tiles | None":
    """The stored or, if need be, newly timed choice. None: the default tiles."""
    if os.environ.get("NANOCOPE_TUNE") == "0" or card_name(variant.device) is None:
        return None
    sizes = Variant(variant.device, variant.dtype, variant.head_size, variant.npos, variant.gate_keys)
    return _choose(sizes, may_time)


def card_name(device: torch.device) -> str | None:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else None


@functools.cache
def _choose(sizes: Variant, may_time: bool) -> "Tiles | None":
    try:
        if tiles := _stored(sizes):
            return tiles
        if may_time:
            return fastest(tune(sizes, SCRATCH, TIME_LIMIT))
        _say("attention keeps its default tiles, since a trace cannot time any. One call before compiling tunes them.")
    except Exception as error:  # a full card, say. If Triton itself is broken, the self-check will tell.
        _say(f"attention keeps its default tiles, since tuning failed with {type(error).__name__}: {error}")
    return None


def candidates(sizes: Variant) -> "list[Tiles]":
    """The default first, so that it is timed whatever happens."""
    from nanocope.kernels import triton_launch

    default = triton_launch.default_tiles(sizes.head_size, sizes.dtype, triton_launch.current_arch(sizes.device))
    return list(dict.fromkeys([default, *triton_launch.candidates(sizes.head_size, sizes.dtype)]))


def tune(sizes: Variant, scratch: tuple[int, int, int], time_limit: float) -> "dict[Tiles, float | str]":
    """Check and time the candidates, and store the fastest. Returns each one's milliseconds, or its fault."""
    _say(
        f"tuning attention's tiles for {card_name(sizes.device)}, {sizes.dtype}, head size {sizes.head_size} and "
        f"npos {sizes.npos}. This happens once, and takes under a minute; NANOCOPE_TUNE=0 skips it."
    )
    trials: dict[Tiles, float | str] = {}
    deadline, longest = time.monotonic() + time_limit, 0.0
    for tiles in candidates(sizes):
        started = time.monotonic()
        if started + longest > deadline:
            _say("  no time for the other candidates")
            break
        if problem := self_check.fault(sizes, tiles):
            trials[tiles] = problem
            _say(f"  {tiles}: left out, since {problem}")
        else:
            trials[tiles] = self_check.isolated(sizes.device, functools.partial(_milliseconds, sizes, scratch, tiles))
            _say(f"  {tiles}: {trials[tiles]:.3f} ms")
        longest = max(longest, time.monotonic() - started)
    torch.cuda.empty_cache()  # the scratch tensors
    if winner := fastest(trials):
        _store(sizes, winner)
    return trials


def fastest(trials: "dict[Tiles, float | str]") -> "Tiles | None":
    timed = {tiles: ms for tiles, ms in trials.items() if isinstance(ms, float)}
    return min(timed, key=timed.__getitem__, default=None)


def _milliseconds(sizes: Variant, scratch: tuple[int, int, int], tiles: "Tiles") -> float:
    """Both passes, on sparse gates."""
    from nanocope.kernels import triton_launch

    D, P = sizes.head_size, min(sizes.npos, self_check.MOST_ROWS)
    q, k, v = (x.to(sizes.dtype) for x in gates.draw("sparse", (*scratch, D), sizes.device))
    generator = torch.Generator().manual_seed(0)
    pos_emb = 0.1 * torch.randn(P, D, generator=generator, dtype=torch.float32).to(sizes.device)
    dout = v.flip(2)
    inputs = q, k, v, k.clone() if sizes.gate_keys else None, pos_emb, None, None, D**-0.5, None

    def both_passes() -> None:
        out, stats = triton_launch.forward(*inputs, tiles=tiles)
        triton_launch.backward(dout, out, stats, *inputs, False, tiles=tiles)

    both_passes()
    return 1e3 * statistics.median(device_seconds(both_passes, 1, sizes.device) for _ in range(7))


# The cache: a small file for each key. It is replaced whole, so ranks that start together need no lock.


def _key(sizes: Variant) -> dict[str, Any]:
    import triton

    return {
        "card": card_name(sizes.device),
        "torch": torch.__version__,
        "triton": triton.__version__,
        "dtype": str(sizes.dtype),
        "head_size": sizes.head_size,
        "npos": sizes.npos,
        "gate_keys": sizes.gate_keys,
        "candidates": candidates(sizes),
    }


def _path(key: dict[str, Any]) -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "nanocope", "tiles")
    return folder / f"{hashlib.sha256(json.dumps(key).encode()).hexdigest()[:16]}.json"


def _stored(sizes: Variant) -> "Tiles | None":
    try:
        saved = json.loads(_path(_key(sizes)).read_bytes())["tiles"]
    except (OSError, ValueError, LookupError, TypeError):  # there is none, or it is damaged
        return None
    return next((tiles for tiles in candidates(sizes) if tiles._asdict() == saved), None)


def _store(sizes: Variant, tiles: "Tiles") -> None:
    key = _key(sizes)
    path = _path(key)
    draft = path.with_suffix(f".{uuid.uuid4().hex}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_text(json.dumps({"tiles": tiles._asdict()} | key) + "\n")
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
        _say(f"  kept {tiles} in {path}")
    except OSError as error:
        _say(f"  chose {tiles}, but the next run must tune again: {error}. XDG_CACHE_HOME moves the cache.")


def _say(text: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        print(text, file=sys.stderr, flush=True)
