"""Which attention back end a model will use on a device, and why."""

import torch

from nanocope.cli.errors import UserError
from nanocope.kernels import dispatch
from nanocope.model import ModelOptions


def attention_backend(options: ModelOptions, device: torch.device, dtype: torch.dtype) -> dispatch.Choice:
    if "cope" not in options.pos:
        return dispatch.Choice("sdpa", f"pos={options.pos}")
    if options.needs_reference:
        return dispatch.Choice("reference", "no fast path fits this variant, so memory grows with T × T")
    try:
        gate_keys = options.cope_gate != "keys"
        return dispatch.choose(options.attn, device, dtype, options.head_size, options.npos, gate_keys)
    except ValueError as error:
        raise UserError(str(error)) from error
