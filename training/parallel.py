"""Share a step among ranks: DDP over the windows, and `sequence_parallel` within each.

In the latter a rank keeps its own tokens' activations, and gathers the keys and values. CoPE needs nothing more.
Its counts run from a query back over the keys, so a rank that has all earlier keys computes what one process
would, as the last few tokens do behind a KV cache. Late tokens attend over more keys, so each rank takes an early
piece of the window and a late one. With three ranks, the pieces belong to 0 1 2 2 1 0.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel as DDP

from nanocope.cli.errors import require
from nanocope.model import GPT, Attention, GPTConfig, KVCache, Layout
from nanocope.training.runtime import GROUP_TIMEOUT, Runtime


def distribute(model: GPT, rt: Runtime) -> DDP:
    """The model under DDP. A parameter that no rank uses in a step gets no gradient, as in one process."""
    model.spare = nn.Parameter(torch.zeros(1, device=rt.device))  # DDP warns if it finds no unused parameter
    wrapped = DDP(model, device_ids=[rt.device] if rt.cuda else None, find_unused_parameters=True)
    del model.spare
    return wrapped


def window_splitter(
    n: int, config: GPTConfig, rt: Runtime
) -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor, KVCache]]:
    """A function from inputs and targets (B, T) to this rank's (B, T / n), and the cache to pass with them."""
    require(
        rt.world % n == 0,
        f"sequence_parallel={n} does not divide the number of ranks, {rt.world}. "
        f"Start a multiple of {n} with torchrun, or pass --sequence_parallel=1",
    )
    require(
        config.block_size % n == 0,
        f"sequence_parallel={n} does not divide block_size={config.block_size}; make that a multiple of {n}",
    )
    group, _ = dist.new_subgroups(n, timeout=GROUP_TIMEOUT)  # neighbouring ranks, which are on one node

    def split(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor, KVCache]:
        share = Share(x.size(1), group)
        index = share.index(x)
        return x[:, index], y[:, index], share

    return split


class Share(KVCache):
    """Takes a cache's place for this rank's two pieces of a window. The other tokens come from the other ranks."""

    def __init__(self, T: int, group: dist.ProcessGroup) -> None:
        super().__init__()
        self.group = group
        own, rank = T // group.size(), group.rank()
        early, late = own // 2, own - own // 2
        self.early = range(rank * early, (rank + 1) * early)
        self.late = range(T - (rank + 1) * late, T - rank * late)

    def index(self, idx: Tensor) -> Tensor:
        pieces = self.early, self.late
        return torch.cat([torch.arange(piece.start, piece.stop, device=idx.device) for piece in pieces])

    @torch.compiler.disable  # all ranks must meet in one order, which compiling each rank apart does not promise
    def update(self, name: str, start: int, new: Tensor) -> Tensor:
        """The whole window's (B, H_kv, T, D), from this rank's."""
        parts = _Gather.apply(new, self.group)
        early, late = zip(*(part.split([len(self.early), len(self.late)], 2) for part in parts), strict=True)
        return torch.cat([*early, *reversed(late)], 2)

    def attend(
        self,
        attention: Attention,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        k_gate: Tensor | None,
        q_pos: Tensor | None,
        layout: Layout,
    ) -> Tensor:
        """Each piece attends over the window as far as its own end."""
        outputs = []
        for piece, rows in (self.early, slice(len(self.early))), (self.late, slice(len(self.early), None)):
            if not piece:  # a rank has one token
                continue
            seen = slice(piece.stop)
            outputs.append(
                attention.attend(
                    q[:, :, rows],
                    k[:, :, seen],
                    v[:, :, seen],
                    None if k_gate is None else k_gate[:, :, seen],
                    None if q_pos is None else q_pos[:, :, rows],
                    layout if layout.first_key is None else layout._replace(first_key=layout.first_key[:, rows]),
                )
            )
        return torch.cat(outputs, 2)


class _Gather(torch.autograd.Function):
    """A tensor from every rank. Each gradient goes home, summed."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, group: dist.ProcessGroup) -> tuple[Tensor, ...]:
        ctx.group = group
        own = own.contiguous()
        parts = [torch.empty_like(own) for _ in range(group.size())]
        dist.all_gather(parts, own, group)
        return tuple(parts)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        parts = [gradient.contiguous() for gradient in gradients]
        own = torch.empty_like(parts[0])
        dist.reduce_scatter(own, parts, group=ctx.group)
        return own, None
