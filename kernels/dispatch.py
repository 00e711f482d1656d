"""Which back end a call takes. Away from a CPU, the first call of each kind checks the back end that it gets."""

import functools
import importlib.util
import os
from typing import Any, NamedTuple

import torch

from nanocope.cli.errors import UserError, warn
from nanocope.kernels import edits, ops
from nanocope.kernels.call import Call, Variant, isolated

UNCHECKED = ("cpu", "meta")  # the devices on which the tests hold the eager path


class Choice(NamedTuple):
    name: str  # of the back end
    reason: str


def backend_for(call: Call, impl: str, cope: str) -> tuple[str, str]:
    """The back end's name, and the gate as it takes it. `cope` names the module that has the equations."""
    backend, gate = _constant_choice(impl, cope, *call.variant(ops.readable_rows(call), call.needs_grad, call.decoding))
    return ("reference" if call.q.numel() == 0 else backend), gate


@torch.compiler.assume_constant_result  # torch.compile runs this while it traces, and keeps the answer
def _constant_choice(impl: str, cope: str, *variant: Any) -> tuple[str, str]:
    return choose(impl, cope, Variant(*variant)).name, "" if impl == "reference" else edits.gate_source(cope)[0]


def choose(impl: str, cope: str, variant: Variant) -> Choice:
    """auto takes the fastest back end that is right, and says so if that is a slow one. A named one may refuse."""
    if impl not in ("auto", "triton", "eager", "reference"):
        raise ValueError(f"impl must be auto, triton, eager or reference, not {impl!r}")
    if impl == "reference":
        return Choice(impl, "as asked")
    gate, edit = edits.gate_source(cope)
    if edit:
        return _fall_back(impl, "reference", edit)
    no_triton = obstacle(variant)
    if impl == "triton" and no_triton:
        raise UserError(f"triton attention cannot run: {no_triton}. Use auto or eager")
    if variant.power and variant.backward:
        return Choice("reference", "only the equations differentiate the length correction")

    if variant.device.type in UNCHECKED:  # Triton's interpreter is for tests, so auto never takes it
        return Choice("triton", "as asked") if impl == "triton" else Choice("eager", "as there is no GPU")
    if impl != "eager" and not no_triton:
        if not (fault := _fault("triton", variant, gate)):
            return Choice("triton", "it passed its check on this GPU")
        no_triton = _fall_back(impl, "eager", fault).reason
    if fault := _fault("eager", variant, gate):
        return _fall_back(impl, "reference", fault)
    return Choice("eager", no_triton if impl == "auto" else "as asked")


def _fault(backend: str, variant: Variant, gate: str) -> str:
    """What is wrong with this back end, if anything. Nothing may wait for the GPU while a CUDA graph is captured."""
    key = backend, variant, gate
    if key not in _faults and not (variant.device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
        _faults[key] = isolated(lambda: _tune_and_check(*key))
    return _faults.get(key, "")


_faults: dict[tuple[str, Variant, str], str] = {}


def _tune_and_check(backend: str, variant: Variant, gate: str) -> str:
    from nanocope.kernels import self_check

    if backend == "triton" and variant.backward:
        from nanocope.kernels import tuning  # which imports Triton

        tuning.tune(variant, gate)
    return self_check.check(backend, variant, gate)


def _fall_back(impl: str, backend: str, cause: str) -> Choice:
    if impl != "auto":
        raise UserError(f"{impl} attention cannot run: {cause}. Use auto or {backend}")
    _warn_once(backend, cause)
    return Choice(backend, cause)


@functools.cache
def _warn_once(backend: str, cause: str) -> None:
    way = "the equations themselves" if backend == "reference" else "the eager path"
    warn(f"{cause}, so attention takes {way}: several times slower on a CPU, and tens of times on a GPU")


def obstacle(variant: Variant) -> str:
    """Why the kernels cannot run, if they cannot."""
    if problem := _obstacle_of(variant.device, os.environ.get("TRITON_INTERPRET") == "1"):
        return problem
    if variant.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return f"the kernels do not take {variant.dtype}"
    if variant.head_size > 128:
        return f"the kernels take head sizes up to 128, not {variant.head_size}"
    if variant.backward and torch.are_deterministic_algorithms_enabled():
        return "deterministic algorithms are on, and the kernels add gradients with atomics"
    return ""


@functools.cache
def _obstacle_of(device: torch.device, interpreting: bool) -> str:
    if device.type != "cuda" and not (device.type == "cpu" and interpreting):
        return f"Triton needs a GPU and the device is {device.type}"
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        return "Triton has no tensor cores on GPUs before Ampere"
    return ""
