"""Small models with random weights, in memory or as the files that we and others write."""

import json
from dataclasses import asdict

import torch

from nanocope.model import GPT, GPTConfig
from nanocope.training import checkpoint

TEXT = "".join(f"Line {i}: it's naïve,  café\t☕ 😀 ok.\n" for i in range(40))
LLAMA_BLOCK = dict(norm="rms", mlp="swiglu", n_kv_head=2, tie_embeddings=False)
VARIANTS = [
    *(dict(pos=pos) for pos in ["cope", "abs", "rel", "rope", "alibi", "none", "cope+abs", "cope+rel"]),
    dict(pos="cope+rope", rope_factor=2.0, train_length=8, **LLAMA_BLOCK),
    dict(cope_gate="separate", cope_shared=False, bias=True),
    dict(cope_gate="values", cope_kind="sinusoidal", cope_every=2),
    dict(cope_kind="mlp", qk_norm=True, head_dim=6, mlp="relu2"),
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


def build_tokenizer(kind):
    """GPT-2's kind, the two ways in which Llama 2's is saved, and T5's. <s> is 0 and </s> is 1."""
    from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

    backend = Tokenizer(models.BPE())
    if kind == "byte level":
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:
        backend.pre_tokenizer, alphabet = pre_tokenizers.Metaspace(), []
    special = ["<s>", "</s>", "<unk>", "<|turn|>"]
    trainer = trainers.BpeTrainer(special_tokens=special, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([TEXT], trainer)
    if kind != "byte level":
        model = json.loads(backend.to_str())["model"]
        tokens = [*model["vocab"], *(f"<0x{byte:02X}>" for byte in range(256))]
        if kind == "unigram":
            backend.model = models.Unigram([(token, -1.0) for token in tokens], 2, byte_fallback=True)
        else:
            vocab = {token: i for i, token in enumerate(tokens)}
            backend.model = models.BPE(vocab, list(map(tuple, model["merges"])), byte_fallback=True)
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        if kind == "prepend":
            backend.pre_tokenizer = None
            backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
        backend.decoder = decoders.Sequence(steps)
    backend.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
    return backend


def tokenizer_spec(backend, **keys):
    """As hf: would read it, without the wait for transformers."""
    spec = {"name": "hf:org/model", "vocab_size": backend.get_vocab_size(), "eot": 1, "start": [0]}
    return spec | {"json": backend.to_str()} | keys


def their_model(family="llama", **options):
    import transformers

    sizes = dict(vocab_size=512, hidden_size=32, num_hidden_layers=2, num_attention_heads=4)
    sizes |= dict(max_position_embeddings=64, bos_token_id=0, eos_token_id=1)
    if family != "gpt2":
        sizes |= dict(intermediate_size=40, num_key_value_heads=2)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **sizes | options))
    for weight in model.parameters():
        weight.data += 0.15 * torch.randn_like(weight)
    return model.eval()


def save_theirs(folder, family="llama", adds_start=True, **options):
    """A model of transformers' with a tokenizer of Llama 3's kind. Returns the model."""
    model, backend = their_model(family, **options), build_tokenizer("byte level")
    model.save_pretrained(folder, max_shard_size="100KB")
    if not adds_start:
        backend.post_processor = None
    backend.save(str(folder / "tokenizer.json"))
    settings = dict(tokenizer_class="PreTrainedTokenizerFast", bos_token="<s>", eos_token="</s>", unk_token="<unk>")
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return model


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
