"""q, k and v for timing, random or real. Their gates decide how much of the work needs counts."""

from zipfile import BadZipFile

import numpy as np
import torch
from torch import Tensor

from nanocope.cli.errors import UserError, require

KEY_LEVEL = 4.0  # of the keys' first channel, through which a query shifts all its gate logits


def draw(regime: str, shape: tuple[int, int, int, int], device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """q, k and v (B, H, T, D) in float32. They are the same each time, and use none of the run's random numbers.

    typical: standard normal, as in an untrained model. Gates average 0.5, and counts soon reach the cap.
    sparse: like GPT-2's heads, from half open to nearly shut. At 1,024 tokens, about 70% of the tiles are in
        the band at npos 16, and 90% at npos 64.
    shut: gate logits near -6, so that all tiles are.
    """
    B, H, T, D = shape
    generator = torch.Generator(device).manual_seed(0)
    q, k, v = torch.randn(3, B, H, T, D, generator=generator, dtype=torch.float32, device=device)
    if regime == "sparse":
        rank = (torch.arange(B * H, dtype=torch.float32, device=device) + 0.5) / (B * H)
        head_logit = -6.25 * rank.view(H, B, 1).transpose(0, 1)  # evenly spread, in each batch row too
        shift_gates(q, head_logit + 0.5 * q[..., 0])  # queries differ a little,
        k[..., 0] += KEY_LEVEL  # and keys more: a few open most gates
    elif regime == "shut":
        shift_gates(q, -6.0)
        k[..., 0] = KEY_LEVEL
    elif regime != "typical":
        raise ValueError(f"regime must be sparse, typical or shut, not {regime!r}")
    return q, k, v


def shift_gates(q: Tensor, logit: Tensor | float) -> None:
    """Give queries (..., D) this mean gate logit, against keys whose first channel is about KEY_LEVEL."""
    q[..., 0] = logit * q.size(-1) ** 0.5 / KEY_LEVEL


def read(path: str, tokens: int, H: int) -> tuple[Tensor, Tensor, Tensor]:
    """A batch of about so many tokens from a file's q and k (heads, T, D). v is random, as it changes no cost."""
    try:
        with np.load(path) as file:
            q, k = (torch.from_numpy(file[name].astype(np.float32)) for name in "qk")
    except (ValueError, KeyError, TypeError, EOFError, BadZipFile) as error:
        raise UserError(f"heads={path} is no .npz file of q and k; experiments/save_heads.py writes one") from error
    fits = q.shape == k.shape and q.ndim == 3 and q.numel() > 0
    require(fits, f"heads={path} must hold q and k of one shape (heads, T, D), not {list(q.shape)} and {list(k.shape)}")
    heads, T, D = q.shape
    B, generator = max(1, tokens // T), torch.Generator().manual_seed(0)
    chosen = torch.randperm(max(B * H, heads), generator=generator)[: B * H].view(B, H) % heads  # each in its turn
    return q[chosen], k[chosen], torch.randn(B, H, T, D, generator=generator)
