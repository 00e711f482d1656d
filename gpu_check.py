"""Check the kernels, a short training run and the speed on this machine's GPU, offline and within eight minutes.

Each stage has a process of its own, so a crash or a hang costs only that stage. Compiling takes most of the time, so
everything is first compiled side by side. Then the timings run one at a time, from the compilers' caches.
"""

import contextlib
import io
import json
import multiprocessing
import os
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch._inductor.config

from nanocope import bench, cope, train
from nanocope.analysis import scratch_heads
from nanocope.bench import BenchConfig, Row
from nanocope.cli import checks
from nanocope.cli.errors import extra, require, run
from nanocope.configurator import PathText, configure
from nanocope.kernels import dispatch, gate, self_check
from nanocope.kernels.call import Variant
from nanocope.kernels.tiles import Tiles, candidates
from nanocope.training.logs import environment
from nanocope.training.runtime import DeviceOptions, Runtime

REHEARSAL = "REHEARSAL ON A CPU: NO GPU RAN ANYTHING, AND THE TIMES MEAN NOTHING"
LOSS_GAP = 0.01  # allowed between Triton and the eager path, at any step

Stage = Callable[[Runtime], Iterator[Row]]


@dataclass(kw_only=True)
class CheckConfig:
    """python gpu_check.py [--key=value ...]"""

    device: str = "cuda"  # cuda:N for another card, or cpu to rehearse in Triton's interpreter
    heads: PathText = ""  # also time real heads, as bench.py does
    seconds: int = 470  # stop whatever still runs after so long
    json: PathText = "gpu-check.json"  # rewritten after every row

    def __post_init__(self) -> None:
        require(self.json, "json must name a file")
        checks.output_file(self, "json")
        checks.at_least(self, 1, "seconds")
        if self.heads:  # refused now, not after minutes of compiling
            scratch_heads.read(self.heads, 1, 1)


# The stages. Each yields rows, which have a status and a text.


def check_kernels(rt: Runtime, variant: Variant, option: Tiles | None = None, edited: bool = False) -> Iterator[Row]:
    """The errors against float64, with the default tiles or with one of the tuner's other options."""
    from triton.runtime.errors import OutOfResources

    from nanocope.kernels import triton_launch

    source = gate.translate((lambda logits: torch.sigmoid(2 * logits) ** 2) if edited else cope.gate)
    if option:
        triton_launch.tuned[triton_launch.kind_of(variant)] = option
    try:
        errors = self_check.errors("triton", variant, source)
    except OutOfResources as error:
        yield {"status": "skipped" if option else "FAILED", "text": str(error)}
        return
    passed = all(error <= self_check.tolerance(variant) for error in errors.values())
    text = ", ".join(f"{name} {error:.1e}" for name, error in errors.items())
    yield {"status": "ok" if passed else "FAILED", "text": text, "errors": errors}


def check_training(rt: Runtime, folder: Path) -> Iterator[Row]:
    """train.py through Triton, compiled where it would be, and then through the eager path."""
    ids = np.frombuffer(Path(os.__file__).read_bytes(), np.uint8).astype("<u2")  # a text that every machine has
    ids[:-4000].tofile(folder / "train.bin")
    ids[-4000:].tofile(folder / "val.bin")
    tokenizer = {"name": "byte", "vocab_size": 257, "eot": 256}
    (folder / "meta.json").write_text(json.dumps({"version": 1, "dtype": "uint16", "tokenizer": tokenizer}))

    size = "--n_layer=2 --n_head=2 --n_embd=128 --block_size=512 --batch_size=4 --max_iters=40"
    if not rt.cuda:
        size = "--n_layer=1 --n_head=1 --n_embd=16 --block_size=16 --batch_size=1 --max_iters=2"
    flags = [*size.split(), "--npos=16", "--gradient_accumulation_steps=1", "--warmup_iters=2", "--eval_iters=1"]
    flags += ["--learning_rate=5e-4", f"--dataset={folder}", f"--device={rt.device}"]
    losses = {}
    for attn, compiled in ("triton", "auto"), ("eager", "False"):
        with contextlib.redirect_stdout(io.StringIO()):
            train.main([*flags, f"--attn={attn}", f"--compile={compiled}", f"--out_dir={folder / attn}"])
        lines = map(json.loads, (folder / attn / "log.jsonl").read_text().splitlines())
        losses[attn] = [line["loss"] for line in lines if "loss" in line]

    first, *_, last = losses["triton"]
    gap = max(abs(ours - theirs) for ours, theirs in zip(losses["triton"], losses["eager"], strict=True))
    learnt = last < first - 1 or not rt.cuda  # a rehearsal is too short
    text = f"loss {first:.3f} to {last:.3f}, at most {gap:.1e} from the eager path's"
    yield {"status": "ok" if learnt and gap <= LOSS_GAP else "FAILED", "text": text, "losses": losses}


def compile_step(rt: Runtime, pos: str) -> Iterator[Row]:
    step, _ = bench.training_step(pos, 16, rt)
    step()
    yield {"status": "ok", "text": "it made a step"}


def measure(rt: Runtime, configs: list[BenchConfig]) -> Iterator[Row]:
    os.environ["NANOCOPE_TUNE"] = "1"  # now that nothing else uses the card
    for cfg in configs:
        for row in bench.rows(cfg, rt):
            status = "ok" if row["path"] == ("triton" if rt.cuda else "eager") else "FAILED"
            yield {"status": status if "ms" in row["cells"]["cope"] else "skipped", "text": bench.describe(row), **row}


def plan(rt: Runtime, heads: str, folder: Path) -> list[tuple[float, dict[str, Stage]]]:
    """Waves of stages that run side by side, each with the share of the time by which it must end."""
    plain = Variant(rt.device, torch.bfloat16, head_size=64, npos=16)
    op = BenchConfig(npos=16, heads=heads, regimes=["sparse", "typical"], step=False, repeats=3)
    step = BenchConfig(npos=16, lengths=[], extras=[], repeats=3)
    first: dict[str, Stage] = {"training": partial(check_training, folder=folder)}  # the slowest come first

    if not rt.cuda:  # a little of each kind. The interpreter has no bfloat16
        first["errors"] = partial(check_kernels, variant=Variant(rt.device, torch.float16, 16, 16, backward=False))
        small = replace(op, lengths=[128], tokens=128, context=128, repeats=1, step=True)
        return [(0.5, first), (1.0, {"speed": partial(measure, configs=[small])})]

    for pos in "cope", "rope":
        first[f"compiling the step with {pos}"] = partial(compile_step, pos=pos)
    variants = {
        "float32": plain._replace(dtype=torch.float32, npos=64),
        "float16": plain._replace(dtype=torch.float16),
        "npos 300": plain._replace(npos=300),
        "every option": plain._replace(npos=64, k_gate=True, q_pos=True, first_key=True, reach=True),
        "length correction": plain._replace(backward=False, power=True),
        "decoding": plain._replace(backward=False, decoding=True, power=True),
    }
    first |= {f"errors, {name}": partial(check_kernels, variant=variant) for name, variant in variants.items()}
    first["errors, an edited gate"] = partial(check_kernels, variant=plain, edited=True)

    # The sizes that are timed. Checking each with every option of the tuner's also compiles all that it will try.
    ops = [op, replace(op, npos=64, extras=[]), replace(op, head_size=128, lengths=[1024], heads="", extras=[])]
    arch = extra("triton").runtime.driver.active.get_current_target().arch
    for cfg in ops:
        name = f"errors, bfloat16, head size {cfg.head_size}, npos {cfg.npos}"
        check = partial(check_kernels, variant=plain._replace(head_size=cfg.head_size, npos=cfg.npos))
        _, *others = candidates(arch, plain.dtype, cfg.head_size)
        first |= {name: check} | {f"{name}, tiles {tuple(option)}": partial(check, option=option) for option in others}
    return [
        (0.55, first),
        (0.75, {"the op": partial(measure, configs=ops)}),
        (1.0, {"the step": partial(measure, configs=[step])}),
    ]


# Running them


def work(stage: Stage, device: str, pipe: Connection) -> None:
    """In the stage's own process. None says that it has ended."""
    torch._inductor.config.autotune_local_cache = False  # or torch.compile would keep what it chose on a shared card
    try:
        for row in stage(Runtime(DeviceOptions(device=device))):
            pipe.send(row)
    except Exception as error:
        cause = f"{type(error).__name__}: {' '.join(str(error).split())[-300:]}"
        pipe.send({"status": "FAILED", "text": cause, "traceback": traceback.format_exc()})
    pipe.send(None)


def run_stage(stage: Stage, device: str, deadline: float) -> Iterator[Row]:
    """Its rows as they come, and one more if it crashes or has not ended when time.monotonic() is `deadline`."""
    if time.monotonic() < deadline:
        ours, theirs = multiprocessing.Pipe(duplex=False)
        process = multiprocessing.get_context("spawn").Process(target=work, args=(stage, device, theirs))
        process.start()
        theirs.close()
        try:
            while ours.poll(max(0, deadline - time.monotonic())):
                if (row := ours.recv()) is None:
                    return process.join(5)
                yield row
        except EOFError:
            process.join(5)
            yield {"status": "FAILED", "text": f"its process ended with code {process.exitcode}"}
            return
        finally:
            process.kill()
            process.join(5)
    yield {"status": "NO TIME", "text": "it did not end in time"}


def line(row: Row) -> str:
    return f"{row['status']:8}{row['stage']}: {row['text']}"


def main(argv: list[str]) -> None:
    started, cfg = time.monotonic(), configure(CheckConfig, argv)
    rt = Runtime(DeviceOptions(device=cfg.device))
    os.environ.update(TRITON_INTERPRET=str(int(not rt.cuda)), NANOCOPE_TUNE="0", OMP_NUM_THREADS="1")
    os.environ.setdefault("TRITON_CACHE_DIR", str(Path.home() / ".triton/cache"))  # torch.compile would move it
    obstacle = dispatch.obstacle(Variant(rt.device, torch.bfloat16, head_size=64, npos=16))
    require(not obstacle, f"{obstacle}, so there are no kernels to check. Training takes the eager path")
    require(rt.gpu is None or rt.gpu.can_compile, "Triton needs a C compiler and Python's headers; install them")

    facts = environment(rt.device) | {"cuda": torch.version.cuda}
    heading = ("" if rt.cuda else f"{REHEARSAL}\n") + ", ".join(f"{key} {value}" for key, value in facts.items())
    print(heading, flush=True)
    report: dict[str, Any] = {"verdict": "unfinished", "gpu": rt.cuda, "environment": facts, "rows": []}
    lock = threading.Lock()

    def save() -> None:
        draft = Path(f"{cfg.json}.tmp")
        draft.write_text(json.dumps(report, indent=1) + "\n")
        draft.replace(cfg.json)

    def follow(deadline: float, name: str, stage: Stage) -> None:
        for row in run_stage(stage, str(rt.device), deadline):
            with lock:
                report["rows"].append({"stage": name, "second": round(time.monotonic() - started), **row})
                save()
                print(f"{time.monotonic() - started:4.0f} s  {row['status']:8}{name}", flush=True)

    save()
    at_once = max(1, min(os.cpu_count() or 1, int(rt.memory / 4e9)))
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(at_once) as pool:
        for share, stages in plan(rt, cfg.heads, Path(folder)):
            list(pool.map(partial(follow, started + share * cfg.seconds), stages, stages.values()))

    statuses = {row["status"] for row in report["rows"]}
    verdict = "FAILED" if "FAILED" in statuses else "INCOMPLETE" if "NO TIME" in statuses else "PASSED"
    report["verdict"] = verdict if rt.cuda else f"REHEARSAL {verdict}"
    save()
    print("", heading, *map(line, report["rows"]), report["verdict"], sep="\n")
    require(verdict != "FAILED", f"a row failed; {cfg.json} has its figures or its traceback")
    require(verdict != "INCOMPLETE", "time ran out. Run it again: what has been compiled is kept, so it gets further")


if __name__ == "__main__":
    run(main)
