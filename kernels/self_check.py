"""Does a back end give the right answer on this device? It is compared with the eager path on the CPU, in float64."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

import torch
from torch import Tensor

from nanocope.cli.errors import UserError
from nanocope.kernels import eager
from nanocope.kernels.call import Call, Variant
from nanocope.kernels.gate import in_torch
from nanocope.kernels.ops import module_of

# The largest ‖got - ref‖ / ‖ref‖ allowed against float64, for the output and every gradient.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 3e-3, torch.bfloat16: 2e-2}
RESULTS = ["out", "dq", "dk", "dv", "dpos_emb", "dk_gate", "dq_pos"]


@contextmanager
def stop_on_a_crash(backend: str, device: torch.device) -> Iterator[None]:
    """After a stray access the GPU is dead, so falling back would only let a later op take the blame."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:
        try:
            torch.ones(1, device=device).item()
        except RuntimeError:
            raise UserError(f"{backend} attention crashed the GPU ({_brief(failure)}). Use --attn=eager") from None
        raise


def _brief(failure: Exception) -> str:
    return f"{type(failure).__name__}: {' '.join(str(failure).split())[-300:]}"


def tolerance(variant: Variant) -> float:
    return max(TOLERANCE.get(variant.dtype, 0), 1e-3 if variant.npos > 64 else 1e-4)  # long sums round more


def check(backend: str, variant: Variant, gate: str) -> str:
    """What is wrong with this back end, if anything."""
    try:
        with stop_on_a_crash(backend, variant.device):
            found = errors(backend, variant, gate)
    except (UserError, torch.OutOfMemoryError):
        raise
    except Exception as failure:  # the compiler's errors share no narrower class
        return f"{backend} attention failed with {_brief(failure)}"
    allowed = tolerance(variant)
    wrong = [f"{error:.1e} in {name}" for name, error in found.items() if not error <= allowed]  # a NaN too
    return f"{backend} attention is wrong on this device, by {', '.join(wrong)}" if wrong else ""


def errors(backend: str, variant: Variant, gate: str) -> dict[str, float]:
    """The relative error of the output and of each gradient."""
    call, dout = inputs(variant, gate)

    def results(module: ModuleType, device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
        there = Call._make(x.to(device) if isinstance(x, Tensor) else x for x in call).to(dtype)
        out, *saved = [module.one_query(there, gate)] if variant.decoding else module.forward(there, gate)
        grads = module.backward(there, gate, dout.to(device, dtype), out, *saved) if variant.backward else []
        found = [out.cpu() * (dout != 0), *grads]  # without the rows that have no single right answer
        return {name: x.cpu().double() for name, x in zip(RESULTS, found, strict=False) if x is not None}

    got = results(module_of(backend), variant.device, variant.dtype)
    expected = results(eager, torch.device("cpu"), torch.float64)
    return {name: float((got[name] - x).norm() / x.norm().clamp(min=1e-6)) for name, x in expected.items()}


def inputs(variant: Variant, gate: str, Tk: int = 0) -> tuple[Call, Tensor]:
    """A call on the CPU, in which two heads share their keys, and the gradient of its output."""
    D, P = variant.head_size, min(variant.npos, 1024)  # a larger table runs the same code
    Tk = Tk or min(1024, 128 * (2 + P // 48)) + 37  # the largest tiles get a far region, and the last is ragged
    Tq = 1 if variant.decoding else Tk
    generator = torch.Generator().manual_seed(0)  # leaves the run's own random numbers alone
    q, q_pos, dout = torch.randn(3, 1, 4, Tq, D, generator=generator, dtype=torch.float32)
    k, v, k_gate = torch.randn(3, 1, 2, Tk, D, generator=generator, dtype=torch.float32)
    pos_emb = torch.randn(P, D, generator=generator, dtype=torch.float32) * D**-0.5

    # Every other head has its gates mostly shut, and so a wide band.
    q[:, 0::2, :, 0], q[:, 1::2, :, 0] = 0.0, -0.625 * D**0.5
    (k_gate if variant.k_gate else k)[..., 0] += 4.0

    own_key = torch.arange(Tk - Tq, Tk)[None]
    call = Call(q, k, v, pos_emb, scale=D**-0.5)._replace(
        k_gate=k_gate if variant.k_gate else None,
        q_pos=q_pos if variant.q_pos else None,
        first_key=(own_key >= 21) * 21 if variant.first_key else None,  # a second document starts inside a tile
        power=1 + own_key.float() / Tk if variant.power else None,
        reach=70 if variant.reach else None,
    )
    call = call.to(variant.dtype).to(torch.float64)

    # The slope jumps at whole counts, and the length correction at the cap. Rows within rounding of one are left out.
    gate_keys = (call.k if call.k_gate is None else call.k_gate).repeat_interleave(2, 1)
    counts = in_torch(gate)(call.scale * call.q @ gate_keys.mT).tril(Tk - Tq).flip(-1).cumsum(-1)
    on_a_jump = ((counts - counts.round()).abs() < 1e-4) & (counts > 0.5) & (counts < P - 0.5)
    return call, dout.to(variant.dtype).masked_fill(on_a_jump.any(-1, keepdim=True), 0)
