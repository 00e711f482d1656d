"""Compile what the launcher would launch, for GPUs that need not be there: python -m kernels.report

It prints each kernel's registers, spills and shared memory, and the machine instructions in its inner
loops beside those of plain flash attention with the same tiles. These are counts, not times.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from nanocope.kernels import triton_launch
from nanocope.kernels.plain_flash import flash_kernel

_SHARED_LIMITS = {  # bytes per block
    "sm_80": 166_912,
    "sm_86": 101_376,
    "sm_89": 101_376,
    "sm_90": 232_448,
    "sm_100": 232_448,
    "sm_120": 101_376,
    "gfx942": 65_536,
}
_OPTIONS = ("gate_keys", "z_extra", "first_key", "reach")  # each compiles more code in
_VARIANTS = [  # dtype, head size, npos, options: each column of the tile table at its largest, and more
    ("bfloat16", 64, 64, ()),
    ("bfloat16", 64, 64, _OPTIONS),
    ("bfloat16", 64, 512, ("first_key",)),
    ("bfloat16", 128, 64, ()),
    ("float16", 128, 512, _OPTIONS),
    ("float16", 24, 64, ("gate_keys", "reach")),
    ("float32", 64, 64, _OPTIONS),
    ("float32", 128, 64, _OPTIONS),
]
_YARDSTICKS = {
    "band diagonal": "flash forward",
    "band forward": "flash forward",
    "far forward": "flash forward",
    "far dq": "flash dq",
    "far dk dv": "flash dk dv",
}


class _Case(NamedTuple):
    target: str
    dtype: str
    head_size: int
    npos: int
    options: tuple[str, ...]


def _expand(text: str) -> list[_Case]:
    """The cases that a command-line argument stands for."""
    if text in _SHARED_LIMITS:
        return [_Case(text, *variant) for variant in _VARIANTS]
    options = "|".join(_OPTIONS)
    match = re.fullmatch(rf"(\w+),(bfloat16|float16|float32),([1-9]\d*),([1-9]\d*)((?:,(?:{options}))*)", text)
    if not match or match[1] not in _SHARED_LIMITS or int(match[3]) > 128:
        raise ValueError(f"{text!r} is no case: see --help. The targets are {', '.join(_SHARED_LIMITS)}")
    return [_Case(match[1], match[2], int(match[3]), int(match[4]), tuple(match[5].split(",")[1:]))]


@contextmanager
def compile_only(target: str) -> Iterator[list]:
    """Within this, a launch compiles for `target`, runs nothing, and joins the list."""
    gpu = GPUTarget("cuda", int(target[3:]), 32) if target.startswith("sm_") else GPUTarget("hip", target, 64)
    driver = SimpleNamespace(
        get_current_device=lambda: target, get_current_stream=lambda _: 0, get_current_target=lambda: gpu
    )
    compiled, run = [], triton.JITFunction.run

    def compile_it(kernel: Any, *args: Any, **kwargs: Any) -> None:
        compiled.append(run(kernel, *args, **kwargs | {"warmup": True}))

    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(triton.JITFunction, "run", compile_it),
    ):
        yield compiled


def _read_nvidia(kernel: Any) -> tuple[int, int, list[tuple[str, str]]]:
    """Registers, spilled bytes, and the code as (label, instruction)."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", file.name]
        text = subprocess.check_output(command, text=True, stderr=subprocess.STDOUT)
    registers, spills = re.findall(r"REG:(\d+) STACK:(\d+)", text)[0]
    code = [(hex(int(at, 16)), line) for at, line in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?) *[;&?]", text)]
    return int(registers), int(spills), code


def _read_amd(kernel: Any) -> tuple[int, int, list[tuple[str, str]]]:
    text = kernel.asm["amdgcn"]
    registers, spills = (re.findall(rf"; {key}: (\d+)", text)[0] for key in ("TotalNumVgprs", "ScratchSize"))
    text = re.sub(r"(?m)\s*;.*|^\t\..*|^\.Ltmp.*", "", text)  # comments, directives and debugging labels
    return int(registers), int(spills), re.findall(r"(?m)^(?:(\.LBB\w+):\s*)?\t(\w.*)", text)


def _inner_loops(code: list[tuple[str, str]]) -> list[list[str]]:
    """The bodies of the innermost loops that take an exponential, which only those over pairs do."""
    index = {label: i for i, (label, _) in enumerate(code)}
    exponentials = [i for i, (_, line) in enumerate(code) if re.search("MUFU.EX2|v_exp_f32", line)]
    jumps = [(i, line.split()[-1]) for i, (_, line) in enumerate(code) if re.search("BRA|s_c?branch", line)]
    loops = [range(index[label], i + 1) for i, label in jumps if index.get(label, i) < i]
    end = max(i for i, (_, line) in enumerate(code) if re.search("EXIT|s_endpgm", line))  # slow paths follow
    loops = [loop for loop in loops if end not in loop and any(i in loop for i in exponentials)]
    inner = [a for a in loops if not any(len(b) < len(a) and b[0] in a for b in loops)]
    return [[code[i][1] for i in loop] for loop in inner]


def _compile(case: _Case, flash: bool) -> tuple[triton_launch.Tiles, list]:
    """The three kernels, then flash attention's. Lengths and head counts are not compiled in, so small inputs serve."""
    dtype = getattr(torch, case.dtype)
    q, k, v, k_gate = torch.empty(1, 128, 4, 16, case.head_size, dtype=dtype).permute(2, 0, 3, 1, 4)
    z = torch.empty(1, 16, 128, case.npos)
    optional = {"gate_keys": k_gate, "z_extra": z, "first_key": torch.zeros(1, 128, dtype=torch.int64), "reach": 100}
    given: dict[str, Any] = {name: value if name in case.options else None for name, value in optional.items()}
    pos_emb = torch.empty(case.npos, case.head_size)
    inputs = q, k, v, given["gate_keys"], pos_emb, given["z_extra"], given["first_key"], 0.125, given["reach"]
    with compile_only(case.target) as compiled:
        tiles = triton_launch.default_tiles(case.head_size, dtype, triton_launch.current_arch(q.device))
        out, stats = triton_launch.forward(*inputs)
        triton_launch.backward(out, out, stats, *inputs, needs_dz="z_extra" in case.options)
        constants, options = triton_launch.configure(q, tiles)
        for loop in ("forward", "dk dv", "dq") if flash else ():
            flash_kernel[(1,)](q, k, v, out, z, z, out, q.stride(2), 128, 0.125, loop, constants, **options)
    return tiles, compiled


def _measure(case: _Case) -> Iterator[dict]:
    """One row per inner loop. Flash attention has no table and no options, so one yardstick per head size is enough."""
    tiles, compiled = _compile(case, flash=case.npos == 64 and not case.options)
    loops = [["band diagonal", "band forward", "far forward"], ["far dq", "band backward"], ["far dk dv"]]
    loops += [["flash forward"], ["flash dk dv"], ["flash dq"]]
    if "first_key" in case.options:
        loops[0].insert(2, "masked forward")
        loops[1].insert(0, "masked dq")
    steps = {"band diagonal": tiles.forward_band, "band forward": tiles.forward_band, "band backward": tiles.band}
    for names, kernel in zip(loops, compiled, strict=False):
        registers, spills, code = (_read_nvidia if case.target.startswith("sm_") else _read_amd)(kernel)
        tensor_memory = getattr(kernel.metadata, "tmem_size", None) or 0  # sm_100 has 512 columns
        for loop, body in zip(names, _inner_loops(code), strict=True):
            pairs = tiles.block * steps.get(loop, tiles.far)
            yield case._asdict() | {
                "loop": loop,
                "registers": registers,
                "spills": spills,
                "shared": kernel.metadata.shared,
                "fits": kernel.metadata.shared <= _SHARED_LIMITS[case.target] and tensor_memory <= 512,
                "instructions": round(len(body) * 64 * 64 / pairs * tiles.warps / 4),
                "tensor_core": sum(bool(re.search("MMA|v_mfma", line)) for line in body),
                "opcodes": Counter(re.sub(r"^@\S+ ", "", line).split()[0] for line in body),
            }


def _print(rows: list[dict]) -> None:
    print("\n{target}, {dtype}, head size {head_size}, npos {npos}".format(**rows[0]), *rows[0]["options"], sep=", ")
    print(f"  {'loop':14} registers  spills  shared  tensor core  per 64 x 64 pairs  over flash")
    instructions = {row["loop"]: row["instructions"] for row in rows}
    for row in rows:
        flash = instructions.get(_YARDSTICKS.get(row["loop"]))
        print(
            "  {loop:14} {registers:9} {spills:7} {shared:7} {tensor_core:12} {instructions:18}".format(**row)
            + (f"{row['instructions'] / flash:12.2f}" if flash else "")
            + ("" if row["fits"] else "  DOES NOT FIT"),
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "cases",
        nargs="*",
        metavar="TARGET[,DTYPE,HEAD_SIZE,NPOS[,OPTION...]]",
        help=f"as in sm_90,bfloat16,64,64,reach. The options are {', '.join(_OPTIONS)}.\n"
        f"A bare target stands for {len(_VARIANTS)} cases; the default is every target",
    )
    parser.add_argument("--json", metavar="FILE", help="also write the rows here, with each loop's opcodes")
    args = parser.parse_args()
    if triton_launch.INTERPRETED:
        parser.error("the interpreter compiles nothing: unset TRITON_INTERPRET")
    try:
        cases = [case for text in args.cases or _SHARED_LIMITS for case in _expand(text)]
    except ValueError as error:
        parser.error(str(error))

    print(f"Triton {triton.__version__}, compiled only. Spills and shared memory are in bytes.")
    rows = []
    for case in cases:
        rows.append(list(_measure(case)))
        _print(rows[-1])
    if args.json:
        Path(args.json).write_text(json.dumps(sum(rows, [])))
    if not all(row["fits"] for row in sum(rows, [])):
        sys.exit("error: a kernel does not fit its card: change TILES in kernels/triton_launch.py")


if __name__ == "__main__":
    main()
