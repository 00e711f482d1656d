"""The log's figures on the gates: how far they are open, and how much of attention has counts below the cap."""

import contextlib
import math
from statistics import mean
from typing import Any

import numpy as np
import torch

from nanocope import cope
from nanocope.kernels.call import Call
from nanocope.model import GPT
from nanocope.training.runtime import Runtime

TILE = 64


@torch.no_grad()
def gate_figures(model: GPT, window: np.ndarray, rt: Runtime) -> dict[str, float]:
    """Run the window (1, T) through the model, and look at what each layer's CoPE is given."""
    layers: list[int] = []  # those that have begun; one CoPE module may serve them all
    gates, shares = {}, []

    def look(counter: cope.CoPE, tensors: tuple, options: dict[str, Any]) -> None:
        options = {key: value for key, value in options.items() if key not in ("bias", "impl")}
        gates[f"mean_gate/layer{layers[-1]}"], share = gate_summary(counter.call(*tensors, **options))
        shares.append(share)

    with contextlib.ExitStack() as undo, rt.autocast():
        undo.callback(model.train, model.training)
        for number, block in enumerate(model.h):
            undo.enter_context(block.register_forward_pre_hook(lambda *_, number=number: layers.append(number)))
        for module in model.modules():
            if isinstance(module, cope.CoPE):
                undo.enter_context(module.register_forward_pre_hook(look, with_kwargs=True))
        model.eval()(rt.to_device(window), return_logits=False)
    return {"mean_gate": mean(gates.values()), "band_share": mean(shares)} | gates if gates else {}


def gate_summary(call: Call, most_blocks: int = 8) -> tuple[float, float]:
    """The mean gate, and the share of visible tiles that lie on the diagonal or hold a count below the cap.

    It looks at a few blocks of queries, evenly spread and one at a time, so memory is linear in T.
    """
    (B, H, T, _), device = call.q.shape, call.q.device
    stride = math.ceil(T / TILE / most_blocks)
    totals = torch.zeros(4, device=device)
    for start in range(TILE * (stride // 2), T, TILE * stride):
        end = min(start + TILE, T)
        block = call.block(slice(start, end), end)
        gates, positions, *_ = cope.reference(block)  # (B, H, TILE, end)
        visible = cope.visible_keys(end - start, end, block.first_key, device).expand_as(gates)
        newest = slice(TILE - 1, start, TILE)  # each earlier tile's last key, which has its least counts
        seen, below_cap = visible[..., newest], positions[..., newest] < call.pos_emb.size(-2) - 1
        band_tiles, tiles = B * H + (seen & below_cap).any(2).sum(), B * H + seen.any(2).sum()
        totals += torch.stack([gates.sum(), visible.sum(), band_tiles, tiles])
    opened, pairs, in_band, in_all = totals.tolist()
    return opened / pairs, in_band / in_all
