"""CoPE as an attention function of transformers'. Saved models import WithCoPE from here, so its name must stay."""

from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.masking_utils import sdpa_mask

from nanocope import cope
from nanocope.cli.errors import require
from nanocope.hf.wrapper import require_dynamic

# config.json asks for this attention, so that plain transformers refuses the model and does not just drop the tables.
ATTENTION = "cope (pass trust_remote_code=True)"


class WithCoPE(transformers.PreTrainedModel):
    """Is mixed into one of transformers' classes."""

    _auto_class = "AutoModelForCausalLM"  # so that save_pretrained writes the class beside the weights

    def __init__(self, config: Any) -> None:
        is_same_code = config.cope["fingerprints"] in (cope.RELEASED, cope.fingerprints())
        require(is_same_code, "this model was saved with an edited cope.py; load it with the code that saved it")
        super().__init__(config)
        self.add_tables(config.cope["npos"])

    def add_tables(self, npos: int) -> None:
        self.config.cope = {"npos": npos, "fingerprints": cope.fingerprints()}
        self.config._attn_implementation = self.config.attn_implementation = ATTENTION
        for layer in self.modules():
            if type(layer).__name__.endswith("Attention"):
                layer.pos_emb = nn.Parameter(next(layer.parameters()).new_zeros(npos, layer.head_dim))
                layer.register_forward_pre_hook(before_attention, with_kwargs=True)


def before_attention(layer: Any, args: tuple[Any, ...], inputs: dict[str, Any]) -> Any:
    """A layer shows `attend` neither its cache nor RoPE's angles, but it passes on keywords that it does not know."""
    require(layer.config._attn_implementation == ATTENTION, "this model has CoPE, so leave its attn_implementation")
    require_dynamic(inputs.get("cache", inputs.get("past_key_values")))
    return args, inputs | {"rotation": inputs.get("position_embeddings")}


def attend(
    layer: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scaling: float, **inputs: Any
) -> tuple[Tensor, None]:
    require(hasattr(layer, "pos_emb"), "this model was loaded without its CoPE tables; pass trust_remote_code=True")
    q_pos = None
    if inputs["rotation"] is not None:  # turn the queries back, or they would tell the table their absolute position
        cos, sin = (part[:, None] for part in inputs["rotation"])
        a, b = q.chunk(2, -1)
        q_pos = ((q * cos + torch.cat([b, -a], -1) * sin) / (cos.square() + sin.square())).to(q.dtype)
    first_key = None if mask is None else first_keys(mask).expand(len(q), -1)
    out = cope.cope_attention(q, k, v, layer.pos_emb, q_pos=q_pos, scale=scaling, first_key=first_key)
    return out.transpose(1, 2), None


def first_keys(mask: Tensor) -> Tensor:
    """The oldest key that each query sees, (B, Tq), under a mask (B, 1, Tq, Tk) of padding, windows or packing."""
    require(mask.dtype == torch.bool and mask.size(1) == 1, "CoPE takes a mask of booleans, the same for all heads")
    Tq, Tk = mask.shape[2:]
    first_key = mask[:, 0].byte().argmax(2).cummax(1).values
    agrees = (mask == cope.visible_keys(Tq, Tk, first_key, mask.device))[:, 0].all(2)
    is_real = mask[:, 0].diagonal(Tk - Tq, 1, 2)  # padding does not see itself
    require(agrees[is_real].all(), "attention_mask has a gap between tokens; pad on the left to generate")
    return first_key


transformers.AttentionInterface.register(ATTENTION, attend)
transformers.AttentionMaskInterface.register(ATTENTION, sdpa_mask)
