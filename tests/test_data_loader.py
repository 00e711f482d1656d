import json
import os
import pickle
import tracemalloc

import numpy as np
import pytest
from test_data_support import TEXT, llmc

from nanocope.cli.errors import UserError
from nanocope.data.loader import open_dataset, shuffled
from nanocope.data.mixture import open_mixture
from nanocope.data.output import write
from nanocope.data.tokenization import characters, from_spec, named

pytest_plugins = ["test_data_support"]


def bare(folder, train, val=range(100)):
    folder.mkdir(parents=True, exist_ok=True)
    np.array(train, "<u2").tofile(folder / "train.bin")
    np.array(val, "<u2").tofile(folder / "val.bin")
    return folder


def ours(folder):
    write(folder, named("byte"), [("train", np.arange(200)), ("val", np.arange(50))])
    return folder


def test_nanogpt_gpt2_folder_by_name(tmp_path, monkeypatch):
    bare(tmp_path / "data" / "owt", [50256, 1, 2])
    (tmp_path / "owt").mkdir()  # a namesake with no tokens does not hide it
    monkeypatch.chdir(tmp_path)
    data = open_dataset("owt")
    assert data.tokenizer.spec == named("gpt2").spec
    assert data.train.read(0, 3).tolist() == [50256, 1, 2] and data.train.read(0, 3).dtype == np.int64


def test_nanogpt_char_folder(tmp_path):
    meta = {"vocab_size": 3, "itos": dict(enumerate("\nab")), "stoi": {"\n": 0, "a": 1, "b": 2}}
    (bare(tmp_path, [1, 2, 0], [0]) / "meta.pkl").write_bytes(pickle.dumps(meta))
    assert open_dataset(tmp_path).tokenizer.spec == characters("\nab").spec


@pytest.mark.parametrize(
    "meta, text",
    [
        ({"vocab_size": 3}, "1 2 0 "),
        ({"vocab_size": 3, "itos": {0: "\n", 1: "to", 2: "be"}}, "to be \n "),
        ({"vocab_size": 3, "itos": ["or", "to", "be"]}, "to be or "),
        ({"vocab_size": 3, "stoi": {"be": 2, "to": 1, "or": 0}}, "to be or "),
    ],
)
def test_nanogpt_folder_of_words_or_of_unknown_tokens(tmp_path, meta, text):
    (bare(tmp_path, [1, 2, 0], [0]) / "meta.pkl").write_bytes(pickle.dumps(meta))
    tokenizer = from_spec(json.loads(json.dumps(open_dataset(tmp_path).tokenizer.spec)))
    assert (tokenizer.vocab_size, tokenizer.decode([1, 2, 0]).decode()) == (3, text)
    assert tokenizer.encode(text)[:2] == [1, 2]
    with pytest.raises(UserError, match="'3'"):
        tokenizer.encode("3")


ZIPF = np.random.default_rng(0).zipf(1.2, 5000) % 50257


@pytest.mark.parametrize(
    "dtype, ids",
    [
        ("int32", ZIPF),
        ("int64", ZIPF),
        ("uint8", ZIPF % 65),
        ("uint8", list(b"hello world\n" * 99)),
        ("uint8", list(TEXT.encode() * 2 + b"x")),
    ],
    ids=range(5),
)
def test_other_widths_are_named_and_can_be_declared(tmp_path, dtype, ids):
    for split in "train", "val":
        np.array(ids, dtype).tofile(tmp_path / f"{split}.bin")
    with pytest.raises(UserError, match=f"train.bin seems to hold {dtype} ids.*meta.json") as refusal:
        open_dataset(tmp_path)
    (tmp_path / "meta.json").write_text(str(refusal.value).partition("as in ")[2])
    assert open_dataset(tmp_path).train.read(0, len(ids)).tolist() == list(ids)


@pytest.mark.parametrize("size", [2, 4, 65, 256, 1000, 20_000, 50_257])
def test_uint16_is_not_taken_for_another_width(tmp_path, size):
    for ids in ZIPF % size, np.random.default_rng(0).integers(size, size=5000), np.arange(5000) % size:
        assert len(open_dataset(bare(tmp_path, ids, ids[:40])).train) == 5000


def test_meta_pkl_runs_no_code(tmp_path):
    class Code:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (bare(tmp_path, [0]) / "meta.pkl").write_bytes(pickle.dumps({"itos": Code()}))
    with pytest.raises(UserError, match="meta.pkl.*mkdir"):
        open_dataset(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_llmc_shards_are_one_sequence(tmp_path):
    for name, ids in {"train_10": range(20, 30), "train_9": range(20), "val_0": range(5)}.items():
        (tmp_path / f"fineweb_{name}.bin").write_bytes(llmc(ids))
    train = open_dataset(tmp_path).train
    assert len(train) == 30 and train.read(15, 30).tolist() == list(range(15, 30))
    with pytest.raises(IndexError):
        train.read(15, 31)
    (tmp_path / "fineweb_train_9.bin").write_bytes(llmc(range(20))[:-2])
    with pytest.raises(UserError, match="train_9.bin is truncated.* 19 tokens in place of 20"):
        open_dataset(tmp_path)
    np.array([20240801, 7, 0], "<i4").tofile(tmp_path / "fineweb_train_9.bin")
    with pytest.raises(UserError, match="Llama 3"):
        open_dataset(tmp_path)


@pytest.mark.parametrize(
    "name, change, message",
    [
        ("train.bin", lambda data: data[:-1], "train.bin is truncated"),
        ("val.bin", lambda data: data[:-2], "val.bin is truncated.* 49 tokens in place of 50"),
        ("val.bin", lambda data: b"", "val.bin is truncated"),
        ("val.bin", lambda data: b"\1\1" + data[2:], "val.bin holds token id 257, outside the vocabulary of 257"),
        ("meta.json", lambda data: data[:20], "cannot use .*meta.json"),
        ("meta.json", lambda data: b"{}", "lacks 'version'"),
        ("meta.json", lambda data: json.dumps(json.loads(data) | {"version": 2}).encode(), "newer"),
    ],
)
def test_damage_is_named(tmp_path, name, change, message):
    path = ours(tmp_path) / name
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(UserError, match=message):
        open_dataset(tmp_path)


def test_damage_that_shows_later(tmp_path):
    train = open_dataset(bare(tmp_path, [0] * 100_000 + [60_000])).train
    with pytest.raises(UserError, match="token id 60000"):
        train.read(99_990, 100_001)
    os.utime(tmp_path / "train.bin", (1, 1))  # as against a purge of scratch space
    assert train.read(0, 2).tolist() == [0, 0]
    for ids in [1] * 100_001, [0] * 90_000:
        bare(tmp_path, ids)  # in place
        with pytest.raises(UserError, match="changed while in use"):
            train.read(0, 5)


@pytest.mark.skipif(os.name == "nt", reason="Windows refuses to replace an open file")
@pytest.mark.parametrize("other", [TEXT.upper(), TEXT * 2], ids=["as long", "longer"])
def test_open_data_outlives_other_data_prepared_over_it(text, save, other):
    folder = text(save("a.txt", TEXT))
    expected = open_dataset(folder).train.windows(8, 0, 0, 9), open_dataset(folder).val.read(0, 99)
    data = open_dataset(folder)
    text(save("a.txt", other))
    assert np.array_equal(data.train.windows(8, 0, 0, 9), expected[0])
    assert np.array_equal(data.val.read(0, 99), expected[1])


def test_more_shards_than_a_process_may_open_at_first(tmp_path):
    resource = pytest.importorskip("resource")
    for name in ["val_0", *(f"train_{i}" for i in range(300))]:
        (tmp_path / f"{name}.bin").write_bytes(llmc([1, 2]))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        assert len(open_dataset(tmp_path).train) == 600
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_no_data(tmp_path):
    for folder, message in (tmp_path, "no train.bin"), (tmp_path / "gone", "no folder"):
        with pytest.raises(UserError, match=f"{message}.*prepare_text.py"):
            open_dataset(folder)


def test_short_split(tmp_path):
    data = open_mixture(str(ours(tmp_path)))
    data.check(49)
    assert data.parts[0].dataset.val.windows(49, 0, 0, 3).tolist() == [list(range(50))] * 3
    with pytest.raises(UserError, match="val split .* 50 tokens.* needs 51"):
        data.check(50)


@pytest.mark.parametrize("n", [1, 2, 3, 16, 17, 1000])
def test_shuffle_is_a_permutation(n):
    assert sorted(shuffled(i, n, "key") for i in range(n)) == list(range(n))


def test_an_epoch_visits_every_window_once(tmp_path):
    windows = open_dataset(bare(tmp_path, range(1613))).train.windows(8, 0, 0, 200 * 6)
    assert windows.dtype == np.int64 and (np.diff(windows) == 1).all() and windows.shape[1] == 9
    epochs = windows[:, 0].reshape(6, 200)
    for starts in epochs:
        assert (np.diff(np.sort(starts)) == 8).all()
        assert abs(np.corrcoef(starts, np.arange(200))[0, 1]) < 0.3
    assert len({starts.min() % 8 for starts in epochs}) > 1
    assert len({tuple(starts.argsort()) for starts in epochs}) == 6


def test_windows_depend_on_the_arguments_alone(tmp_path):
    train = open_dataset(bare(tmp_path, range(100))).train
    whole = train.windows(8, 1, 5, 24)
    ranks = [open_dataset(tmp_path).train.windows(8, 1, first, 12) for first in (17, 5)]
    assert (whole == np.concatenate(ranks[::-1])).all()
    assert (whole != train.windows(8, 2, 5, 24)).any()
    assert whole[:6, 0].tolist() == [42, 10, 66, 26, 18, 82]  # a resumed run relies on this order


@pytest.mark.skipif(os.name == "nt", reason="NTFS would write all 5 GB")
def test_sparse_5gb_shard(tmp_path):
    length = 2_500_000_000
    with open(bare(tmp_path, []) / "train.bin", "wb") as file:
        file.seek(2 * (length - 5))
        file.write(np.arange(1, 6, dtype="<u2").tobytes())
    train = open_dataset(tmp_path).train
    assert len(train) == length and train.read(length - 6, length).tolist() == [0, 1, 2, 3, 4, 5]
    tracemalloc.start()
    train.windows(8, 0, 10**12, 4)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100_000  # an index of the windows would take 2.5 GB
