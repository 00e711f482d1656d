import itertools
import shutil

import pytest
import torch
from random_models import VARIANTS, random_model, save_run, variant_name
from support import ROOT, flags, prepare

from nanocope import sample
from nanocope.cli.errors import UserError
from nanocope.data.tokenization import Characters, characters, from_spec, named
from nanocope.model import GPT
from nanocope.training import loading

pytest_plugins = ["support"]
LETTERS = Characters("abcdefghijk", eot=True)


@pytest.fixture
def write(capsys):
    def write(out_dir, **keys):
        capsys.readouterr()
        sample.main(flags(**dict(out_dir=out_dir, num_samples=1, max_new_tokens=30, device="cpu") | keys))
        return capsys.readouterr().out.removesuffix("\n---------------\n")

    return write


def test_sampling_needs_only_the_checkpoint(fit, write, tmp_path):
    out = fit(dataset=prepare(tmp_path / "data"))
    shutil.rmtree(tmp_path / "data")
    (tmp_path / "prompt").write_text("x = 1", "utf-8-sig")
    text = write(out, start="x = 1")
    assert text.startswith("x = 1") and len(text) == 35
    assert text == write(out, start=f"FILE:{tmp_path / 'prompt'}") != write(out, start="x = 1", seed=1)
    greedy = write(out, temperature=0)
    assert greedy == write(out, top_k=1, seed=1) == write(out, temperature=1e-40) != write(out, top_k=0)
    assert len(write(out, start="")) == 30
    with pytest.raises(UserError, match="'猫'"):
        write(out, start="猫")


def test_a_seed_gives_the_text_that_the_first_release_gave(write):
    text = write(ROOT / "tests/fixtures/v1/run", num_samples=2, max_new_tokens=12, start="a")
    assert text == "a.\nA es oouen\n---------------\na sa oin tn a"


def test_the_default_prompt_with_a_vocabulary_that_lacks_it(write, tmp_path):
    tokenizer = characters("abc")
    assert len(write(save_run(tmp_path, random_model(tokenizer), tokenizer))) == 30


def test_it_goes_on_past_the_end_of_text_and_takes_the_flags_changes(write, tmp_path):
    save_run(tmp_path, random_model(LETTERS), LETTERS)
    text = write(tmp_path, start="a", temperature=9, max_new_tokens=100).replace("<|endoftext|>", ".")
    assert len(text) == 101 and "." in text[:-1]
    assert write(tmp_path, start="abcdef", window=2) != write(tmp_path, start="abcdef")


def test_compile_compiles_what_sampling_runs(write, tmp_path, monkeypatch):
    save_run(tmp_path, random_model(LETTERS, pos="none", n_layer=1), LETTERS)
    calls = []
    monkeypatch.setattr(torch, "compile", lambda f, **_: lambda *args, **keys: calls.append(1) or f(*args, **keys))
    assert write(tmp_path, compile=True) == write(tmp_path) and len(calls) == 30


def test_running_out_of_memory_is_explained(write, tmp_path, monkeypatch):
    save_run(tmp_path, random_model(LETTERS), LETTERS)
    monkeypatch.setattr(GPT, "forward", lambda *_, **__: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(UserError, match="prompt of 3 tokens; shorten --start"):
        write(tmp_path, start="abc")


def test_a_character_of_several_tokens_is_streamed_whole(monkeypatch):
    monkeypatch.setattr(GPT, "stream", lambda *_: iter(torch.tensor([*"é猫!".encode()])))
    pieces = sample.stream_text(random_model(LETTERS), named("byte"), [0], sample.SampleConfig(max_new_tokens=6))
    assert list(pieces) == ["", "é", "", "", "猫", "!"]


@torch.no_grad()
def greedy_by_full_passes(model, prompt, count):
    ids, new = LETTERS.encode(prompt) or [LETTERS.eot], []
    for _ in range(count):
        seen = (ids + new)[-model.config.block_size :] if "abs" in model.config.pos else ids + new
        new.append(int(model(torch.tensor([seen]))[0][0, -1, : LETTERS.vocab_size].argmax()))
    return LETTERS.decode(itertools.takewhile(lambda token: token != LETTERS.eot, new)).decode()


@pytest.mark.parametrize("options", VARIANTS, ids=variant_name)
def test_a_batch_gives_what_each_prompt_gives_alone(options):
    model, prompts = random_model(LETTERS, block_size=12, **options), ["kbd", "", "hijackedabacedfig", "c", "deadbeef"]
    expected = [greedy_by_full_passes(model, prompt, 8) for prompt in prompts]
    assert sample.complete(model, LETTERS, prompts, max_new_tokens=8, temperature=0) == expected


def test_each_row_stops_at_its_own_end_of_text(monkeypatch):
    steps = iter(torch.tensor([[0, 11, 1], [11, 2, 3], [4, 5, 11], [6, 6, 6]])[..., None])
    monkeypatch.setattr(GPT, "stream", lambda *_: steps)
    assert sample.complete(random_model(LETTERS), LETTERS, ["a", "b", "c"]) == ["a", "", "bd"]
    assert len(list(steps)) == 1


def test_a_row_stops_at_any_of_its_models_end_tokens(monkeypatch):
    tokenizer = from_spec(LETTERS.spec | {"pretrained": {"ends": [11, 5]}})
    monkeypatch.setattr(GPT, "stream", lambda *_: iter(torch.tensor([[0, 1], [5, 2], [4, 11], [6, 6]])[..., None]))
    assert sample.complete(random_model(LETTERS), tokenizer, ["a", "b"]) == ["a", "bc"]


def test_complete_turns_dropout_off_for_a_while_and_checks_its_arguments():
    model, prompts = random_model(LETTERS, dropout=0.5), ["abc", "k", "fig"]
    expected = sample.complete(model, LETTERS, prompts, 9, 0)
    assert sample.complete(model.train(), LETTERS, prompts, 9, 0) == expected and model.training
    assert sample.complete(model, LETTERS, []) == [] and sample.complete(model, LETTERS, ["a"], 0) == [""]
    for arguments, message in (("abc",), "list"), ((["a"], -1), "max_new_tokens"), ((["a"], 1, -1), "temperature"):
        with pytest.raises(ValueError, match=message):
            sample.complete(model, LETTERS, *arguments)


def test_load_takes_a_run_or_a_file(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    saved = random_model(LETTERS)
    save_run(tmp_path / "run", saved, LETTERS)
    for source in tmp_path / "run", "~/run", "~/run/best.pt":
        model, tokenizer = sample.load(source, window=3)
        assert torch.equal(model.wte.weight, saved.wte.weight) and tokenizer.spec == LETTERS.spec
        assert model.config.window == 3 and not model.training
    with pytest.raises(UserError, match="rope_factor does nothing to a model with pos=cope"):
        sample.load("~/run", rope_factor=2)
    with pytest.raises(UserError, match="no checkpoint at"):
        sample.load(tmp_path / "lost")


def test_an_older_checkpoint_of_a_task_is_corrected_from_its_training_length(tmp_path):
    state = loading.load_trained(save_run(tmp_path, random_model(LETTERS), LETTERS))
    state["config"] = {"task": "selective_copy", "task_size": 4}
    assert loading.restore(state, torch.device("cpu"), length_correction=True).config.train_length == 3 * 4 + 1
