"""Which text is validated on: none that is trained on, now or after the corpus has grown."""

import hashlib
import random

import pytest
from test_data_support import contents, documents, everything, jsonl

from nanocope.cli.errors import UserError
from nanocope.data import split
from nanocope.data.loader import open_dataset

pytest_plugins = ["test_data_support"]


def prose(seed, length):
    """No word of it occurs in any other."""
    return random.Random(seed).randbytes(length // 2 + 1).hex(" ", -5)[:length]


def words(text):
    return {word for word in text.replace("<|endoftext|>", " ").split() if len(word) == 10}


def share(folder):
    data = open_dataset(folder)
    return len(data.val) / (len(data.train) + len(data.val))


def test_a_hash_of_the_text_decides(text, save):
    many = [f"text {i}" for i in range(1500)]
    _, val = documents(text(save("a.jsonl", jsonl(many)), "--val_fraction=0.2"))
    # A later release must agree, or preparing again would move documents.
    assert val == [each for each in many if hashlib.sha256(each.replace(" ", "").encode()).digest() < b"\x33" * 6]


@pytest.mark.parametrize("seed", range(12))
def test_trained_text_never_moves_to_validation(text, save, capsys, monkeypatch, seed):
    monkeypatch.setattr(split, "LONG", 5000)
    rng = random.Random(seed)
    sizes = rng.choice([[250], [250, 1000], [1000, 4000], [250, 1000, 4000, 20_000]])
    corpus, trained = [], set()
    for i in range(10):
        corpus.insert(rng.randint(0, i), prose(f"{seed} {i}", rng.choice(sizes)))
        train, val = map(words, contents(text(save("a.jsonl", jsonl(corpus)))))
        if "once others join it" not in capsys.readouterr().err:
            trained |= train
        assert val and not val & trained
        assert len(words(" ".join(corpus)) - train - val) <= len(corpus)  # a cut may fall inside a word


def test_articles_that_join_a_folder_move_no_others(text, save):
    rng, sides = random.Random(0), {}
    for i in range(52):
        folder = save(f"{rng.random()}.txt", prose(i, int(rng.lognormvariate(9, 1)))).parent
        if i >= 47:
            for side, parts in zip(("train", "val"), documents(out := text(folder)), strict=True):
                assert all(sides.setdefault(part, side) == side for part in parts)
    assert len(sides) == sum(map(len, documents(out)))  # nor was any cut at a new place
    assert 0.05 < share(out) < 0.2


def test_a_short_text_that_will_move_says_so(text, save, capsys):
    story = next(each for seed in range(99) if split.unit_hash(split.visible(each := prose(seed, 1000))) < 0.1)
    assert contents(text(save("a.txt", story))) == [story[:900], story[900:]]
    assert "may go whole to validation once others join it" in capsys.readouterr().err


def test_a_book_keeps_its_trained_text_wherever_its_whitespace_lies(text, save):
    body = prose(0, 70_000)
    for book in body, " " * 20_000 + body, body + " " * 20_000:
        trained = words(contents(text(save("a.jsonl", jsonl([book]))))[0])
        val = words(contents(text(save("a.jsonl", jsonl([body, book, "A note"]))))[1])
        assert len(val) > 500 and not val & trained


@pytest.mark.parametrize("count, length", [(60, 2000), (1, 70_000), (3, 2000)])
def test_copies_that_differ_in_whitespace_go_together(text, save, count, length):
    def copies(original):
        wrapped = original.replace(" ", "\r\n\n", length // 30)
        return [original, original + "\n", wrapped, "\ufeff\t" + original.replace(" ", "\u00a0\u3000")]

    corpus = [copy for seed in range(count) for copy in copies(prose(seed, length))]
    train, val = (
        ["".join(each.strip("\ufeff").split()) for each in side]
        for side in documents(text(save("a.jsonl", jsonl(corpus))))
    )
    assert len(train) == 4 * len(set(train)) and len(val) == 4 * len(set(val))
    assert not set(train) & set(val)


def test_a_few_books_each_give_their_end(text, save, capsys):
    books = [prose(length, length) for length in (60_000, 200_000, 90_000)]
    folder = [save(f"{i}.txt", book) for i, book in enumerate(books)][0].parent
    save("README.md", "My books")
    train, val = documents(text(folder))
    assert [head + tail for head, tail in zip(train, val, strict=False)] == books and train[3:] == ["My books"]
    assert share(text(folder)) == pytest.approx(0.09, abs=0.001) and capsys.readouterr().err == ""


def test_no_book_goes_whole_to_validation_whatever_its_hash(text, save):
    books = (prose(seed, 60_000) for seed in range(99))
    book = next(each for each in books if split.unit_hash(split.visible_start([each])) < 0.1)
    assert share(text(save("a.jsonl", jsonl([book, prose("other", 60_000)])))) == pytest.approx(0.09, abs=0.001)


def test_articles_stay_whole(text, save):
    articles = [prose(seed, 8000) for seed in range(48)]
    assert everything(text(save("a.jsonl", jsonl(articles)))) == sorted(articles)


def test_a_held_out_note_is_not_all_of_validation(text, save):
    note = next(each for i in range(99) if split.unit_hash(split.visible(each := f"Note {i}")) < 0.1)
    assert share(text(save("a.jsonl", jsonl([note, prose(1, 30_000)])))) == pytest.approx(0.09, abs=0.001)


@pytest.mark.parametrize("fraction", [1e-6, 0.999999])
def test_each_side_gets_a_document_and_a_warning(text, save, capsys, fraction):
    assert all(documents(text(save("a.jsonl", jsonl("abc")), f"--val_fraction={fraction}")))
    warnings = capsys.readouterr().err
    assert "train has only" in warnings and "far from --val_fraction" in warnings


@pytest.mark.parametrize("name, data", [("a.txt", "a"), ("a.jsonl", jsonl("aaa"))])
def test_an_empty_split_is_refused(text, save, tmp_path, name, data):
    with pytest.raises(UserError, match="nothing is left for the .* split"):
        text(save(name, data))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "names",
    [
        "train.jsonl validation.jsonl test.jsonl",
        "wiki.train.txt wiki.valid.txt wiki.test.txt",
        "data/train-00000-of-00002-ab12.jsonl data/dev_matched-00000-of-00001-cd34.jsonl data/test-0.jsonl",
        "train/00.jsonl val.jsonl test.jsonl",
        "Training_Set/a.txt Validation_Set/train.txt Testing_Set/b/c.txt",
        "en/TinyTrain.txt en/TinyDev.txt en/TinyEval.txt",
        "trainset.txt devset.txt testset2.txt",
        "train-clean-100/0.jsonl dev-other/0.jsonl devtest/0.jsonl",
    ],
)
def test_a_data_sets_own_splits(text, save, tmp_path, capsys, names):
    paths = [
        save(name, jsonl([side]) if name.endswith("jsonl") else side)
        for name, side in zip(names.split(), ["trained", "validated", "tested"], strict=True)
    ]
    folder = save("README.md", "A card").parent
    for given in [folder], [folder / "**" / "*.*"], paths:  # the last is what a shell makes of a glob
        train, val = (side.removesuffix("<|endoftext|>") for side in contents(text(*given)))
        assert (train, val) == ("trained", "validated")
        assert f"1 of the data set's own test split ({paths[2].name})" in capsys.readouterr().out
    text(folder, "--val_fraction=0.5")
    assert "--val_fraction is not used" in capsys.readouterr().err


@pytest.mark.parametrize("inner, outer", [("test", "dev"), ("dev", "test")])
def test_what_any_name_on_its_path_calls_test_is_left_out(text, save, tmp_path, inner, outer):
    for name in "train/a", f"{outer}/train", f"{outer}/{inner}", "val":
        save(f"{name}.jsonl", jsonl([name]))
    train, val = documents(text(tmp_path / "in"))
    assert train == ["train/a"] and "val" in val and not any("test" in name for name in val)


def test_without_a_validation_split_it_comes_from_train(text, save):
    articles = [f"Article {i}" for i in range(40)]
    save("test.csv", "no,such,field")
    assert everything(text(save("train.jsonl", jsonl(articles)).parent)) == sorted(articles)


@pytest.mark.parametrize(
    "names",
    [
        "valid.txt test.txt other.txt",
        "training-log.md dev-notes.md a-test-of-courage.md",
        "restrain.txt valid.txt contest.txt",
        "a/train.txt b/valid.txt b/test.txt",
        "train.py valid.txt test/a.txt",
    ],
)
def test_names_that_are_no_splits(text, save, tmp_path, capsys, names):
    for name in names.split():
        save(name, f"The text of {name}")
    assert len(everything(text(tmp_path / "in"))) == 3
    assert "own" not in capsys.readouterr().out.partition("split:")[2]


def test_in_a_source_tree_a_test_folder_is_code(code, save, tmp_path, capsys):
    for name in "train/a.py", "val/a.py", "test/a.py":
        save(name, f"# {name}")
    assert len(everything(code(tmp_path / "in"))) == 3 and "split: by document" in capsys.readouterr().out


@pytest.mark.parametrize("script", ["text", "code"])
def test_val_names_the_validation_files(request, save, tmp_path, script):
    prepare, folder = request.getfixturevalue(script), tmp_path / "in"
    suffix = ".md" if script == "text" else ".c"
    for name in "a", "b", "held/c", "held/d", "e, f", "../g":
        save(name + suffix, name)
    assert documents(prepare(folder, f"--val={folder}/e, f{suffix}")) == [["a", "b", "held/c", "held/d"], ["e, f"]]
    both = f"--val={folder}/../in/held,{tmp_path}/g.*"
    assert documents(prepare(folder, both)) == [["a", "b", "e, f"], ["held/c", "held/d", "../g"]]
    for flags, message in [
        ([both, "--val_fraction=0.2"], "not both"),
        (["--val=gone"], "matches 'gone'"),
        ([f"--val={save('../empty' + suffix, '')}"], "--val"),
        ([f"--val={folder}"], "train"),
    ]:
        with pytest.raises(UserError, match=message):
            prepare(folder, *flags)


def test_val_keeps_the_own_splits_out_of_training(text, save):
    train, _, test = (save(f"{name}.jsonl", jsonl([name])) for name in ("train", "dev", "test"))
    assert documents(text(train.parent, f"--val={test}")) == [["train"], ["test"]]


def test_checkouts_in_a_folder_go_whole_and_keep_their_side(code, save, tmp_path):
    trained = set()
    for i in range(12):
        repository = f"owner{i % 2}/project{i}"
        save(f"{repository}/.git/HEAD", "")
        for j in range(4):
            save(f"{repository}/src/{j}.py", f"{i} = {j}")
        save(f"{repository}/copy.py", "0 = 0" + "\n" * i)  # as forks have
        train, val = ({each.strip() for each in side} for side in documents(code(tmp_path / "in")))
        trained |= train
        assert not val & trained
    assert not {each.split()[0] for each in train} & {each.split()[0] for each in val}

    held_out = int(min(val).split()[0])
    assert (
        len(everything(code(tmp_path / f"in/owner{held_out % 2}/project{held_out}"))) == 5
    )  # named, it is split by file
