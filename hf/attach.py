"""CoPE in someone else's model, in one call."""

from typing import Any

from nanocope.cli.errors import require
from nanocope.hf.attention import WithCoPE
from nanocope.hf.modeling_cope import CLASSES

__all__ = ["add_cope"]


def add_cope(model: Any, npos: int = 64) -> Any:
    """Give each layer of a transformers model a table `pos_emb` of npos rows, in place, and return the model.

    The tables start at zero, so it still computes what it did.
    """
    require(not isinstance(model, WithCoPE), "this model has CoPE already")
    names = ", ".join(cls.__name__ for cls in CLASSES)
    require(type(model) in CLASSES, f"add_cope takes {names}, not {type(model).__name__}")
    require(not getattr(model.config, "add_cross_attention", False), "add_cope takes no cross-attention")
    require(isinstance(npos, int) and npos >= 1, f"npos must be a whole number from 1, not {npos!r}")
    model.__class__ = CLASSES[type(model)]
    model.add_tables(npos)
    return model
