"""Muon (Jordan et al., 2024): momentum, with each matrix's update made nearly orthogonal.

It is torch.optim.Muon with adjust_lr_fn="match_rms_adamw", so AdamW's learning rates carry over. That class
always iterates in bfloat16, which is far too slow where it is emulated; this one does so only on a GPU that
has it, and takes matrices of one shape together.
"""

from collections import defaultdict

import torch
from torch import Tensor


def orthogonalize(x: Tensor) -> Tensor:
    """Push the singular values of each matrix in x (N, rows, columns) towards 1, by Newton-Schulz steps."""
    if x.size(1) > x.size(2):
        return orthogonalize(x.mT).mT
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


class Muon(torch.optim.Optimizer):
    def __init__(self, params: list[Tensor], lr: float, weight_decay: float) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "momentum": 0.95})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for p in group["params"]:
                if p.grad is None:
                    continue
                if not self.state[p]:
                    self.state[p]["momentum"] = torch.zeros_like(p)
                momentum = self.state[p]["momentum"].lerp_(p.grad, 1 - group["momentum"])
                by_shape[p.shape].append((p, momentum))
            for shape, pairs in by_shape.items():
                device = pairs[0][0].device
                native = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
                dtype = torch.bfloat16 if native else torch.float32
                nesterov = torch.stack([p.grad.lerp(m, group["momentum"]).to(dtype) for p, m in pairs])
                for (p, _), update in zip(pairs, orthogonalize(nesterov), strict=True):
                    p.mul_(1 - group["lr"] * group["weight_decay"])
                    p.add_(update, alpha=-group["lr"] * 0.2 * max(shape) ** 0.5)
