"""The Triton kernels run on the GPU if there is one that they support, and else in Triton's interpreter."""

import os

import numpy as np
import pytest
import torch

if not (torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0)):
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import
os.environ["NANOCOPE_TUNE"] = "0"  # on a GPU, every size in the tests would be tuned

pytest.register_assert_rewrite("support", "test_data_support")


@pytest.fixture
def device():
    return "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"


@pytest.fixture
def launcher(monkeypatch):
    """The module kernels.triton_launch. If it is interpreted, the interpreter rounds as a GPU does."""
    triton = pytest.importorskip("triton")
    import triton.language as tl
    from triton.runtime import interpreter

    from nanocope.kernels import triton_launch

    if not triton_launch.INTERPRETED:
        return triton_launch
    if triton.__version__.startswith("3.6") and np.lib.NumpyVersion(np.__version__) >= "2.4.0":
        pytest.skip("Triton 3.6's interpreter cannot run loops under NumPy 2.4")
    builder, cast = interpreter.InterpreterBuilder, interpreter.InterpreterBuilder.cast_impl

    def widen(x):  # NumPy has no bfloat16, so the interpreter holds its bits as integers
        data = (x.data.astype(np.uint32) << 16).view(np.float32) if x.dtype == tl.bfloat16 else x.data
        return data.astype(np.float64)

    def dot(self, a, b, acc, *_):  # tensor cores round their sums towards zero
        exact = widen(a) @ widen(b) + acc.data
        return interpreter.TensorHandle((exact.view(np.int64) & -(2**29)).view(float).astype("f"), acc.dtype)

    def cast_to_nearest(self, x, to):  # the interpreter truncates to bfloat16
        if to.scalar != tl.bfloat16:
            return cast(self, x, to)
        bits = torch.tensor(x.data).bfloat16().view(torch.uint16).numpy()
        return interpreter.TensorHandle(bits, tl.bfloat16)

    monkeypatch.setattr(builder, "create_dot", dot)
    monkeypatch.setattr(builder, "cast_impl", cast_to_nearest)
    monkeypatch.setattr(triton_launch, "INTERPRETER_DTYPES", (*triton_launch.INTERPRETER_DTYPES, torch.bfloat16))
    # Half of the interpreter's time goes on patching triton.language anew at every call of a helper.
    monkeypatch.setattr(interpreter.InterpretedFunction, "__call__", _call_helper)
    return triton_launch


def _call_helper(self, *args, **kwargs):
    """A launch patches what our helpers use. Triton's own, such as tl.sum, need it on their first call."""
    from triton.runtime import interpreter

    if not self.fn.__module__.startswith("nanocope.kernels.") and not self.rewritten_fn.get(self.fn):
        interpreter._patch_lang(self.fn)
    return self.rewrite()(*args, **kwargs)
