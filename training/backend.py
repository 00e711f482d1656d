"""Which attention back end a model will use on a device, and why. Asking before torch.compile lets it be tuned."""

import torch

from nanocope.cli.errors import UserError, require
from nanocope.kernels import dispatch
from nanocope.kernels.self_check import Variant
from nanocope.model import ModelOptions


def attention_backend(options: ModelOptions, device: torch.device, dtype: torch.dtype) -> dispatch.Choice:
    """On a GPU this tunes the kernels and checks them. With attn=triton, a failed check is an error."""
    if "cope" not in options.pos:
        return dispatch.Choice("sdpa", f"pos={options.pos}")
    if options.needs_reference:
        return dispatch.Choice("reference", "no fast path fits this variant, so memory grows with T × T")
    require_possible(options, device, dtype)
    choice = dispatch.choose(options.attn, training_variant(options, device, dtype))
    if choice.fault and options.attn == "triton":
        raise UserError(
            f"attn=triton failed its self-check: {choice.fault}.\n"
            "Pass --attn=eager, which is slower, and report the table that `make gpu-check` prints"
        )
    return choice


def require_possible(options: ModelOptions, device: torch.device, dtype: torch.dtype) -> None:
    """Refuse attn=triton where it cannot run. This launches nothing."""
    if options.attn == "triton" and "cope" in options.pos:
        problem = dispatch.obstacle(device, dtype, options.head_size)
        require(not problem, f"attn=triton cannot run: {problem}. Use auto or eager")


def training_variant(options: ModelOptions, device: torch.device, dtype: torch.dtype) -> Variant:
    """What the layers ask of the op on a window of block_size tokens. Any other call is checked when it comes."""
    has_table = options.cope_kind != "alibi"
    table_in_z = has_table and options.pos == "cope+rope"  # it needs the queries as they were before RoPE
    corrected = bool(options.length_correction) and options.block_size > (options.train_length or options.block_size)
    return Variant(
        device,
        dtype,
        options.head_size,
        options.npos,
        gate_keys=options.cope_gate != "keys",
        grouped=options.n_kv_head not in (None, options.n_head),
        pos_emb=has_table and not table_in_z,
        z_extra=not has_table or table_in_z or corrected,
        needs_dz=table_in_z,
        first_key=options.mask_documents or 0 < (options.window or 0) < options.block_size,
        reach=bool(options.cope_reach),
    )
