"""An export holds a copy of this file. Its model is computed by the package nanocope, which must be installed."""

from nanocope.hf import wrapper


class NanocopeConfig(wrapper.Config):
    _auto_class = "AutoConfig"


class NanocopeForCausalLM(wrapper.ForCausalLM):
    _auto_class = "AutoModelForCausalLM"
    config_class = NanocopeConfig
