"""Two ways to time a call: as its user waits for it, and as it occupies a GPU."""

import time
from collections.abc import Callable

import torch

HEAD_START = 10**8  # GPU cycles: 40 ms or more
MOST_QUEUED = 20  # calls; a GPU's queue holds about a thousand launches

Clock = Callable[[Callable[[], object], int, torch.device], float]


def wall_seconds(call: Callable[[], object], times: int, device: torch.device) -> float:
    """The mean of so many calls, with the host's work."""
    wait = getattr(torch, device.type).synchronize
    wait()
    started = time.perf_counter()
    for _ in range(times):
        call()
    wait()
    return (time.perf_counter() - started) / times


def device_seconds(call: Callable[[], object], times: int, device: torch.device) -> float:
    """The same without the host's work, which can outlast a kernel, but in training overlaps other kernels."""
    if device.type != "cuda":
        return wall_seconds(call, times, device)
    times = min(times, MOST_QUEUED)
    with torch.cuda.device(device):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda._sleep(HEAD_START)  # the GPU spins while the host queues the calls, and then runs them without gaps
        start.record()
        for _ in range(times):
            call()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / times
