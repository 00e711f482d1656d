"""Small models with random weights, in memory or as the files that we and others write."""

import json
from dataclasses import asdict

import pytest
import torch

from nanocope.model import GPT, GPTConfig
from nanocope.training import checkpoint

safetensors = pytest.importorskip("safetensors.torch")
LLAMA_BLOCK = dict(norm="rms", mlp="swiglu", n_kv_head=2, tie_embeddings=False)
VARIANTS = [
    *(dict(pos=pos) for pos in ["cope", "abs", "rel", "rope", "alibi", "none", "cope+abs", "cope+rel"]),
    dict(pos="cope+rope", rope_factor=2.0, train_length=8, **LLAMA_BLOCK),
    dict(cope_gate="separate", cope_shared=False, bias=True),
    dict(cope_gate="values", cope_kind="sinusoidal", cope_every=2),
    dict(cope_kind="mlp", mlp="relu2"),
    dict(cope_kind="alibi", window=5),
    dict(length_correction=True, train_length=4, cope_reach=6),
    dict(pos="cope+rope", mask_documents=True),
]


def variant_name(options):
    return ",".join(f"{key}={value}" for key, value in options.items())


def random_model(tokenizer, **options):
    """Every weight is random, so that the table, the norms and the biases all matter."""
    torch.manual_seed(0)
    sizes = dict(n_layer=2, n_head=4, n_embd=32, block_size=32, npos=6, vocab_size=tokenizer.vocab_size + 7)
    model = GPT(GPTConfig(**sizes | options, n_tokens=tokenizer.vocab_size, eot=tokenizer.eot))
    for weight in model.parameters():
        weight.data += 0.3 * torch.randn_like(weight)
    return model.eval()


def save_run(folder, model, tokenizer, name="best.pt"):
    folder.mkdir(exist_ok=True)
    state = {"model": model.state_dict(), "model_args": asdict(model.config), "iter_num": 0, "config": {}}
    checkpoint.save(folder / name, state | {"tokenizer": tokenizer.spec})
    return folder


def llama_folder(folder, **changes):
    """As transformers 4 saves a Llama, with a tokenizer of Llama 2's kind. Returns the weights."""
    from test_data_hf_tokenizers import build

    config = dict(model_type="llama", vocab_size=512, hidden_size=32, intermediate_size=40, num_hidden_layers=2)
    config |= dict(num_attention_heads=4, num_key_value_heads=2, rms_norm_eps=1e-3, rope_theta=500, eos_token_id=1)
    shapes = {"model.embed_tokens.weight": (512, 32), "model.norm.weight": (32,), "lm_head.weight": (512, 32)}
    for h in "model.layers.0.", "model.layers.1.":
        shapes |= {f"{h}{name}_layernorm.weight": (32,) for name in ("input", "post_attention")}
        shapes |= {f"{h}mlp.{name}_proj.weight": (40, 32) for name in ("gate", "up")}
        shapes |= {f"{h}mlp.down_proj.weight": (32, 40), f"{h}self_attn.rotary_emb.inv_freq": (4,)}
        for name, rows in ("q", 32), ("k", 16), ("v", 16), ("o", 32):
            shapes[f"{h}self_attn.{name}_proj.weight"] = rows, 32
            if changes.get("model_type") == "qwen2" and name != "o":
                shapes[f"{h}self_attn.{name}_proj.bias"] = (rows,)
    torch.manual_seed(0)
    weights = {name: (0.2 * torch.randn(shape) + ("norm" in name)).bfloat16() for name, shape in shapes.items()}

    folder.mkdir(exist_ok=True)
    build("prepend").save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps(config | changes))
    safetensors.save_file(weights, folder / "model.safetensors")
    return {name: weight.float() for name, weight in weights.items()}


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, change):
    path = folder / "model.safetensors"
    path.write_bytes(safetensors.save(change(safetensors.load(path.read_bytes()))))
