"""Compile the kernels for a GPU that need not be there, and read their machine code. These are counts, not times.

python -m experiments.compile_report --arch=90 --head_size=64 --given=k_gate,first_key
"""

import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from nanocope import cope
from nanocope.cli.errors import require, run
from nanocope.configurator import configure
from nanocope.kernels import gate, self_check, triton_launch
from nanocope.kernels.tiles import candidates


@dataclass
class Config:
    arch: int = 90  # 80 is an A100, 86 and 89 are RTX 30 and 40, 90 is an H100, 100 a B200 and 120 an RTX 50
    dtype: Literal["bfloat16", "float16", "float32"] = "bfloat16"
    head_size: int = 64
    npos: int = 64
    given: str = ""  # optional arguments, each of which compiles more code in: k_gate,q_pos,first_key,reach,power


class Loop(NamedTuple):
    instructions: int  # of one thread, scaled to 64 × 64 pairs on four warps
    in_flight: int | None  # groups of copies that are under way while it computes; None if it is not pipelined
    registers: int  # this and the rest are its kernel's
    spilled: int  # bytes
    shared: int  # bytes


@contextmanager
def compile_only(arch: int | str) -> Iterator[list]:
    """Within this, a launch compiles for `arch`, runs nothing, and joins the list."""
    gpu = GPUTarget("cuda", arch, 32) if isinstance(arch, int) else GPUTarget("hip", arch, 64)
    driver = SimpleNamespace(
        get_current_device=lambda: arch, get_current_stream=lambda _: 0, get_current_target=lambda: gpu
    )
    compiled, launch = [], triton.JITFunction.run

    def compile_it(kernel: Any, *args: Any, **kwargs: Any) -> None:
        compiled.append(launch(kernel, *args, **kwargs | {"warmup": True}))

    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(triton.JITFunction, "run", compile_it),
    ):
        yield compiled


def loops(cfg: Config) -> dict[str, Loop]:
    given = dict.fromkeys(filter(None, cfg.given.split(",")), True)
    dtype, source = getattr(torch, cfg.dtype), gate.translate(cope.gate)
    call, dout = self_check.inputs(
        self_check.Variant(torch.device("cpu"), dtype, cfg.head_size, cfg.npos, **given), source
    )
    with compile_only(cfg.arch) as compiled:
        out, stats = triton_launch.forward(call.to(dtype), source)
        if "power" not in given:
            triton_launch.backward(call.to(dtype), source, dout, out, stats)

    # Each kernel's loops, in the order of its source, with their keys per step.
    tiles = candidates(cfg.arch, dtype, cfg.head_size)[0]
    forward = {"diagonal forward": tiles.forward_band, "band forward": tiles.forward_band}
    forward |= {f"{name} forward": tiles.far for name in ("power", "first_key") if name in given}
    backward = {"first_key dq": tiles.far} if "first_key" in given else {}
    backward |= {"far dq": tiles.far, "band backward": tiles.band, "diagonal backward": tiles.band}
    kernels = [forward | {"far forward": tiles.far}, backward, {"far dk dv": tiles.far}]

    found = {}
    for steps, kernel in zip(kernels, compiled, strict=False):
        text = _disassemble(kernel.asm["cubin"])
        registers, spilled = map(int, re.findall(r"REG:(\d+) STACK:(\d+)", text)[0])
        lines = re.search(r"pairs\[(\d+)\]", kernel.asm["ptx"])
        shared = kernel.metadata.shared + (8 * int(lines[1]) if lines else 0)
        for (name, keys), body in zip(steps.items(), _inner_loops(text), strict=True):
            waits = [int(n, 16) for n in re.findall(r"DEPBAR.LE SB0, (\w+)", " ".join(body))]
            instructions = round(len(body) * 64 * 64 / (tiles.block * keys) * tiles.warps / 4)
            found[name] = Loop(instructions, min(waits, default=None), registers, spilled, shared)
    return found


def _disassemble(cubin: bytes) -> str:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "kernel.cubin")).write_bytes(cubin)
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", path]
        return subprocess.check_output(command, text=True, stderr=subprocess.STDOUT)


def _inner_loops(text: str) -> list[list[str]]:
    """The bodies of the innermost loops that take an exponential, which only those over pairs do."""
    code = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(.*?) *[;&?]", text)  # an instruction is 16 bytes
    end = max(i for i, line in enumerate(code) if "EXIT" in line)  # slow paths follow
    jumps = [(int(line.split()[-1], 16) // 16, i) for i, line in enumerate(code[:end]) if "BRA" in line]
    spans = [(start, stop) for start, stop in jumps if any("MUFU.EX2" in line for line in code[start:stop])]
    inner = [a for a in spans if not any(b != a and a[0] <= b[0] and b[1] <= a[1] for b in spans)]
    return [code[start : stop + 1] for start, stop in inner]


def main(argv: list[str]) -> None:
    cfg = configure(Config, argv)
    require(not triton_launch.INTERPRETED, "the interpreter compiles nothing: unset TRITON_INTERPRET")
    print(f"Triton {triton.__version__}, compiled only\n{'':18}", *[f"{field:>12}" for field in Loop._fields])
    for name, loop in loops(cfg).items():
        print(f"{name:18}", *[f"{'-' if value is None else value:>12}" for value in loop])


if __name__ == "__main__":
    run(main)
