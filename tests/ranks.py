"""Start training in other processes, alone or as ranks."""

import multiprocessing
import os
import signal
import socket

import torch
from support import LOOPBACK

from nanocope import train


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def torchrun(*options, port=None):
    return ("-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={port or free_port()}", *options)


def two_ranks(*options):
    """As the docs start them. macOS needs the address, since its own name may not resolve."""
    on_this_machine = "--standalone", "--local-addr=127.0.0.1"
    return "-m", "torch.distributed.run", *on_this_machine, "--nproc_per_node=2", *options, "train.py"


def rank_entry(argv, env):
    os.environ.update(env)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # even if the tests run under nohup
    torch.set_num_threads(1)
    train.main(argv)


def fork(argv, env=None, target=rank_entry):
    """A process that starts at once, since it is forked from one that has done the imports."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "torch.distributed.tensor", "pytest"])
    process = context.Process(target=target, args=(argv, env or {}), daemon=True)
    process.start()
    return process


def fork_ranks(argv, target=rank_entry, world=2):
    env = dict(WORLD_SIZE=str(world), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
    env["GLOO_SOCKET_IFNAME"] = LOOPBACK
    return [fork(argv, env | dict(RANK=str(rank), LOCAL_RANK=str(rank)), target) for rank in range(world)]


def codes(*processes):
    for process in processes:
        process.join(300)
    return [process.exitcode for process in processes]
