"""Whether the Triton kernels can run here, and whether they give the right answer when they do."""

import functools
import importlib.util
import os
import warnings
from types import ModuleType
from typing import NamedTuple

import torch

from nanocope.kernels import eager

# The largest ‖got - ref‖ / ‖ref‖ allowed against float64, for the output and every gradient.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 3e-3, torch.bfloat16: 2e-2}


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


class Choice(NamedTuple):
    name: str  # of the back end
    reason: str
    fault: str | None = None  # why the kernels failed their self-check, if they did


def choose(impl: str, device: torch.device, dtype: torch.dtype, head_size: int, npos: int, gate_keys: bool) -> Choice:
    if impl not in ("auto", "triton", "eager", "reference"):
        raise ValueError(f"impl must be auto, triton, eager or reference, not {impl!r}")
    problem = obstacle(device, dtype, head_size)
    if impl == "triton" and problem:
        raise ValueError(f"triton attention cannot run: {problem}. Use auto or eager")
    if impl != "auto":
        return Choice(impl, "as asked, in the interpreter" if impl == "triton" and interpreting() else "as asked")
    if problem:
        return Choice("eager", problem)
    if interpreting():
        return Choice("eager", "Triton's interpreter is for tests")
    if problem := fault(device, dtype, head_size, npos, gate_keys):
        return Choice("eager", problem, problem)
    return Choice("triton", "it matched the eager path on this GPU")


@torch.compiler.assume_constant_result
def backend_name(
    impl: str, device: torch.device, dtype: torch.dtype, head_size: int, npos: int, gate_keys: bool
) -> str:
    return choose(impl, device, dtype, head_size, npos, gate_keys).name


def obstacle(device: torch.device, dtype: torch.dtype, head_size: int) -> str | None:
    """Why the kernels cannot run, if they cannot."""
    if device.type != "cuda" and not (device.type == "cpu" and interpreting()):
        return f"Triton needs a GPU and the device is {device.type}"
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        return "Triton has no tensor cores on GPUs before Ampere"
    if dtype not in TOLERANCE:
        return f"the kernels do not take {dtype}"
    if head_size > 128:
        return f"the kernels take head sizes up to 128, not {head_size}"
    if torch.are_deterministic_algorithms_enabled():
        return "deterministic algorithms are on, and the kernels add gradients with atomics"
    return None


@functools.cache
def fault(device: torch.device, dtype: torch.dtype, head_size: int, npos: int, separate: bool) -> str | None:
    """Compare both passes with the eager path in float64, once. Warns and says why if they fail."""
    try:
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            error = _worst_error(device, dtype, head_size, npos, separate)
        allowed = TOLERANCE[dtype] if npos <= 64 else max(TOLERANCE[dtype], 1e-3)  # long sums round more
        if error <= allowed:
            return None
        problem = f"the Triton kernels differ from the eager path by {error:.1e}"
    except Exception as failure:  # the compiler's errors share no narrower class
        problem = f"the Triton kernels failed with {type(failure).__name__}: {str(failure)[-300:]}"
    warnings.warn(f"FALLING BACK TO THE SLOWER EAGER ATTENTION: {problem}", RuntimeWarning, stacklevel=2)
    return problem


def _worst_error(device: torch.device, dtype: torch.dtype, D: int, P: int, separate: bool) -> float:
    from nanocope.kernels import triton_launch

    T, scale = min(1024, 128 * (2 + P // 48)), D**-0.5  # long enough to have a far region
    generator = torch.Generator().manual_seed(0)  # leaves the run's own random numbers alone
    x = torch.randn(5, 1, 2, T, D, generator=generator, device="cpu")
    x[0, :, 1] += (2 * scale) ** 0.5  # the second head's gates are mostly shut
    x[1:3, :, 1] -= (2 * scale) ** 0.5
    q, k, gate, v, dout = x.to(dtype).double()
    z = torch.randn(1, 2, T, P, generator=generator, device="cpu")
    z = (z - z[..., -1:]).double()

    # The slope jumps at whole counts, so rows within rounding of one take no part in the gradients.
    counts = (q @ (gate if separate else k).mT * scale).sigmoid().tril().flip(-1).cumsum(-1)
    on_edge = ((counts - counts.round()).abs() < 1e-4) & (counts > 0.5) & (counts < P - 0.5)
    dout[on_edge.any(-1)] = 0

    def both_passes(backend: ModuleType, place: torch.device | str, kind: torch.dtype) -> list[torch.Tensor]:
        d, g, *qkv = (t.to(place, kind) for t in (dout, gate, q, k, v))
        inputs = *qkv, z.to(place, torch.promote_types(kind, torch.float32)), g if separate else None
        out, stats = backend.forward(*inputs, scale)
        grads = backend.backward(d, *inputs, out, stats, scale)
        return [t.cpu().double() for t in (out, *grads) if t is not None]

    pairs = zip(both_passes(triton_launch, device, dtype), both_passes(eager, "cpu", torch.float64), strict=True)
    return torch.stack([(got - ref).norm() / ref.norm().clamp(min=1e-6) for got, ref in pairs]).max().item()
