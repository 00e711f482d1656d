"""Time and peak memory of CoPE attention, of decoding and of a training step, each beside its baselines in one run."""

import json
import math
import os
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field, fields
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from nanocope import cope, train
from nanocope.analysis import scratch_heads
from nanocope.cli import checks
from nanocope.cli.errors import extra, require, run
from nanocope.configurator import PathText, configure
from nanocope.kernels import dispatch
from nanocope.model import GPT, GPTConfig, ModelOptions
from nanocope.training.backend import attention_backend
from nanocope.training.gates import gate_summary
from nanocope.training.logs import environment
from nanocope.training.runtime import DeviceOptions, Runtime, if_compiling_fails, if_out_of_memory, out_of_memory

Row = dict[str, Any]  # "what" was timed, facts about its inputs, and the "cells" of a race
Job = Callable[[], object]
MethodName = Literal["sdpa", "cope", "reference", "compiled", "x-transformers"]
Regime = Literal["sparse", "typical", "shut"]
Extra = Literal["correction", "decoding"]


@dataclass(kw_only=True)
class BenchConfig(DeviceOptions):
    """python bench.py [--json=FILE] [--key=value ...]"""

    lengths: list[int] = field(default_factory=lambda: [1024, 4096])  # of the sequences given to the op
    methods: list[MethodName] = field(default_factory=lambda: ["sdpa", "cope"])  # reference, compiled, x-transformers
    regimes: list[Regime] = field(default_factory=lambda: ["sparse", "typical", "shut"])  # kinds of random gates
    heads: PathText = ""  # also time real heads, from a file that experiments/save_heads.py writes
    extras: list[Extra] = field(default_factory=lambda: ["correction", "decoding"])  # more rows, on sparse gates
    step: bool = True  # also time a training step: GPT-2 124M on a GPU, and a small model elsewhere
    n_head: int | None = None  # auto: 2, or 12 on a GPU
    head_size: int = 64  # D
    npos: int = 64  # rows of the table
    tokens: int | None = None  # batch size times length; auto: 6144, or 49152 on a GPU
    context: int = 32768  # tokens before the one that is decoded
    repeats: int = 5  # timed rounds, after the warm-up
    json: PathText = ""  # also write the results to this file

    def __post_init__(self) -> None:
        checks.at_least(self, 1, "n_head", "head_size", "npos", "tokens", "context", "repeats")
        require(min(self.lengths, default=1) > 0, f"lengths must be positive, not {self.lengths}")
        require(self.methods, "methods must name at least one, such as cope")
        checks.output_file(self, "json")


# Measuring


def wall_ms(job: Job, rt: Runtime) -> float:
    """The host's time and the device's together. A quick job is repeated, to outlast the clock."""
    synchronize = torch.get_device_module(rt.device).synchronize
    synchronize()
    started, times = time.perf_counter(), 0
    while times == 0 or time.perf_counter() - started < 0.04:
        job()
        times += 1
    synchronize()
    return 1e3 * (time.perf_counter() - started) / times


def device_ms(job: Job, rt: Runtime) -> float:
    """On a GPU, the median time between two of its own events, with its cache emptied before each call."""
    if not rt.cuda:
        return wall_ms(job, rt)
    return extra("triton.testing").do_bench(job, warmup=10, rep=50, return_mode="median")


def peak_mb(job: Job, rt: Runtime) -> float:
    """The most tensor memory in use during the job, above what was in use before it."""
    if rt.cuda:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        job()
        return (torch.cuda.max_memory_allocated() - before) / 1e6
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler reports every start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        job()
    assert profile.kineto_results is not None
    changes = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    sizes = [event.nbytes() for event in sorted(changes, key=lambda event: event.start_ns())]
    return torch.tensor([0, *sizes]).cumsum(0).max().item() / 1e6


def race(jobs: dict[str, Job], clock: Callable[[Job, Runtime], float], repeats: int, rt: Runtime) -> dict[str, Any]:
    """Each job's times and peak memory, or why it cannot run. They take turns, so a change of load falls on all."""
    cells: dict[str, Any] = {}
    for name, job in jobs.items():
        try:
            job()  # compiles and tunes
            cells[name] = {"peak_mb": peak_mb(job, rt)}
        except RuntimeError as error:
            if not out_of_memory(error) and name not in ("cudnn", "flash"):  # not every card and dtype has those
                raise
            cells[name] = {"error": "out of memory" if out_of_memory(error) else str(error).partition("\n")[0]}
    running = [name for name in jobs if "error" not in cells[name]]
    rounds = [[clock(jobs[name], rt) for name in running] for _ in range(repeats)]
    for name, ms in zip(running, zip(*rounds, strict=True), strict=True):
        cells[name] |= {"ms": statistics.median(ms), "min_ms": min(ms), "max_ms": max(ms)}
    return cells


# The op. Each method takes q, k and v (B, H, T, D) and the table.


def sdpa(q: Tensor, k: Tensor, v: Tensor, table: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, is_causal=q.size(2) > 1)


def whole_equations(q: Tensor, k: Tensor, v: Tensor, table: Tensor) -> Tensor:
    return cope.reference(cope.make_call(q, k, v, table)).out.to(q.dtype)


def x_transformers(q: Tensor, k: Tensor, v: Tensor, table: Tensor) -> Tensor:
    _, H, T, D = q.shape
    module = extra("x_transformers.x_transformers", "x-transformers").CoPE(D, H, len(table))
    future = torch.ones(T, T, dtype=torch.bool, device=q.device).triu(1)
    logits = (q @ k.mT * D**-0.5).masked_fill(future, -math.inf)
    bias = torch.func.functional_call(module, {"pos_emb": table.to(q.dtype)}, (q, logits))
    return (logits + bias).softmax(-1).to(v.dtype) @ v


def methods(names: list[MethodName], rt: Runtime) -> dict[str, Callable[..., Tensor]]:
    found: dict[str, Callable[..., Tensor]] = {}
    if "sdpa" in names and rt.cuda:
        found["cudnn"] = sdpa_kernel(SDPBackend.CUDNN_ATTENTION)(sdpa)
        found["flash"] = sdpa_kernel(SDPBackend.FLASH_ATTENTION)(sdpa)
    elif "sdpa" in names:
        found["sdpa"] = sdpa
    if "cope" in names:
        found["cope"] = cope.cope_attention
    if "reference" in names:
        found["reference"] = partial(cope.cope_attention, impl="reference")
    if "compiled" in names:
        torch.compiler.reset()  # past a few shapes, it would quietly run uncompiled
        found["compiled"] = torch.compile(whole_equations, dynamic=False)
    if "x-transformers" in names:
        found["x-transformers"] = x_transformers
    return found


def op_inputs(regime: str, T: int, cfg: BenchConfig, rt: Runtime) -> list[Tensor]:
    tokens = cfg.tokens or (49152 if rt.cuda else 6144)  # enough that a GPU need not wait for the host
    H = cfg.n_head or (12 if rt.cuda else 2)
    if regime == "real":  # of the file's own length and head size
        heads = scratch_heads.read(cfg.heads, tokens, H)
    else:
        heads = scratch_heads.draw(regime, (max(1, tokens // T), H, T, cfg.head_size), rt.device)
    table = 0.1 * torch.randn(cfg.npos, heads[0].size(3), generator=torch.Generator().manual_seed(0))
    return [*(x.to(rt.device, rt.dtype) for x in heads), table.to(rt.device)]


def both_passes(method: Callable[..., Tensor], leaves: list[Tensor], dout: Tensor) -> None:
    torch.autograd.grad(method(*leaves), leaves, dout, allow_unused=True)


def facts(regime: str, inputs: list[Tensor], train_length: int | None = None) -> Row:
    q, k, v, table = inputs
    path, _ = dispatch.backend_for(cope.make_call(q, k, v, table, train_length=train_length), "auto", cope.__name__)
    return {"regime": regime, "shape": list(k.shape), "npos": len(table), "path": path}


def op_rows(regime: str, T: int, cfg: BenchConfig, rt: Runtime) -> Iterator[Row]:
    inputs, chosen = op_inputs(regime, T, cfg, rt), methods(cfg.methods, rt)
    leaves, dout = [x.detach().requires_grad_() for x in inputs], torch.randn_like(inputs[0])
    q, k, v, table = inputs
    share = round(gate_summary(cope.make_call(q, k, v, table))[1], 2)

    jobs: dict[str, Job] = {name: partial(both_passes, method, leaves, dout) for name, method in chosen.items()}
    cells = race(jobs, device_ms, cfg.repeats, rt)
    yield {"what": "both passes", **facts(regime, leaves), "band_share": share, "cells": cells}

    jobs = {name: partial(method, *inputs) for name, method in chosen.items()}
    cells = race(jobs, device_ms, cfg.repeats, rt)
    yield {"what": "forward", **facts(regime, inputs), "band_share": share, "cells": cells}


def correction_row(T: int, cfg: BenchConfig, rt: Runtime) -> Row:
    """The forward pass at 16 times the training length."""
    q, k, v, table = op_inputs("sparse", T, cfg, rt)
    plain, length = partial(cope.cope_attention, q, k, v, table), max(1, T // 16)
    cells = race({"cope": plain, "corrected": partial(plain, train_length=length)}, device_ms, cfg.repeats, rt)
    return {"what": "length correction", **facts("sparse", [q, k, v, table], length), "cells": cells}


def decoding_row(cfg: BenchConfig, rt: Runtime) -> Row:
    """One query. The host's time counts, as it does in sampling."""
    q, k, v, table = op_inputs("sparse", cfg.context, cfg, rt)
    q = q[:, :, -1:].contiguous()
    jobs: dict[str, Job] = {name: partial(f, q, k, v, table) for name, f in methods(["sdpa", "cope"], rt).items()}
    return {"what": "decoding", **facts("sparse", [q, k, v, table]), "cells": race(jobs, wall_ms, cfg.repeats, rt)}


# The training step


def training_step(pos: str, npos: int, rt: Runtime) -> tuple[Job, Row]:
    """train.py's own step on random tokens, and facts about it. The weights stay as they began."""
    flags = [f"--pos={pos}", f"--npos={npos}", "--learning_rate=0"]
    if not rt.cuda:
        flags += ["--n_layer=4", "--n_head=4", "--n_embd=256", "--batch_size=2", "--gradient_accumulation_steps=1"]
    cfg = configure(train.TrainConfig, [str(Path(__file__).parent / "config/train_gpt2.py"), *flags])
    options = {option.name: getattr(cfg, option.name) for option in fields(ModelOptions)}
    options["length_correction"] = False
    torch.manual_seed(0)
    model = GPT(GPTConfig(**options, vocab_size=50304 if rt.cuda else 256)).to(rt.device)
    path = attention_backend(model.config, rt.device, rt.dtype).name
    state = train.RunState(model, train.make_optimizers(model, cfg), rt.scaler())
    wrapped = train.wrap(model, cfg, rt)
    windows = torch.randint(
        model.config.vocab_size, (cfg.gradient_accumulation_steps, cfg.batch_size, cfg.block_size + 1)
    )

    def step() -> None:
        batches = ((rt.to_device(batch[:, :-1]), rt.to_device(batch[:, 1:])) for batch in windows)
        train.train_step(wrapped, batches, state, cfg, rt)

    size = {"parameters": sum(p.numel() for p in model.parameters()), "tokens": windows[..., 1:].numel()}
    return step, {**size, "npos": npos, "path": path, "compiled": train.compiles(cfg, rt)}


def step_row(cfg: BenchConfig, rt: Runtime) -> Row:
    with_rope, _ = training_step("rope", cfg.npos, rt)
    with_cope, about = training_step("cope", cfg.npos, rt)
    cells = race({"rope": with_rope, "cope": with_cope}, wall_ms, cfg.repeats, rt)
    for cell in cells.values():
        if "ms" in cell:
            cell["tokens_per_s"] = round(1e3 * about["tokens"] / cell["ms"])
    return {"what": "training step", **about, "cells": cells}


def rows(cfg: BenchConfig, rt: Runtime) -> Iterator[Row]:
    if cfg.heads:
        yield from op_rows("real", 0, cfg, rt)  # the file decides the length
    for T in cfg.lengths:
        for regime in cfg.regimes:
            yield from op_rows(regime, T, cfg, rt)
    if "correction" in cfg.extras:
        yield correction_row(max(cfg.lengths, default=4096), cfg, rt)
    if "decoding" in cfg.extras:
        yield decoding_row(cfg, rt)
    if cfg.step:  # last, since train.py changes global settings
        yield step_row(cfg, rt)


def describe(row: Row) -> str:
    """A heading, and a line for each method, with its time as a multiple of the first one's."""
    about = [f"{key} {value}" for key, value in row.items() if key not in ("what", "cells")]
    lines = [f"{row['what']}: {', '.join(about)}"]
    first = next((name for name, cell in row["cells"].items() if "ms" in cell), "")
    for name, cell in row["cells"].items():
        text = cell.get("error")
        if "ms" in cell:
            spread, ratio = f"({cell['min_ms']:.3f} to {cell['max_ms']:.3f})", cell["ms"] / row["cells"][first]["ms"]
            text = f"{cell['ms']:9.3f} ms {spread:23}{ratio:6.2f} x {first:6}{cell['peak_mb']:7.0f} MB"
        if "tokens_per_s" in cell:
            text += f"{cell['tokens_per_s']:10,} tokens/s"
        lines.append(f"  {name:15}{text}")
    return "\n".join(lines)


def main(argv: list[str]) -> dict[str, Any]:
    cfg = configure(BenchConfig, argv)
    rt = Runtime(cfg)
    machine = environment(rt.device) | {"dtype": str(rt.dtype)}
    print(", ".join(f"{key} {value}" for key, value in machine.items()))
    print("Times are medians, with their range. Shapes are [B, H, T, D]. Memory is the peak above the inputs.")
    result: dict[str, Any] = {"environment": machine, "settings": asdict(cfg), "rows": []}
    with if_compiling_fails(), if_out_of_memory("out of memory. Lower tokens, lengths or context"):
        for row in rows(cfg, rt):
            print(f"\n{describe(row)}", flush=True)
            result["rows"].append(row)
            if cfg.json:
                Path(cfg.json).write_text(json.dumps(result, indent=1) + "\n")
    return result


if __name__ == "__main__":
    run(main)
