"""Earlier exports import their two classes from here."""

from nanocope.hf.wrapper import Config, ForCausalLM

__all__ = ["Config", "ForCausalLM"]
