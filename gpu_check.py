"""Try everything on this machine's GPU, offline and within eight minutes, and give a verdict.

gpu-check.json is rewritten after every row, and the most valuable rows come first. Without a GPU the same code
rehearses at tiny sizes, with the kernels in Triton's interpreter.
"""

import gc
import json
import os
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from nanocope import bench, sample, train
from nanocope.analysis import measure, probe, stages
from nanocope.analysis.stages import Row, Stage, row
from nanocope.cli.errors import extra, require, run
from nanocope.configurator import configure
from nanocope.cope import cope_attention
from nanocope.kernels import dispatch, self_check, tuning
from nanocope.kernels.clock import device_seconds, wall_seconds
from nanocope.kernels.self_check import Variant
from nanocope.model import GPT, KVCache
from nanocope.training import logs
from nanocope.training.runtime import DeviceOptions, Runtime, find_device

ROOT = Path(__file__).resolve().parent
NVIDIA_DRIVER = Path("/dev/nvidiactl")
REHEARSAL = "*** REHEARSAL ON A CPU: NO GPU RAN ANYTHING, AND THE TIMES MEAN NOTHING ***"
EVERY_ARGUMENT = dict(gate_keys=True, grouped=True, z_extra=True, needs_dz=True, first_key=True, reach=True)
LOSS_GAP = 0.01  # allowed between Triton and the eager path at any step. At our low learning rate, rounding gives 0.001


@dataclass(kw_only=True)
class CheckConfig:
    """python gpu_check.py [--device=cuda:N]"""

    device: str = "auto"  # cuda:N for another card, or cpu to rehearse


# The stages. Each runs in a process of its own, and yields rows.


def check_kernels(rt: Runtime, head_size: int, npos: int, every_argument: bool) -> Iterator[Row]:
    variant = Variant(rt.device, rt.dtype, head_size, npos, **(EVERY_ARGUMENT if every_argument else {}))
    errors = self_check.errors(variant)
    problem = self_check.judge(variant, errors)
    name = f"{rt.dtype}, D {head_size}, npos {npos}".removeprefix("torch.")
    if every_argument:
        name += ", all options"
    summary = problem or f"within {max(errors.values()):.1e} of float64"
    yield row(name, summary, "FAILED" if problem else "ok", errors=errors)


def check_tiles(rt: Runtime, head_size: int, number: int) -> Iterator[Row]:
    """The tuner will check them again. Here they compile side by side."""
    from nanocope.kernels import triton_launch

    tiles = triton_launch.candidates(head_size, rt.dtype)[number]
    problem = self_check.fault(Variant(rt.device, rt.dtype, head_size, 16), tiles)
    status = "ok" if not problem else "skipped" if "OutOfResources" in problem else "FAILED"
    yield row(f"D {head_size}, tiles {tuple(tiles)}", problem or "agree with float64", status, minor=True)


def time_op(rt: Runtime, cases: list[tuple[int, int, int]]) -> Iterator[Row]:
    """For each head size, npos and length: SDPA as the limit, the tuning, and the op on both kinds of gates."""
    limits: dict[tuple[int, int], float | None] = {}
    tuned = set()
    for D, npos, T in cases:
        sizes: dict[str, Any] = {} if rt.cuda else dict(n_head=1, tokens=T)
        inputs_for = partial(bench.op_inputs, T=T, cfg=bench.BenchConfig(head_size=D, npos=npos, **sizes), rt=rt)
        if (D, T) not in limits:
            limit = _sdpa_row(inputs_for("typical"), rt)
            limits[D, T] = limit["best_ms"]
            yield limit
        if (D, npos) not in tuned:
            tuned.add((D, npos))
            yield _tuning_row(Variant(rt.device, rt.dtype, D, npos))
        for regime in "sparse", "typical":
            yield _op_row(regime, inputs_for(regime), limits[D, T], rt)


def _passes(method: bench.Method, inputs: list[torch.Tensor]) -> dict[str, Callable[[], object]]:
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = method(*leaves)
    backward = partial(torch.autograd.grad, out, leaves, torch.randn_like(out), retain_graph=True, allow_unused=True)
    return {"forward": partial(method, *inputs), "backward": backward}


def _device_ms(passes: dict[str, Callable[[], object]], rt: Runtime) -> dict[str, float]:
    cells = measure.race(passes, 5 if rt.cuda else 1, rt.device, device_seconds)
    require(measure.OUT_OF_MEMORY not in cells.values(), "out of memory; is something else using this GPU?")
    return {name: cell["ms"] for name, cell in cells.items()}


def _sdpa_row(inputs: list[torch.Tensor], rt: Runtime) -> Row:
    times, parts = {}, []
    for name, backend in ("cuDNN", SDPBackend.CUDNN_ATTENTION), ("FlashAttention-2", SDPBackend.FLASH_ATTENTION):
        try:
            with sdpa_kernel(backend):
                times[name] = ms = _device_ms(_passes(bench.sdpa, inputs), rt)
            parts.append(f"{name} {ms['forward']:.3f} + {ms['backward']:.3f} ms")
        except RuntimeError:  # not every card and build has both
            parts.append(f"{name} cannot run")
    _, _, T, D = shape = inputs[0].shape
    best = min((sum(ms.values()) for ms in times.values()), default=None)
    return row(
        f"SDPA, D {D}, T {T}", "; ".join(parts), "ok" if times else "skipped", shape=shape, ms=times, best_ms=best
    )


def _tuning_row(sizes: Variant) -> Row:
    if sizes.device.type == "cuda":
        trials = tuning.tune(sizes, tuning.SCRATCH, tuning.TIME_LIMIT)
    else:
        trials = tuning.tune(sizes, (1, 1, 16), time_limit=1)
    name, winner = f"tuning, D {sizes.head_size}, npos {sizes.npos}", tuning.fastest(trials)
    figures = {str(tiles): outcome for tiles, outcome in trials.items()}
    if winner is None:
        return row(name, "no tiles work", "FAILED", trials=figures)
    summary = f"{tuple(winner)} of {len(trials)}: {trials[winner]:.3f} ms"
    if isinstance(default := next(iter(trials.values())), float):
        summary += f", the default {default:.3f}"
    return row(name, summary, trials=figures)


def _op_row(regime: str, inputs: list[torch.Tensor], limit: float | None, rt: Runtime) -> Row:
    from nanocope.kernels import triton_launch

    q, k, _, table = inputs
    passes = _passes(partial(cope_attention, impl="triton"), inputs)
    ms = _device_ms(passes, rt)
    spent = {name: measure.kernel_ms(call, 5 if rt.cuda else 1, rt.device) for name, call in passes.items()}
    parts = []
    for name, kernels in spent.items():
        ours = {kernel: took for kernel, took in kernels.items() if hasattr(triton_launch, kernel)}
        split = [f"{kernel.removesuffix('_kernel')} {took:.3f}" for kernel, took in ours.items()]
        split.append(f"outside {sum(kernels.values()) - sum(ours.values()):.3f}" if kernels else "no profile")
        parts.append(f"{ms[name]:.3f} ({', '.join(split)})")
    summary = " + ".join(parts) + " ms" + (f" = {sum(ms.values()) / limit:.2f} x SDPA" if limit else "")
    figures: Row = dict(shape=q.shape, band_share=probe.band_share(q, k, len(table)), ms=ms, kernel_ms=spent)
    return row(f"{regime}, D {q.size(3)}, npos {len(table)}, T {q.size(2)}", summary, **figures)


def compare_training(rt: Runtime, name: str, scratch: str, flags: list[str], ranks: int) -> Iterator[Row]:
    """train.py through Triton, compiled where it would be, and then in one process through the eager path."""
    size = "--n_layer=2 --n_head=2 --n_embd=128 --block_size=512 --batch_size=2 --max_iters=40"
    if not rt.cuda:
        size = "--n_layer=1 --n_head=1 --n_embd=16 --block_size=16 --batch_size=1 --max_iters=3"
    recipe = "--npos=16 --gradient_accumulation_steps=2 --learning_rate=5e-4 --warmup_iters=5 --log_interval=1"
    common = [*size.split(), *recipe.split(), "--eval_iters=1", f"--dataset={scratch}", *flags]
    common.append(f"--device={rt.device}")
    folders = {attn: Path(scratch, name, attn) for attn in ("triton", "eager")}
    run_training([*common, "--attn=triton", f"--out_dir={folders['triton']}"], ranks)
    run_training([*common, "--attn=eager", f"--out_dir={folders['eager']}", "--compile=False"], 1)

    losses = {}
    for attn, folder in folders.items():
        lines = [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()]
        losses[attn] = [line["loss"] for line in lines if "loss" in line]
    first, *_, last = losses["triton"]
    gap = max(abs(a - b) for a, b in zip(losses["triton"], losses["eager"], strict=True))
    learnt = last < first - 1 or not rt.cuda  # a rehearsal is too short
    summary = f"loss {first:.3f} to {last:.3f}, eager to {losses['eager'][-1]:.3f}; at most {gap:.1e} apart"
    yield row(name, summary, "ok" if learnt and gap <= LOSS_GAP else "FAILED", losses=losses)


def run_training(argv: list[str], ranks: int) -> None:
    """Ranks start as under torchrun. It would put them out of this stage's process group, and so of its deadline."""
    if ranks == 1:
        return train.main(argv)
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = dict(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free.getsockname()[1]), WORLD_SIZE=str(ranks))
    environments = [os.environ | meeting | dict(RANK=str(rank), LOCAL_RANK=str(rank)) for rank in range(ranks)]
    processes = [subprocess.Popen([sys.executable, ROOT / "train.py", *argv], env=env) for env in environments]
    while not all(process.poll() == 0 for process in processes):
        if any(process.poll() for process in processes):
            sys.exit(1)  # the others may wait for it for ever
        time.sleep(0.1)


def time_step(rt: Runtime) -> Iterator[Row]:
    """CoPE and RoPE one after the other, so that each has the card's memory to itself."""
    speeds = {}
    for method, name in ("cope", "CoPE"), ("sdpa+rope", "RoPE"):
        found = bench.training_row(bench.BenchConfig(methods=[method], npos=16, repeats=3 if rt.cuda else 1), rt)
        name, cell = f"{'124M' if rt.cuda else 'small'} step, {name}", found["cells"][method]
        if cell == measure.OUT_OF_MEMORY:
            yield row(name, "the recipe's batch_size does not fit this card", "skipped")
            return
        speeds[method] = cell["tokens_per_s"]
        summary = f"{cell['tokens_per_s']:,} tokens/s, {(cell['state_mb'] + cell['peak_mb']) / 1e3:.1f} GB"
        summary += ", compiled" if found["compiled"] else ", not compiled"
        summary += (
            f", {found['path']}" if method == "cope" else f"; CoPE has {speeds['cope'] / speeds[method]:.2f} of it"
        )
        fell_back = rt.cuda and found.get("path") == "eager"
        yield row(name, summary, "FAILED" if fell_back else "ok", step=found)
        gc.collect()


@torch.no_grad()
def check_sampling(rt: Runtime, out_dir: str) -> Iterator[Row]:
    """A trained model's logits, token by token through Triton, against one call of the equations. Then its speed."""
    if not Path(out_dir, "ckpt.pt").exists():
        yield row("sampling", "the training left no model", "skipped")
        return
    model, _ = sample.load(out_dir, rt.device, attn="triton")
    exact, _ = sample.load(out_dir, rt.device, attn="reference")
    baseline = GPT(replace(model.config, pos="rope", attn="auto", length_correction=False)).to(rt.device).eval()
    length, new_tokens = (450, 100) if rt.cuda else (15, 2)  # both pass the training length
    ids = torch.tensor([list(Path(os.__file__).read_bytes()[: length + new_tokens])], device=rt.device)
    prompt, cache = ids[:, :length], KVCache()
    with rt.autocast():
        logits = torch.cat([model(part, cache=cache)[0] for part in (prompt, *ids[:, length:].split(1, 1))], 1)
        speeds = []
        for sampler in model, baseline:  # the timed lengths are new to the baseline, in case it plans for each
            sampler.generate(prompt[:, :8], 2)
            speeds.append(new_tokens / wall_seconds(partial(sampler.generate, prompt, new_tokens), 1, rt.device))
    expected, _ = exact(ids)
    error = float((logits - expected).norm() / expected.norm())
    summary = f"logits within {error:.1e}; {speeds[0]:.0f} tokens/s, RoPE {speeds[1]:.0f}"
    status = "ok" if error <= self_check.TOLERANCE[rt.dtype] else "FAILED"
    yield row("sampling", summary, status, error=error, tokens_per_s=speeds)


def run_stage(function: Callable[..., Iterator[Row]], device: str, dtype: Any, arguments: tuple) -> None:
    stages.send(function(Runtime(DeviceOptions(device=device, dtype=dtype)), *arguments))


# The plan


def plan(device: torch.device, scratch: Path) -> list[tuple[int, list[Stage]]]:
    """Waves of stages that run side by side, each with the second by which it must end. A timing is alone in one."""
    from nanocope.kernels import triton_launch

    gpu = device.type == "cuda"
    half = "bfloat16" if gpu else "float16"  # the interpreter has no bfloat16

    def stage(name: str, function: Callable, dtype: str, *arguments: object, **env: str) -> Stage:
        code = (
            f"from nanocope import gpu_check as g; g.run_stage(g.{function.__name__}, *{str(device), dtype, arguments})"
        )
        # Tiles go into a cache of their own, so that the tuner is tried too.
        usual = dict(TRITON_INTERPRET=str(int(not gpu)), NANOCOPE_TUNE="1", XDG_CACHE_HOME=str(scratch))
        return Stage(name, code, usual | env)

    def training(name: str, *flags: str, ranks: int = 1, **env: str) -> Stage:
        return stage(name, compare_training, "auto", name, str(scratch), list(flags), ranks, **env)

    cases = [(half, 16, 16, True)]  # dtype, head size, npos, and whether with every argument
    candidates = [(16, 0)]  # head size, and which of the launcher's
    timed = [(16, 16, 16)]  # head size, npos and length
    if gpu:
        cases = [(half, 64, 16, False), (half, 128, 64, False), (half, 64, 64, True)]
        cases += [("float16", 64, 16, False), ("float16", 24, 300, True), ("float32", 64, 64, False)]
        candidates = [(D, n) for D in (64, 128) for n in range(len(triton_launch.candidates(D, torch.bfloat16)))]
        timed = [(64, 16, 1024), (64, 64, 1024), (128, 16, 1024), (128, 64, 1024), (64, 16, 4096)]
    checks = [stage(f"the kernels in {case[0]}", check_kernels, *case) for case in cases]
    checks += [stage(f"candidate tiles for D {D}", check_tiles, half, D, number) for D, number in candidates]
    others = [
        training("training with recompute", "--recompute"),
        training("training in float16", "--dtype=float16", NANOCOPE_TUNE="0"),  # it has not the card to itself
    ]
    if not gpu or torch.cuda.device_count() > 1:
        others.append(training(f"training on two {'NCCL' if gpu else 'gloo'} ranks", ranks=2))
    return [
        (100, checks),
        (180, [stage("timing the op", time_op, half, timed)]),
        (260, [training("training")]),
        (410, [stage("timing the step", time_step, "auto", TRITON_INTERPRET="0")]),
        (435, [stage("sampling", check_sampling, half, str(scratch / "training/triton"))]),
        (465, others),
    ]


def write_data(folder: Path) -> None:
    """Bytes of the standard library, which every machine has."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    ids = np.frombuffer(b"".join(path.read_bytes() for path in files), np.uint8).astype("<u2")
    ids[:-100_000].tofile(folder / "train.bin")
    ids[-100_000:].tofile(folder / "val.bin")
    tokenizer = {"name": "byte", "vocab_size": 257, "eot": 256}
    (folder / "meta.json").write_text(json.dumps({"version": 1, "dtype": "uint16", "tokenizer": tokenizer}))


def choose_device(name: str) -> torch.device:
    """Unasked, only a machine without a GPU rehearses. One whose GPU cannot be used must not seem to pass."""
    rehearse = "`python gpu_check.py --device=cpu` rehearses"
    device = find_device(name)
    if device.type == "cuda":
        problem = dispatch.obstacle(device, torch.bfloat16, 64)
        require(not problem, f"{problem}, so {logs.hardware(device)} will train on the eager path. {rehearse}")
        return device
    require(
        name != "auto" or not NVIDIA_DRIVER.exists(),
        f"this machine has an NVIDIA driver, but torch {torch.__version__} sees no GPU.\n"
        f"Look at nvidia-smi and CUDA_VISIBLE_DEVICES, or install a build of torch for CUDA. {rehearse}",
    )
    extra("triton")
    return torch.device("cpu")


def main(argv: list[str]) -> None:
    started, device = time.monotonic(), choose_device(configure(CheckConfig, argv).device)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the stages are stopped too
    gpu, facts = device.type == "cuda", logs.environment(device)
    heading = ", ".join(f"{key} {value}" for key, value in facts.items() if key != "threads")
    if gpu:
        heading += f", CUDA {torch.version.cuda}, {torch.cuda.device_count()} GPUs"
    else:
        heading = f"{REHEARSAL}\n{heading}"
    print(heading, flush=True)

    report = stages.Report(Path("gpu-check.json").resolve(), {"gpu": gpu, "environment": facts})
    at_once = max(1, min(8, torch.get_num_threads() // 2))  # each compiles, and takes some of the card's memory
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        write_data(scratch)
        for seconds, wave in plan(device, scratch):
            with closing(stages.run_side_by_side(wave, at_once, started + seconds, ROOT, scratch)) as rows:
                for found in rows:
                    report.add(found)
    if gpu and torch.cuda.device_count() == 1:
        report.add(row("training on two NCCL ranks", "there is one GPU", "skipped"))

    verdict = report.verdict()
    outcome = verdict if gpu else f"REHEARSAL {verdict}"
    report.save(outcome)
    print(f"\nFor a bug report (times are forward + backward):\n\n```\n{heading}\n{report.table()}")
    print(f"{outcome}, in {time.monotonic() - started:.0f} s\n```" + ("" if gpu else f"\n{REHEARSAL}"))
    require(verdict != "FAILED", "a row failed; gpu-check.json has its figures or its output")
    require(verdict != "INCOMPLETE", "time ran out. Run it again: what has been compiled is kept, so it gets further")


if __name__ == "__main__":
    run(main)
