"""A model that was given CoPE is saved with a copy of this file. The package nanocope must be installed."""

import transformers

from nanocope.hf.attention import WithCoPE

# They keep transformers' names, by which its Trainer knows that they predict the next token.


class GPT2LMHeadModel(WithCoPE, transformers.GPT2LMHeadModel):
    pass


class LlamaForCausalLM(WithCoPE, transformers.LlamaForCausalLM):
    pass


class MistralForCausalLM(WithCoPE, transformers.MistralForCausalLM):
    pass


class Qwen2ForCausalLM(WithCoPE, transformers.Qwen2ForCausalLM):
    pass


class Qwen3ForCausalLM(WithCoPE, transformers.Qwen3ForCausalLM):
    pass


CLASSES = {cls.__bases__[1]: cls for cls in WithCoPE.__subclasses__() if cls.__module__ == __name__}  # theirs: ours
