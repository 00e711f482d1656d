import json
import shlex
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
from support import TEXT, assert_same_weights, curve, flags, log, prepare

from nanocope import train
from nanocope.cli.errors import UserError
from nanocope.data.loader import open_dataset
from nanocope.data.mixture import open_mixture, split_parts

pytest_plugins = ["support"]


@pytest.fixture
def parts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    for name, text in dict(code=TEXT, text=TEXT.upper(), more=json.dumps(TEXT)).items():
        prepare(tmp_path / "data" / name, text, "byte")


def test_each_part_gives_its_share_and_skips_none_of_its_windows(parts):
    mixture = open_mixture("code:3,text:1.5,more:0.5")
    located = [mixture.locate(number) for number in range(1000)]
    for start in range(0, 990, 7):
        assert Counter(part.name for part, _ in located[start : start + 10]) == dict(code=6, text=3, more=1)
    windows = mixture.windows(8, 5, 0, 100)
    for name in "code", "text", "more":
        own = windows[[part.name == name for part, _ in located[:100]]]
        assert np.array_equal(own, open_dataset(name).train.windows(8, 5, 0, len(own)))


@pytest.mark.parametrize(
    "name, expected",
    [
        ("a", [("a", 1)]),
        ("a,b", [("a", 1), ("b", 1)]),
        ("a:3, b:.5", [("a", 3), ("b", Fraction(1, 2))]),
        (r"C:\a,x:2,/b:1/3", [(r"C:\a,x", 2), ("/b", Fraction(1, 3))]),
    ],
)
def test_names_and_weights(name, expected):
    assert split_parts(name) == expected


def test_mistakes_are_named(parts, tmp_path):
    prepare(tmp_path / "data/chars")
    prepare(tmp_path / "data/odd,name:2", tokenizer="byte")
    assert len(open_mixture("odd,name:2").parts) == 1
    for name, message in [
        ("code:1,chars:1", "share a tokenizer.*--tokenizer=like:data/code"),
        ("code:1,text:0", "text a weight of 0"),
        ("code:1,text:-2", "text a weight of -2"),
        ("code:1,text", "text no weight"),
        ("code:1,text:1.5/2", "text:1.5/2 no weight"),
        ("code:1,data/code:2", "twice"),
        ("code:1,absent:2", "'absent' is no folder"),
    ]:
        with pytest.raises(UserError, match=message):
            open_mixture(name)


def test_prompts_get_a_start_token_if_any_part_has_one(parts, tmp_path):
    meta = json.loads((tmp_path / "data/text/meta.json").read_text())
    meta["tokenizer"]["start"] = [255]
    (tmp_path / "data/text/meta.json").write_text(json.dumps(meta))
    assert [open_mixture(name).tokenizer.start for name in ("code,text", "text,code", "code")] == [[255], [255], []]


def test_the_advice_to_share_a_tokenizer_pastes(parts, tmp_path):
    prepare(tmp_path / "my data's")
    with pytest.raises(UserError) as refusal:
        open_mixture("my data's,code")
    (flag,) = shlex.split(str(refusal.value).partition("again with ")[2])
    prepare(tmp_path / "again", tokenizer=flag.removeprefix("--tokenizer="))
    assert len(open_mixture("my data's,again").parts) == 2


def test_a_run_has_a_loss_for_each_part_and_resumes_exactly_from_another_folder(parts, fit, monkeypatch):
    whole, halves = fit("whole", dataset="code:3,text:1"), fit("halves", dataset="code:3,text:1", max_iters=3)
    first = log(whole)[0]
    for name in "code", "text":
        assert first[f"val_loss/{name}"] == curve(fit(name, dataset=name, max_iters=0), "val_loss")[0][1]
    assert first["val_loss"] == pytest.approx(0.75 * first["val_loss/code"] + 0.25 * first["val_loss/text"])
    monkeypatch.chdir(halves)
    train.main(flags(init_from="resume", out_dir=".", max_iters=6))
    assert_same_weights(whole, halves)
