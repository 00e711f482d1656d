"""Our GPT as a model of transformers'. Exports import its two classes from here, so their names must stay."""

import hashlib
import inspect
import re
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from nanocope import cope, model
from nanocope.cli.errors import require
from nanocope.model import GPT, GPTConfig, KVCache

RELEASED_CODE = "c1161f385c62"  # code_hash() of this release, which also loads the exports of all earlier ones
NOT_IMPLEMENTED = "inputs_embeds", "output_attentions", "output_hidden_states", "shift_labels"


def code_hash() -> str:
    """Of the code that computes a model, without its comments."""
    code = inspect.getsource(cope) + inspect.getsource(model) + str(cope.fingerprints())
    return hashlib.sha256(re.sub(r"\s*#.*", "", code).encode()).hexdigest()[:12]


def stamp_code(config: Any) -> None:
    """Refuse a model that other edits have computed, and record which code computes it now."""
    here = "released" if code_hash() == RELEASED_CODE else code_hash()
    require(
        getattr(config, "nanocope_code", "released") in ("released", here),
        "this model was saved with an edited cope.py or model.py, and the nanocope here has other code. Load it "
        "with the code that saved it, or delete nanocope_code from its config.json to take only its weights",
    )
    config.nanocope_code = here


def require_dynamic(cache: Any) -> None:
    fits = cache is None or isinstance(cache, transformers.DynamicCache)
    require(fits, f"CoPE cannot use a {type(cache).__name__}; leave cache_implementation at its default")


class Config(transformers.PreTrainedConfig):
    """Its `model_args` are those of a checkpoint."""

    model_type = "nanocope"


class BorrowedCache(KVCache):
    """Keeps our tensors in transformers' cache, which beam search reorders and assisted decoding crops."""

    def __init__(self, theirs: Any) -> None:
        super().__init__()
        self.theirs, self.length = theirs, theirs.get_seq_length()
        self.slots: dict[str, int] = {}  # each tensor stands as the keys of a layer that has no values

    def update(self, name: str, start: int, new: Tensor) -> Tensor:
        slot = self.slots.setdefault(name, len(self.slots))
        if slot == len(self.theirs.layers):
            self.theirs.layers.append(transformers.cache_utils.DynamicLayer())
        return self.theirs.update(new, new[..., :0], slot)[0]


class ForCausalLM(transformers.PreTrainedModel, transformers.GenerationMixin):
    config_class = Config
    supports_gradient_checkpointing = True
    gradient_checkpointing = False

    def __init__(self, config: Config, gpt: GPT | None = None) -> None:
        super().__init__(config)
        stamp_code(config)
        with torch.device("cpu"):  # not on "meta", or whatever GPT computes in __init__ and does not save is lost
            self.gpt = gpt or GPT(GPTConfig(**config.model_args))
        self.post_init()

        # A weight that several layers share, as CoPE's table may be, is saved under its first name.
        first_names: dict[int, str] = {}
        for name, weight in self.state_dict(keep_vars=True).items():
            if first_names.setdefault(id(weight), name) != name:
                self.all_tied_weights_keys[name] = first_names[id(weight)]
                self._keys_to_ignore_on_save.add(name)

        # Under label smoothing, Trainer shifts the labels only for a class that it finds in this table.
        MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[type(self).__name__] = type(self).__name__

    def initialize_weights(self) -> None:
        """GPT has done so."""

    def _move_missing_keys_from_meta_to_device(self, *_: Any, **__: Any) -> None:
        """Nothing is on "meta", and transformers would empty the buffers that are not saved."""

    def get_input_embeddings(self) -> nn.Embedding:
        return self.gpt.wte

    def set_input_embeddings(self, embeddings: nn.Embedding) -> None:
        self.gpt.wte = embeddings

    def get_output_embeddings(self) -> nn.Linear | None:
        return self.gpt.lm_head

    def set_output_embeddings(self, head: nn.Linear) -> None:
        self.gpt.lm_head = head

    def resize_token_embeddings(self, *args: Any, **options: Any) -> nn.Embedding:
        embeddings = super().resize_token_embeddings(*args, **options)
        size = len(embeddings.weight)
        self.gpt.config.vocab_size = self.gpt.config.n_tokens = size
        self.config.model_args |= {"vocab_size": size, "n_tokens": size}
        self.generation_config.suppress_tokens = None  # the padding ids of an earlier export
        return embeddings

    def prepare_inputs_for_generation(self, input_ids: Tensor, **kwargs: Any) -> dict[str, Any]:
        """Beyond its absolute positions a model reads the last block_size tokens anew, as in GPT.stream.

        transformers lets `forward`'s arguments through only if it finds the name `kwargs` here.
        """
        size, mask = self.gpt.config.block_size, kwargs.get("attention_mask")
        if self.gpt.wpe is None or input_ids.size(1) <= size:
            return super().prepare_inputs_for_generation(input_ids, **kwargs)
        mask = None if mask is None else mask[:, -size:]
        return {"input_ids": input_ids[:, -size:], "attention_mask": mask, "logits_to_keep": 1}

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        labels: Tensor | None = None,
        cache: Any = None,
        past_key_values: Any = None,  # the older name of `cache`
        use_cache: bool | None = None,
        logits_to_keep: int = 0,
        num_items_in_batch: Tensor | int | None = None,
        **options: Any,
    ) -> CausalLMOutputWithPast:
        config = self.gpt.config
        config.recompute = self.gradient_checkpointing
        for name in NOT_IMPLEMENTED:
            require(options.get(name) is None or options[name] is False, f"a nanocope model does not take {name}")
        if config.eot is None:  # then the pad token has no embedding
            input_ids = input_ids.masked_fill(input_ids == config.vocab_size, 0)

        theirs = cache if past_key_values is None else past_key_values
        require_dynamic(theirs)
        if theirs is None and not self.training and use_cache is not False:
            theirs = transformers.DynamicCache()
        ours = None if theirs is None else BorrowedCache(theirs)
        first_key = self.first_key(input_ids, attention_mask, position_ids, ours.length if ours else 0)

        if labels is None:
            hidden, _ = self.gpt(input_ids, cache=ours, first_key=first_key, return_logits=False)
            return CausalLMOutputWithPast(None, self.gpt.logits(hidden[:, -logits_to_keep:]), theirs)
        targets = F.pad(labels[:, 1:], (0, 1), value=-1).clamp(min=-1)  # transformers skips -100, and we skip -1
        logits, loss = self.gpt(input_ids, targets, ours, first_key=first_key)
        if num_items_in_batch is not None:  # Trainer takes the mean over all the batches of a step
            loss = loss * (targets >= 0).sum() / num_items_in_batch
        return CausalLMOutputWithPast(loss, logits, theirs)

    def first_key(self, idx: Tensor, mask: Tensor | None, position_ids: Tensor | None, start: int) -> Tensor | None:
        """Where each token's text begins, (B, T): after the left padding, and where position_ids restart at 0."""
        first_key, is_real = torch.zeros_like(idx), torch.ones_like(idx, dtype=torch.bool)
        if mask is not None:  # padding on the right needs nothing, since no earlier token sees it
            require(mask.ndim == 2, "attention_mask must be (batch, tokens)")
            is_first = F.pad(mask.long(), (1, 0)).diff(dim=1) > 0
            require(is_first.sum(1).max() <= 1, "attention_mask has a gap between tokens; pad on the left to generate")
            first_key += is_first.long().argmax(1, keepdim=True)
            is_real = mask[:, -idx.size(1) :].bool()
        if position_ids is not None:
            skips = (position_ids.diff() != 1) & (position_ids[:, 1:] != 0) & is_real[:, 1:] & is_real[:, :-1]
            require(not skips.any(), "position_ids must count up by one, or restart at 0")
            begins = (torch.arange(start, start + idx.size(1), device=idx.device) - position_ids) * is_real
            require(self.gpt.wpe is None or begins.min() >= 0, "with absolute positions, position_ids must start at 0")
            first_key = first_key.maximum(begins).cummax(1).values
        return first_key if first_key.any() else None
