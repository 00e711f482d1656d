"""How transformers describes the models that we can compute: the keys of config.json, and the weights' names."""

from typing import Any

from nanocope.cli.errors import require

LONGEST_BLOCK = 2048  # for models with RoPE: block_size is only the default window, and must fit any machine

# transformers leaves a key out of config.json when it has its default. These are the keys that change the logits.
GPT2_DEFAULTS = {
    "vocab_size": 50257,
    "n_positions": 1024,
    "n_embd": 768,
    "n_layer": 12,
    "n_head": 12,
    "n_inner": None,
    "activation_function": "gelu_new",
    "layer_norm_epsilon": 1e-5,
    "tie_word_embeddings": True,
}
GPT2_SYNONYMS = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}
GPT2_ACTIVATIONS = {
    "gelu_new": "gelu",
    "gelu_fast": "gelu",
    "gelu_pytorch_tanh": "gelu",
    "gelu": "gelu_exact",
    "relu2": "relu2",
}
LLAMA_DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": None,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
}
LLAMA_STYLE = {  # by model_type, with the defaults that differ from Llama's
    "llama": {},
    "mistral": {
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
    },
    "qwen2": {
        "vocab_size": 151936,
        "intermediate_size": 22016,
        "num_key_value_heads": 32,
        "max_position_embeddings": 32768,
    },
}
LLAMA_MODULES = {  # ours: theirs, stacked
    "wte": ["embed_tokens"],
    "ln_1": ["input_layernorm"],
    "attn.c_attn": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "attn.c_proj": ["self_attn.o_proj"],
    "ln_2": ["post_attention_layernorm"],
    "mlp.c_gate": ["mlp.gate_proj"],
    "mlp.c_fc": ["mlp.up_proj"],
    "mlp.c_proj": ["mlp.down_proj"],
    "ln_f": ["norm"],
    "lm_head": ["lm_head"],
}


def only(config: dict[str, Any], key: str, *known: Any) -> None:
    """Refuse a value that we do not implement. The first known one is the default."""
    value = config.get(key)
    choices = ", ".join(str(choice) for choice in known)
    require(value is None or value in known, f"{key}={value} is not implemented, only {choices}")


def gpt2_args(config: dict[str, Any]) -> dict[str, Any]:
    """The arguments of GPTConfig."""
    config = GPT2_DEFAULTS | config | {key: config[other] for other, key in GPT2_SYNONYMS.items() if other in config}
    only(config, "activation_function", *GPT2_ACTIVATIONS)
    only(config, "scale_attn_weights", True)
    only(config, "scale_attn_by_inverse_layer_idx", False)
    only(config, "add_cross_attention", False)
    return {
        "vocab_size": config["vocab_size"],
        "block_size": config["n_positions"],
        "n_layer": config["n_layer"],
        "n_head": config["n_head"],
        "n_embd": config["n_embd"],
        "norm_eps": config["layer_norm_epsilon"],
        "mlp": GPT2_ACTIVATIONS[config["activation_function"]],
        "mlp_width": config["n_inner"],
        "tie_embeddings": config["tie_word_embeddings"],
        "bias": True,
        "pos": "abs",
    }


def llama_args(config: dict[str, Any]) -> dict[str, Any]:
    """The arguments of GPTConfig."""
    family = config["model_type"]
    config = LLAMA_DEFAULTS | LLAMA_STYLE[family] | config
    only(config, "hidden_act", "silu", "swish")
    only(config, "head_dim", config["hidden_size"] // config["num_attention_heads"])
    only(config, "rope_interleaved", False)
    only(config, "use_sliding_window", False)  # in some layers only
    for layer_type in config.get("layer_types") or []:
        only({"layer_types": layer_type}, "layer_types", "full_attention")
    return rope_args(config) | {
        "vocab_size": config["vocab_size"],
        "block_size": min(config["max_position_embeddings"], LONGEST_BLOCK),
        "n_layer": config["num_hidden_layers"],
        "n_head": config["num_attention_heads"],
        "n_kv_head": config["num_key_value_heads"],
        "n_embd": config["hidden_size"],
        "norm": "rms",
        "norm_eps": config["rms_norm_eps"],
        "mlp": "swiglu",
        "mlp_width": config["intermediate_size"],
        "tie_embeddings": config["tie_word_embeddings"],
        "bias": any(llama_has_bias(config, module) for module in LLAMA_MODULES),
        "pos": "rope",
        "window": config["sliding_window"] if family == "mistral" else None,
    }


def rope_args(config: dict[str, Any]) -> dict[str, Any]:
    """transformers 4 writes rope_theta and rope_scaling, and 5 puts both into rope_parameters."""
    rope: dict[str, Any] = {key: config.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    rope |= config.get("rope_scaling") or config.get("rope_parameters") or {}
    rope.setdefault("rope_type", rope.get("type"))
    only(rope, "rope_type", "default", "yarn")
    only(rope, "partial_rotary_factor", 1)
    longest = config["max_position_embeddings"]
    args = {"rope_theta": float(rope["rope_theta"]), "train_length": longest}
    if rope["rope_type"] != "yarn":
        return args

    only(rope, "beta_fast", 32)
    only(rope, "beta_slow", 1)
    only(rope, "truncate", True)
    for key in "attention_factor", "mscale", "mscale_all_dim":
        only(rope, key, None)
    original = config.get("original_max_position_embeddings") or rope.get("original_max_position_embeddings") or longest
    return args | {"train_length": original, "rope_factor": float(rope.get("factor") or longest / original)}


def llama_has_bias(config: dict[str, Any], module: str) -> bool:
    if config["model_type"] == "qwen2":
        return module == "attn.c_attn"
    key = {"attn": "attention_bias", "mlp": "mlp_bias"}.get(module.partition(".")[0], "")
    return config["model_type"] == "llama" and bool(config.get(key))


def llama_names(config: dict[str, Any], name: str) -> list[str]:
    """The weights that stack up to one of ours. There are none for a bias that only our block has."""
    parts, layer = name.split("."), ""
    if parts[0] == "h":
        parts, layer = parts[2:], f"layers.{parts[1]}."
    module, kind = ".".join(parts[:-1]), parts[-1]
    if kind == "bias" and not llama_has_bias(config, module):
        return []
    return [f"{layer}{theirs}.{kind}" for theirs in LLAMA_MODULES[module]]
