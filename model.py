"""The whole model: GPT-2's block with tied embeddings, CoPE and the baseline encodings, and a KV cache."""

import math
from dataclasses import dataclass
from typing import Literal, get_args, get_type_hints

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from nanocope.cope import CoPE, alibi_slopes, choose

__all__ = ["GPT", "GPTConfig", "KVCache"]


@dataclass(kw_only=True)
class ModelOptions:
    block_size: int = 1024  # tokens in a training window; only pos=abs limits the length at inference
    n_layer: int = 12  # blocks
    n_head: int = 12  # attention heads in a block
    n_embd: int = 768  # width
    dropout: float = 0.0  # on the embeddings and residual branches, not on the attention weights
    bias: bool = False  # in the linear layers and layer norms
    init_std: float = 0.02  # deviation of the first weights; narrow models learn faster with more
    pos: str = "cope"  # cope, abs, rel, rope, alibi, none, or a sum: cope+abs, cope+rel, cope+rope
    npos: int = 64  # rows of CoPE's table; counts are capped at npos - 1, and block_size + 1 is uncapped
    rel_max: int = 63  # pos=rel treats longer distances as this one
    cope_gate: Literal["keys", "separate", "values"] = "keys"  # gates read the keys, separate keys or values
    cope_kind: Literal["table", "alibi", "mlp"] = "table"  # a count's logit comes from a table, alibi or an mlp
    cope_shared: bool = True  # one table for all layers, or one each
    cope_scaled: bool = False  # divide the position term by sqrt(head size)
    cope_every: int = 1  # CoPE in every K-th layer, from the first
    attn: Literal["auto", "triton", "eager", "reference"] = "auto"  # or triton, eager, reference
    recompute: bool = False  # activation checkpointing: less memory, about a third more work

    def __post_init__(self) -> None:
        self.at_least(1, "block_size", "n_layer", "n_head", "n_embd", "npos", "rel_max", "cope_every")
        self.below_one("dropout", "init_std")
        for key, kind in get_type_hints(ModelOptions).items():
            if get_args(kind) and getattr(self, key) not in get_args(kind):
                raise ValueError(f"{key} must be one of {', '.join(get_args(kind))}, not {getattr(self, key)!r}")
        known = "cope", "abs", "rel", "rope", "alibi", "none", "cope+abs", "cope+rel", "cope+rope"
        if self.pos not in known:
            raise ValueError(f"pos must be one of {', '.join(known)}, not {self.pos!r}")
        if self.n_embd % self.n_head:
            raise ValueError(f"n_embd={self.n_embd} must be a multiple of n_head={self.n_head}")
        if "rope" in self.pos and self.n_embd // self.n_head % 2:
            raise ValueError(f"pos={self.pos} needs an even n_embd / n_head, not {self.n_embd // self.n_head}")
        if self._needs_reference and self.attn in ("triton", "eager"):
            raise ValueError(f"attn={self.attn} fits neither pos=cope+rel nor cope_kind=mlp; use attn=auto")

    def at_least(self, least: int, *keys: str) -> None:
        for key in keys:
            if getattr(self, key) < least:
                raise ValueError(f"{key} must be at least {least}, not {getattr(self, key)}")

    def below_one(self, *keys: str) -> None:
        for key in keys:
            if not 0 <= getattr(self, key) < 1:
                raise ValueError(f"{key} must be at least 0 and below 1, not {getattr(self, key)}")

    @property
    def _needs_reference(self) -> bool:
        return self.pos == "cope+rel" or ("cope" in self.pos and self.cope_kind == "mlp")

    def attention_path(self, device: torch.device, dtype: torch.dtype) -> tuple[str, str]:
        """The back end that the model will use, and why."""
        if "cope" not in self.pos:
            return "sdpa", f"pos={self.pos}"
        if self._needs_reference:
            return "reference", "no fast path fits this variant, so memory grows with T × T"
        return choose(self.attn, device, dtype, self.n_embd // self.n_head, self.npos, self.cope_gate != "keys")


@dataclass(kw_only=True)
class GPTConfig(ModelOptions):
    vocab_size: int = 50304  # GPT-2's 50,257, padded to a multiple of 64

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(1, "vocab_size")


class KVCache:
    """Pass one to successive calls of a GPT, each with only the new tokens. It grows as needed."""

    def __init__(self) -> None:
        self.length = 0
        self._stores: dict[nn.Module, Tensor] = {}

    def _extend(self, layer: nn.Module, new: Tensor) -> Tensor:
        """Append a layer's keys and values (2 or 3, B, H, T, D), and return all that it has."""
        end = self.length + new.size(3)
        store = self._stores.get(layer, new[:, :, :, :0])
        if store.size(3) < end:
            store = self._stores[layer] = F.pad(store, (0, 0, 0, 2 * end - store.size(3)))
        store[:, :, :, self.length : end] = new
        return store[:, :, :, :end]


def rope(x: Tensor, start: int) -> Tensor:
    """Turn the pairs (i, i + D/2) of x (B, H, T, D) by angles that grow with the token's index."""
    T, D = x.shape[2:]
    rate = 10000.0 ** (torch.arange(0, D, 2, device=x.device) / -D)
    angle = torch.arange(start, start + T, device=x.device)[:, None] * rate  # (T, D/2), in float32
    cos, sin, (a, b) = angle.cos(), angle.sin(), x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1).to(x.dtype)


class _Attention(nn.Module):
    def __init__(self, config: GPTConfig, cope: CoPE | None) -> None:
        super().__init__()
        self.config, self.cope, C = config, cope, config.n_embd
        self.gate = config.cope_gate if cope else "keys"
        self.c_attn = nn.Linear(C, (4 if self.gate == "separate" else 3) * C, bias=config.bias)
        self.c_proj = nn.Linear(C, C, bias=config.bias)
        if "rel" in config.pos:
            self.rel_emb = nn.Parameter(torch.zeros(config.rel_max + 1, C // config.n_head))

    def forward(self, x: Tensor, cache: KVCache | None) -> Tensor:
        (B, T, C), H, pos = x.shape, self.config.n_head, self.config.pos
        start = cache.length if cache else 0
        q, k, v, *gate = (t.view(B, T, H, -1).transpose(1, 2) for t in self.c_attn(x).split(C, 2))  # (B, H, T, D)
        if self.gate == "values":
            gate = [v]
        plain_q = q
        if "rope" in pos:
            q, k, *gate = (rope(t, start) for t in (q, k, *gate))
        if cache:
            k, v, *gate = cache._extend(self, torch.stack([k, v, *gate]))

        bias = None
        if "rel" in pos or pos == "alibi" or (start and not self.cope):
            index = torch.arange(start + T, device=x.device)
            distance = index[start:, None] - index  # (T, Tk)
            bias = q.new_zeros(1, 1, 1, 1)
            if "rel" in pos:
                bias = (q @ self.rel_emb.T).gather(3, distance.clamp(0, self.config.rel_max).expand(B, H, -1, -1))
            if pos == "alibi":
                bias = (-alibi_slopes(H, x.device) * distance)[None].to(q.dtype)
            bias = torch.where(distance < 0, -math.inf, bias)

        if self.cope:
            y = self.cope(q, k, v, gate[0] if gate else None, plain_q, bias, self.config.attn)
        else:
            y = F.scaled_dot_product_attention(q, k, v, attn_mask=bias, is_causal=bias is None)
        return self.c_proj(y.transpose(1, 2).reshape(B, T, C))


class _MLP(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.c_fc = nn.Linear(config.n_embd, 4 * config.n_embd, bias=config.bias)
        self.c_proj = nn.Linear(4 * config.n_embd, config.n_embd, bias=config.bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.c_proj(F.gelu(self.c_fc(x), approximate="tanh"))


class _Block(nn.Module):
    def __init__(self, config: GPTConfig, cope: CoPE | None) -> None:
        super().__init__()
        self.ln_1 = nn.LayerNorm(config.n_embd, bias=config.bias)
        self.attn = _Attention(config, cope)
        self.ln_2 = nn.LayerNorm(config.n_embd, bias=config.bias)
        self.mlp = _MLP(config)
        self.drop = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, cache: KVCache | None) -> Tensor:
        x = x + self.drop(self.attn(self.ln_1(x), cache))
        return x + self.drop(self.mlp(self.ln_2(x)))


class GPT(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.config = c = config
        self.wte = nn.Embedding(c.vocab_size, c.n_embd)  # the output layer too
        self.wpe = nn.Embedding(c.block_size, c.n_embd) if "abs" in c.pos else None
        self.drop = nn.Dropout(c.dropout)
        self.h = nn.ModuleList()
        cope = None
        for layer in range(c.n_layer):
            counts = "cope" in c.pos and layer % c.cope_every == 0
            if counts and not (cope and c.cope_shared):
                cope = CoPE(c.n_embd // c.n_head, c.npos, c.cope_kind, c.cope_scaled)
            self.h.append(_Block(c, cope if counts else None))
        self.ln_f = nn.LayerNorm(c.n_embd, bias=c.bias)

        for name, module in self.named_modules():  # GPT-2's start: residual branches shrink with depth
            if isinstance(module, nn.Linear | nn.Embedding):
                depth = 2 * c.n_layer if name.endswith("c_proj") else 1
                nn.init.normal_(module.weight, std=c.init_std / math.sqrt(depth))
            if isinstance(module, nn.Linear) and c.bias:
                nn.init.zeros_(module.bias)

    def forward(
        self, idx: Tensor, targets: Tensor | None = None, cache: KVCache | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Logits (B, T, vocab_size) for idx (B, T), and the mean loss over the targets that are not -1."""
        start = cache.length if cache else 0
        end = start + idx.size(1)
        x = self.wte(idx)  # (B, T, C)
        if self.wpe is not None:
            if end > self.config.block_size:
                raise ValueError(f"pos={self.config.pos} takes {self.config.block_size} tokens at most, not {end}")
            x = x + self.wpe.weight[start:end]
        x = self.drop(x)
        for block in self.h:
            if self.config.recompute and self.training and not cache:
                x = checkpoint(block, x, None, use_reentrant=False)
            else:
                x = block(x, cache)
        if cache:
            cache.length = end
        logits = F.linear(self.ln_f(x), self.wte.weight)
        if targets is None:
            return logits, None
        return logits, F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=-1)
