"""Our GPT as a model of transformers'. Exported folders import its two classes from here, so their names must stay."""

from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from transformers.modeling_outputs import CausalLMOutputWithPast

from nanocope.cli.errors import require
from nanocope.hf.pretrained import first_names
from nanocope.model import GPT, GPTConfig, KVCache

NOT_IMPLEMENTED = "inputs_embeds", "position_ids", "output_attentions", "output_hidden_states"


class Config(transformers.PretrainedConfig):
    """Its `model_args` are those of a checkpoint."""

    model_type = "nanocope"


class BorrowedCache(KVCache):
    """Keeps our tensors in transformers' cache, which beam search reorders and assisted decoding crops."""

    def __init__(self, theirs: Any) -> None:
        super().__init__()
        require(
            isinstance(theirs, transformers.DynamicCache), f"{type(theirs).__name__} does not fit; use DynamicCache"
        )
        self.theirs, self.length = theirs, theirs.get_seq_length()
        self.slots: dict[str, int] = {}  # each tensor stands as the keys of a layer that has no values

    def update(self, name: str, start: int, new: Tensor) -> Tensor:
        slot = self.slots.setdefault(name, len(self.slots))
        if slot == len(self.theirs.layers):
            self.theirs.layers.append(transformers.cache_utils.DynamicLayer())
        return self.theirs.update(new, new[..., :0], slot)[0]

    def find_document_start(self, idx: Tensor, eot: int) -> None:
        """From the earlier tokens, which are kept like keys so that they follow their rows."""
        ends = self.update("is eot", self.length, (idx == eot).float()[:, None, :, None])[:, 0, : self.length, 0]
        if self.length:
            self.document_start = (ends.long() * torch.arange(1, self.length + 1, device=idx.device)).amax(1, True)


class ForCausalLM(transformers.PreTrainedModel, transformers.GenerationMixin):
    config_class = Config

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.gpt = GPT(GPTConfig(**config.model_args))
        self.register_state_dict_post_hook(keep_first_names)
        self.post_init()

    def get_input_embeddings(self) -> torch.nn.Module:
        return self.gpt.wte

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        cache: Any = None,
        past_key_values: Any = None,  # the older name of `cache`
        use_cache: bool | None = None,
        logits_to_keep: int = 0,
        **options: Any,
    ) -> CausalLMOutputWithPast:
        config = self.gpt.config
        for name in NOT_IMPLEMENTED:
            require(options.get(name) is None or options[name] is False, f"a nanocope model does not take {name}")
        idx = input_ids.masked_fill(input_ids == config.vocab_size, 0)  # the pad token of a vocabulary without eot

        theirs = cache if past_key_values is None else past_key_values
        if theirs is None and (use_cache or (use_cache is None and not self.training)):
            theirs = transformers.DynamicCache()
        ours = None if theirs is None else BorrowedCache(theirs)
        if ours is not None and config.mask_documents and config.eot is not None:
            ours.find_document_start(idx, config.eot)

        hidden = self.gpt.hidden(idx, ours, left_padding(attention_mask))
        logits = F.linear(hidden[:, -logits_to_keep:], self.gpt.head_weight)
        loss = None
        if labels is not None:
            scored = logits[..., : config.n_tokens].contiguous()  # without padding ids
            loss = self.loss_function(scored, labels, scored.size(2), **options)
        return CausalLMOutputWithPast(loss, logits, theirs)


def left_padding(attention_mask: Tensor | None) -> Tensor | None:
    """Its length in each row, (B, 1). Padding on the right needs no mask, since no earlier token sees it."""
    if attention_mask is None:
        return None
    require(attention_mask.ndim == 2, "attention_mask must be (batch, tokens)")
    is_first = F.pad(attention_mask.long(), (1, 0)).diff(dim=1) > 0
    require(is_first.sum(1).max() <= 1, "attention_mask has a gap between tokens; pad on the left to generate")
    padding = is_first.long().argmax(1, keepdim=True)
    return padding if padding.any() else None


def keep_first_names(model: ForCausalLM, weights: dict[str, Tensor], prefix: str, _: Any) -> None:
    """safetensors holds a tensor under one name only."""
    for name, first in first_names(model.gpt).items():
        if name != first:
            del weights[f"{prefix}gpt.{name}"]
