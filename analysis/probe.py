"""Look inside a model: what its CoPE layers were given, and how much of their work needs counts."""

from typing import NamedTuple

import torch
from torch import Tensor

from nanocope import cope
from nanocope.model import GPT


class Layer(NamedTuple):
    """The arguments of one call of `_CoPE.forward`. Tensors are (B, H, T, D), and `rel` is (B, H, T, T)."""

    module: cope.CoPE
    q: Tensor
    k: Tensor
    v: Tensor
    k_gate: Tensor | None
    plain_q: Tensor
    rel: Tensor | None


@torch.no_grad()
def layers(model: GPT, idx: Tensor) -> dict[int, Layer]:
    """Run idx (B, T) through the model, and return its CoPE layers by number."""
    calls: list[Layer] = []
    modules = (module for module in model.modules() if isinstance(module, cope.CoPE))
    hooks = [m.register_forward_pre_hook(lambda m, args: calls.append(Layer(m, *args[:6]))) for m in modules]
    try:
        model(idx)
    finally:
        for hook in hooks:
            hook.remove()
    return dict(zip(range(0, model.config.n_layer, model.config.cope_every), calls, strict=False))


@torch.no_grad()
def near_share(q: Tensor, k_gate: Tensor, npos: int, tile: int = 64) -> float:
    """The share of causal tiles that lie on the diagonal or hold a count below the cap."""
    near = total = 0
    for start in range(0, q.size(2), tile):
        end = start + tile
        _, counts = cope.count(q[:, :, start:end].float(), k_gate[:, :, :end].float(), q.size(3) ** -0.5)
        newest = counts[..., tile - 1 : start : tile]  # a tile's least counts are at its newest key
        near += int((newest < npos - 1).any(2).sum()) + q.size(0) * q.size(1)
        total += q.size(0) * q.size(1) * (start // tile + 1)
    return near / total
