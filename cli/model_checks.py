"""Refuse a model that cannot be built, and name the option at fault. `options` are those of model.py."""

from typing import Any

from nanocope.cli import checks
from nanocope.cli.errors import require

# Far above any real model. A slip of the finger would otherwise fill the memory before anything is said.
LARGEST = {
    "n_layer": 2**10,
    "n_head": 2**10,
    "head_dim": 2**14,
    "n_embd": 2**15,
    "mlp_width": 2**18,
    "npos": 2**21,
    "rel_max": 2**21,
    "block_size": 2**24,
}


def check_options(options: Any) -> None:
    checks.known_choices(options)
    checks.at_least(options, 1, *LARGEST, "n_kv_head", "cope_every", "rope_factor", "rope_length", "train_length")
    checks.at_least(options, 0, "cope_reach", "window")
    checks.below_one(options, "dropout", "init_std")
    for name, most in LARGEST.items():
        checks.at_most(options, most, name)
    require(options.norm_eps > 0, f"norm_eps must be above 0, not {options.norm_eps}")
    require(options.rope_theta > 1, f"rope_theta must be above 1, not {options.rope_theta}")
    require(options.rope_low_freq < options.rope_high_freq, "rope_low_freq must be below rope_high_freq")

    n_embd, n_head, n_kv_head = options.n_embd, options.n_head, options.n_kv_head or 1
    require(options.head_dim or n_embd % n_head == 0, f"n_embd={n_embd} must be a multiple of n_head={n_head}")
    require(n_head % n_kv_head == 0, f"n_head={n_head} must be a multiple of n_kv_head={n_kv_head}")
    if "rope" in options.pos:
        require(options.head_size % 2 == 0, f"pos={options.pos} needs an even head size, not {options.head_size}")
    if options.attn in ("triton", "eager"):
        message = f"attn={options.attn} fits neither pos=cope+rel nor cope_kind=mlp; use attn=auto"
        require(not options.needs_reference, message)


def check_vocabulary(config: Any) -> None:
    checks.at_least(config, 1, "vocab_size", "n_tokens")
    require((config.n_tokens or 0) <= config.vocab_size, f"n_tokens={config.n_tokens} is more than vocab_size")
    require(config.eot is not None or not config.mask_documents, "mask_documents needs eot, the end-of-text token's id")
