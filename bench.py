"""Time and peak memory of CoPE attention and of a training step, beside the baselines, in one run."""

import contextlib
import importlib.util
import itertools
import json
import math
import os
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nanocope import cope
from nanocope.analysis import probe
from nanocope.cli.errors import require, run
from nanocope.configurator import configure
from nanocope.data.loader import open_dataset
from nanocope.kernels import dispatch
from nanocope.model import GPT, GPTConfig, rope, rope_rotation
from nanocope.training import loading, logs
from nanocope.training.runtime import DeviceOptions, Runtime, out_of_memory

__all__: list[str] = []
_METHODS = ["sdpa", "sdpa+rope", "cope", "reference", "compiled", "x-transformers"]


@dataclass(kw_only=True)
class _BenchConfig(DeviceOptions):
    """python bench.py [--json=FILE] [--key=value ...]"""

    lengths: list[int] = field(default_factory=lambda: [64, 1024, 4096])  # of the sequences given to the op
    methods: list[str] = field(default_factory=_METHODS.copy)  # compiled is the reference under torch.compile
    regimes: list[str] = field(default_factory=lambda: ["typical", "shut", "trained"])  # shut never saturates
    out_dir: str = "out"  # a run on text, for the trained regime: its middle layer gives q, k and the table
    n_head: int | None = None  # auto: 2, or 12 on a GPU
    head_size: int = 64  # D
    npos: int = 64  # rows of the table
    tokens: int | None = None  # batch size times length; auto: 6144, or 16384 on a GPU
    step: bool = True  # also time a training step: GPT-2 124M on a GPU, and a small model elsewhere
    repeats: int = 5  # timed rounds, after the warm-up
    memory_gb: float | None = None  # on Linux, a CPU is out of memory beyond this; auto: 70% of what is free
    json: str = ""  # also write the results to this file

    def __post_init__(self) -> None:
        for key, known in ("methods", _METHODS), ("regimes", ["typical", "shut", "trained"]):
            require(set(getattr(self, key)) <= set(known), f"{key} takes some of {','.join(known)}")
        for key in "n_head", "head_size", "npos", "tokens", "repeats", "memory_gb":
            require(getattr(self, key) is None or getattr(self, key) > 0, f"{key} must be positive")
        require(min(self.lengths, default=1) > 0, f"lengths must be positive, not {self.lengths}")
        require(self.head_size % 2 == 0, f"RoPE needs an even head_size, not {self.head_size}")
        require(Path(self.json).parent.is_dir(), f"json={self.json} is in a folder that does not exist")
        require(not dispatch.interpreting(), "the interpreter's times mean nothing; unset TRITON_INTERPRET")


def _x_transformers(q: Tensor, k: Tensor, v: Tensor, table: Tensor) -> Tensor:
    from x_transformers.x_transformers import CoPE

    with torch.device("meta"):
        module = CoPE(q.size(3), q.size(1), table.size(0))
    future = torch.ones(q.size(2), q.size(2), dtype=torch.bool, device=q.device).triu(1)
    logits = (q @ k.mT * q.size(3) ** -0.5).masked_fill(future, -math.inf)
    bias = torch.func.functional_call(module, {"pos_emb": table.to(q.dtype)}, (q, logits))
    return (logits + bias).softmax(-1).to(v.dtype) @ v


def _turned(x: Tensor) -> Tensor:
    positions = torch.arange(x.size(2), device=x.device)[None]
    return rope(x, rope_rotation(positions, GPTConfig(n_head=1, n_embd=x.size(3))))


def _methods(names: list[str]) -> dict[str, Callable[..., Tensor]]:
    """Each takes q, k, v and the table."""
    torch.compiler.reset()  # past a few shapes, a compiled function would quietly run uncompiled
    reference = partial(cope.cope_attention, impl="reference")
    methods: dict[str, Callable[..., Tensor]] = {
        "sdpa": lambda q, k, v, _: F.scaled_dot_product_attention(q, k, v, is_causal=True),
        "sdpa+rope": lambda q, k, v, _: methods["sdpa"](_turned(q), _turned(k), v, _),
        "cope": cope.cope_attention,
        "reference": reference,
        "compiled": torch.compile(reference, dynamic=False),
    }
    if importlib.util.find_spec("x_transformers"):
        methods["x-transformers"] = _x_transformers
    return {name: methods[name] for name in names if name in methods}


def _inputs(regime: str, T: int, cfg: _BenchConfig, rt: Runtime) -> list[Tensor]:
    H, D = cfg.n_head or (12 if rt.cuda else 2), cfg.head_size
    B = max(1, (cfg.tokens or (16384 if rt.cuda else 6144)) // T)
    torch.manual_seed(0)
    (q, k, v), table = torch.randn(3, B, H, T, D), 0.1 * torch.randn(cfg.npos, D)
    if regime == "shut":  # gate logits near -6
        q[..., 0], k[..., 0] = (6 * D**0.5) ** 0.5, -((6 * D**0.5) ** 0.5)
    if regime == "trained":
        state = loading.load_trained(cfg.out_dir, "resume")
        model, saved = loading.restore(state, rt.device), state["config"]
        plain = saved["pos"], saved["cope_kind"], saved["cope_gate"], saved["task"]
        require(plain == ("cope", "table", "keys", ""), f"out_dir={cfg.out_dir} must be plain CoPE on text")
        data = open_dataset(saved["dataset"])
        data.check(T)
        layers = list(probe.layers(model, rt.to_device(data.val.windows(T, 0, 0, B)[:, :-1])).values())
        module, (q, k, v, *_), *_ = layers[len(layers) // 2]
        assert isinstance(module, cope.Table)
        table = module.gain * module.pos_emb.detach()
    return [*(x.to(rt.device, rt.dtype).contiguous() for x in (q, k, v)), table.to(rt.device)]


def seconds_of(call: Callable[[], object], times: int, device: torch.device) -> float:
    wait = getattr(torch, device.type).synchronize
    wait()
    started = time.perf_counter()
    for _ in range(times):
        call()
    wait()
    return (time.perf_counter() - started) / times


def _peak_mb(call: Callable[[], object], device: torch.device) -> float:
    """The most tensor memory in use during the call, above what was in use before it."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return (torch.cuda.max_memory_allocated() - before) / 1e6
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler reports every start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    events = sorted((e for e in profile.kineto_results.events() if e.name() == "[memory]"), key=lambda e: e.start_ns())  # type: ignore[union-attr]
    return torch.tensor([0] + [event.nbytes() for event in events]).cumsum(0).max().item() / 1e6


def race(calls: dict[str, Callable[[], object]], repeats: int, device: torch.device) -> dict[str, Any]:
    """Warm each call up, then time them in turns, so that a change in the machine's load falls on all."""
    cells: dict[str, Any] = {}
    times, samples = {}, {name: [] for name in calls}  # type: ignore[var-annotated]
    for turn in range(-1, repeats):
        for name, call in calls.items():
            try:
                if turn < 0:
                    call()
                    cells[name] = {"peak_mb": _peak_mb(call, device)}
                    times[name] = math.ceil(0.05 / seconds_of(call, 1, device))  # enough to outlast the clock
                elif cells[name] != "out of memory":
                    samples[name].append(1e3 * seconds_of(call, times[name], device))
            except (RuntimeError, MemoryError) as error:
                if not out_of_memory(error):
                    raise
                cells[name] = "out of memory"
    for name, ms in samples.items():
        if cells[name] != "out of memory":
            cells[name] |= {"ms": statistics.median(ms), "min_ms": min(ms), "max_ms": max(ms)}
    return cells


def _op(regime: str, T: int, cfg: _BenchConfig, rt: Runtime) -> Iterator[dict[str, Any]]:
    inputs = _inputs(regime, T, cfg, rt)
    q, k, _, table = leaves = [x.detach().requires_grad_() for x in inputs]
    path, *_ = dispatch.choose("auto", rt.device, rt.dtype, q.size(3), len(table), False)
    case = dict(regime=regime, shape=list(q.shape), npos=len(table), path=path)
    case["near_share"], dout, methods = (
        probe.band_share(q, k, len(table)),
        torch.randn_like(q),
        _methods(cfg.methods),
    )

    def both(method: Callable[..., Tensor]) -> object:
        return torch.autograd.grad(method(*leaves), leaves, dout, allow_unused=True)

    for passes, call in ("forward", lambda method: method(*inputs)), ("forward + backward", both):
        calls: dict[str, Any] = {name: partial(call, method) for name, method in methods.items()}
        yield {"what": passes, **case, "cells": race(calls, cfg.repeats, rt.device)}


class _Swapped(torch.nn.Module):
    """Stands in for a model's CoPE module, with another implementation."""

    def __init__(self, method: Callable[..., Tensor], table: Tensor) -> None:
        super().__init__()
        self.method, self.table = method, table

    def forward(self, q: Tensor, k: Tensor, v: Tensor, *_: object) -> Tensor:
        return self.method(q, k, v, self.table)


def _stepper(model: GPT, batch: Tensor, rt: Runtime) -> Callable[[], None]:
    optimizer = torch.optim.AdamW(model.to(rt.device).parameters(), lr=0, fused=rt.device.type != "mps")
    forward = torch.compile(model) if rt.should_compile else model

    def step() -> None:
        with rt.autocast():
            _, loss = forward(batch[:, :-1], batch[:, 1:].contiguous())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def _training(cfg: _BenchConfig, rt: Runtime) -> dict[str, Any]:
    size: dict[str, Any] = {} if rt.cuda else dict(n_layer=4, n_head=4, n_embd=256, vocab_size=256)
    config = GPTConfig(**size, npos=cfg.npos)
    batch = torch.randint(config.vocab_size, (12 if rt.cuda else 2, config.block_size + 1), device=rt.device)
    calls: dict[str, Any] = {}
    for name, method in _methods(cfg.methods).items():
        if name == "sdpa" or (rt.should_compile and name in ("reference", "x-transformers")):
            continue  # a model needs positions, and a compiled model compiles its attention too
        model: Any = GPT(replace(config, pos="rope" if name == "sdpa+rope" else "cope"))
        for block in model.h if name not in ("sdpa+rope", "cope") else ():
            block.attn.cope = _Swapped(method, block.attn.cope.pos_emb)
        calls[name] = _stepper(model, batch, rt)
    cells = race(calls, cfg.repeats, rt.device)
    for cell in cells.values():
        if cell != "out of memory":
            cell["tokens_per_s"] = round(1e3 * batch[:, 1:].numel() / cell["ms"])
    shape = [len(batch), config.n_head, config.block_size, config.n_embd // config.n_head]
    return dict(what="training step", n_layer=config.n_layer, shape=shape, compiled=rt.should_compile, cells=cells)


def _show(row: dict[str, Any]) -> None:
    facts = (f"{k} {v:.0%}" if k == "near_share" else f"{k} {v}" for k, v in row.items() if k not in ("what", "cells"))
    print(f"\n{row['what']}: {', '.join(facts)}")
    first = next((name for name, cell in row["cells"].items() if cell != "out of memory"), "")
    for name, cell in row["cells"].items():
        if cell != "out of memory":
            speed = f"{cell['tokens_per_s']:10,} tokens/s" if "tokens_per_s" in cell else ""
            spread, ratio = (f"({cell['min_ms']:.2f} to {cell['max_ms']:.2f})", cell["ms"] / row["cells"][first]["ms"])
            cell = f"{cell['ms']:10.2f} ms {spread:22}{ratio:6.2f} x {first}{cell['peak_mb']:8.0f} MB{speed}"
        print(f"  {name:16}{cell}", flush=True)


@contextlib.contextmanager
def _memory_limit(gigabytes: float | None) -> Iterator[None]:
    """Make an allocation fail where Linux would otherwise kill the process."""
    import resource

    kb = dict(
        re.findall(r"(\w+):\s+(\d+) kB", Path("/proc/meminfo").read_text() + Path("/proc/self/status").read_text())
    )
    room = gigabytes * 1e9 if gigabytes else 0.7 * 1024 * int(kb["MemAvailable"])
    before = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (int(1024 * int(kb["VmData"]) + room), before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


def main(argv: list[str]) -> dict[str, Any]:
    cfg = configure(_BenchConfig, argv)
    rt, rows = Runtime(cfg), []
    facts = logs.environment(rt.device) | {"dtype": str(rt.dtype)}
    print(", ".join(f"{key} {value}" for key, value in facts.items()))
    print("Times are medians, with their range. Shapes are [B, H, T, D]. Memory is the peak above the inputs.")
    if "trained" in cfg.regimes and not Path(cfg.out_dir, "ckpt.pt").exists():
        print(f"No trained regime: {cfg.out_dir} holds no run. Train one, or pass --out_dir.")
        cfg.regimes.remove("trained")
    limited = rt.device.type == "cpu" and sys.platform == "linux"
    with _memory_limit(cfg.memory_gb) if limited else contextlib.nullcontext():
        cases = (row for T in cfg.lengths for regime in cfg.regimes for row in _op(regime, T, cfg, rt))
        for row in itertools.chain(cases, (_training(cfg, rt) for _ in range(cfg.step))):
            _show(row)
            rows.append(row)
    result = {"environment": facts, "settings": asdict(cfg), "rows": rows}
    if cfg.json:
        Path(cfg.json).write_text(json.dumps(result, indent=1) + "\n")
    return result


if __name__ == "__main__":
    run(main)
