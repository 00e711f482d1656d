"""Look inside a model: what its CoPE layers were given, and how much of their work needs counts."""

import math
from collections.abc import Callable
from statistics import mean
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from nanocope import cope
from nanocope.kernels.call import Call
from nanocope.model import GPT

TILE = 64
MOST_PAIRS = 2**21  # of a query and a key, at once
Found = TypeVar("Found")


class Layer(NamedTuple):
    """One call of a layer's CoPE module."""

    module: cope.CoPE
    inputs: Call
    bias: cope.Bias | None

    def terms(self) -> cope.Terms:
        return self.module.terms_of(self.inputs.widened(), self.bias)


@torch.no_grad()
def visit_layers(model: GPT, idx: Tensor, look: Callable[[Layer], Found]) -> dict[int, Found]:
    """Run idx (B, T) through the model, without dropout, and return what `look` finds in each CoPE layer."""
    found: list[Found] = []

    def hook(module: cope.CoPE, args: tuple, options: dict) -> None:
        call = module.call(*args, **{key: value for key, value in options.items() if key not in ("bias", "impl")})
        found.append(look(Layer(module, call, options["bias"])))

    modules = (module for module in model.modules() if isinstance(module, cope.CoPE))
    hooks = [module.register_forward_pre_hook(hook, with_kwargs=True) for module in modules]
    was_training = model.training
    try:
        model.eval()(idx, return_logits=False)
    finally:
        model.train(was_training)
        for handle in hooks:
            handle.remove()
    return dict(zip(range(0, model.config.n_layer, model.config.cope_every), found, strict=False))


def layers(model: GPT, idx: Tensor) -> dict[int, Layer]:
    """The CoPE layers by number, with all their inputs kept."""
    return visit_layers(model, idx, lambda layer: layer)


def gate_figures(model: GPT, idx: Tensor) -> dict[str, float]:
    """For the log: the mean gate and the band share on idx (1, T). No layer's inputs outlive it."""
    if "cope" not in model.config.pos:
        return {}
    found = visit_layers(model, idx, lambda layer: gate_summary(layer.inputs, model.config.npos, most_blocks=8))
    figures = {"mean_gate": mean(gate for gate, _ in found.values())}
    figures["band_share"] = mean(share for _, share in found.values())
    return figures | {f"mean_gate/layer{number}": gate for number, (gate, _) in found.items()}


@torch.no_grad()
def gate_summary(inputs: Call, npos: int, most_blocks: int | None = None) -> tuple[float, float]:
    """The mean gate, and the share of visible tiles that lie on the diagonal or hold a count below the cap.

    With most_blocks, only so many blocks of queries are looked at, evenly spread.
    """
    B, H, T, _ = inputs.q.shape
    stride = math.ceil(T / TILE / most_blocks) if most_blocks else 1
    heads_at_once = max(1, MOST_PAIRS // (B * TILE * T))
    totals = torch.zeros(4, device=inputs.q.device)
    for start in range(TILE * (stride // 2), T, TILE * stride):
        for heads in torch.arange(H, device=inputs.q.device).split(heads_at_once):
            totals += block_totals(inputs, npos, heads, start, min(start + TILE, T))
    opened, pairs, band_tiles, tiles = totals.tolist()
    return opened / pairs, band_tiles / tiles


def block_totals(inputs: Call, npos: int, heads: Tensor, start: int, end: int) -> Tensor:
    """For these heads' queries from start to end: the sum of the gates, the pairs, the band's tiles, and all tiles."""
    k_gate = inputs.k if inputs.k_gate is None else inputs.k_gate
    q = inputs.q[:, heads, start:end]
    keys = k_gate[:, heads // (inputs.q.size(1) // k_gate.size(1)), :end]
    first_key = None if inputs.first_key is None else inputs.first_key[:, start:end]
    no_table = q.new_zeros(npos, q.size(3))
    terms = cope.reference(Call(q, keys, keys, no_table, first_key=first_key, scale=inputs.scale, reach=inputs.reach))
    visible = cope.visible_keys(end - start, end, first_key, q.device).expand_as(terms.gates)  # (B, H, Tq, Tk)

    newest = slice(TILE - 1, start, TILE)  # each earlier tile's last key, which has its least counts
    seen, below_cap = visible[..., newest], terms.positions[..., newest] < npos - 1
    diagonal = len(q) * len(heads)
    band_tiles, tiles = diagonal + (seen & below_cap).any(2).sum(), diagonal + seen.any(2).sum()
    return torch.stack([terms.gates.sum(), visible.sum(), band_tiles, tiles])


def band_share(q: Tensor, k_gate: Tensor, npos: int, reach: int | None = None) -> float:
    inputs = cope.make_call(q, k_gate, k_gate, q.new_zeros(npos, q.size(3)), reach=reach)
    return gate_summary(inputs, npos)[1]
