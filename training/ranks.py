"""How torchrun's ranks meet, and whether they can share a run."""

import time
import uuid
from collections.abc import Callable

import torch
import torch.distributed as dist

from nanocope.cli.errors import require
from nanocope.training import parallel
from nanocope.training.runtime import GROUP_TIMEOUT, Runtime
from nanocope.training.state import RunState


def meet(backend: str, device: torch.device) -> tuple[int, int]:
    """Returns this rank's number, and how many there are."""
    on_gpu = device.type == "cuda"
    if backend == "auto":
        backend = "nccl" if on_gpu else "gloo"
    require(on_gpu or backend != "nccl", "backend=nccl needs a GPU; use --backend=gloo")
    require(dist.is_backend_available(backend), f"this torch has no backend={backend}; try gloo")
    store, rank, world = next(dist.rendezvous("env://"))
    if rank == 0:  # NCCL leaves this after a timeout, outside our prefix, and it would abort a restart
        store.delete_key("exception_dump")
    store = dist.PrefixStore(attempt_name(store, rank, world), store)
    device_id = device if backend == "nccl" else None
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=world, device_id=device_id, timeout=GROUP_TIMEOUT
    )
    return rank, world


def attempt_name(store: dist.Store, rank: int, world: int) -> str:
    """A name that the ranks of this start share, and those of no earlier one.

    torchrun's store outlives a restart, and would hand out dead ranks' addresses. Its count of restarts will not
    do as the name, since each node keeps its own.
    """
    name, deadline = uuid.uuid4().hex, time.monotonic() + 1800
    if rank > 0:
        store.set(f"hello {rank}", name)
        name = store.get(f"reply {name}").decode()
        store.add(name, 1)
        return name
    while store.add(name, 0) < world - 1:  # answer every greeting, stale ones too, until all have counted in
        require(time.monotonic() < deadline, "not all ranks arrived; see the other nodes' output")
        for other in range(1, world):
            greeting = store.get(f"hello {other}").decode()
            store.set(f"reply {greeting}", name)
        time.sleep(0.02)
    return name


def share_work(state: RunState, rt: Runtime) -> Callable | None:
    """Refuse ranks that cannot share this run. Under sequence_parallel, return what cuts out this rank's tokens."""
    parts, micro_batches = state.config["sequence_parallel"], state.config["gradient_accumulation_steps"]
    require(
        parts == 1 or not state.config["task"],
        "sequence_parallel splits windows of text, and a task's examples vary in length; pass --sequence_parallel=1",
    )
    split = parallel.window_splitter(parts, state.model.config, rt) if parts > 1 else None
    replicas = rt.world // parts
    fitting = ", ".join(str(n * parts) for n in range(1, micro_batches + 1) if micro_batches % n == 0)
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
    return split
