import itertools
import json
import math
import shutil

import pytest
import torch
from support import TEXT, curve, flags, load, prepare

from nanocope import eval, sample
from nanocope.cli.errors import UserError
from nanocope.data.loader import open_dataset
from nanocope.data.tokenization import named
from nanocope.model import GPT, GPTConfig
from nanocope.training import loading

pytest_plugins = ["support"]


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
    assert (
        write(out, temperature=0) == write(out, top_k=1, seed=1) == write(out, temperature=1e-40) != write(out, top_k=0)
    )
    assert len(write(out, start="")) == 30
    with pytest.raises(UserError, match="'猫'"):
        write(out, start="猫")


@pytest.mark.parametrize("pos", ["cope", "cope+abs"])
def test_greedy_text_is_that_of_full_passes_beyond_the_block_size(pos):
    torch.manual_seed(0)
    model = GPT(GPTConfig(n_layer=2, n_head=2, n_embd=32, block_size=8, vocab_size=64, init_std=0.5, pos=pos))
    for prompt in [1, 2, 3], list(range(20)):
        ids = list(prompt)
        for _ in range(20):  # ids from 10 up are padding
            ids.append(int(model(torch.tensor([ids[-8:] if "abs" in pos else ids]))[0][0, -1, :10].argmax()))
        assert list(itertools.islice(sample.generate(model, prompt, 10, 0, 0), 20)) == ids[-20:]
    assert max(itertools.islice(sample.generate(model, [1], 10, 100, 0), 100)) == 9


def test_a_character_of_several_tokens_is_streamed_whole(monkeypatch):
    monkeypatch.setattr(sample, "generate", lambda *_: iter("é猫!".encode()))
    pieces = sample._stream(None, named("byte"), "<|endoftext|>", sample._SampleConfig(max_new_tokens=6))
    assert list(pieces) == ["<|endoftext|>", "", "é", "", "", "猫", "!"]


@pytest.mark.parametrize(
    "length, stride, count", [(16, 0, 100), (16, 5, 100), (7, 1, 30), (16, 0, 64), (16, 4, 64), (99, 0, 9), (1, 0, 9)]
)
def test_each_token_is_scored_once_in_its_window(fit, dataset, length, stride, count):
    out = fit()
    (result,) = eval.main(
        flags(out_dir=out, lengths=length, stride=stride, max_tokens=count, batch_tokens=50, device="cpu")
    )
    model, ids = (
        loading.restore(load(out), torch.device("cpu")),
        torch.tensor(open_dataset(dataset).val.read(0, count + 1)),
    )
    nats, stride = 0, stride or length
    for t in range(1, count + 1):
        start = max(0, math.ceil((t - length) / stride)) * stride
        nats -= model(ids[None, start:t])[0][0, -1].log_softmax(0)[ids[t]].item()
    assert (result["tokens"], result["stride"], result["loss"]) == (
        count,
        stride,
        pytest.approx(nats / count, rel=1e-5),
    )


def test_units_and_the_json_file(fit, tmp_path, capsys):
    text = TEXT[:2000].replace(" ", "猫")
    out = fit(dataset=prepare(tmp_path / "wide", text))
    eval.main(flags(out_dir=out, lengths="8,64", json=tmp_path / "r.json"))
    assert "per char token" in capsys.readouterr().out
    results = json.loads((tmp_path / "r.json").read_text())
    assert [(r["length"], r["tokens"]) for r in results] == [(8, 199), (64, 199)]
    for r in results:
        assert r["perplexity"] == pytest.approx(math.exp(r["loss"]))
        assert r["bits_per_byte"] == pytest.approx(r["loss"] * 199 / len(text[1801:].encode()) / math.log(2))


def test_another_data_set_must_fit(fit, tmp_path):
    out = fit(dataset=prepare(tmp_path / "a", TEXT, "byte"), pos="abs")
    assert eval.main(flags(out_dir=out, dataset=prepare(tmp_path / "b", "other " * 50, "byte")))[0]["tokens"] == 29
    for keys, message in [
        (dict(dataset=prepare(tmp_path / "c")), "tokenizer"),
        (dict(lengths=17), "up to 16"),
        (dict(stride=17), "skip"),
    ]:
        with pytest.raises(UserError, match=message):
            eval.main(flags(out_dir=out, **keys))


def test_a_tasks_checkpoint_gives_the_logged_errors(fit, write):
    out = fit(task="flipflop", task_size=32, eval_iters=10)
    (result,) = eval.main(flags(out_dir=out, examples=20, device="cpu"))
    for key in "error/id", "error/sparse", "sequence_error/dense":
        assert result[key] == pytest.approx(curve(out, key)[-1][1])
    assert 0 < result["error/dense"] < result["sequence_error/dense"]
    assert write(out, start="w 1 r ", max_new_tokens=1) in ("w 1 r 0 ", "w 1 r 1 ")
