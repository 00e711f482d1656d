"""The checks of `cope_attention`'s arguments. Each error names the one at fault."""

from numbers import Integral

import torch
from torch import Tensor

from nanocope.kernels import dispatch


def check_tensors(q: Tensor, k: Tensor, v: Tensor, k_gate: Tensor | None, pos_emb: Tensor) -> None:
    if q.ndim != 4 or q.size(3) == 0:
        raise ValueError(f"q must have shape (B, H, Tq, D), not {tuple(q.shape)}")
    B, H, Tq, D = q.shape
    keys = {"k": k, "v": v} if k_gate is None else {"k": k, "v": v, "k_gate": k_gate}
    for name, x in keys.items():
        if x.ndim != 4 or x.shape != (B, k.size(1), k.size(2), D) or x.size(2) < Tq:
            raise ValueError(
                f"k, v and k_gate must share a shape (B, H_kv, Tk, D) with Tk >= Tq: "
                f"q is {tuple(q.shape)}, k is {tuple(k.shape)} and {name} is {tuple(x.shape)}"
            )
        if x.dtype != q.dtype or not x.is_floating_point():
            raise ValueError(f"q and {name} must share a floating dtype, not {q.dtype} and {x.dtype}")
    H_kv = k.size(1)
    if H_kv != H and (H_kv == 0 or H % H_kv != 0):
        raise ValueError(f"q's {H} heads must be a multiple of the {H_kv} heads of k and v")
    if pos_emb.ndim < 2 or pos_emb.shape[:-2] not in ((), (H,)) or pos_emb.size(-1) != D or not pos_emb.size(-2):
        raise ValueError(f"pos_emb must have shape (npos, {D}) or ({H}, npos, {D}), not {tuple(pos_emb.shape)}")
    if not pos_emb.is_floating_point():
        raise ValueError(f"pos_emb must have a floating dtype, not {pos_emb.dtype}")
    for name, x in (keys | {"pos_emb": pos_emb}).items():
        if x.device != q.device:
            raise ValueError(f"q and {name} must be on one device, not {q.device} and {x.device}")


def checked_first_key(first_key: Tensor | None, q: Tensor) -> Tensor | None:
    """As int32 or int64, which the back ends take."""
    if first_key is None:
        return None
    B, _, Tq, _ = q.shape
    if not isinstance(first_key, Tensor):
        raise ValueError(f"first_key must be a tensor of shape (B, Tq) = ({B}, {Tq}), not {type(first_key).__name__}")
    if first_key.is_floating_point() or first_key.is_complex() or first_key.dtype == torch.bool:
        raise ValueError(f"first_key must hold integers, the index of each query's oldest key, not {first_key.dtype}")
    if first_key.shape != (B, Tq):
        raise ValueError(
            f"first_key must have shape (B, Tq) = ({B}, {Tq}), not {tuple(first_key.shape)}; "
            f"to share its values, expand it"
        )
    if first_key.device != q.device:
        raise ValueError(f"q and first_key must be on one device, not {q.device} and {first_key.device}")
    if first_key.dtype != torch.int32:
        first_key = first_key.long()
    if Tq > 1 and _values_are_known(first_key):
        falls = torch.func.debug_unwrap(first_key[:, 1:] < first_key[:, :-1])  # under vmap, those of all samples
        if falls.any():
            raise ValueError("first_key must never fall along a row: no query sees further back than the one before")
    return first_key


def checked_reach(reach: int | None) -> int | None:
    if reach is None:
        return None
    if isinstance(reach, bool) or not isinstance(reach, (Integral, torch.SymInt)) or reach < 1:
        raise ValueError(f"reach must be a positive integer, or None for no bound, not {reach!r}")
    return min(int(reach), 2**30)  # as good as any larger one, and the kernels' indices have 32 bits


def _values_are_known(x: Tensor) -> bool:
    return not (torch.compiler.is_compiling() or x.is_meta or dispatch.tracing() or dispatch.capturing(x.device))
