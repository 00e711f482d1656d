"""Other people's models and tokenizers, against transformers itself."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from random_models import TEXT, build_tokenizer, edit_json, save_theirs
from support import curve, flags, load

from nanocope import eval as evaluate
from nanocope import sample, train
from nanocope.cli.errors import UserError
from nanocope.data import prepare_text
from nanocope.data.compatibility import same_tokenizer
from nanocope.data.loader import open_dataset
from nanocope.data.tokenization import named

pytestmark = pytest.mark.heavy
pytest_plugins = ["hf_fixtures"]
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
YARN = dict(rope_type="yarn", rope_theta=100.0, factor=4.0, original_max_position_embeddings=16)
LLAMA3 = YARN | dict(rope_type="llama3", low_freq_factor=0.5, high_freq_factor=2.0)
IDS = torch.arange(5, 485, 6).view(2, 40)
STEPS = flags(block_size=16, batch_size=2, gradient_accumulation_steps=1, max_iters=2, warmup_iters=0, eval_iters=1)


@torch.no_grad()
def assert_same_logits(source, theirs):
    model, _ = sample.load(source)
    torch.testing.assert_close(model(IDS)[0], theirs(IDS).logits, atol=2e-5, rtol=0)
    return model


@pytest.mark.parametrize(
    "family, options",
    [
        ("gpt2", {}),
        ("gpt2", dict(n_inner=24, activation_function="gelu", layer_norm_epsilon=0.01)),
        ("gpt2", dict(activation_function="relu2", tie_word_embeddings=False)),
        ("llama", dict(attention_bias=True, tie_word_embeddings=True)),
        ("llama", dict(mlp_bias=True, rope_parameters=YARN)),
        ("llama", dict(rope_parameters=LLAMA3, head_dim=16)),
        ("mistral", dict(sliding_window=7, head_dim=12)),
        ("qwen2", {}),
        ("qwen3", dict(head_dim=16, rms_norm_eps=0.01)),
    ],
)
def test_their_random_models_have_the_same_logits_here(family, options, tmp_path):
    theirs = save_theirs(tmp_path, family, **options)
    assert assert_same_logits(f"hf:{tmp_path}", theirs).config.tie_embeddings == theirs.config.tie_word_embeddings


def test_files_as_transformers_4_wrote_them(tmp_path, monkeypatch):
    from safetensors.torch import save_file

    monkeypatch.setenv("HOME", str(tmp_path))
    theirs = save_theirs(tmp_path / "x", rope_parameters=LLAMA3).bfloat16()
    for path in (tmp_path / "x").glob("model*"):
        path.unlink()
    weights = theirs.state_dict() | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}
    save_file(weights, tmp_path / "x/model.safetensors")
    config = json.loads((tmp_path / "x/config.json").read_text())
    rope = config.pop("rope_parameters")
    config |= dict(rope_theta=rope.pop("rope_theta"), rope_scaling=rope, torch_dtype="bfloat16")
    config |= dict(tie_word_embeddings=True)  # though the two matrices differ
    (tmp_path / "x/config.json").write_text(json.dumps(config))
    exact = type(theirs).from_pretrained(tmp_path / "x", dtype=torch.float32)
    assert not assert_same_logits("hf:~/x", exact).config.tie_embeddings


@pytest.mark.parametrize(
    "config, message",
    [
        ({"model_type": "gemma"}, "model_type=gemma"),
        ({"rope_parameters": YARN | {"rope_type": "linear"}}, "rope_type=linear"),
        ({"rope_parameters": YARN | {"beta_fast": 16}}, "beta_fast=16"),
        ({"rope_parameters": YARN | {"attention_factor": 1.0}}, "attention_factor=1"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ({"hidden_act": "gelu"}, "hidden_act=gelu"),
        ({"model_type": "qwen2", "layer_types": ["full_attention", "sliding_attention"]}, "layer_types=sliding"),
        ({"model_type": "gpt2", "scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx=True"),
        ({"model_type": "gpt2", "scale_attn_weights": False}, "scale_attn_weights=False"),
        ({"model_type": "gpt2", "activation_function": "relu"}, "activation_function=relu"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantised"),
        ({"num_hidden_layers": 3}, r"lacks weights .*input_layernorm.weight"),
        ({"num_hidden_layers": 1}, r"no place for: .*input_layernorm.weight"),
        ({"attention_bias": True}, "lacks weights .*k_proj.bias"),
        ({"num_key_value_heads": 4}, "other shapes .*k_proj"),
        ({"vocab_size": 100}, "tokenizer has .* vocab_size=100"),
        ({"hidden_size": "wide"}, "hidden_size"),
    ],
)
def test_what_we_do_not_compute_is_refused_by_name(config, message, tmp_path):
    save_theirs(tmp_path)
    edit_json(tmp_path / "config.json", **config)
    with pytest.raises(UserError, match=f"^cannot load hf:.*{message}"):
        sample.load(f"hf:{tmp_path}")


def test_bad_files_and_names_are_explained(tmp_path):
    save_theirs(tmp_path)
    for arguments in {"out_dir": tmp_path}, {"init_from": tmp_path}:
        with pytest.raises(UserError, match="--init_from=hf:"):
            sample.main(flags(**arguments))
    for path in min(tmp_path.glob("*.safetensors")), tmp_path / "tokenizer.json":
        path.write_text("version https://git-lfs.github.com/spec/v1")
        with pytest.raises(UserError, match="git lfs pull"):
            sample.load(f"hf:{tmp_path}")
    (tmp_path / "tokenizer.json").unlink()
    for folder, message in (tmp_path, "has no tokenizer.json"), (tmp_path / "gone", "is no folder"):
        with pytest.raises(UserError, match=message):
            named(f"hf:{folder}")


def test_no_code_in_a_folder_is_run(tmp_path, hub):
    theirs = save_theirs(hub.folder)
    (hub.folder / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_json(hub.folder / "config.json", attn_implementation="org/kernel")
    edit_json(hub.folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["mine.Slow", "mine.Fast"]})
    assert_same_logits(f"hf:{hub.folder}", theirs)
    edit_json(hub.folder / "config.json", auto_map={"AutoConfig": "mine.Config"})
    for source in hub.folder, "org/model":
        with pytest.raises(UserError, match="code of its own"):
            sample.load(f"hf:{source}")
    assert not (tmp_path / "ran").exists() and not any(name.endswith((".py", ".safetensors")) for name in hub.asked)


def test_a_hub_that_fails_midway_gives_an_error_and_never_half_a_tokenizer(hub):
    theirs = save_theirs(hub.folder)
    for hub.down in ("config.json",), ("",):  # the second try finds tokenizer.json in the cache
        with pytest.raises(UserError, match="cannot load hf:org/model.*\n.*connection"):
            named("hf:org/model")
    hub.down = ()
    assert named("hf:org/model").spec == named(f"hf:{hub.folder}").spec | {"name": "hf:org/model"}
    assert_same_logits("hf:org/model", theirs)
    hub.down = ("",)
    assert_same_logits("hf:org/model", theirs)
    with pytest.raises(UserError, match="hf:org/other.*\n.*Check the name"):
        sample.load("hf:org/other")


@pytest.mark.parametrize(
    "configs, eot",
    [
        (dict(tokenizer_config={"eos_token": "</s>"}, config={"eos_token_id": 0}), 1),
        (dict(tokenizer_config={"eos_token": None}, config={"eos_token_id": [3, 1]}), 3),
        (dict(special_tokens_map={"eos_token": "</s>"}), 1),
        ({}, None),
    ],
)
def test_the_start_and_end_tokens_come_from_the_files(tmp_path, configs, eot):
    from tokenizers.processors import TemplateProcessing

    backend = build_tokenizer("prepend")
    backend.post_processor = TemplateProcessing("<s> $A </s>", None, [("<s>", 0), ("</s>", 1)])
    backend.save(str(tmp_path / "tokenizer.json"))
    for name, config in configs.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(config))
    tokenizer = named(f"hf:{tmp_path}")
    assert tokenizer.eot == eot and tokenizer.prompt(TEXT) == backend.encode(TEXT).ids[:-1]


@pytest.mark.parametrize("kind, name", [("byte level", "PreTrainedTokenizerFast"), ("prepend", "LlamaTokenizerFast")])
def test_a_token_that_only_the_config_adds_has_transformers_id(transformers, tmp_path, kind, name):
    backend = build_tokenizer(kind)
    backend.save(str(tmp_path / "tokenizer.json"))
    size = backend.get_vocab_size()
    config = dict(tokenizer_class=name, added_tokens_decoder={size: {"content": "<tool>", "special": False}})
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    ids = named(f"hf:{tmp_path}").prompt("ok <tool> café")
    assert size in ids and ids == transformers.AutoTokenizer.from_pretrained(tmp_path).encode("ok <tool> café")


@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
def test_a_continuation_stops_at_each_end_token(tmp_path, file):
    theirs = save_theirs(tmp_path)
    _, tokenizer = sample.load(f"hf:{tmp_path}")
    ids = theirs.generate(torch.tensor([tokenizer.prompt("ok")]), max_new_tokens=4)[0, -4:].tolist()
    edit_json(tmp_path / file, eos_token_id=[1, ids[2]])
    expected = tokenizer.decode(ids[: ids.index(ids[2])]).decode(errors="replace")
    assert expected and sample.complete(*sample.load(f"hf:{tmp_path}"), ["ok"], 9, 0) == [expected]


@pytest.mark.parametrize("family, pos", [("llama", "rope"), ("gpt2", "abs")])
def test_a_fine_tune_takes_cope_on_and_needs_the_models_tokenizer(family, pos, tmp_path, capsys):
    theirs, source = save_theirs(tmp_path / "model", family), f"hf:{tmp_path / 'model'}"
    (tmp_path / "text.txt").write_text(TEXT * 20, "utf-8")
    for name, tokenizer in ("data", source), ("bytes", "byte"):
        prepare_text.main([str(tmp_path / "text.txt"), *flags(out_dir=tmp_path / name, tokenizer=tokenizer)])
    start = flags(init_from=source, dataset=tmp_path / "data", device="cpu")

    for name in pos, f"cope+{pos}":
        train.main([*start, *STEPS, *flags(pos=name, out_dir=tmp_path / name)])
    (_, before), (_, after) = curve(tmp_path / f"cope+{pos}", "val_loss")
    assert after < before == pytest.approx(curve(tmp_path / pos, "val_loss")[0][1], abs=1e-5)
    assert load(tmp_path / f"cope+{pos}")["model"]["h.1.attn.cope.pos_emb"].any()
    with pytest.raises(UserError, match="prepare_text.py PATH --tokenizer=hf:"):
        train.main([*start, *STEPS, *flags(dataset=tmp_path / "bytes", out_dir=tmp_path / "wrong")])

    ids = torch.tensor(open_dataset(tmp_path / "data").val.read(0, 65))
    expected = F.cross_entropy(theirs(ids[None, :-1]).logits[0], ids[1:]).item()
    assert evaluate.main([*start, "--max_tokens=64"])[0]["loss"] == pytest.approx(expected, abs=1e-4)

    shutil.rmtree(tmp_path / "model")  # the run needs it no more
    assert sample.load(tmp_path / pos)[1].prompt("")[0] == 0


@pytest.mark.parametrize("source, name", [("gpt2", "openai-community/gpt2"), (f"hf:{SMOLLM}", SMOLLM)])
@torch.no_grad()
def test_real_models_have_the_same_logits_and_text_here(transformers, source, name):
    ours, tokenizer = sample.load(source)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    their_tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    assert tokenizer.prompt(TEXT) == their_tokenizer.encode(TEXT)

    prompt = "The quick brown fox jumps over the lazy dog, and then it runs back into the"
    ids = theirs.generate(**their_tokenizer(prompt, return_tensors="pt"), max_new_tokens=4, do_sample=False)
    assert prompt + sample.complete(ours, tokenizer, [prompt], 4, 0)[0] == their_tokenizer.decode(ids[0])
    error = (ours(ids)[0] - theirs(ids).logits).abs().max()
    print(f"{source}, {ids.numel()} tokens: the largest difference in a logit is {error:.1e}")
    assert error < 1e-3


def test_real_tokenizers():
    from huggingface_hub import hf_hub_download

    assert same_tokenizer(named("gpt2").spec, named("hf:openai-community/gpt2").spec)
    smol, text = named(f"hf:{SMOLLM}"), (TEXT + "中文 🦀\r\n  <|im_end|>") * 100
    assert (smol.vocab_size, smol.start, smol.eot) == (49152, [], 2) and smol.decode(smol.encode(text)) == text.encode()
    written = hf_hub_download(SMOLLM, "tokenizer.json")  # which transformers changes, and earlier data holds as it is
    assert same_tokenizer(smol.spec, smol.spec | {"json": Path(written).read_text("utf-8")})
    t5 = named("hf:google-t5/t5-small")
    assert t5.decode(t5.prompt("Hello, world")) == b" Hello, world"
