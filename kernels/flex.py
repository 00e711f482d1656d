"""Plain attention under a window, documents or padding, fused by FlexAttention. It skips the hidden tiles."""

import warnings

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

TILE = 128
_failed = False


def attention(q: Tensor, k: Tensor, v: Tensor, first_key: Tensor) -> Tensor | None:
    """Causal attention for the last T of Tk tokens, or None where FlexAttention cannot run or does not pay."""
    global _failed
    B, _, T, D = q.shape
    if _failed or not _suits(q.device) or T <= TILE or not 16 <= D <= 256 or q.dtype == torch.float64:
        return None
    first_key = first_key.expand(B, T).contiguous()
    if torch.compiler.is_compiling():
        return _attention(q, k, v, first_key)
    try:
        return _compiled(q, k, v, first_key)  # uncompiled, FlexAttention makes T × T logits
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # as without Triton or a C compiler; torch's classes for these are private
        _failed = True
        cause = str(error).strip().partition("\n")[0]
        warnings.warn(f"FlexAttention did not compile ({cause}), so masked attention is slower", stacklevel=2)
        return None


@torch.compiler.assume_constant_result
def _suits(device: torch.device) -> bool:
    """Triton has no tensor cores on GPUs before Ampere."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def _attention(q: Tensor, k: Tensor, v: Tensor, first_key: Tensor) -> Tensor:
    return flex_attention(q, k, v, block_mask=block_mask(first_key, k.size(2)), enable_gqa=True)  # type: ignore[return-value]


_compiled = torch.compile(_attention, fullgraph=True)


def block_mask(first_key: Tensor, Tk: int) -> BlockMask:
    """For the last T of Tk tokens, which each see back to their first_key (B, T)."""
    oldest, newest, partial_count, partial, full_count, full = _tiles_op(first_key, Tk)

    def is_visible(b: Tensor, h: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (oldest[b, query] <= key) & (key <= newest[query])

    lengths = first_key.size(1), Tk
    return BlockMask.from_kv_blocks(partial_count, partial, full_count, full, TILE, is_visible, lengths)


def _tiles(first_key: Tensor, Tk: int) -> list[Tensor]:
    """Each query's oldest and newest key. Then the number and the list of the partial tiles, and of the full ones."""
    T, device = first_key.size(1), first_key.device
    own_key = torch.arange(Tk - T, Tk, device=device)

    top, left = torch.arange(0, T, TILE, device=device)[:, None], torch.arange(0, Tk, TILE, device=device)
    rows = (top + torch.arange(TILE, device=device)).clamp(max=T - 1)  # (tiles of queries, TILE)
    least, most = first_key[:, rows].aminmax(dim=2, keepdim=True)
    right = left + TILE - 1
    touched = (least <= right) & (left <= own_key[rows[:, -1:]])  # (B, tiles of queries, tiles of keys)
    full = (most <= left) & (right <= own_key[top]) & (top + TILE <= T)

    results = [first_key.clone(), own_key]
    for tiles in touched & ~full, full:
        tiles = tiles[:, None].int()  # all heads share them
        results += [tiles.sum(3).int(), tiles.argsort(dim=3, descending=True, stable=True).int()]
    return results


# As an op of its own, because Inductor cannot always build a mask from tensors that it would rather fuse.
_tiles_op = torch.library.custom_op("nanocope::flex_tiles", _tiles, mutates_args=())
_tiles_op.register_fake(_tiles)
