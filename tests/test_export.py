"""export.py, and what transformers can do with its folders."""

import json
import os
import random
import shutil

import pytest
import torch
import torch.nn.functional as F
from random_models import TEXT, VARIANTS, edit_json, random_model, save_run, save_theirs, variant_name
from support import ROOT, flags, python
from test_data_support import tiny_encoding
from tiktoken_ext import openai_public

from nanocope import export, sample, train
from nanocope.cli.errors import UserError
from nanocope.data import prepare_text, tokenization
from nanocope.data.compatibility import same_tokenizer
from nanocope.data.tokenization import Words, characters, named
from nanocope.hf.tokenizer_json import backend_of

pytestmark = pytest.mark.heavy
pytest_plugins = ["hf_fixtures"]
BYTES = named("byte")
RELEASED_LOGITS = [0.127447, -1.746756, 0.316157, 1.411003]  # as the release that wrote the fixture computed them
TEMPLATE = "{{ bos_token }}{% for message in messages %}{{ message.content }}<|turn|>{% endfor %}"
STEPS = flags(block_size=16, batch_size=2, gradient_accumulation_steps=1, max_iters=2, warmup_iters=0, eval_iters=1)


@pytest.fixture
def run(tmp_path):
    return save_run(tmp_path / "run", random_model(BYTES), BYTES)


@pytest.fixture
def pair(exported, tmp_path):
    """A random model of ours, its export, and the export's tokenizer."""

    def pair(tokenizer=BYTES, **options):
        ours = random_model(tokenizer, **options)
        return ours, *exported(save_run(tmp_path / "run", ours, tokenizer) / "best.pt")

    return pair


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("options", VARIANTS, ids=variant_name)
@torch.no_grad()
def test_an_export_computes_generates_and_loads_back_as_the_model_does(pair, options, tmp_path):
    ours, theirs, tokenizer = pair(block_size=20, **options)
    ids = torch.randint(250, 257, (2, 20))
    logits = ours(ids)[0][..., :257]  # without the padding ids
    again, same = sample.load(f"hf:{tmp_path / 'to'}")
    torch.testing.assert_close(again(ids)[0], logits)
    assert same.spec["name"] == "byte"
    torch.testing.assert_close(theirs(ids).logits, logits)
    cache = theirs(ids[:, :13]).cache
    torch.testing.assert_close(theirs(ids[:, 13:], cache=cache).logits, logits[:, 13:], atol=1e-4, rtol=0)

    prompts = ["Once upon a tïme", "x", "def f("]  # the first goes past block_size
    batch = tokenizer(prompts, padding=True, return_tensors="pt")
    new = theirs.generate(**batch, max_new_tokens=6)[:, -6:]
    assert tokenizer.batch_decode(new, skip_special_tokens=True) == sample.complete(ours, BYTES, prompts, 6, 0)
    beams = [theirs.generate(**batch, max_new_tokens=5, num_beams=3, use_cache=cached) for cached in (True, False)]
    assert torch.equal(*beams)


def test_a_vocabulary_without_an_end_pads_and_what_cannot_be_served_is_refused(pair):
    letters, prompts = characters(" abcdef"), ["a bad cafe", "fed"]
    ours, theirs, tokenizer = pair(letters, vocab_size=7)
    batch = tokenizer(prompts, padding=True, return_tensors="pt")
    texts = tokenizer.batch_decode(theirs.generate(**batch, max_new_tokens=6), skip_special_tokens=True)
    assert texts == list(map(str.__add__, prompts, sample.complete(ours, letters, prompts, 6, 0)))
    for keys, message in [
        (tokenizer(prompts, padding=True, padding_side="right", return_tensors="pt"), "pad on the left"),
        (dict(batch, cache_implementation="static"), "StaticCache"),
        (dict(batch, output_hidden_states=True, return_dict_in_generate=True), "output_hidden_states"),
    ]:
        with pytest.raises(ValueError, match=message):
            theirs.generate(**keys, max_new_tokens=2)


@pytest.mark.parametrize("pos", ["cope+abs", "rope"])
@torch.no_grad()
def test_position_ids_count_padded_and_packed_texts(pair, pos):
    _, theirs, _ = pair(pos=pos)
    ids = torch.randint(256, (1, 12))
    alone = torch.cat([theirs(part).logits for part in ids.split([5, 7], 1)], 1)
    packed = theirs(ids, position_ids=torch.tensor([[*range(5), *range(7)]])).logits
    torch.testing.assert_close(packed, alone, atol=1e-4, rtol=0)
    mask = (torch.arange(12)[None] >= 5).long()
    for positions in (mask.cumsum(1) - 1).clamp(min=0), torch.arange(12)[None]:
        torch.testing.assert_close(theirs(ids, mask, positions).logits[:, 5:], alone[:, 5:], atol=1e-4, rtol=0)
    with pytest.raises(ValueError, match="position_ids"):
        theirs(ids, position_ids=2 * torch.arange(12)[None])


def test_a_state_dict_goes_out_and_in_and_a_shared_table_stays_shared(pair):
    _, theirs, _ = pair()
    weights = {name: weight + 1 for name, weight in theirs.state_dict().items()}
    theirs.load_state_dict(weights)
    torch.testing.assert_close(theirs.state_dict(), weights)
    assert theirs.gpt.h[0].attn.cope.pos_emb is theirs.gpt.h[1].attn.cope.pos_emb


@pytest.fixture
def trainer(transformers, tmp_path):
    def trainer(model, tokenizer, texts, name="trained", **options):
        defaults = dict(use_cpu=True, report_to=[], disable_tqdm=True, save_strategy="no", learning_rate=1e-2)
        return transformers.Trainer(
            model,
            transformers.TrainingArguments(tmp_path / name, **defaults | options),
            transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
            [tokenizer(text) for text in texts],
            processing_class=tokenizer,
        )

    return trainer


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_trainer_minimises_the_loss_of_the_next_token(pair, trainer, smoothing):
    ours, theirs, tokenizer = pair(vocab_size=257)
    texts = ["abcdefgh", "ijkl", "mnopqrstuvwx", "yz"]
    logits = torch.cat([ours(torch.tensor([BYTES.encode(text[:-1])]))[0][0] for text in texts])
    targets = torch.tensor(BYTES.encode("".join(text[1:] for text in texts)))
    tokenizer.padding_side = "right"
    keys = dict(per_device_train_batch_size=2, gradient_accumulation_steps=2, max_steps=1)
    loss = trainer(theirs, tokenizer, texts, label_smoothing_factor=smoothing, **keys).train().training_loss
    assert loss == pytest.approx(F.cross_entropy(logits, targets, label_smoothing=smoothing).item(), abs=1e-4)


@pytest.mark.parametrize("tied", [True, False])
def test_trainer_adds_tokens_recomputes_and_resumes(pair, trainer, load_folder, tmp_path, tied):
    def fit(name, resume=None, **options):
        model, tokenizer = load_folder(tmp_path / "to")
        tokenizer.add_tokens(["<tool>"])
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        calls = []
        model.gpt.h[0].ln_1.register_forward_hook(lambda *_: calls.append(1))
        texts = ["ab<tool>cd", "xab<tool>cd"] * 4
        job = trainer(model, tokenizer, texts, name, max_steps=30, learning_rate=3e-2, **options)
        job.train(resume)
        return job, len(calls)

    pair(tie_embeddings=tied)
    torch.manual_seed(0)
    whole, calls = fit("whole", save_strategy="steps", save_steps=25)
    resumed, resumed_calls = fit("resumed", str(tmp_path / "whole/checkpoint-25"), gradient_checkpointing=True)
    assert (calls, resumed_calls) == (30, 2 * 5)
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), atol=1e-5, rtol=0)
    assert whole.predict(whole.train_dataset).predictions.shape == (8, 6, 258)

    whole.save_model(tmp_path / "saved")
    model, tokenizer = load_folder(tmp_path / "saved")
    ids = model.generate(**tokenizer("ab", return_tensors="pt"), max_new_tokens=3)[0]
    assert tokenizer.decode(ids) == "ab<tool>cd"
    assert sample.complete(*sample.load(f"hf:{tmp_path / 'saved'}"), ["ab", "xab<tool>"], 2, 0) == ["<tool>c", "cd"]


@pytest.mark.parametrize("adds_start", [True, False])
def test_a_round_trip_keeps_the_context_the_special_tokens_and_the_chat_template(
    exported, load_folder, tmp_path, adds_start
):
    folder, source = tmp_path / "llama", f"hf:{tmp_path / 'llama'}"
    save_theirs(folder, adds_start=adds_start, max_position_embeddings=8192)
    edit_json(folder / "generation_config.json", eos_token_id=[1, 3], do_sample=True, temperature=0.6, pad_token_id=2)
    edit_json(folder / "tokenizer_config.json", pad_token="<unk>", additional_special_tokens=["<|turn|>"])
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    (tmp_path / "text.jsonl").write_text("".join(json.dumps({"text": line}) + "\n" for line in TEXT.splitlines()))
    prepare_text.main([str(tmp_path / "text.jsonl"), *flags(tokenizer=source, out_dir=tmp_path / "data")])
    train.main([*STEPS, *flags(init_from=source, dataset=tmp_path / "data", out_dir=tmp_path / "run", device="cpu")])

    def facts(model, tokenizer):
        generation = model.generation_config
        return (
            model.config.max_position_embeddings,
            model.config.vocab_size,
            [generation.bos_token_id, generation.eos_token_id, generation.pad_token_id, generation.temperature],
            tokenizer.special_tokens_map,
            sorted(tokenizer.all_special_ids),
            tokenizer.encode("ok <|turn|>"),
            tokenizer.apply_chat_template([{"role": "user", "content": "ok"}], tokenize=False),
        )

    original = facts(*load_folder(folder))
    assert original[0] == 8192 and original[-1] == "<s>ok<|turn|>"
    assert facts(*exported(source, "a")) == facts(*exported(tmp_path / "run/ckpt.pt", "b")) == original
    assert facts(*exported(f"hf:{tmp_path / 'b'}", "c")) == original


def test_generation_settings_that_transformers_will_not_save_are_left_out(exported, tmp_path, capsys):
    save_theirs(tmp_path / "llama")
    edit_json(tmp_path / "llama/generation_config.json", temperature=0.6, pad_token_id=-1, eos_token_id=[1, 3])
    generation = exported(f"hf:{tmp_path / 'llama'}")[0].generation_config
    assert (generation.eos_token_id, generation.pad_token_id) == ([1, 3], 1) and "invalid" in capsys.readouterr().err


def test_an_earlier_releases_checkpoint_gets_no_start_token_in_its_export(exported, tmp_path):
    save_theirs(tmp_path / "llama")
    spec = named(f"hf:{tmp_path / 'llama'}").spec
    old = tokenization.from_spec({key: spec[key] for key in ("name", "json", "vocab_size", "eot")})
    model, tokenizer = exported(save_run(tmp_path / "run", random_model(old), old) / "best.pt")
    assert tokenizer.encode("ok") == old.prompt("ok") == named(f"hf:{tmp_path / 'to'}").prompt("ok") == old.encode("ok")
    assert model.generate(max_new_tokens=1)[0, 0] == old.eot


def test_an_earlier_releases_export_opens(load_folder, tmp_path):
    folder = ROOT / "tests/fixtures/v1/export"
    theirs, tokenizer = load_folder(folder)
    ids, expected = tokenizer("a bad cafe", return_tensors="pt").input_ids, torch.tensor(RELEASED_LOGITS)
    theirs.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    for source in folder, tmp_path:
        torch.testing.assert_close(load_folder(source)[0](ids).logits[0, -1, :4], expected, atol=1e-5, rtol=0)
        torch.testing.assert_close(sample.load(f"hf:{source}")[0](ids)[0][0, -1, :4], expected, atol=1e-5, rtol=0)
    text = tokenizer.decode(theirs.generate(ids, max_new_tokens=9)[0], skip_special_tokens=True)
    assert text == "a bad cafe" + sample.complete(*sample.load(f"hf:{folder}"), ["a bad cafe"], 9, 0)[0]


EDIT = """

class GPT(GPT):
    def __init__(self, config):
        super().__init__(config)
        self.register_buffer("cap", torch.tensor(3.0), persistent=False)
        self.gain = nn.Parameter(torch.tensor(2.0)) if config.gain else 1.0

    def logits(self, hidden):
        return self.cap * torch.tanh(self.gain * super().logits(hidden) / self.cap)
"""
WITH_THE_EDIT = """
import sys, torch
from transformers import AutoModelForCausalLM
from nanocope import export, sample, train

train.main([*sys.argv[1:], "--init_from=hf:gpt2", "--dataset=text", "--gain", "--out_dir=run"])
export.main(["--out_dir=run", "--to=edited"])
ids, (model, _) = torch.arange(9)[None], sample.load("run")
assert model.gain.ndim == 0 and model.gain != 2
assert torch.equal(model(ids)[0], sample.load("hf:edited")[0](ids)[0])
assert torch.equal(model(ids)[0], AutoModelForCausalLM.from_pretrained("edited", trust_remote_code=True)(ids).logits)
AutoModelForCausalLM.from_pretrained("stock", trust_remote_code=True).save_pretrained("saved")
"""


def test_an_edited_model_is_fine_tuned_and_exported_and_other_code_refuses_it(load_folder, tmp_path):
    clone = shutil.copytree(ROOT, tmp_path / "clone", ignore=shutil.ignore_patterns(".*", "out*", "*.bin", "tests"))
    code = (clone / "model.py").read_text("utf-8")
    (clone / "model.py").write_text(
        code.replace("    n_layer:", "    gain: bool = False\n    n_layer:", 1) + EDIT, "utf-8"
    )
    for name in "stock", "saved":
        shutil.copytree(ROOT / "tests/fixtures/v1/export", clone / name)
    save_theirs(clone / "gpt2", "gpt2")
    (clone / "text.txt").write_text(TEXT * 9, "utf-8")
    prepare_text.main([str(clone / "text.txt"), *flags(tokenizer=f"hf:{clone / 'gpt2'}", out_dir=clone / "text")])
    env = {"PYTHONPATH": str(clone), "HF_MODULES_CACHE": str(tmp_path / "modules")}
    assert "start fresh: gain" in python("-c", WITH_THE_EDIT, *STEPS, "--device=cpu", cwd=clone, env=env)

    for load in load_folder, lambda folder: sample.load(f"hf:{folder}"):
        with pytest.raises(UserError, match="saved with an edited cope.py or model.py"):
            load(clone / "edited")
    with pytest.raises(UserError, match="delete nanocope_code"):
        load_folder(clone / "saved")
    config = json.loads((clone / "saved/config.json").read_text())
    del config["nanocope_code"]
    (clone / "saved/config.json").write_text(json.dumps(config))
    assert torch.equal(*(sample.load(f"hf:{clone / name}")[0].wte.weight for name in ("saved", "stock")))


def test_the_released_code_is_known_by_its_hash():
    from nanocope.hf import wrapper

    assert wrapper.code_hash() == wrapper.RELEASED_CODE, "to release this code, update RELEASED_CODE in hf/wrapper.py"


@pytest.mark.parametrize("name", ["r50k_base", "cl100k_base", "o200k_base"])
def test_a_tiktoken_encoding_keeps_its_ids(name, monkeypatch):
    monkeypatch.setattr(openai_public, "load_tiktoken_bpe", lambda *args, **kwargs: {})
    words = [*"aAsé中。1/.'-_\u0301\u00a0\t\r", "'ll", "\n", "\n\n", " ", "   ", "1234", "don't"]
    encoding = tiny_encoding(getattr(openai_public, name)()["pat_str"], "".join(words), 9999)
    monkeypatch.setattr(tokenization, "encoding", lambda _: encoding)
    text, backend = "".join(random.Random(0).choices(words, k=5000)), backend_of(named(name))
    assert backend.encode(text).ids == encoding.encode(text) and backend.token_to_id("<|endoftext|>") == 9999


def test_gpt2s_tokenizer_keeps_its_ids():
    gpt2, text = named("gpt2"), TEXT + (ROOT / "model.py").read_text("utf-8")
    assert backend_of(gpt2).encode(text).ids == gpt2.encode(text)


def test_bytes_characters_and_words_keep_their_ids():
    chars, words = characters("".join(sorted(set(TEXT)))), Words("w r 0 1")
    for tokenizer, text in (BYTES, TEXT + "\0\x7f"), (chars, TEXT), (words, "w 1 r 0"):
        backend = backend_of(tokenizer)
        assert backend.encode(text).ids == tokenizer.encode(text) and backend.decode(tokenizer.encode(text)) == text
        assert backend.get_vocab_size() == tokenizer.vocab_size
    for tokenizer in BYTES, chars:
        assert same_tokenizer(tokenizer.spec, tokenizer.spec | {"name": "hf:x", "json": backend_of(tokenizer).to_str()})
    with pytest.raises(Exception, match="unknown"):
        backend_of(chars).encode("猫")


def test_it_replaces_only_an_untouched_export(run, tmp_path, monkeypatch):
    to = tmp_path / "to"
    to.mkdir()
    monkeypatch.chdir(to)
    export.main(flags(out_dir=run, to="."))
    export.main(flags(init_from=run / "best.pt", to=".", window=3))
    assert export.SCRATCH not in os.listdir() and sample.load("hf:.")[0].config.window == 3
    assert (to / "model.safetensors").stat().st_mode == (to / "config.json").stat().st_mode

    def refused(folder, message):
        before = contents(tmp_path)
        with pytest.raises(UserError, match=message):
            export.main(flags(out_dir=run, to=folder))
        assert contents(tmp_path) == before

    save_theirs(tmp_path / "llama")
    refused(tmp_path / "llama", "holds something else")
    refused(run, "holds something else")
    refused(run / "best.pt", "is a file")
    refused("", "--to=")
    (to / "README.md").write_text("mine")
    refused(to, "README.md")
    (to / "README.md").unlink()
    edit_json(to / "config.json", transformers_version="5")
    refused(to, "transformers saved")


@pytest.mark.parametrize("earlier", [False, True])
def test_an_interrupted_export_changes_nothing(run, tmp_path, monkeypatch, earlier):
    to = tmp_path / "to"
    if earlier:
        export.main(flags(out_dir=run, to=to))
    before = contents(tmp_path)

    def interrupt(_, path, **__):
        with open(path, "w") as file:
            file.write("half")
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("transformers.modeling_utils.safe_save_file", interrupt)
        export.main(flags(out_dir=run, to=to, window=3))
    assert contents(tmp_path) == before

    (stale := to / export.SCRATCH).mkdir()
    (stale / "model-2.safetensors").write_text("from an export that was killed")
    export.main(flags(out_dir=run, to=to, window=3))
    assert not stale.exists() and json.loads((to / "config.json").read_text())["model_args"]["window"] == 3
