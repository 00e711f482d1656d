import importlib.metadata
import json

import pytest
import torch
from test_data_support import TEXT, tiny_encoding

from nanocope import eval as evaluate
from nanocope import sample, train
from nanocope.cli.errors import UserError
from nanocope.data import prepare_text, tokenization
from nanocope.data.loader import open_dataset
from nanocope.training import checkpoint, loading

hub = pytest.importorskip("huggingface_hub")
safetensors = pytest.importorskip("safetensors.torch")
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
    monkeypatch.setattr(hub, "hf_hub_download", lambda *key: files[key])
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
    model, ids = loading.restore(checkpoint.load("gpt2-medium"), CPU), torch.randint(50257, (16,))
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


def test_a_failed_download_says_so(monkeypatch):
    def refuse(*_):
        raise RuntimeError("\nno route\nand much advice")

    monkeypatch.setattr(hub, "hf_hub_download", refuse)
    with pytest.raises(UserError, match=r"^cannot download openai-community/gpt2 \(no route\)\n.*HF_HOME.*$"):
        checkpoint.load("gpt2")


def test_a_damaged_file_is_named(small_gpt2, tmp_path):
    with (tmp_path / "model.safetensors").open("r+b") as file:
        file.truncate(100_000)
    with pytest.raises(UserError, match="model.safetensors is damaged"):
        checkpoint.load("gpt2-medium")


@pytest.fixture
def transformers(monkeypatch):
    """It imports PyPI's `kernels` if that has a version it likes, and would find our folder in its place."""
    monkeypatch.setenv("USE_HUB_KERNELS", "0")
    version = importlib.metadata.version
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "0" if name == "kernels" else version(name))
    return importlib.import_module("transformers")


@pytest.mark.heavy
@torch.no_grad()
def test_logits_match_hugging_face(transformers):
    state = checkpoint.load("gpt2")
    ours, tokenizer = loading.restore(state, CPU), tokenization.from_spec(state["tokenizer"])
    theirs = transformers.GPT2LMHeadModel.from_pretrained("openai-community/gpt2")
    their_tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
    # Logits reach 300, so on a long text float32's rounding alone nears 1e-3. float64 leaves no such doubt.
    sentence = "The quick brown fox jumps over the lazy dog, and then it runs back into the forest."
    for text, dtype, tolerance in (sentence, torch.float32, 1e-3), (TEXT[:400], torch.float64, 1e-9):
        assert tokenizer.encode(text) == their_tokenizer.encode(text)
        ids = torch.tensor([tokenizer.encode(text)])
        error = (ours.to(dtype)(ids)[0] - theirs.to(dtype)(ids).logits).abs().max()
        print(f"{ids.numel()} tokens in {dtype}: the largest difference in a logit is {error:.1e}")
        assert error < tolerance
