import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import curve, flags, load

from nanocope import sample, train
from nanocope.cli.errors import UserError
from nanocope.training import loading

CHARS = "\n abcdefgh"


def save_nanogpt(root, vocab_size=10, bias=True, prefix="", **more_args):
    """A clone of nanoGPT with prepared data and a run in it. Returns the weights."""
    shapes = {"wte.weight": (vocab_size, 16), "wpe.weight": (8, 16)}
    layers = {"ln_1": (16,), "attn.c_attn": (48, 16), "attn.c_proj": (16, 16)}
    layers |= {"ln_2": (16,), "mlp.c_fc": (64, 16), "mlp.c_proj": (16, 64)}
    for name, shape in ({f"h.{i}.{name}": layers[name] for i in (0, 1) for name in layers} | {"ln_f": (16,)}).items():
        shapes |= {f"{name}.weight": shape} | ({f"{name}.bias": shape[:1]} if bias else {})
    torch.manual_seed(0)
    weights = {name: 0.5 * torch.randn(shape) for name, shape in shapes.items()}
    stored = {f"transformer.{name}": weight for name, weight in weights.items()}
    stored |= {"lm_head.weight": weights["wte.weight"], "transformer.h.0.attn.bias": torch.ones(1, 1, 8, 8).tril()}

    args = dict(n_layer=2, n_head=2, n_embd=16, block_size=8, bias=bias, vocab_size=vocab_size, dropout=0.1)
    config = dict(dataset="letters", batch_size=3, gradient_accumulation_steps=1, learning_rate=3e-3, max_iters=2)
    config |= dict(eval_iters=1, device="cuda", dtype="float16", compile=True, backend="nccl", wandb_log=True)
    state = {"model": {prefix + name: weight for name, weight in stored.items()}, "model_args": args | more_args}
    state |= {"optimizer": {}, "iter_num": 7, "best_val_loss": torch.tensor(2.0), "config": config}
    (root / "out").mkdir(parents=True)
    torch.save(state, root / "out/ckpt.pt")

    data = root / "data/letters"
    data.mkdir(parents=True)
    for split in "train", "val":
        (np.arange(200, dtype=np.uint16) % 10).tofile(data / f"{split}.bin")
    if vocab_size == 10:
        (data / "meta.pkl").write_bytes(pickle.dumps({"vocab_size": 10, "itos": dict(enumerate(CHARS))}))
    return weights


def nanogpt_logits(w, ids):
    def linear(name, x):
        return F.linear(x, w[f"{name}.weight"], w.get(f"{name}.bias"))

    def norm(name, x):
        return F.layer_norm(x, (16,), w[f"{name}.weight"], w.get(f"{name}.bias"))

    x = w["wte.weight"][ids] + w["wpe.weight"][: len(ids)]
    for h in "h.0.", "h.1.":
        q, k, v = linear(h + "attn.c_attn", norm(h + "ln_1", x)).view(-1, 3, 2, 8).permute(1, 2, 0, 3)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + linear(h + "attn.c_proj", y.transpose(0, 1).flatten(1))
        hidden = linear(h + "mlp.c_fc", norm(h + "ln_2", x))
        x = x + linear(h + "mlp.c_proj", hidden * (1 + torch.erf(hidden / 2**0.5)) / 2)
    return norm("ln_f", x) @ w["wte.weight"].T


@pytest.mark.parametrize("vocab_size, bias, prefix", [(10, True, ""), (50304, False, "_orig_mod.")])
def test_it_has_the_same_logits_and_tokenizer(tmp_path, vocab_size, bias, prefix):
    weights, ids = save_nanogpt(tmp_path, vocab_size, bias, prefix), torch.randint(10, (8,))
    model, tokenizer = sample.load(tmp_path / "out")
    torch.testing.assert_close(model(ids[None])[0][0], nanogpt_logits(weights, ids), atol=1e-5, rtol=0)
    assert tokenizer.spec.get("chars", tokenizer.spec["name"]) == (CHARS if vocab_size == 10 else "gpt2")


def test_it_samples_and_trains_on_with_its_own_data_and_optimizer(tmp_path, capsys):
    save_nanogpt(tmp_path)
    sample.main(flags(out_dir=tmp_path / "out", start="abc", num_samples=1, max_new_tokens=20, device="cpu"))
    text = capsys.readouterr().out.removesuffix("\n---------------\n")
    assert text.startswith("abc") and len(text) == 23 and set(text) <= set(CHARS)

    train.main(flags(init_from=tmp_path / "out/ckpt.pt", out_dir=tmp_path / "new", pos="cope+abs"))
    config = load(tmp_path / "new")["config"]
    assert (config["dataset"], config["learning_rate"]) == (str(tmp_path / "data/letters"), 3e-3)
    assert (config["device"], config["dtype"], config["wandb_log"]) == ("auto", "auto", False)
    assert curve(tmp_path / "new")[-1][0] == 2


def test_an_unknown_tokenizer_is_refused_with_a_remedy_that_works(tmp_path):
    save_nanogpt(tmp_path)
    meta = tmp_path / "data/letters/meta.pkl"
    right = meta.read_bytes()
    meta.write_bytes(pickle.dumps({"itos": dict(enumerate("abc"))}))
    with pytest.raises(UserError, match="it has 10 ids and .*meta.pkl has 3"):
        sample.load(tmp_path / "out")
    meta.unlink()
    with pytest.raises(UserError, match="data/letters has no meta.pkl.*\nCopy the meta.pkl .*out$"):
        sample.load(tmp_path / "out")
    (tmp_path / "out/meta.pkl").write_bytes(right)
    assert sample.load(tmp_path / "out")[1].spec["chars"] == CHARS


def test_a_forks_model_is_refused(tmp_path):
    save_nanogpt(tmp_path, use_rope=True)
    with pytest.raises(UserError, match="use_rope"):
        loading.load_state(tmp_path / "out/ckpt.pt")
