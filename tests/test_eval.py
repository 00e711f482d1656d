"""eval.py and the scoring under it, against a plain forward pass for each target."""

import json
import math
import re
import shutil

import numpy as np
import pytest
import torch
from support import TEXT, curve, flags, load, prepare
from torch.utils._python_dispatch import TorchDispatchMode

from nanocope import eval
from nanocope.analysis import contexts, units
from nanocope.cli.errors import UserError
from nanocope.data import tokenization
from nanocope.data.loader import Shard, Tokens, open_dataset
from nanocope.model import GPT, GPTConfig
from nanocope.training import checkpoint, scoring
from nanocope.training.runtime import DeviceOptions, Runtime

pytest_plugins = ["support"]
CPU = Runtime(DeviceOptions(device="cpu"))


def random_model(**options):
    torch.manual_seed(0)
    model = GPT(GPTConfig(**dict(n_layer=1, n_head=2, n_embd=16, block_size=16, npos=5) | options))
    for weight in model.parameters():
        weight.data += 0.3 * torch.randn_like(weight)
    return model.eval()


@pytest.fixture
def subject(dataset, tmp_path):
    """A model, its validation tokens, and eval.py on both."""

    def subject(data=dataset, **options):
        opened = open_dataset(data)
        model = random_model(vocab_size=opened.tokenizer.vocab_size, **options)
        state = dict(model=model.state_dict(), model_args=vars(model.config), tokenizer=opened.tokenizer.spec)
        checkpoint.save(tmp_path / "best.pt", state | {"config": {"dataset": str(data)}})
        ids = opened.val.read(0, len(opened.val))
        return model, ids, lambda **keys: eval.main(flags(out_dir=tmp_path, device="cpu", **keys))

    return subject


@torch.no_grad()
def plain_loss(model, before, target):
    return -model(torch.tensor(before)[None])[0][0, -1].log_softmax(0)[target].item()


@pytest.mark.parametrize(
    "length, stride, count", [(16, 0, 50), (16, 5, 50), (7, 1, 30), (16, 0, 32), (16, 4, 32), (9, 0, 9), (1, 0, 9)]
)
def test_each_token_is_scored_once_in_its_window(subject, length, stride, count):
    model, ids, measure = subject()
    (row,) = measure(lengths=length, stride=stride, max_tokens=count, batch_tokens=40)
    stride = stride or length
    starts = {t: max(0, math.ceil((t - length) / stride)) * stride for t in range(1, count + 1)}
    loss = np.mean([plain_loss(model, ids[start:t], ids[t]) for t, start in starts.items()])
    assert (row["tokens"], row["stride"], row["loss"]) == (count, stride, pytest.approx(loss, rel=1e-5))


def test_contexts_score_the_same_targets_after_more_text(subject):
    model, ids, measure = subject()
    rows = measure(contexts="40,3,17", max_tokens=12, batch_tokens=90)
    targets = contexts.choose_targets(len(ids), 40, 12)
    assert [len(run) for run in targets] == [4, 4, 4]
    losses = {}
    for context, stride in (3, 1), (17, 2), (40, 5):  # a window ends with the last of `stride` targets
        ends = {t: min(t + stride - (t - run.start) % stride, run.stop) for run in targets for t in run}
        losses[context] = np.array([plain_loss(model, ids[end - 1 - context : t], ids[t]) for t, end in ends.items()])
    assert [(row["context"], row["tokens"]) for row in rows] == [(3, 12), (17, 12), (40, 12)]
    for row in rows:
        change = losses[row["context"]] - losses[3]
        expected = losses[row["context"]].mean(), change.mean(), change.std(ddof=1) / math.sqrt(12)
        assert (row["loss"], row["change"], row["standard_error"]) == pytest.approx(expected, abs=1e-5)

    bins = [part for row in rows for part in row["by_position"]]
    assert [part["position"] for part in bins] == [1, 2, 3, 4, 8, 16, 17, 32, 40]
    assert [part["first"] for part in bins] == [1, 2, 3, 4, 5, 9, 17, 18, 33]
    windows = [ids[run.stop - 41 : run.stop] for run in targets]
    last = [plain_loss(model, window[:seen], window[seen]) for window in windows for seen in range(33, 41)]
    assert bins[-1]["loss"] == pytest.approx(np.mean(last), abs=1e-5)


def test_a_model_that_cannot_see_further_gains_nothing(subject):
    *_, measure = subject(pos="rope")
    short, long, near, far = measure(contexts="24,200", distances="16,100", max_tokens=64, examples=8, window=20)
    assert long["loss"] == pytest.approx(short["loss"], abs=1e-5)
    assert far["gain"] == pytest.approx(0, abs=1e-6) and abs(near["gain"]) > 1e-3
    assert abs(measure(contexts="24,200", max_tokens=64)[1]["change"]) > 1e-3


def test_targets_and_passages_fit_and_never_overlap():
    rng = np.random.default_rng(0)
    for longest, spare, count in rng.integers(1, 200, (300, 3)).tolist():
        targets = [t for run in contexts.choose_targets(longest + spare, longest, count) for t in run]
        assert targets == sorted(set(targets)) and len(targets) == min(count, spare)
        assert longest <= targets[0] and targets[-1] < longest + spare
        ends = contexts.choose_passages(longest + 47 + spare, longest, count + 1)
        assert ends[0] == longest + 32 and ends[-1] == longest + 47 + spare and min(np.diff(ends)) >= 16
    assert [run.start // 1000 for run in contexts.choose_targets(4100, 80, 40)] == [0, 1, 2, 3]


def test_the_probe_finds_a_model_that_copies_from_one_distance(subject):
    model, ids, _ = subject()
    size = model.config.vocab_size
    model.forward = lambda x, **_: (9 * torch.eye(size)[x.roll(39, 1)], None)  # the token 40 before the target
    model.wte.weight.data = torch.eye(size)
    tokens = type("Tokens", (), {"read": lambda self, start, stop: ids[start:stop].copy()})()
    ends = contexts.choose_passages(len(ids), 41, 20)
    rows = {distance: contexts.retrieval(model, tokens, ends, distance, 300, CPU) for distance in (40, 41)}
    assert rows[40]["repeated_loss"] == pytest.approx(math.log(1 + (size - 1) / math.exp(9)), abs=1e-5)
    assert rows[40]["gain"] > 6 > 3 > abs(rows[41]["gain"])


def test_padding_is_left_out_of_the_loss_and_the_errors():
    model = random_model(vocab_size=1088, n_tokens=1025, tie_embeddings=False)
    model.forward = lambda x, **_: (torch.ones(*x.shape, 16), None)
    model.lm_head.weight.data = (torch.arange(1088)[:, None] >= 1025).float().expand(-1, 16)  # padding is likeliest
    x, y = np.zeros((2, 4), np.int64), np.array([[0, 0, -1, 0], [0, 7, 7, -1]])
    expected = {"loss": math.log(1025), "tokens": 6, "error": 100 / 3, "sequence_error": 50}
    assert scoring.score(model, [(x, y)], CPU) == pytest.approx(expected)


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.untyped_storage().nbytes() // result.element_size())
        return result


@pytest.mark.parametrize("pos, length", [("cope", 512), ("alibi", 3072)])
def test_neither_all_logits_nor_all_pairs_exist_at_once(monkeypatch, pos, length):
    monkeypatch.setattr(scoring, "chunk_rows", lambda *_: 2**17 // 2048)
    model, ids = random_model(vocab_size=2048, pos=pos), np.arange(length + 1)[None] % 2048
    with LargestTensor() as largest:
        loss = scoring.score(model, [(ids[:, :-1], ids[:, 1:])], CPU)["loss"]
    assert largest.elements <= (2**17 if pos == "cope" else length**2)  # whole, they would be 2 ** 20 and twice that
    if pos == "cope":
        assert loss == pytest.approx(model(torch.tensor(ids[:, :-1]), torch.tensor(ids[:, 1:]))[1].item(), rel=1e-5)


def test_units_and_the_json_file(subject, tmp_path, capsys):
    text = TEXT[:2000].replace(" ", "猫")
    *_, measure = subject(prepare(tmp_path / "wide", text))
    measure(lengths="8,64", json=tmp_path / "r.json")
    assert re.search("tokenizer +char", capsys.readouterr().out)
    rows = json.loads((tmp_path / "r.json").read_text())
    assert [(row["length"], row["tokens"]) for row in rows] == [(8, 199), (64, 199)]
    for row in rows:
        assert row["perplexity"] == pytest.approx(math.exp(row["loss"]))
        assert row["bits_per_byte"] == pytest.approx(row["loss"] * 199 / len(text[1801:].encode()) / math.log(2))


def test_an_end_of_text_counts_as_one_byte(tmp_path):
    np.array([0, 97, 256, 98, 256], "<u2").tofile(tmp_path / "val.bin")
    tokens = Tokens([Shard(tmp_path / "val.bin")], 257)
    assert units.bits_per_nat(tokens, [range(1, 5)], tokenization.named("byte")) == 1 / math.log(2)


def test_trainings_validation_windows_are_spread_over_the_split(subject, dataset):
    model, ids, _ = subject()
    whole_windows = (len(ids) - 1) // 16
    rows = torch.tensor(np.stack([ids[16 * n :][:17] for n in (0, whole_windows // 2)]))
    expected = model(rows[:, :-1], rows[:, 1:])[1].item()
    assert scoring.window_loss(model, open_dataset(dataset).val, 2, 1, CPU) == pytest.approx(expected)


def test_gpt2_tokens_are_scored_without_their_vocabulary(subject, tmp_path, monkeypatch, capsys):
    def offline(name):
        raise UserError("cannot download")

    monkeypatch.setattr(tokenization, "encoding", offline)
    (tmp_path / "bare").mkdir()
    for split in "train", "val":
        np.arange(300, 50000, 5000, dtype="<u2").tofile(tmp_path / f"bare/{split}.bin")
    (row,) = subject(tmp_path / "bare")[2]()
    assert (row["length"], row["bits_per_byte"]) == (9, None) and row["loss"] > 5
    assert "no bits per byte: cannot download" in capsys.readouterr().err


def test_finished_rows_outlive_a_lack_of_memory(subject, tmp_path, monkeypatch, capsys):
    forward = GPT.forward
    monkeypatch.setattr(GPT, "forward", lambda m, x, **k: forward(m, x, **k) if x.size(1) < 50 else torch.empty(2**60))
    with pytest.raises(UserError, match="out of memory. Lower batch_tokens"):
        subject()[2](contexts="8,64", max_tokens=8, json=tmp_path / "r.json")
    assert [row["context"] for row in json.loads((tmp_path / "r.json").read_text())] == [8]
    assert "context 8" in capsys.readouterr().out


def test_the_largest_size_that_a_refusal_names_works(subject, tmp_path):
    short = prepare(tmp_path / "short", TEXT[:1000])
    for pos, key, most in [
        ("cope", "lengths", 99), ("cope", "contexts", 99), ("cope", "distances", 52),
        ("abs", "lengths", 50), ("abs", "contexts", 50), ("abs", "distances", 19),
    ]:  # fmt: skip
        *_, measure = subject(short, pos=pos, block_size=50)
        with pytest.raises(UserError, match=f"{key} up to {most}, not {most + 1}"):
            measure(**{key: most + 1})
        (row,) = measure(**{key: most})
        assert row[key[:-1]] == most


@pytest.mark.parametrize(
    "keys, message",
    [
        (dict(lengths=32, max_tokens=20), "max_tokens=20 does not fill"),
        (dict(stride=17), "would skip"),
        (dict(contexts=8, stride=4), "stride belongs to --lengths"),
        (dict(contexts="8,0"), "contexts must be at least 1"),
        (dict(distances=15), "distances must be at least 16"),
        (dict(json="."), "is a folder"),
    ],
)
def test_mistakes_are_explained(subject, keys, message):
    with pytest.raises(UserError, match=message):
        subject()[2](**keys)


def test_each_part_of_a_mixture_has_its_rows_and_changed_data_is_said(fit, tmp_path, capsys):
    a, b = prepare(tmp_path / "a", TEXT[:900], "byte"), prepare(tmp_path / "b", "other " * 50, "byte")
    out = fit(dataset=f"{a}:3,{b}:1", max_iters=1)
    rows = eval.main(flags(out_dir=out))
    assert [(row["part"], row["tokens"]) for row in rows] == [("a", 89), ("b", 29)]
    assert eval.main(flags(out_dir=out, dataset=b))[0]["loss"] == rows[1]["loss"]
    assert "is not the data" not in capsys.readouterr().err
    with pytest.raises(UserError, match="tokenizer"):
        eval.main(flags(out_dir=out, dataset=prepare(tmp_path / "chars")))

    shutil.rmtree(b)
    prepare(b, "newer " * 50, "byte")
    eval.main(flags(out_dir=out))
    assert f"is not the data that {out} was trained with" in capsys.readouterr().err


def test_a_tasks_checkpoint_gives_the_logged_errors(fit):
    out = fit(task="flipflop", task_size=32, eval_iters=10)
    (row,) = eval.main(flags(out_dir=out, examples=20, device="cpu"))
    for key in "error/id", "error/sparse", "sequence_error/dense":
        assert row[key] == pytest.approx(curve(out, key)[-1][1])
    assert 0 < row["error/dense"] < row["sequence_error/dense"]
    with pytest.raises(UserError, match="takes no contexts"):
        eval.main(flags(out_dir=out, contexts=8))


def test_an_older_tasks_checkpoint_is_corrected_from_its_training_length(fit):
    out = fit(task="selective_copy", task_size=4, max_iters=1)
    state = load(out)
    assert (state["model_args"].pop("train_length"), state["model_args"]["block_size"]) == (13, 17)
    del state["model_args"]["length_correction"]
    checkpoint.save(out / "ckpt.pt", state)
    for asked, length in (None, 13), (5, 5):
        (row,) = eval.main(flags(out_dir=out, length_correction=True, train_length=asked, examples=1))
        assert (row["options"]["length_correction"], row["options"]["train_length"]) == (True, length)


def test_several_runs_stand_side_by_side_with_their_steps_and_options(fit, tmp_path, capsys):
    cope, rope = fit("cope", max_iters=2), fit("rope", pos="rope", max_iters=1, block_size=24)
    asked = flags(contexts="8,40", lengths=12, max_tokens=24)
    alone = eval.main([f"--out_dir={cope}", *asked]) + eval.main([f"--out_dir={rope}", "--rope_factor=2", *asked])
    capsys.readouterr()
    rows = eval.main([str(cope), str(rope), "--rope_factor=2", *asked, f"--json={tmp_path / 'both.json'}"])
    assert rows == alone == json.loads((tmp_path / "both.json").read_text())
    assert [(row["run"], row["step"]) for row in rows] == [(str(cope), 2)] * 3 + [(str(rope), 1)] * 3
    assert rows[0]["options"]["length_correction"] is True and rows[3]["options"]["rope_factor"] == 2

    out, err = capsys.readouterr()
    lines = [line.split() for line in out.splitlines()]
    for line in "step 2 1", "length_correction True -", "rope_factor - 2.0", "train_length 16 24":
        assert line.split() in lines
    assert ["context", "40", f"{rows[2]['loss']:.4f}", f"{rows[5]['loss']:.4f}"] in lines and not err

    assert [row["length"] for row in eval.main([str(cope), str(rope / "best.pt"), "--max_tokens=48"])] == [16, 16]
    with pytest.raises(UserError, match="rope_factor does nothing"):
        eval.main([str(cope), str(cope / "best.pt"), "--rope_factor=2"])
    with pytest.raises(UserError, match="name all runs as bare arguments"):
        eval.main([f"--out_dir={cope}", str(rope)])


def test_runs_on_other_tokens_are_not_compared_in_silence(fit, tmp_path, capsys):
    chars, other = fit("chars", max_iters=0), fit("bytes", dataset=prepare(tmp_path / "b", TEXT, "byte"), max_iters=0)
    eval.main([str(chars), str(other), "--max_tokens=32"])
    assert "Only bits per byte compare" in capsys.readouterr().err


def test_the_json_file_never_replaces_a_runs_own(fit):
    out = fit(max_iters=1)
    for name in "log.jsonl", "ckpt.pt", "best.pt":
        before = (out / name).read_bytes()
        with pytest.raises(UserError, match="a run's own file"):
            eval.main(flags(out_dir=out, json=out / name))
        assert (out / name).read_bytes() == before


def test_an_edit_of_the_logits_is_what_is_scored(subject, monkeypatch):
    model, _, measure = subject()
    monkeypatch.setattr(GPT, "logits", lambda self, hidden: hidden.new_zeros(len(hidden), self.config.vocab_size))
    for row in measure(lengths=8, contexts=8, max_tokens=16):
        assert row["loss"] == pytest.approx(math.log(model.config.vocab_size))
