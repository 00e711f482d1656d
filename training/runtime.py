"""Where and how a script runs: its device, precision, compilation and place among torchrun's ranks."""

import datetime
import math
import os
import random
import shutil
import signal
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
import torch.distributed as dist

from nanocope.cli.errors import UserError, require, warn
from nanocope.data.loader import stable_hash

GROUP_TIMEOUT = datetime.timedelta(minutes=30)  # the other ranks wait so long for rank 0 to save


@dataclass(kw_only=True)
class DeviceOptions:
    device: str = "auto"  # cpu, mps, cuda or cuda:N; auto takes a GPU if there is one
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"  # or float32, bfloat16, float16


class Runtime:
    def __init__(self, options: DeviceOptions) -> None:
        self.rank, self.world = 0, 1
        self.device = find_device(options.device)
        self.gpu = None
        if self.cuda:
            from nanocope.training.gpu import GPU

            self.gpu = GPU(self.device.index)
        name: str = options.dtype
        if name == "auto":
            name = "float32" if self.gpu is None else "bfloat16" if self.gpu.has_bfloat16 else "float16"
        self.dtype: torch.dtype = getattr(torch, name)
        # Sharp attention makes denormals, and they slow a CPU many times over. But one that stands in for a GPU
        # must keep them, as the kernels' floor does.
        torch.set_flush_denormal(os.environ.get("TRITON_INTERPRET") != "1")

    @property
    def cuda(self) -> bool:
        return self.device.type == "cuda"

    @property
    def memory(self) -> float:
        """The device's bytes. Windows does not say, but it also promises no memory that it lacks."""
        if self.gpu:
            return self.gpu.memory
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else math.inf

    @contextmanager
    def joined(self, backend: str) -> Iterator[None]:
        """Meet the other ranks, if torchrun started this process."""
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            from nanocope.training import ranks

            self.rank, self.world = ranks.meet(backend, self.device)
        yield
        if self.world > 1:  # not after an error, when it could wait for ever on the others
            dist.destroy_process_group()

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, once all have come here."""
        values = [value] * self.world
        if self.world > 1:
            dist.all_gather_object(values, value)
        return values

    def sum(self, *values: torch.Tensor | float) -> list[float]:
        """Each value, summed over the ranks."""
        return [sum(column) for column in zip(*self.gather([float(value) for value in values]), strict=True)]

    def mean(self, figures: dict[str, torch.Tensor], **counts: int) -> dict[str, float]:
        """Each scalar's mean over the ranks, in one wait for the device. A rank that lacks one counts as 0."""
        own = dict(zip(figures, torch.stack(list(figures.values())).tolist(), strict=True))
        means: dict[str, float] = {}
        for theirs in self.gather(own | counts):
            for name, value in theirs.items():
                means[name] = means.get(name, 0) + value / self.world
        return means

    def say(self, text: str) -> None:
        """Print once, however many ranks there are."""
        if self.rank == 0 and text:
            print(text, flush=True)

    def autocast(self) -> AbstractContextManager:
        return nullcontext() if self.dtype == torch.float32 else torch.autocast(self.device.type, self.dtype)

    def scaler(self) -> torch.amp.GradScaler:
        return torch.amp.GradScaler(self.device.type, enabled=self.dtype == torch.float16)

    def seed(self, key: str) -> None:
        """Every generator that a model might draw from."""
        seed = stable_hash(key)
        torch.default_generator.manual_seed(seed)  # torch.manual_seed would spend time on devices not in use
        if self.device.type != "cpu":
            torch.get_device_module(self.device).manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed % 2**32)

    def to_device(self, array: object) -> torch.Tensor:
        """From pinned memory, the copy to a GPU does not hold up the host."""
        x = torch.as_tensor(array).contiguous()
        return x.pin_memory().to(self.device, non_blocking=True) if self.cuda else x.to(self.device)


def find_device(name: str) -> torch.device:
    several_ranks = int(os.environ.get("WORLD_SIZE", 1)) > 1  # each takes a GPU of its own, and gloo has no MPS
    mps = torch.backends.mps.is_available() and not several_ranks
    if not torch.backends.cuda.is_built() and shutil.which("nvidia-smi") and name.startswith(("auto", "cuda")):
        remedy = "pip install --force-reinstall torch --index-url https://download.pytorch.org/whl/cu130"
        warn(f"this torch is built for CPUs alone, as PyPI's is on Windows. To use the NVIDIA GPU: {remedy}")
    if name == "auto":  # a GPU that torch cannot use is an error later, not a reason to train on the CPU
        name = "cuda" if torch.cuda.device_count() else "mps" if mps else "cpu"
    kind, _, number = name.partition(":")
    if kind not in ("cpu", "cuda", "mps") or (number and not number.isdecimal()):
        raise UserError(f"device must be auto, cpu, mps, cuda or cuda:N, not {name!r}")
    if kind == "cuda":
        index, count = int(os.environ.get("LOCAL_RANK", 0) if several_ranks else number or 0), torch.cuda.device_count()
        require(index < count, f"device cuda:{index} is not there (torch sees {count} GPUs); try --device=cpu")
        return torch.device(kind, index)
    require(kind == "cpu" or mps, "device mps is not there, or cannot serve several ranks; try --device=cpu")
    return torch.device(kind)


@contextmanager
def stop_signals() -> Iterator[list[int]]:
    """Collect SIGTERM, Ctrl-C and a lost terminal, so that a loop can stop between two steps."""
    caught: list[int] = []
    numbers = [signal.SIGTERM, signal.SIGINT]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # not under nohup
        numbers.append(signal.SIGHUP)
    handlers = {number: signal.signal(number, lambda number, _: caught.append(number)) for number in numbers}
    try:
        yield caught
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def out_of_memory(error: BaseException) -> bool:
    """A CPU's and MPS's allocators raise a plain RuntimeError."""
    signs = "out of memory", "can't allocate memory", "not enough memory", "bad_alloc"
    return isinstance(error, MemoryError) or any(sign in str(error) for sign in signs)


@contextmanager
def if_out_of_memory(message: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not out_of_memory(error):
            raise
        raise UserError(message) from error


@contextmanager
def if_compiling_fails() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if type(error).__name__ not in ("BackendCompilerFailed", "InductorError"):  # torch keeps them private
            raise
        raise UserError(f"torch.compile failed ({str(error).splitlines()[0]}); pass --compile=False") from error
