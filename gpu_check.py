"""Try everything on this machine's GPU, offline and within eight minutes, and write gpu-check.json.

It needs only torch, with its Triton, and NumPy. With pytest at hand it also runs the kernels' tests. Without
a GPU it rehearses at small sizes: the kernels run in the interpreter, and are not timed.
"""

import contextlib
import importlib.util
import json
import os
import subprocess
import sys
import sysconfig
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nanocope import bench
from nanocope.cli.errors import require, run
from nanocope.kernels import dispatch, ops
from nanocope.training import logs

__all__: list[str] = []


def _device() -> torch.device:
    fit = torch.cuda.is_available() and not dispatch.obstacle(torch.device("cuda"), torch.float16, 64)
    return torch.device("cuda" if fit else "cpu")


def _accuracy(dtype: str) -> None:
    """The start-up check, over head sizes, table sizes and separate gate keys."""
    cases = [(64, 64, False), (64, 16, True), (128, 64, False), (24, 300, False)]
    for case in cases if _device().type == "cuda" else cases[1:2]:
        fault = dispatch.fault(_device(), getattr(torch, dtype), *case)
        print(f"head size, npos, separate gate keys = {case}: {fault or 'agrees'}", flush=True)
        require(not fault, "the kernels are wrong on this device")


def _both_passes(q: Tensor, k: Tensor, v: Tensor, z: Tensor, dout: Tensor) -> None:
    out, stats = ops.attention_forward(q, k, v, z, None, 0.125, "triton")
    ops.attention_backward(dout, q, k, v, z, None, out, stats, 0.125, "triton")


def _tiles() -> None:
    """Forward + backward with each candidate, on typical gates."""
    import triton

    from nanocope.kernels import triton_launch

    device = _device()
    timed = device.type == "cuda"
    for tiles in triton_launch.CANDIDATES:
        triton_launch.tiles = lambda *_, tiles=tiles: tiles  # type: ignore[misc]
        for B, H, T in [(16, 12, 1024), (4, 12, 4096)] if timed else [(1, 1, 130)]:
            q, k, v, dout = torch.randn(4, B, H, T, 64, device=device).to(torch.bfloat16 if timed else torch.float16)
            z = torch.randn(B, H, T, 64, device=device) * (torch.arange(64, device=device) < 63)

            both = partial(_both_passes, q, k, v, z, dout)
            try:
                both()
                outcome = (
                    f"{1e3 * min(bench.seconds_of(both, 10, device) for _ in range(3)):.3f} ms" if timed else "ran"
                )
            except triton.OutOfResources as error:
                outcome = f"does not fit: {error}"
            print(f"{tiles}, T = {T}: {outcome}", flush=True)


def _write_data(folder: Path) -> None:
    """Bytes of the standard library, without the preparation scripts and what they import."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    ids = np.frombuffer(b"".join(path.read_bytes() for path in files), np.uint8).astype("<u2")
    ids[:-100_000].tofile(folder / "train.bin")
    ids[-100_000:].tofile(folder / "val.bin")
    tokenizer = {"name": "byte", "vocab_size": 257, "eot": 256}
    (folder / "meta.json").write_text(json.dumps({"version": 1, "dtype": "uint16", "tokenizer": tokenizer}))


def _stage(name: str, arguments: list[str], seconds: float, interpret: bool = False) -> dict[str, Any]:
    """Each runs in its own process, since a faulty kernel can take the process with it."""
    env = os.environ | {"TRITON_INTERPRET": str(int(interpret)), "PYTHONDONTWRITEBYTECODE": "1"}
    started, status = time.monotonic(), "timed out"
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        with contextlib.suppress(subprocess.TimeoutExpired):
            options: dict[str, Any] = dict(cwd=Path(__file__).parent, env=env, stdout=output, stderr=output)
            status = (
                "failed"
                if subprocess.run([sys.executable, "-u", *arguments], timeout=seconds, **options).returncode
                else "passed"
            )
        output.seek(0)
        lines = output.read().splitlines()
    print(f"{name}: {status}", flush=True)
    return {"stage": name, "status": status, "seconds": round(time.monotonic() - started), "output": lines[-200:]}


def _checks(scratch: Path, gpu: bool) -> list[tuple[str, list[str]]]:
    """The stages that time nothing, and so can run side by side."""
    size = "--n_layer=6 --n_head=6 --n_embd=384 --block_size=1024 --max_iters=200 --attn=triton --device=cuda"
    size = size if gpu else "--n_layer=1 --max_iters=20 --attn=eager --device=cpu"
    train = f"train.py config/demo.py {size} --lr_decay_iters=200 --npos=64 --compile=True".split()
    stages = [
        (f"training with {pos}", [*train, f"--pos={pos}", f"--dataset={scratch}", f"--out_dir={scratch / pos}"])
        for pos in ("cope", "rope")
    ]
    for dtype in ("float32", "float16", "bfloat16")[: 3 if gpu else 2]:
        stages.append((f"accuracy in {dtype}", ["-c", f"import gpu_check; gpu_check._accuracy({dtype!r})"]))
    if importlib.util.find_spec("pytest") is None:
        print("tests: skipped, since this Python has no pytest")
        return stages
    pytest = ["-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/test_attention.py", "-k"]
    parts = "random and 1", "random and not 1", "bfloat16 and not random", "not bfloat16 and not random"
    for part in parts if gpu else ["test_accuracy and typical"]:  # in parts, since compiling takes the time
        stages.append((f"tests ({part})", [*pytest, f"triton and {part}"]))
    return stages


def main(argv: list[str]) -> None:
    require(not argv, "gpu_check.py takes no arguments")
    device, deadline = _device(), time.monotonic() + 460
    gpu = device.type == "cuda"
    print(f"On {logs.hardware(device)}" + ("" if gpu else ": no GPU for the kernels, so this is a rehearsal"))
    with tempfile.TemporaryDirectory() as folder:
        _write_data(scratch := Path(folder))
        checks = _checks(scratch, gpu)
        with ThreadPoolExecutor(len(checks)) as pool:
            stages = list(pool.map(lambda check: _stage(check[0], check[1], 190, not gpu), checks))

        tiles = ["-c", "import gpu_check; gpu_check._tiles()"]
        stages.append(_stage("tiles", tiles, (deadline - time.monotonic()) / 4, interpret=not gpu))
        op = "--lengths=1024,4096 --tokens=8192 --methods=sdpa,sdpa+rope,cope,compiled"
        op = op if gpu else "--lengths=256 --tokens=512 --methods=sdpa,cope"
        rows: list[dict[str, Any]] = []
        for name, flags, share in (
            ("op", f"{op} --step=False", 0.45),
            ("step", "--lengths= --methods=sdpa+rope,cope", 1),
        ):
            path = scratch / f"{name}.json"
            command = ["bench.py", *flags.split(), f"--device={device}", f"--out_dir={scratch}/cope", f"--json={path}"]
            stages.append(_stage(f"benchmark of the {name}", command, share * (deadline - time.monotonic())))
            rows += json.loads(path.read_text())["rows"] if path.exists() else []
    result = {"gpu": gpu, "environment": logs.environment(device), "stages": stages, "benchmark": rows}
    Path("gpu-check.json").write_text(json.dumps(result, indent=1) + "\n")
    print("Wrote gpu-check.json")
    require(all(stage["status"] == "passed" for stage in stages), "not every stage passed; see their output there")


if __name__ == "__main__":
    run(main)
