import json
import random

import pytest
from test_data_support import TEXT, files

from nanocope.cli.errors import UserError
from nanocope.data import tokenization
from nanocope.data.loader import open_dataset
from nanocope.data.tokenization import characters, from_spec, named, require_same_tokenizer, same_tokenizer

tokenizers = pytest.importorskip("tokenizers")
decoders, models, normalizers = tokenizers.decoders, tokenizers.models, tokenizers.normalizers
pre_tokenizers, trainers = tokenizers.pre_tokenizers, tokenizers.trainers
pytest_plugins = ["test_data_support"]
UNSEEN = "Ünseen 中文 </s> 🦀\0\r\n  <0x41> end "
KINDS = ["byte level", "metaspace", "prepend", "unigram"]


def build(kind):
    """GPT-2's kind, the two ways in which Llama 2's is saved, and T5's."""
    backend = tokenizers.Tokenizer(models.BPE())
    if kind == "byte level":
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:
        backend.pre_tokenizer, alphabet = pre_tokenizers.Metaspace(), []
    trainer = trainers.BpeTrainer(special_tokens=["<s>", "</s>"], initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([TEXT], trainer)
    if kind != "byte level":
        model = json.loads(backend.to_str())["model"]
        tokens = [*model["vocab"], *(f"<0x{byte:02X}>" for byte in range(256))]
        if kind == "unigram":
            backend.model = models.Unigram([(token, -1.0) for token in tokens], 0, byte_fallback=True)
        else:
            vocab = {token: i for i, token in enumerate(tokens)}
            backend.model = models.BPE(vocab, list(map(tuple, model["merges"])), byte_fallback=True)
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        if kind == "prepend":
            backend.pre_tokenizer = None
            backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
        backend.decoder = decoders.Sequence(steps)
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A </s>", None, [("<s>", 0), ("</s>", 1)])
    return backend


def saved(backend, folder, **configs):
    folder.mkdir()
    backend.save(str(folder / "tokenizer.json"))
    for name, config in (configs or {"config": {"eos_token_id": 1}}).items():
        (folder / f"{name}.json").write_text(json.dumps(config))
    return named(f"hf:{folder}")


@pytest.mark.parametrize("kind", KINDS)
def test_any_text_comes_back_token_by_token(kind, tmp_path):
    backend = build(kind)
    backend.enable_truncation(5)
    backend.enable_padding(length=999)
    tokenizer = from_spec(json.loads(json.dumps(saved(backend, tmp_path / "a").spec)))
    text = TEXT + (UNSEEN.replace("<0x41>", "") if kind == "unigram" else UNSEEN)
    ids = tokenizer.encode(text)
    space = "" if kind == "byte level" else " "
    assert b"".join(tokenizer.decode([i]) for i in ids) == (space + text).encode()
    assert tokenizer.eot == 1 and 1 not in ids and tokenizer.decode([1]) == b"</s>"
    assert tokenizer.start_ids() == [0] and 0 not in ids


@pytest.mark.parametrize("kind", KINDS[:3])
def test_pieces_get_the_ids_of_the_whole(kind, tmp_path, monkeypatch):
    backend = build(kind)
    text = "".join(random.Random(0).choices([*TEXT.split(" "), *[" "] * 99, "\n\n", "中"], k=3000))
    monkeypatch.setattr(tokenization, "PIECE", 300)
    assert saved(backend, tmp_path / "a").encode(text) == backend.encode(text, add_special_tokens=False).ids


@pytest.mark.parametrize(
    "configs, eot",
    [
        (dict(tokenizer_config={"eos_token": "</s>"}, config={"eos_token_id": 0}), 1),
        (dict(tokenizer_config={"eos_token": None}, config={"eos_token_id": [0, 1]}), 0),
        (dict(special_tokens_map={"eos_token": {"content": "</s>"}}), 1),
        (dict(config={"eos_token_id": 0}), 0),
        (dict(config={}), None),
    ],
)
def test_end_of_text_comes_from_the_config_files(tmp_path, configs, eot):
    assert saved(build("byte level"), tmp_path / "a", **configs).eot == eot


def test_a_name_on_the_hub(tmp_path, server):
    local = saved(build("byte level"), tmp_path / "a")
    server.files = {f"org/model/resolve/main/{name}": data for name, data in files(tmp_path / "a").items()}
    assert named("hf:org/model").spec == local.spec | {"name": "hf:org/model"}
    with pytest.raises(UserError, match="cannot get tokenizer.json of org/other"):
        named("hf:org/other")


@pytest.mark.parametrize("kind", ["prepend", "byte level"])
def test_preparing_keeps_the_ids_of_the_whole(text, save, tmp_path, monkeypatch, kind):
    backend = build(kind)
    backend.add_tokens([f"unused{i}" for i in range(66_000 if kind == "byte level" else 0)] + ["café"])
    saved(backend, tmp_path / "a")
    monkeypatch.setattr(tokenization, "PIECE", 50)
    data = open_dataset(text(save("a.txt", TEXT), f"--tokenizer=hf:{tmp_path / 'a'}"))
    ids = backend.encode(TEXT[: int(0.9 * len(TEXT))], add_special_tokens=False).ids
    assert data.train.read(0, len(data.train)).tolist() == ids and (kind == "prepend" or max(ids) > 65_535)


def test_folders_that_hold_no_tokenizer(tmp_path):
    with pytest.raises(UserError, match="ends texts with 99999"):
        saved(build("byte level"), tmp_path / "a", config={"eos_token_id": 99999})
    for content, message in ("version https://git-lfs", "git lfs pull"), ("{}", "cannot read this tokenizer.json"):
        (tmp_path / "a/tokenizer.json").write_text(content)
        with pytest.raises(UserError, match=message):
            named(f"hf:{tmp_path / 'a'}")
    for folder, message in (tmp_path, "has no tokenizer.json"), (tmp_path / "gone", "is no folder"):
        with pytest.raises(UserError, match=message):
            named(f"hf:{folder}")


def test_tokenizers_are_compared_by_what_they_do(tmp_path):
    backend = build("byte level")
    first = saved(backend, tmp_path / "a").spec
    assert not same_tokenizer(first, saved(backend, tmp_path / "b", config={"eos_token_id": 0}).spec)
    backend.post_processor = None
    assert same_tokenizer(first, saved(backend, tmp_path / "c").spec)
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), backend.pre_tokenizer])
    assert not same_tokenizer(first, saved(backend, tmp_path / "d").spec)
    assert not same_tokenizer(characters("abc").spec, characters("abd").spec)


def test_a_refusal_names_the_flag(tmp_path):
    theirs = saved(build("byte level"), tmp_path / "a").spec | {"name": "hf:org/model"}
    for spec, checkpoint, flag in [
        (named("gpt2").spec, tmp_path, "gpt2"),
        (characters("ab").spec, tmp_path, f"like:{tmp_path}"),
        (theirs, "hf:org/model", "hf:org/model"),
        (theirs, tmp_path, f"like:{tmp_path}"),
    ]:
        with pytest.raises(UserError, match="differs from that of mine .byte, 257 ids") as refusal:
            require_same_tokenizer(spec, named("byte").spec, "mine", checkpoint)
        assert f"--tokenizer={flag}" in str(refusal.value)


@pytest.mark.heavy
def test_real_tokenizers():
    assert same_tokenizer(named("gpt2").spec, named("hf:openai-community/gpt2").spec)
    smol, text = named("hf:HuggingFaceTB/SmolLM2-135M-Instruct"), (TEXT + UNSEEN + "<|im_end|>") * 200
    ids = smol.encode(text)
    assert (smol.vocab_size, smol.eot) == (49152, 2) and smol.decode(ids) == text.encode()
    assert ids == smol.backend.encode(text).ids and 2 not in ids
    t5 = named("hf:google-t5/t5-small")
    assert t5.decode(t5.encode("Hello, world")) == b" Hello, world" and t5.eot not in t5.encode("a </s>")
