"""The checks of `cope_attention`'s arguments. Each error names the one at fault."""

from torch import Tensor


def check_arguments(
    q: Tensor, k: Tensor, v: Tensor, k_gate: Tensor | None, pos_emb: Tensor, first_key: Tensor | None, reach: int | None
) -> None:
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
    if pos_emb.ndim < 2 or pos_emb.shape[:-2] not in ((), (H,)) or pos_emb.size(-1) != D or not pos_emb.size(-2):
        raise ValueError(f"pos_emb must have shape (npos, {D}) or ({H}, npos, {D}), not {tuple(pos_emb.shape)}")
    if not pos_emb.is_floating_point():
        raise ValueError(f"pos_emb must have a floating dtype, not {pos_emb.dtype}")
    for name, x in (keys | {"pos_emb": pos_emb}).items():
        if x.device != q.device:
            raise ValueError(f"q and {name} must be on one device, not {q.device} and {x.device}")
