"""torchrun --standalone --nproc_per_node=4 experiments/split_memory.py: activations under sequence_parallel."""

import sys
from pathlib import Path

import torch

if not __package__:  # run as a script
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from nanocope.cli.errors import require, run
from nanocope.model import GPT, GPTConfig
from nanocope.training.parallel import window_splitter
from nanocope.training.runtime import DeviceOptions, Runtime

SHAPE = GPTConfig(n_layer=2, n_head=8, n_kv_head=2, n_embd=256, npos=16, block_size=4096, vocab_size=256)


def activation_bytes(model: GPT, *batch: object) -> int:
    """All that the forward pass keeps for the backward pass, but the weights."""
    sizes = {}

    def note(x: torch.Tensor) -> torch.Tensor:
        sizes[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        model(*batch, return_logits=False)
    weights = {p.data_ptr() for p in model.parameters()}
    return sum(size for address, size in sizes.items() if address not in weights)


def main(argv: list[str]) -> None:
    require(not argv, "split_memory.py takes no arguments")
    rt = Runtime(DeviceOptions())
    with rt.joined("auto"):
        require(rt.world % 2 == 0, "split_memory.py needs an even number of ranks; start it with torchrun")
        model = GPT(SHAPE).to(rt.device)
        idx = torch.zeros(1, SHAPE.block_size, dtype=torch.long, device=rt.device)
        whole = activation_bytes(model, idx, idx)
        for split in (n for n in (2, 4, 8) if rt.world % n == 0):
            batch = window_splitter(split, SHAPE, rt)(idx, idx)
            most = max(rt.gather(activation_bytes(model, *batch)))
            rt.say(f"sequence_parallel={split}: {most / 1e6:.1f} MB on the fullest rank, {most / whole:.2f} of all")


if __name__ == "__main__":
    run(main)
