"""Which attention back end a model trains with on a device, and why."""

import torch

from nanocope import cope
from nanocope.kernels import dispatch
from nanocope.kernels.call import Variant
from nanocope.model import ModelOptions


def attention_backend(options: ModelOptions, device: torch.device, dtype: torch.dtype) -> dispatch.Choice:
    """On a GPU this checks the kernels. A back end that was asked for by name, and cannot run, is an error."""
    if "cope" not in options.pos:
        return dispatch.Choice("sdpa", f"pos={options.pos}")
    if options.needs_reference:
        return dispatch.Choice("reference", "no fast path fits this variant")
    variant = Variant(
        device,
        dtype,
        options.head_size,
        options.npos,
        k_gate=options.cope_gate != "keys",
        q_pos=options.pos == "cope+rope" or options.cope_kind == "alibi",
        first_key=options.mask_documents or 0 < (options.window or 0) < options.block_size,
        reach=bool(options.cope_reach),
    )
    return dispatch.choose(options.attn, cope.__name__, variant)
