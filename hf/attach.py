"""CoPE in someone else's model, in one call."""

from typing import Any

from nanocope import cope
from nanocope.cli.errors import require
from nanocope.hf import modeling_cope
from nanocope.hf.attention import WithCoPE

__all__ = ["add_cope"]


def add_cope(model: Any, npos: int = 64) -> Any:
    """Give each layer of a transformers model a table `pos_emb` of npos rows, in place. Returns the model.

    The tables start at zero, so it still computes what it did.
    """
    require(not isinstance(model, WithCoPE), "this model has CoPE already")
    classes = {cls.__bases__[1]: cls for cls in WithCoPE.__subclasses__() if cls.__module__ == modeling_cope.__name__}
    names = ", ".join(cls.__name__ for cls in classes)
    require(type(model) in classes, f"add_cope takes {names}, not {type(model).__name__}")
    require(not getattr(model.config, "add_cross_attention", False), "add_cope takes no cross-attention")
    require(isinstance(npos, int) and npos >= 1, f"npos must be a whole number from 1, not {npos!r}")
    model.__class__ = classes[type(model)]
    model.config.cope = {"npos": npos, "fingerprints": cope.fingerprints()}
    model.add_tables()
    return model
