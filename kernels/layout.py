"""How the fast paths lay out what they return."""

from torch import Tensor


def empty_heads(x: Tensor) -> Tensor:
    """A (B, H, T, D) tensor like x, stored as (B, T, H, D) so that merging the heads copies nothing."""
    B, H, T, D = x.shape
    return x.new_empty(B, T, H, D).transpose(1, 2)
