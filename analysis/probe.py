"""Look inside a model: what its CoPE layers were given, and how much of their work needs counts."""

import math
from statistics import mean
from typing import NamedTuple

import torch
from torch import Tensor

from nanocope import cope
from nanocope.model import GPT

TILE = 64


class Layer(NamedTuple):
    """One call of a layer's CoPE module."""

    module: cope.CoPE
    inputs: cope.Inputs
    plain_q: Tensor
    bias: Tensor | None

    def terms(self) -> cope.Terms:
        return self.module.terms(self.inputs, self.plain_q, self.bias)


@torch.no_grad()
def layers(model: GPT, idx: Tensor) -> dict[int, Layer]:
    """Run idx (B, T) through the model, without dropout, and return its CoPE layers by number."""
    calls: list[Layer] = []
    modules = (module for module in model.modules() if isinstance(module, cope.CoPE))
    hooks = [m.register_forward_pre_hook(lambda m, args: calls.append(Layer(m, *args[:3]))) for m in modules]
    was_training = model.training
    try:
        model.eval().hidden(idx)
    finally:
        model.train(was_training)
        for hook in hooks:
            hook.remove()
    return dict(zip(range(0, model.config.n_layer, model.config.cope_every), calls, strict=False))


def gate_figures(model: GPT, idx: Tensor) -> dict[str, float]:
    """For the log: the mean gate and the band share on idx (1, T), over all layers and for each."""
    if "cope" not in model.config.pos:
        return {}
    found = {n: gate_summary(layer.inputs, model.config.npos, 8) for n, layer in layers(model, idx).items()}
    figures = {"mean_gate": mean(gate for gate, _ in found.values())}
    figures["band_share"] = mean(share for _, share in found.values())
    return figures | {f"mean_gate/layer{number}": gate for number, (gate, _) in found.items()}


@torch.no_grad()
def gate_summary(inputs: cope.Inputs, npos: int, most_blocks: int | None = None) -> tuple[float, float]:
    """The mean gate, and the share of visible tiles that lie on the diagonal or hold a count below the cap.

    With most_blocks, only so many blocks of queries are looked at, evenly spread.
    """
    q, k_gate = inputs.q, inputs.k if inputs.k_gate is None else inputs.k_gate
    B, H, T, _ = q.shape
    stride = math.ceil(T / TILE / most_blocks) if most_blocks else 1
    opened = pairs = band = tiles = 0.0
    for start in range(TILE * (stride // 2), T, TILE * stride):
        end = min(start + TILE, T)
        first_key = None if inputs.first_key is None else inputs.first_key[:, start:end]
        keys, no_table = k_gate[:, :, :end], q.new_zeros(1, 1, 1, npos, dtype=torch.float32)
        block = cope.Inputs(q[:, :, start:end], keys, keys, None, None, no_table, first_key, inputs.scale, inputs.reach)
        with torch.autocast(q.device.type, enabled=False):
            terms = cope.reference(block)
        visible = cope.visible_keys(end - start, end, first_key, q.device).expand(B, H, -1, -1)
        opened += float(terms.gates.sum())
        pairs += float(visible.sum())
        newest = slice(TILE - 1, start, TILE)  # each earlier tile's last key, which has its least counts
        band += B * H + float((visible & (terms.positions < npos - 1))[..., newest].any(2).sum())
        tiles += B * H + float(visible[..., newest].any(2).sum())
    return opened / pairs, band / tiles


def band_share(q: Tensor, k_gate: Tensor, npos: int, reach: int | None = None) -> float:
    inputs = cope.Inputs(q, k_gate, k_gate, None, None, None, None, q.size(3) ** -0.5, reach)
    return gate_summary(inputs, npos)[1]
