import json
import shutil

import huggingface_hub
import pytest
import torch
import torch.nn.functional as F
from random_models import edit_json, edit_weights, llama_folder, safetensors
from support import curve, flags
from test_data_support import TEXT, tiny_encoding

from nanocope import eval as evaluate
from nanocope import sample, train
from nanocope.cli.errors import UserError
from nanocope.data import prepare_text, tokenization
from nanocope.data.loader import open_dataset
from nanocope.training import loading

CPU = torch.device("cpu")


@pytest.fixture
def small_gpt2(tmp_path, monkeypatch):
    """Serve a file laid out like GPT-2's, with 2 layers, 2 heads and 16 positions."""
    C, shapes = 128, {}
    for h in "h.0.", "h.1.":
        shapes |= {h + "attn.c_attn": (C, 3 * C), h + "attn.c_proj": (C, C), h + "ln_1": (C,)}
        shapes |= {h + "mlp.c_fc": (C, 4 * C), h + "mlp.c_proj": (4 * C, C), h + "ln_2": (C,)}
    torch.manual_seed(0)
    weights = {"wte.weight": 0.1 * torch.randn(50257, C), "wpe.weight": 0.1 * torch.randn(16, C)}
    for name, shape in (shapes | {"ln_f": (C,)}).items():
        weights[f"{name}.weight"] = 0.1 * torch.randn(shape) + (len(shape) == 1)
        weights[f"{name}.bias"] = 0.1 * torch.randn(shape[-1])
    weights["h.0.attn.bias"] = torch.ones(1, 1, 16, 16).tril()  # a mask, which is no weight
    safetensors.save_file(weights, tmp_path / "model.safetensors")
    files = {("openai-community/gpt2-medium", "model.safetensors"): tmp_path / "model.safetensors"}
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *key, **_: files[key])
    return weights


def gpt2_logits(w, ids):
    """GPT-2 for one text, straight from the file's tensors."""

    def linear(name, x):
        return x @ w[f"{name}.weight"] + w[f"{name}.bias"]

    def norm(name, x):
        return torch.layer_norm(x, (128,), w[f"{name}.weight"], w[f"{name}.bias"])

    x = w["wte.weight"][ids] + w["wpe.weight"][: len(ids)]
    for h in "h.0.", "h.1.":
        q, k, v = linear(h + "attn.c_attn", norm(h + "ln_1", x)).view(-1, 3, 2, 64).permute(1, 2, 0, 3)
        y = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + linear(h + "attn.c_proj", y.transpose(0, 1).flatten(1))
        hidden = linear(h + "mlp.c_fc", norm(h + "ln_2", x))
        x = x + linear(h + "mlp.c_proj", torch.nn.functional.gelu(hidden, approximate="tanh"))
    return norm("ln_f", x) @ w["wte.weight"].T


def test_the_import_computes_what_the_file_does(small_gpt2):
    model, ids = loading.restore(loading.load_state("gpt2-medium"), CPU), torch.randint(50257, (16,))
    assert model.config.pos == "cope+abs"
    torch.testing.assert_close(model(ids[None])[0][0], gpt2_logits(small_gpt2, ids), atol=1e-4, rtol=0)


def test_the_scripts_start_from_it(small_gpt2, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(tokenization, "encoding", {"gpt2": tiny_encoding(r"\s|\S+", "", 50256)}.__getitem__)
    (tmp_path / "text.txt").write_text(TEXT, "utf-8")
    prepare_text.main([str(tmp_path / "text.txt"), f"--out_dir={tmp_path / 'data'}"])
    start = ["--init_from=gpt2-medium", f"--dataset={tmp_path / 'data'}", "--device=cpu"]

    def finetune(pos):
        steps = ["--max_iters=2", "--learning_rate=1e-3", "--warmup_iters=0", "--eval_iters=2"]
        out = tmp_path / pos
        train.main(["config/finetune_gpt2.py", *start, *steps, "--block_size=16", f"--pos={pos}", f"--out_dir={out}"])
        log = [json.loads(line) for line in (out / "log.jsonl").read_text().splitlines()]
        return log[0]["val_loss"], log[-1]["val_loss"], torch.load(out / "best.pt")["model"]

    before, after, weights = finetune("cope+abs")
    assert after < before and weights["h.0.attn.cope.pos_emb"].abs().max() > 0
    assert finetune("abs")[0] == pytest.approx(before, abs=1e-5)

    ids = torch.tensor(open_dataset(tmp_path / "data").val.read(0, 17))
    expected = torch.nn.functional.cross_entropy(gpt2_logits(small_gpt2, ids[:-1]), ids[1:]).item()
    assert evaluate.main([*start, "--max_tokens=16"])[0]["loss"] == pytest.approx(expected, abs=1e-4)
    capsys.readouterr()
    sample.main([start[0], "--start=Line", "--num_samples=1", "--max_new_tokens=20"])  # past the 16 positions
    assert len(capsys.readouterr().out.splitlines()[0]) >= 24


def test_a_gpt2_folder_is_the_original_model(small_gpt2, tmp_path):
    llama_folder(tmp_path / "llama")
    shutil.copy(tmp_path / "llama/tokenizer.json", tmp_path)
    config = {"model_type": "gpt2", "n_positions": 16, "hidden_size": 128, "n_layer": 2, "n_head": 2}
    (tmp_path / "config.json").write_text(json.dumps(config))
    edit_weights(tmp_path, lambda w: {f"transformer.{name}": weight for name, weight in w.items()})
    (model, _), ids = sample.load(f"hf:{tmp_path}"), torch.randint(50257, (16,))
    assert model.config.pos == "abs"
    torch.testing.assert_close(model(ids[None])[0][0], gpt2_logits(small_gpt2, ids), atol=1e-4, rtol=0)
    for key, value in (
        ("scale_attn_by_inverse_layer_idx", True),
        ("scale_attn_weights", False),
        ("activation_function", "relu"),
    ):
        (tmp_path / "config.json").write_text(json.dumps(config | {key: value}))
        with pytest.raises(UserError, match=f"{key}={value} is not implemented"):
            sample.load(f"hf:{tmp_path}")


def llama_logits(w, ids):
    """The model of `llama_folder` for one text, straight from the file's tensors, with RoPE as complex numbers."""

    def linear(name, x):
        return F.linear(x, w[f"{name}.weight"], w.get(f"{name}.bias"))

    def norm(name, x):
        return w[f"{name}.weight"] * x / (x.square().mean(1, True) + 1e-3).sqrt()

    def turned(x):
        angles = torch.arange(len(ids))[:, None] * 500.0 ** -(torch.arange(4) / 4)
        pairs = torch.complex(*x.chunk(2, -1)) * (1j * angles).exp()
        return torch.cat([pairs.real, pairs.imag], -1)

    x = w["model.embed_tokens.weight"][ids]
    for h in "model.layers.0.", "model.layers.1.":
        normed = norm(h + "input_layernorm", x)
        q, k, v = (linear(f"{h}self_attn.{p}_proj", normed).unflatten(1, (-1, 8)).transpose(0, 1) for p in "qkv")
        y = F.scaled_dot_product_attention(turned(q), turned(k)[[0, 0, 1, 1]], v[[0, 0, 1, 1]], is_causal=True)
        x = x + linear(h + "self_attn.o_proj", y.transpose(0, 1).flatten(1))
        normed = norm(h + "post_attention_layernorm", x)
        x = x + linear(
            h + "mlp.down_proj", F.silu(linear(h + "mlp.gate_proj", normed)) * linear(h + "mlp.up_proj", normed)
        )
    return norm("model.norm", x) @ w.get("lm_head.weight", w["model.embed_tokens.weight"]).T


def assert_is_llama(source, weights):
    (model, _), ids = sample.load(source), torch.arange(5, 200, 7)
    torch.testing.assert_close(model(ids[None])[0][0], llama_logits(weights, ids), atol=1e-4, rtol=0)
    return model


@pytest.mark.parametrize(
    "config",
    [{}, {"model_type": "qwen2"}, {"rope_theta": None, "rope_parameters": {"rope_type": "default", "rope_theta": 500}}],
)
def test_a_llama_computes_what_its_files_do(config, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert assert_is_llama("hf:~/x", llama_folder(tmp_path / "x", **config)).config.pos == "rope"


def test_shards_on_the_hub(tmp_path, monkeypatch):
    weights = llama_folder(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    shard_of = {name: f"model-{i % 3}.safetensors" for i, name in enumerate(weights)}
    for shard in set(shard_of.values()):
        safetensors.save_file({name: weights[name] for name in weights if shard_of[name] == shard}, tmp_path / shard)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))

    def download(repo, name, **_):
        if repo != "some/llama" or not (tmp_path / name).exists():
            raise huggingface_hub.errors.EntryNotFoundError("not there")
        return tmp_path / name

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert_is_llama("hf:some/llama", weights)
    for lost, message in ("model-1.safetensors", "model-1"), ("model.safetensors.index.json", "save_pretrained"):
        (tmp_path / lost).unlink()
        with pytest.raises(UserError, match=message):
            sample.load("hf:some/llama")
    with pytest.raises(UserError, match="openai-community/gpt2 .*not there"):
        sample.load("gpt2")


def test_a_tied_matrix_under_either_name_or_both(tmp_path):
    weights = llama_folder(tmp_path, tie_word_embeddings=True)
    assert not assert_is_llama(f"hf:{tmp_path}", weights).config.tie_embeddings  # the two differ
    matrix = weights.pop("lm_head.weight")
    del weights["model.embed_tokens.weight"]
    for names in ["lm_head"], ["model.embed_tokens"], ["lm_head", "model.embed_tokens"]:
        safetensors.save_file(
            weights | {f"{name}.weight": matrix.clone() for name in names}, tmp_path / "model.safetensors"
        )
        assert assert_is_llama(f"hf:{tmp_path}", weights | {"model.embed_tokens.weight": matrix}).config.tie_embeddings


@pytest.mark.parametrize(
    "config, message",
    [
        ({"model_type": "gemma"}, "model_type=gemma"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "rope_type=llama3"),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, "rope_type=linear"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 2, "beta_fast": 16}}, "beta_fast=16"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 2, "attention_factor": 1}}, "attention_factor=1"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ({"head_dim": 16}, "head_dim=16"),
        ({"hidden_act": "gelu"}, "hidden_act=gelu"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "layer_types=sliding_attention"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantised"),
        ({"auto_map": {"AutoModel": "mine.Model"}}, "auto_map"),
        ({"num_hidden_layers": 3}, "lacks weights .* layers.2.input_layernorm.weight"),
        ({"num_hidden_layers": 1}, "no place for: layers.1.input_layernorm.weight"),
        ({"attention_bias": True}, "lacks weights .*k_proj.bias"),
        ({"num_key_value_heads": 4}, "shapes of .*k_proj"),
        ({"vocab_size": 100}, "tokenizer has .* vocab_size=100"),
        ({"hidden_size": "wide"}, "config.json is damaged"),
    ],
)
def test_what_we_do_not_compute_is_refused_by_name(config, message, tmp_path):
    llama_folder(tmp_path)
    edit_json(tmp_path / "config.json", **config)
    with pytest.raises(UserError, match=f"^cannot load hf:.*{message}"):
        sample.load(f"hf:{tmp_path}")


def test_bad_files_and_names_are_explained(tmp_path):
    llama_folder(tmp_path)
    for arguments in {"out_dir": tmp_path}, {"init_from": tmp_path}:
        with pytest.raises(UserError, match="--init_from=hf:"):
            sample.main(flags(**arguments))
    edit_weights(tmp_path, lambda w: w | {"lm_head.weight": w["lm_head.weight"].to(torch.float8_e4m3fn)})
    with pytest.raises(UserError, match="quantised .lm_head.weight"):
        sample.load(f"hf:{tmp_path}")
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(UserError, match="model.safetensors is damaged.*git lfs pull"):
        sample.load(f"hf:{tmp_path}")
    (tmp_path / "tokenizer.json").unlink()
    with pytest.raises(UserError, match="no tokenizer.json.*\n.*save_pretrained"):
        sample.load(f"hf:{tmp_path}")


def test_a_llama_takes_cope_on_and_needs_its_own_tokenizer(tmp_path, capsys):
    weights, source = llama_folder(tmp_path / "llama", max_position_embeddings=10**7), f"hf:{tmp_path / 'llama'}"
    (tmp_path / "text.txt").write_text(TEXT * 20, "utf-8")
    for name, tokenizer in ("data", source), ("bytes", "byte"):
        prepare_text.main([str(tmp_path / "text.txt"), *flags(out_dir=tmp_path / name, tokenizer=tokenizer)])
    start = flags(init_from=source, dataset=tmp_path / "data", device="cpu")
    steps = flags(block_size=16, batch_size=2, gradient_accumulation_steps=1, max_iters=2, warmup_iters=0, eval_iters=1)

    for pos in "rope", "cope+rope":
        train.main([*start, *steps, *flags(pos=pos, out_dir=tmp_path / pos)])
    (_, before), (_, after) = curve(tmp_path / "cope+rope", "val_loss")
    assert after < before == pytest.approx(curve(tmp_path / "rope", "val_loss")[0][1], abs=1e-5)
    assert sample.load(tmp_path / "cope+rope")[0].h[1].attn.cope.pos_emb.any()
    with pytest.raises(UserError, match="prepare_text.py PATH --tokenizer=hf:"):
        train.main([*start, *steps, *flags(dataset=tmp_path / "bytes", out_dir=tmp_path / "wrong")])

    data = open_dataset(tmp_path / "data")
    ids = torch.tensor(data.val.read(0, 101))
    expected = F.cross_entropy(llama_logits(weights, ids[:-1])[:, : data.tokenizer.vocab_size], ids[1:]).item()
    assert evaluate.main([*start, "--max_tokens=100"])[0]["loss"] == pytest.approx(expected, abs=1e-4)
