"""Time and peak memory of several calls, side by side."""

import math
import os
import re
import statistics
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity

from nanocope.kernels.clock import Clock, wall_seconds
from nanocope.training.runtime import out_of_memory

OUT_OF_MEMORY = "out of memory"
SAMPLE_SECONDS = 0.04  # a quick call is repeated for so long, to outlast the clock


def race(
    calls: Mapping[str, Callable[[], object]], repeats: int, device: torch.device, clock: Clock = wall_seconds
) -> dict[str, Any]:
    """Each call's median, least and most milliseconds and its peak memory, or OUT_OF_MEMORY."""
    cells: dict[str, Any] = {}

    @contextmanager
    def unless_out_of_memory(name: str) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if not out_of_memory(error):
                raise
            cells[name] = OUT_OF_MEMORY

    # Warm up.
    times = {}
    for name, call in calls.items():
        with unless_out_of_memory(name):
            call()
            cells[name] = {"peak_mb": peak_mb(call, device)}
            times[name] = math.ceil(SAMPLE_SECONDS / wall_seconds(call, 1, device))

    # Take turns, so that a change in the machine's load falls on all.
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(repeats):
        for name, call in calls.items():
            if cells[name] != OUT_OF_MEMORY:
                with unless_out_of_memory(name):
                    samples[name].append(1e3 * clock(call, times[name], device))

    for name, ms in samples.items():
        if cells[name] != OUT_OF_MEMORY:
            cells[name] |= {"ms": statistics.median(ms), "min_ms": min(ms), "max_ms": max(ms)}
    return cells


def peak_mb(call: Callable[[], object], device: torch.device) -> float:
    """The most tensor memory in use during the call, above what was in use before it."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return (torch.cuda.max_memory_allocated(device) - before) / 1e6
    _quieten_profiler()
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    assert profile.kineto_results is not None
    changes = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    in_use = peak = 0
    for event in sorted(changes, key=lambda event: event.start_ns()):
        in_use += event.nbytes()
        peak = max(peak, in_use)
    return peak / 1e6


def kernel_ms(call: Callable[[], object], times: int, device: torch.device) -> dict[str, float]:
    """The milliseconds that one call spends in each GPU kernel, or on a CPU in each operator."""
    on_gpu = device.type == "cuda"
    _quieten_profiler()
    with torch.profiler.profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as profile:
        wall_seconds(call, times, device)
    spent = {}
    for event in profile.key_averages():
        if event.device_type == (DeviceType.CUDA if on_gpu else DeviceType.CPU):
            spent[event.key] = (event.self_device_time_total if on_gpu else event.self_cpu_time_total) / 1e3 / times
    return spent


def _quieten_profiler() -> None:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it reports every start and stop


@contextmanager
def memory_limit(gigabytes: float | None) -> Iterator[None]:
    """On Linux, make an allocation fail where the process would otherwise be killed. None: 70% of what is free."""
    import resource

    status = Path("/proc/meminfo").read_text() + Path("/proc/self/status").read_text()
    size = {name: 1024 * int(kb) for name, kb in re.findall(r"(\w+):\s+(\d+) kB", status)}
    room = gigabytes * 1e9 if gigabytes else 0.7 * size["MemAvailable"]
    before = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (int(size["VmData"] + room), before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)
