"""The whole model: its options, GPT-2's or Llama's block, CoPE and the baseline encodings, and sampling."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from nanocope import cope
from nanocope.cli import model_checks
from nanocope.cli.errors import require
from nanocope.kernels.loss import mean_loss

__all__ = ["GPT", "GPTConfig", "KVCache"]

Encoding = Literal["cope", "abs", "rel", "rope", "alibi", "none", "cope+abs", "cope+rel", "cope+rope"]


@dataclass(kw_only=True)
class ModelOptions:
    """What a user chooses. Each field is a flag of train.py, and is saved with the model."""

    # The block
    block_size: int = 1024  # tokens in a training window; only pos=abs limits the length at inference
    n_layer: int = 12  # blocks
    n_head: int = 12  # query heads in a block
    n_kv_head: int | None = None  # key and value heads, each shared by several query heads; auto: n_head
    n_embd: int = 768  # width
    head_dim: int | None = None  # channels in a head; auto: n_embd / n_head
    qk_norm: bool = False  # RMS-normalise each head's queries and keys, with learnt gains
    norm: Literal["layer", "rms"] = "layer"  # layer or rms
    norm_eps: float = 1e-5  # added to the variance
    mlp: Literal["gelu", "gelu_exact", "swiglu", "relu2"] = "gelu"  # gelu (tanh form), gelu_exact, swiglu or relu2
    mlp_width: int | None = None  # auto: 4 × n_embd, or for swiglu two thirds of that
    tie_embeddings: bool = True  # the output layer shares the embedding's weights
    bias: bool = False  # in the blocks' linear layers and in layer norms
    dropout: float = 0.0  # on the embeddings and residual branches, not on the attention weights
    init_std: float = 0.02  # standard deviation of the initial weights; narrow models learn faster with more

    # Positions
    pos: Encoding = "cope"  # cope, abs, rel, rope, alibi, none, or a sum: cope+abs, cope+rel, cope+rope
    npos: int = 64  # rows of CoPE's table; counts are capped at npos - 1, and block_size + 1 is uncapped
    cope_gate: Literal["keys", "separate", "values"] = "keys"  # gates read the keys, separate keys or values
    cope_kind: Literal["table", "sinusoidal", "alibi", "mlp"] = "table"  # or sinusoidal, alibi, mlp
    cope_shared: bool = True  # one table for all layers, or one each
    cope_scaled: bool = False  # divide the position term by sqrt(head size)
    cope_every: int = 1  # CoPE in every K-th layer, from the first
    cope_reach: int | None = None  # a key so many tokens back is at the cap, whatever its count; auto: no bound
    rel_max: int = 63  # pos=rel treats longer distances as this one
    rope_theta: float = 10000.0  # the base of RoPE's wavelengths
    rope_factor: float = 1.0  # stretch RoPE to so many times rope_length
    rope_length: int | None = None  # the context that RoPE was first trained on; auto: train_length
    rope_scaling: Literal["yarn", "llama3"] = "yarn"  # how to stretch it: yarn or llama3
    rope_low_freq: float = 1.0  # llama3 slows the pairs that turn fewer times than this in rope_length,
    rope_high_freq: float = 4.0  # and keeps those that turn more often than this

    # Long contexts
    length_correction: bool | None = None  # for cope and rel beyond train_length; auto: on for new runs on text
    train_length: int | None = None  # auto: block_size, or a task's longest training example
    window: int | None = None  # a token sees only so many, itself included; auto: all
    mask_documents: bool = False  # no token attends across an end-of-text token

    # How it is computed
    attn: Literal["auto", "triton", "eager", "reference"] = "auto"  # or triton, eager, reference
    recompute: bool = False  # activation checkpointing: less memory, about a third more work

    def __post_init__(self) -> None:
        model_checks.check_options(self)

    @property
    def head_size(self) -> int:
        return self.head_dim or self.n_embd // self.n_head

    @property
    def needs_reference(self) -> bool:
        """No fast path fits these variants."""
        return self.pos == "cope+rel" or ("cope" in self.pos and self.cope_kind == "mlp")


@dataclass(kw_only=True)
class GPTConfig(ModelOptions):
    """The options, and what the tokenizer decides."""

    vocab_size: int = 50304  # GPT-2's 50,257, padded to a multiple of 64
    n_tokens: int | None = None  # ids from this one up are padding; None: there is none
    eot: int | None = None  # the end-of-text token
    length_correction: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        model_checks.check_vocabulary(self)


class Layout(NamedTuple):
    """Where the T tokens of one call stand in the text. It is worked out once, and every layer reads it."""

    start: int  # tokens in the cache before them
    positions: Tensor  # (B or 1, T), each one's index in its own document
    first_key: Tensor | None  # (B, T), the oldest token that padding and documents let each one see; None: all
    rotation: tuple[Tensor, Tensor] | None  # RoPE's cosines and sines, each (B or 1, 1, T, D / 2)
    extra_losses: dict[str, list[Tensor]]  # a layer may add one; each name's mean joins the loss, and is logged


class KVCache:
    """Pass one to successive calls of a GPT, each with only the new tokens. It grows as needed."""

    def __init__(self) -> None:
        self.length = 0  # tokens so far
        self.stores: dict[str, Tensor] = {}  # each (B, H_kv, at least length, D)

    def index(self, idx: Tensor) -> Tensor:
        """Where the new tokens idx (B, T) stand in the text, (T)."""
        return torch.arange(self.length, self.length + idx.size(1), device=idx.device)

    def update(self, name: str, start: int, new: Tensor) -> Tensor:
        """Write one layer's new keys or values (B, H_kv, T, D) at `start`, and return all of them so far."""
        end = start + new.size(2)
        store = self.stores.get(name, new[:, :, :0])
        if len(store) != len(new):
            raise ValueError(f"this cache holds a batch size of {len(store)}, not {len(new)}; use a new KVCache")
        if store.size(2) < end:
            store = self.stores[name] = F.pad(store, (0, 0, 0, 2 * end - store.size(2)))
        store[:, :, start:end] = new
        return store[:, :, :end]

    def attend(self, attention: "Attention", *inputs: Any) -> Tensor:
        """training/parallel.py replaces these three methods, to split a window among ranks."""
        return attention.attend(*inputs)


def lay_out(idx: Tensor, config: GPTConfig, cache: KVCache | None, first_key: Tensor | None) -> Layout:
    start = 0 if cache is None else cache.length
    index = torch.arange(idx.size(1), device=idx.device) if cache is None else cache.index(idx)

    # Positions restart after left padding, whose tokens see only themselves, and after a document's end.
    if first_key is not None:
        first_key = first_key.minimum(index)
    if config.mask_documents:
        text = idx if cache is None else cache.update("tokens", start, idx[:, None, :, None])[:, 0, :, 0]  # (B, Tk)
        ends = (text == config.eot) * torch.arange(1, text.size(1) + 1, device=idx.device)
        document_start = F.pad(ends, (1, 0)).cummax(1).values[:, index]
        first_key = document_start if first_key is None else first_key.maximum(document_start)
    positions = index[None] if first_key is None else index - first_key

    rotation = rope_rotation(positions, config) if "rope" in config.pos else None
    return Layout(start, positions, first_key, rotation, {})


# The baseline encodings. Absolute positions are one line of GPT.forward.


def rope_rotation(positions: Tensor, config: GPTConfig) -> tuple[Tensor, Tensor]:
    D, factor = config.head_size, config.rope_factor
    pair = torch.arange(D // 2, dtype=torch.float32, device=positions.device)  # half precision is far too coarse
    frequency, gain = config.rope_theta ** (2 * pair / -D), 1.0

    # To stretch the context, slow the pairs that turned seldom in training, and keep those that turned often.
    length = config.rope_length or config.train_length or config.block_size
    if factor > 1 and config.rope_scaling == "llama3":
        turns = length * frequency / (2 * math.pi)
        share = (config.rope_high_freq - turns) / (config.rope_high_freq - config.rope_low_freq)
        frequency = frequency.lerp(frequency / factor, share.clamp(0, 1))
    elif factor > 1:  # YaRN draws the lines at 32 turns and at one, and also sharpens the attention
        kept, slowed = (D / 2 * math.log(length / (2 * math.pi * turns), config.rope_theta) for turns in (32, 1))
        kept, slowed = max(math.floor(kept), 0), min(math.ceil(slowed), D - 1)
        share = (pair - kept) / max(slowed - kept, 1e-3)
        frequency, gain = frequency.lerp(frequency / factor, share.clamp(0, 1)), 1 + 0.1 * math.log(factor)

    angles = positions[:, None, :, None] * frequency
    return gain * angles.cos(), gain * angles.sin()


def rope(x: Tensor, rotation: tuple[Tensor, Tensor]) -> Tensor:
    """Turn the pairs of channels (i, i + D / 2) of x (B, H, T, D)."""
    cos, sin = rotation
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1).to(x.dtype)


def plain_attention(
    q: Tensor, k: Tensor, v: Tensor, first_key: Tensor | None, bias: cope.Bias | None, power: Tensor | None, cap: int
) -> Tensor:
    """Attention without CoPE. `power` is the length correction's, for the keys that are `cap` or more tokens back."""
    (_, H, T, D), (_, H_kv, Tk, _) = q.shape, k.shape
    if bias is None and first_key is None:  # flash attention needs no mask for a whole text, or for one token
        if Tk == T:
            return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        if T == 1:
            return F.scaled_dot_product_attention(q, k, v, enable_gqa=True)
    if first_key is None:
        first_key = q.new_zeros(1, T, dtype=torch.long)
    if bias is None:
        from nanocope.kernels import flex

        if (fused := flex.attention(q, k, v, first_key)) is not None:
            return fused
    if H_kv != H and (q.is_cuda or power is not None):  # torch 2.11 fuses no masked call with shared heads
        k, v = k.repeat_interleave(H // H_kv, 1), v.repeat_interleave(H // H_kv, 1)

    def block(rows: slice, end: int) -> Tensor:
        queries, keys, values = q[:, :, rows], k[:, :, :end], v[:, :, :end]
        distance = cope.distances(queries.size(2), end, q.device)
        mask = visible = (distance >= 0) & (torch.arange(end, device=q.device) >= first_key[:, None, rows, None])
        if bias is not None:
            added = bias(queries, end)  # (B or 1, H, rows, end)
            if power is not None:
                logits = queries @ keys.mT * D**-0.5 + added
                added = added + (cope.length_correction(logits, visible & (distance >= cap), power[:, rows]) - logits)
            mask = torch.where(visible, added, -math.inf).to(q.dtype)
        return F.scaled_dot_product_attention(queries, keys, values, mask, enable_gqa=True)

    return cope.in_blocks(block, q[:, :1] if bias is None else q, Tk)  # a mask alone serves all heads


# The layers


class Attention(nn.Module):
    def __init__(self, config: GPTConfig, layer: int, counter: cope.CoPE | None) -> None:
        super().__init__()
        self.config, self.layer = config, layer
        self.cope = counter  # None if this layer does not count
        self.window = config.window
        self.gate = config.cope_gate if counter else "keys"
        n_kv_head = config.n_kv_head or config.n_head
        self.heads = [config.n_head, n_kv_head, n_kv_head]  # of q, k and v
        if self.gate == "separate":
            self.heads.append(n_kv_head)
        self.c_attn = nn.Linear(config.n_embd, sum(self.heads) * config.head_size, bias=config.bias)
        self.c_proj = nn.Linear(config.n_head * config.head_size, config.n_embd, bias=config.bias)
        if config.qk_norm:
            self.q_norm = nn.RMSNorm(config.head_size, eps=config.norm_eps)
            self.k_norm = nn.RMSNorm(config.head_size, eps=config.norm_eps)
        if "rel" in config.pos:
            self.rel_emb = nn.Parameter(torch.zeros(config.rel_max + 1, config.head_size))

    def forward(self, x: Tensor, layout: Layout, cache: KVCache | None) -> Tensor:
        config, (B, T, _) = self.config, x.shape

        # Queries (B, H, T, D), and keys and values (B, H_kv, T, D)
        parts = self.c_attn(x).view(B, T, sum(self.heads), config.head_size).split(self.heads, 2)
        q, k, v = (part.transpose(1, 2) for part in parts[:3])
        if config.qk_norm:  # in x's dtype, which under autocast is float32
            q, k = self.q_norm(q.type_as(x)).type_as(v), self.k_norm(k.type_as(x)).type_as(v)
        k_gate = None  # the gates read k
        if self.gate == "separate":
            k_gate = parts[3].transpose(1, 2)
        elif self.gate == "values":
            k_gate = v

        q_pos = None  # CoPE's table reads q
        if layout.rotation is not None:
            q_pos = q  # turned queries would tell the table their absolute position
            q, k = rope(q, layout.rotation), rope(k, layout.rotation)
            if k_gate is not None:
                k_gate = rope(k_gate, layout.rotation)

        if cache is None:
            y = self.attend(q, k, v, k_gate, q_pos, layout)
        else:
            k, v = cache.update(f"k {self.layer}", layout.start, k), cache.update(f"v {self.layer}", layout.start, v)
            if k_gate is not None:
                k_gate = cache.update(f"k_gate {self.layer}", layout.start, k_gate)
            y = cache.attend(self, q, k, v, k_gate, q_pos, layout)
        return self.c_proj(y.transpose(1, 2).flatten(2))

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, k_gate: Tensor | None, q_pos: Tensor | None, layout: Layout
    ) -> Tensor:
        """The queries (B, H, T, D) are those of the last T of the keys' Tk tokens."""
        config, (B, _, T, _), Tk = self.config, q.shape, k.size(2)
        first_key = layout.first_key
        if self.window and Tk > self.window:
            window_start = (torch.arange(Tk - T, Tk, device=q.device) + 1 - self.window).clamp(min=0).expand(B, T)
            first_key = window_start if first_key is None else first_key.maximum(window_start)

        bias = self.distance_bias if config.pos.endswith(("rel", "alibi")) else None
        train_length = (config.train_length or config.block_size) if config.length_correction else None
        if self.cope is None:
            power = cope.correction_power(T, Tk, first_key, train_length, q.device) if "rel" in config.pos else None
            return plain_attention(q, k, v, first_key, bias, power, config.rel_max)
        reach = config.cope_reach or None
        options = dict(k_gate=k_gate, q_pos=q_pos, first_key=first_key, reach=reach, train_length=train_length)
        return self.cope(q, k, v, bias=bias, impl=config.attn, **options)

    def distance_bias(self, q: Tensor, Tk: int) -> Tensor:
        """ALiBi's fixed slope for each head, or a learnt vector for each distance: (B or 1, H, T, Tk)."""
        B, H, T, _ = q.shape
        distance = cope.distances(T, Tk, q.device)
        if self.config.pos == "alibi":
            return -cope.alibi_slopes(H, q.device) * distance
        z = q @ self.rel_emb.to(q.dtype).T  # (B, H, T, rel_max + 1)
        return z.gather(3, distance.clamp(0, self.config.rel_max).expand(B, H, T, Tk))


class MLP(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.kind, width = config.mlp, config.mlp_width or 4 * config.n_embd
        if self.kind == "swiglu":
            width = config.mlp_width or 64 * math.ceil(width * 2 / 3 / 64)  # three matrices, as many weights
            self.c_gate = nn.Linear(config.n_embd, width, bias=config.bias)
        self.c_fc = nn.Linear(config.n_embd, width, bias=config.bias)
        self.c_proj = nn.Linear(width, config.n_embd, bias=config.bias)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.c_fc(x)
        if self.kind == "gelu":
            hidden = F.gelu(hidden, approximate="tanh")
        elif self.kind == "gelu_exact":
            hidden = F.gelu(hidden)
        elif self.kind == "swiglu":
            hidden = F.silu(self.c_gate(x)) * hidden
        elif self.kind == "relu2":
            hidden = F.relu(hidden).square()
        else:
            raise ValueError(f"mlp={self.kind} has no branch in model.py")
        return self.c_proj(hidden)


def make_norm(config: GPTConfig) -> nn.Module:
    if config.norm == "rms":
        return nn.RMSNorm(config.n_embd, eps=config.norm_eps)
    return nn.LayerNorm(config.n_embd, eps=config.norm_eps, bias=config.bias)


class Block(nn.Module):
    def __init__(self, config: GPTConfig, layer: int, counter: cope.CoPE | None) -> None:
        super().__init__()
        self.ln_1 = make_norm(config)
        self.attn = Attention(config, layer, counter)
        self.ln_2 = make_norm(config)
        self.mlp = MLP(config)
        self.drop = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, layout: Layout, cache: KVCache | None) -> Tensor:
        x = x + self.drop(self.attn(self.ln_1(x), layout, cache))
        return x + self.drop(self.mlp(self.ln_2(x)))


class GPT(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.config = config
        self.wte = nn.Embedding(config.vocab_size, config.n_embd)
        self.wpe = nn.Embedding(config.block_size, config.n_embd) if "abs" in config.pos else None
        self.drop = nn.Dropout(config.dropout)
        self.h = nn.ModuleList()
        counter = None
        for layer in range(config.n_layer):
            counts = "cope" in config.pos and layer % config.cope_every == 0
            if counts and (counter is None or not config.cope_shared):
                counter = cope.CoPE(config.cope_kind, config.npos, config.head_size, config.cope_scaled)
            self.h.append(Block(config, layer, counter if counts else None))
        self.ln_f = make_norm(config)
        self.lm_head = None if config.tie_embeddings else nn.Linear(config.n_embd, config.vocab_size, bias=False)

        # GPT-2's initial weights: the residual branches shrink with depth.
        for name, module in self.named_modules():
            if isinstance(module, nn.Linear | nn.Embedding):
                depth = 2 * config.n_layer if name.endswith("c_proj") else 1
                nn.init.normal_(module.weight, std=config.init_std / math.sqrt(depth))
            if isinstance(module, nn.Linear) and module.bias is not None:
                nn.init.zeros_(module.bias)

    def forward(
        self,
        idx: Tensor,
        targets: Tensor | None = None,
        cache: KVCache | None = None,
        *,
        first_key: Tensor | None = None,
        return_logits: bool = True,
    ) -> tuple[Any, Tensor | None]:
        """Logits (B, T, vocab_size) for idx (B, T), and the mean loss over the targets that are not -1.

        first_key (B, 1) is the length of each row's left padding. With return_logits=False a whole batch's logits
        never exist. In their place come the log's figures, or without targets what `logits` reads, (B, T, C).
        """
        layout = lay_out(idx, self.config, cache, first_key)
        end = layout.start + idx.size(1)

        x = self.wte(idx)  # (B, T, C)
        if self.wpe is not None:
            if end > self.config.block_size:
                raise ValueError(f"pos={self.config.pos} takes {self.config.block_size} tokens at most, not {end}")
            x = x + self.wpe(layout.positions)
        x = self.drop(x)
        for block in self.h:
            if self.config.recompute and self.training:
                x = checkpoint(block, x, layout, cache, use_reentrant=False)
            else:
                x = block(x, layout, cache)
        x = self.ln_f(x)
        if cache is not None:
            cache.length = end

        # The output layer and the loss are the two methods below. Edit them there.
        if targets is not None:
            return mean_loss(self, x, targets, layout.extra_losses, return_logits)
        return self.logits(x) if return_logits else x, None

    def logits(self, hidden: Tensor) -> Tensor:
        """From (..., C) to (..., vocab_size). Training, evaluation and sampling all get their logits here."""
        return F.linear(hidden, self.wte.weight) if self.lm_head is None else self.lm_head(hidden)

    def token_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """What training minimises for each token, (N), from logits (N, vocab_size). Reports stay cross-entropy."""
        return F.cross_entropy(logits, targets, ignore_index=-1, reduction="none")

    @torch.no_grad()
    def stream(
        self, idx: Tensor, temperature: float = 1.0, top_k: int | None = None, first_key: Tensor | None = None
    ) -> Iterator[Tensor]:
        """Draw each row's next token (B, 1), without end. A temperature of 0 takes the likeliest."""
        require(idx.ndim == 2 and idx.numel(), f"idx must have shape (B, T) and hold a token, not {tuple(idx.shape)}")
        require(temperature >= 0, f"temperature must not be negative, and is {temperature}")
        require((top_k or 0) >= 0, f"top_k must not be negative, and is {top_k}")
        n_tokens = self.config.n_tokens or self.config.vocab_size  # padding ids are never drawn
        top_k = 1 if temperature == 0 else min(top_k or n_tokens, n_tokens)
        cache = KVCache()
        while True:
            excess = idx.size(1) - self.config.block_size
            if self.wpe is not None and excess > 0:  # absolute positions shift, so the cache is of no use
                idx, cache = idx[:, excess:], KVCache()
                first_key = None if first_key is None else (first_key - excess).clamp(min=0)
            # Not cuDNN, which plans anew for each length.
            with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
                hidden, _ = self(idx[:, cache.length :], cache=cache, first_key=first_key, return_logits=False)
            logits, candidates = self.logits(hidden[:, -1])[:, :n_tokens].float().topk(top_k)
            weights = ((logits - logits[:, :1]) / max(temperature, 1e-30)).exp()
            token = candidates.gather(1, torch.multinomial(weights, 1))
            idx = torch.cat([idx, token], 1)
            yield token

    def generate(self, idx: Tensor, max_new_tokens: int, temperature: float = 1.0, top_k: int | None = None) -> Tensor:
        """idx (B, T) with so many new tokens after it. Call `eval()` first on a model that has dropout."""
        require(max_new_tokens >= 0, f"max_new_tokens must not be negative, and is {max_new_tokens}")
        return torch.cat([idx, *itertools.islice(self.stream(idx, temperature, top_k), max_new_tokens)], 1)
