"""`cope.gate` and its derivative as a few lines of source, which run as torch in the eager path and as Triton on a GPU.

The lines go from the logits `x` to the gate `g` and its `slope`, by arithmetic and a few functions.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

# What each of torch's operations is written as. Those that end in `backward` are autograd's.
_WRITTEN: dict[str, Callable[..., str]] = {
    "add": lambda a, b: f"{a} + {b}",
    "sub": lambda a, b: f"{a} - {b}",
    "rsub": lambda a, b: f"{b} - {a}",
    "mul": lambda a, b: f"{a} * {b}",
    "div": lambda a, b: f"{a} / {b}",
    "neg": lambda a: f"-{a}",
    "reciprocal": lambda a: f"1 / {a}",
    "pow": lambda a, b: _power(a, b),
    "sqrt": lambda a: _power(a, 0.5),
    "rsqrt": lambda a: _power(a, -0.5),
    "abs": lambda a: f"where({a} < 0, -{a}, {a})",
    "sgn": lambda a: f"where({a} < 0, -1.0, where({a} > 0, 1.0, 0.0))",
    "exp": lambda a: f"exp({a})",
    "log": lambda a: f"log({a})",
    "sigmoid": lambda a: f"sigmoid({a})",
    "sigmoid_backward": lambda d, g: f"{d} * sigmoid_slope({g})".removeprefix("1.0 * "),
    "tanh": lambda a: f"2 * sigmoid(2 * {a}) - 1",
    "tanh_backward": lambda d, y: f"{d} * (1 - {y} * {y})",
    "softplus": lambda a, beta=1, top=20: f"where({beta} * {a} > {top}, {a}, log(1 + exp({beta} * {a})) / {beta})",
    "softplus_backward": lambda d, a, beta, top: f"{d} * where({beta} * {a} > {top}, 1.0, sigmoid({beta} * {a}))",
    "relu": lambda a: _clamp(a, 0.0),
    "threshold_backward": lambda d, a, low: f"where({a} > {low}, {d}, 0.0)",
    "clamp": lambda a, low=None, high=None: _clamp(a, low, high),
    "clamp_min": lambda a, low: _clamp(a, low),
    "clamp_max": lambda a, high: _clamp(a, None, high),
    "where": lambda condition, a, b: f"where({condition}, {a}, {b})",
    "masked_fill": lambda a, condition, b: f"where({condition}, {b}, {a})",
    "gt": lambda a, b: f"{a} > {b}",
    "ge": lambda a, b: f"{a} >= {b}",
    "lt": lambda a, b: f"{a} < {b}",
    "le": lambda a, b: f"{a} <= {b}",
    "eq": lambda a, b: f"{a} == {b}",
    "ne": lambda a, b: f"{a} != {b}",
    **dict.fromkeys(["logical_and", "bitwise_and"], lambda a, b: f"{a} & {b}"),
    **dict.fromkeys(["logical_or", "bitwise_or"], lambda a, b: f"{a} | {b}"),
    **dict.fromkeys(["logical_not", "bitwise_not"], lambda a: f"~{a}"),
    **dict.fromkeys(["detach", "alias", "clone"], lambda a: f"{a}"),
    "to_copy": lambda a: f"1.0 * {a}",  # a comparison's result, as numbers
    "scalar_tensor": lambda value: f"zeros_like(x) + {value}",
    "zeros_like": lambda a: "zeros_like(x)",
    "ones_like": lambda a: "zeros_like(x) + 1",
    "full_like": lambda a, value: f"zeros_like(x) + {value}",
}


def _power(base: str | float, exponent: str | float) -> str:
    if not isinstance(exponent, str) and exponent == int(exponent):  # right for a negative base too
        product = " * ".join([str(base)] * abs(int(exponent))) or "zeros_like(x) + 1"
        return product if exponent >= 0 else f"1 / ({product})"
    return f"exp({exponent} * {f'log({base})' if isinstance(base, str) else math.log(base)})"


def _clamp(a: str, low: str | float | None, high: str | float | None = None) -> str:
    """A NaN passes through."""
    raised = a if low is None else f"where({a} < {low}, {low}, {a})"
    return raised if high is None else f"where({a} > {high}, {high}, {raised})"


class _Recorder(TorchDispatchMode):
    """Writes a line for each of torch's operations, as it runs."""

    def __init__(self, names: dict[Tensor, str]) -> None:
        super().__init__()
        self.names, self.lines = names, list[str]()

    def __torch_dispatch__(self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        operation = function.__name__.partition(".")[0].strip("_")
        if any(isinstance(a, Tensor) and a not in self.names for a in args):
            raise ValueError("reads a tensor of its own, which is better passed through k_gate")
        if operation not in _WRITTEN:
            raise ValueError(f"uses {operation}, which kernels/gate.py does not translate")
        value = _WRITTEN[operation](*(self.names[a] if isinstance(a, Tensor) else a for a in args))
        result = function(*args, **kwargs or {})
        self.names[result] = f"t{len(self.lines)}"
        self.lines.append(f"{self.names[result]} = {value}")
        return result


def translate(gate: Callable[[Tensor], Tensor]) -> str:
    """The lines for `gate`. Raises a ValueError that says why, if the fast paths cannot compute it."""
    # Record it on every bfloat16 number up to 2^16.
    x = torch.arange(0x4781, dtype=torch.int16, device="cpu").view(torch.bfloat16).double()
    x = torch.cat([x, -x]).requires_grad_()
    one = torch.ones_like(x)
    with _Recorder({x: "x", one: "1.0"}) as recorder:
        try:
            g = gate(x)
        except (RuntimeError, IndexError) as error:
            raise ValueError(f"does not work on each logit alone ({str(error).splitlines()[0]})") from error
        name, lines = recorder.names.get(g, ""), recorder.lines
        is_sigmoid = any(line.startswith(f"{name} = sigmoid(") for line in lines)
        lines.append(f"g = {name if is_sigmoid else _clamp(name, 0.0, 1.0)}")  # rounding must not make a count fall
        slope = torch.autograd.grad(g, x, one)[0] if g.requires_grad else torch.zeros_like(x)
    if not name or g.shape != x.shape:
        raise ValueError("does not give a gate for each logit")
    if not (g.min() >= 0 and g.max() <= 1):
        raise ValueError(f"leaves [0, 1], for it goes from {g.min():.3g} to {g.max():.3g}")

    source = "\n".join([*lines, f"slope = {recorder.names[slope]}"])
    for ours, theirs in zip(in_torch(source, with_slope=True)(x), (g, slope), strict=True):
        if not torch.isclose(ours.double(), theirs.double(), atol=1e-6).logical_or(~theirs.isfinite()).all():
            raise ValueError("gives other values than its translation")
    return source


@functools.cache
def in_torch(source: str, with_slope: bool = False) -> Callable:
    """A function from logits to the gates, or to the gates and their slopes."""
    lines = source.splitlines()
    last = next(i for i, line in enumerate(lines) if line.startswith("g = "))
    lines = [*lines, "return g, slope"] if with_slope else [*lines[: last + 1], "return g"]
    scope: dict[str, Any] = {name: getattr(torch, name) for name in ("exp", "log", "sigmoid", "where", "zeros_like")}
    scope |= {"sigmoid_slope": lambda g: torch.addcmul(g, g, g, value=-1), "inf": math.inf}
    exec("\n    ".join(["def gate(x):", *lines]), scope)
    return scope["gate"]
