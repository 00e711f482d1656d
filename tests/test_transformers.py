"""Against transformers itself: its models here, ours there, and CoPE inside one of its own."""

import importlib
import os
import subprocess
import sys

import pytest
import torch
from random_models import VARIANTS, llama_folder, random_model, save_run, variant_name
from support import ROOT, flags
from test_data_support import TEXT
from test_docs import blocks

from nanocope import export, sample
from nanocope.data.tokenization import characters, from_json, named
from nanocope.hf.tokenizer_json import tokenizer_json

pytestmark = pytest.mark.heavy
SENTENCE = "The quick brown fox jumps over the lazy dog, and then it runs back into the forest."
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA = dict(vocab_size=512, hidden_size=64, intermediate_size=40, num_hidden_layers=2, num_attention_heads=4)
LLAMA |= dict(num_key_value_heads=2, max_position_embeddings=256)
GPT2 = dict(vocab_size=512, n_embd=32, n_layer=2, n_head=4, n_positions=40)
YARN = dict(rope_type="yarn", rope_theta=100.0, factor=4.0, original_max_position_embeddings=64)


@pytest.fixture(scope="module")
def transformers():
    return importlib.import_module("transformers")


@pytest.mark.parametrize(
    "family, options",
    [
        ("gpt2", GPT2),
        ("gpt2", GPT2 | dict(n_inner=24, activation_function="gelu", layer_norm_epsilon=0.01)),
        ("gpt2", GPT2 | dict(activation_function="relu2", tie_word_embeddings=False)),
        ("llama", LLAMA | dict(attention_bias=True, tie_word_embeddings=True)),
        ("llama", LLAMA | dict(mlp_bias=True, rope_parameters=YARN)),
        ("mistral", LLAMA | dict(sliding_window=7)),
        ("qwen2", LLAMA),
    ],
)
@torch.no_grad()
def test_their_random_models_have_the_same_logits_here(transformers, family, options, tmp_path):
    config = transformers.AutoConfig.for_model(family, bos_token_id=0, eos_token_id=1, **options)
    theirs, ids = transformers.AutoModelForCausalLM.from_config(config).eval(), torch.randint(512, (2, 40))
    for weight in theirs.parameters():
        weight += 0.1 * torch.randn_like(weight)
    llama_folder(tmp_path)  # for its tokenizer
    (tmp_path / "model.safetensors").unlink()
    theirs.save_pretrained(tmp_path, max_shard_size="100KB")
    torch.testing.assert_close(sample.load(f"hf:{tmp_path}")[0](ids)[0], theirs(ids).logits, atol=2e-5, rtol=0)


@pytest.mark.parametrize("source, name", [("gpt2", "openai-community/gpt2"), (f"hf:{SMOLLM}", SMOLLM)])
@torch.no_grad()
def test_real_models_have_the_same_logits_and_text_here(transformers, source, name):
    ours, tokenizer = sample.load(source)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    their_tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    prompts = ["The capital of France is", "def fibonacci(n):\n    if n < 2:\n        return"]
    for prompt, text in zip(prompts, sample.complete(ours, tokenizer, prompts, 12, 0), strict=True):
        ids = theirs.generate(**their_tokenizer(prompt, return_tensors="pt"), max_new_tokens=12, do_sample=False)
        assert prompt + text == their_tokenizer.decode(ids[0], skip_special_tokens=True)

    # GPT-2's logits reach 300, so on a long text float32's rounding alone nears 1e-3. float64 leaves no such doubt.
    long_text = (torch.float64, 1e-9) if source == "gpt2" else (torch.float32, 1e-3)
    for text, dtype, tolerance in (SENTENCE, torch.float32, 1e-3), (TEXT[:400], *long_text):
        assert tokenizer.encode(text) == their_tokenizer.encode(text)
        ids = torch.tensor([tokenizer.encode(text)])
        error = (ours.to(dtype)(ids)[0] - theirs.to(dtype)(ids).logits).abs().max()
        print(f"{source}, {ids.numel()} tokens in {dtype}: the largest difference in a logit is {error:.1e}")
        assert error < tolerance


def test_gpt2s_tokenizer_is_exported_with_its_ids():
    gpt2, text = named("gpt2"), TEXT + (ROOT / "model.py").read_text("utf-8")
    assert from_json("exported", tokenizer_json(gpt2), gpt2.eot).encode(text) == gpt2.encode(text)


@pytest.fixture
def exported(transformers, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))

    def load(model, tokenizer):
        export.main(flags(out_dir=save_run(tmp_path / "run", model, tokenizer), to=tmp_path / "to"))
        classes = transformers.AutoModelForCausalLM, transformers.AutoTokenizer
        return [cls.from_pretrained(tmp_path / "to", trust_remote_code=True) for cls in classes]

    return load


@pytest.mark.parametrize("options", VARIANTS, ids=variant_name)
def test_an_export_computes_and_generates_as_we_do(exported, options):
    tokenizer = named("byte")
    ours, ids = random_model(tokenizer, **options), torch.randint(250, 257, (2, 20))
    theirs, their_tokenizer = exported(ours, tokenizer)
    torch.testing.assert_close(theirs(ids).logits, ours(ids)[0])
    first = theirs(ids[:, :13])
    torch.testing.assert_close(theirs(ids[:, 13:], cache=first.cache).logits, ours(ids)[0][:, 13:], atol=1e-4, rtol=0)

    prompts = ["Once upon a tïme", "x", "def f("]
    batch = their_tokenizer(prompts, padding=True, return_tensors="pt")
    new = theirs.generate(**batch, max_new_tokens=8)[:, -8:]
    assert their_tokenizer.batch_decode(new, skip_special_tokens=True) == sample.complete(
        ours, tokenizer, prompts, 8, 0
    )
    beams = [theirs.generate(**batch, max_new_tokens=5, num_beams=3, use_cache=cached) for cached in (True, False)]
    assert torch.equal(*beams)


def test_an_export_of_characters_pads_trains_and_is_saved_again(transformers, exported, tmp_path):
    tokenizer = characters(" abcdef")
    ours = random_model(tokenizer, vocab_size=7)
    theirs, their_tokenizer = exported(ours, tokenizer)
    prompts = ["a bad cafe", "fed"]
    batch = their_tokenizer(prompts, padding=True, return_tensors="pt")
    texts = their_tokenizer.batch_decode(theirs.generate(**batch, max_new_tokens=6), skip_special_tokens=True)
    assert texts == list(map(str.__add__, prompts, sample.complete(ours, tokenizer, prompts, 6, 0)))
    with pytest.raises(ValueError, match="pad on the left"):
        theirs.generate(
            **their_tokenizer(prompts, padding=True, padding_side="right", return_tensors="pt"), max_new_tokens=2
        )
    with pytest.raises(ValueError, match="position_ids"):
        theirs(batch.input_ids, position_ids=batch.input_ids)

    ids = batch.input_ids[:1]
    loss = theirs.train()(ids, labels=ids).loss
    torch.testing.assert_close(loss, ours(ids[:, :-1], ids[:, 1:])[1])
    loss.backward()
    torch.optim.SGD(theirs.parameters(), 0.1).step()
    theirs.save_pretrained(tmp_path / "saved")
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved", trust_remote_code=True)
    for logits in again(ids).logits, sample.load(f"hf:{tmp_path / 'saved'}")[0](ids)[0]:
        assert torch.equal(logits, theirs(ids).logits) and not torch.allclose(logits, ours(ids)[0])


def test_an_export_keeps_a_tokenizers_start_token_and_draws_no_padding(exported, tmp_path):
    llama_folder(tmp_path / "llama")
    ours, tokenizer = sample.load(f"hf:{tmp_path / 'llama'}")
    theirs, their_tokenizer = exported(ours, tokenizer)
    assert their_tokenizer.encode(TEXT)[:-1] == [0, *tokenizer.encode(TEXT)] and their_tokenizer.eos_token_id == 1
    ids = theirs.generate(torch.zeros(50, 1).long(), do_sample=True, temperature=99.0, top_k=0, max_new_tokens=9)
    assert tokenizer.vocab_size - 20 < ids.max() < tokenizer.vocab_size < 500


def test_the_manuals_export_loads_in_another_folder(tmp_path):
    export.main(
        flags(out_dir=save_run(tmp_path / "run", random_model(named("byte")), named("byte")), to=tmp_path / "my-model")
    )
    env = os.environ | {"HF_MODULES_CACHE": str(tmp_path / "modules"), "PYTHONPATH": str(ROOT)}
    code = blocks("docs/pretrained.md", "python")[1]
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, env=env, capture_output=True, stdin=subprocess.DEVNULL
    )
    assert done.returncode == 0 and done.stdout.startswith(b"['def main("), done.stderr.decode()


def test_the_manuals_cope_in_a_llama(transformers, tmp_path):
    llama_folder(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text(
        '{"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "</s>"}'
    )
    scope = {}
    exec(blocks("docs/pretrained.md", "python")[2].replace(SMOLLM, str(tmp_path)), scope)
    model, batch, table = scope["model"], scope["batch"], scope["pos_emb"]
    original = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    assert scope["loss"] < original(**batch).loss and table.any()

    real = batch["attention_mask"].bool()
    row = int(real.sum(1).argmin())
    assert not real[row, 0]
    alone = model(batch["input_ids"][row][real[row]][None]).logits[0]
    torch.testing.assert_close(model(**batch).logits[row][real[row]], alone, atol=1e-4, rtol=0)
    table.data.zero_()
    torch.testing.assert_close(model(**batch).logits[real], original(**batch).logits[real], atol=1e-4, rtol=0)
