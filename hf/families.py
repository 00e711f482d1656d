"""The families of transformers' models that we can compute: their configs as our options, and their weights."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from nanocope.cli.errors import require

MODEL_TYPES = "gpt2", "llama", "mistral", "qwen2", "qwen3"
LONGEST_BLOCK = 2048  # for models with RoPE: block_size is only the default window, and must fit any machine
GPT2_ACTIVATIONS = {
    "gelu_new": "gelu",
    "gelu_fast": "gelu",
    "gelu_pytorch_tanh": "gelu",
    "gelu": "gelu_exact",
    "relu2": "relu2",
}
LLAMA_NAMES = {  # theirs: ours
    "embed_tokens": "wte",
    "layers": "h",
    "input_layernorm": "ln_1",
    "self_attn": "attn",
    "q_proj": "c_attn",
    "k_proj": "c_attn",
    "v_proj": "c_attn",
    "o_proj": "c_proj",
    "post_attention_layernorm": "ln_2",
    "gate_proj": "c_gate",
    "up_proj": "c_fc",
    "down_proj": "c_proj",
    "norm": "ln_f",
}

Options = dict[str, Any]  # the arguments of GPTConfig
Weights = dict[str, Tensor]


def only(config: dict[str, Any], key: str, *known: Any) -> None:
    """Refuse a value that we do not implement."""
    value = config.get(key)
    choices = ", ".join(str(choice) for choice in known)
    require(value is None or value in known, f"{key}={value} is not implemented, only {choices}")


def gpt2_options(config: dict[str, Any]) -> Options:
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
        "bias": True,
        "pos": "abs",
    }


def gpt2_weights(theirs: Weights) -> Weights:
    """GPT-2's linear layers are stored as (in, out)."""
    ours = {name.removeprefix("transformer."): weight for name, weight in theirs.items()}
    return {name: weight.t() if ".c_" in name else weight for name, weight in ours.items()}


def llama_options(config: dict[str, Any]) -> Options:
    family = config["model_type"]
    only(config, "hidden_act", "silu", "swish")
    for layer_type in config.get("layer_types") or []:  # a window in only some layers
        only({"layer_types": layer_type}, "layer_types", "full_attention")
    return rope_options(config["rope_parameters"], config["max_position_embeddings"]) | {
        "vocab_size": config["vocab_size"],
        "block_size": min(config["max_position_embeddings"], LONGEST_BLOCK),
        "n_layer": config["num_hidden_layers"],
        "n_head": config["num_attention_heads"],
        "n_kv_head": config["num_key_value_heads"],
        "n_embd": config["hidden_size"],
        "head_dim": config.get("head_dim"),
        "qk_norm": family == "qwen3",
        "norm": "rms",
        "norm_eps": config["rms_norm_eps"],
        "mlp": "swiglu",
        "mlp_width": config["intermediate_size"],
        "pos": "rope",
        "window": config["sliding_window"] if family == "mistral" else None,
    }


def rope_options(rope: dict[str, Any], context: int) -> Options:
    only(rope, "rope_type", "default", "yarn", "llama3")
    only(rope, "partial_rotary_factor", 1)
    options = {"rope_theta": float(rope["rope_theta"]), "train_length": context}
    if rope["rope_type"] == "default":
        return options

    length = rope["original_max_position_embeddings"]
    factor = float(rope["factor"] or context / length)
    options |= {"rope_scaling": rope["rope_type"], "rope_factor": factor, "rope_length": length}
    if rope["rope_type"] == "llama3":
        return options | {"rope_low_freq": rope["low_freq_factor"], "rope_high_freq": rope["high_freq_factor"]}
    only(rope, "beta_fast", 32)
    only(rope, "beta_slow", 1)
    only(rope, "truncate", True)
    for key in "attention_factor", "mscale", "mscale_all_dim":
        only(rope, key, None)
    return options


def llama_weights(theirs: Weights) -> Weights:
    parts = defaultdict(list)
    for name, weight in theirs.items():
        words = [LLAMA_NAMES.get(word, word) for word in name.removeprefix("model.").split(".")]
        parts[".".join(words)].append(weight)  # q, k and v come in this order, and are one matrix here
    ours = {name: torch.cat(stack) if len(stack) > 1 else stack[0] for name, stack in parts.items()}

    if any(name.endswith(".bias") for name in ours):  # our block has biases in all its linear layers, or in none
        for name in [name for name in ours if ".c_" in name]:
            ours.setdefault(name.replace(".weight", ".bias"), torch.zeros(len(ours[name])))
    return ours
