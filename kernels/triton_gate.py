"""The lines that kernels/gate.py writes for `cope.gate`, as a function that the Triton kernels can call."""

import functools
import hashlib
import linecache
import re
from pathlib import Path
from typing import Any

import triton
import triton.language as tl

from nanocope.kernels.triton_tile import LOG2E  # noqa: F401 (the gate's lines read it)

inf = tl.constexpr(float("inf"))


@triton.jit
def sigmoid2(PTX: tl.constexpr, x2: tl.tensor) -> tl.tensor:
    """The sigmoid of a base-2 logit."""
    y = 1 + tl.exp2(-x2)
    if PTX:  # good to one unit in the last place, without the range checks of a division
        return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [y], tl.float32, True, 1)
    else:
        return 1 / y


@functools.cache
def in_triton(source: str) -> Any:
    """A function from base-2 logits to the gates and their slopes. What a kernel does not use is compiled out."""
    source = re.sub(r"\b(exp|log|where|zeros_like)\(", r"tl.\1(", source)
    source = source.replace("sigmoid(x)", "sigmoid2(PTX, x2)")
    source = re.sub(r"sigmoid\((.*?)\)", r"sigmoid2(PTX, \1 * LOG2E)", source)
    source = re.sub(r"sigmoid_slope\((\w+)\)", r"(\1 - \1 * \1)", source)
    # Triton's cache knows a constant function only by its name.
    name = "gate_" + hashlib.sha256(source.encode() + Path(__file__).read_bytes()).hexdigest()[:16]
    lines = [f"def {name}(x2, PTX: tl.constexpr):", "x = x2 * (1 / LOG2E)", *source.splitlines(), "return g, slope\n"]
    text = "\n    ".join(lines)
    linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name  # where Triton reads the source
    exec(compile(text, name, "exec"), globals())
    return triton.jit(globals()[name])
