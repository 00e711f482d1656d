"""Share a step among ranks: DDP over the windows, and `sequence_parallel` within each.

In the latter a rank keeps its own tokens' activations, and gathers the keys and values. CoPE needs nothing more.
Its counts run from a query back over the keys, so a rank that has all earlier keys computes what one process
would, as the last few tokens do behind a KV cache.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from nanocope.cli.errors import require
from nanocope.model import GPT, GPTConfig, KVCache, lay_out
from nanocope.training.runtime import GROUP_TIMEOUT, Runtime
from nanocope.training.state import RunState


def check_ranks(state: RunState, rt: Runtime) -> None:
    config = state.config
    split, micro_batches = config["sequence_parallel"], config["gradient_accumulation_steps"]
    require(
        split == 1 or not config["task"],
        "sequence_parallel splits windows of text, and a task's examples vary in length; pass --sequence_parallel=1",
    )
    require(
        rt.world % split == 0,
        f"sequence_parallel={split} does not divide the number of ranks, {rt.world}. "
        f"Start a multiple of {split} with torchrun, or pass --sequence_parallel=1",
    )
    require(
        config["block_size"] % split == 0,
        f"sequence_parallel={split} does not divide block_size={config['block_size']}; make that a multiple of {split}",
    )
    replicas = rt.world // split
    fitting = ", ".join(str(n * split) for n in range(1, micro_batches + 1) if micro_batches % n == 0)
    require(
        micro_batches % replicas == 0,
        f"{rt.world} ranks cannot share gradient_accumulation_steps={micro_batches}. "
        f"Make it a multiple of {replicas}, or use {fitting} ranks",
    )
    require(
        len(set(rt.gather(state.step))) == 1,
        "the ranks see different checkpoints; put out_dir on a disk that all nodes share",
    )
    require(len(set(rt.gather(state.data))) == 1, "the ranks see different data; copy the same dataset to every node")


class Loss(nn.Module):
    """The model's loss as a module's forward pass, which is what DDP and torch.compile wrap."""

    def __init__(self, model: GPT, sequence_parallel: int) -> None:
        super().__init__()
        self.model = model
        self.group = None
        if sequence_parallel > 1:  # neighbouring ranks, which are on one node
            self.group, _ = dist.new_subgroups(sequence_parallel, timeout=GROUP_TIMEOUT)

    def forward(self, idx: Tensor, targets: Tensor) -> Tensor:
        if self.group is None:
            return self.model.loss(idx, targets)
        own = Slice(idx, self.model.config, self.group)
        return self.model.loss(idx[:, own.tokens], targets[:, own.tokens], own)


class Slice(KVCache):
    """Takes a cache's place for this rank's part of a window. The earlier tokens are those of the earlier ranks."""

    def __init__(self, window: Tensor, config: GPTConfig, group: dist.ProcessGroup) -> None:
        super().__init__()
        self.group = group
        size = window.size(1) // group.size()
        self.length = group.rank() * size
        self.tokens = slice(self.length, self.length + size)
        self.document_start = lay_out(window[:, : self.length], config, None, None).document_start

    @torch.compiler.disable  # all ranks must meet in one order, which compiling each rank apart does not promise
    def update(self, name: str, start: int, new: Tensor) -> Tensor:
        return _GatherEarlier.apply(new, self.group)


class _GatherEarlier(torch.autograd.Function):
    """(B, H, T / N, D) from every rank, joined as far as this one's. Each gradient goes home, summed."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        own = own.contiguous()
        parts = [torch.empty_like(own) for _ in range(group.size())]
        dist.all_gather(parts, own, group)
        return torch.cat(parts[: group.rank() + 1], 2)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        parts = [part.contiguous() for part in gradient.chunk(ctx.group.rank() + 1, 2)]
        parts += [torch.zeros_like(parts[0])] * (ctx.group.size() - len(parts))  # later ranks' keys were not seen
        own = torch.empty_like(parts[0])
        dist.reduce_scatter(own, parts, group=ctx.group)
        return own, None
