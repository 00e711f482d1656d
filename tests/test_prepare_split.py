import hashlib
import random

import pytest
from test_data_support import contents, documents, jsonl

from nanocope.cli.errors import UserError
from nanocope.data import split
from nanocope.data.loader import open_dataset

pytest_plugins = ["test_data_support"]


def prose(seed, length):
    return random.Random(seed).randbytes(length // 2 + 1).hex(" ", 3)[:length]


def share(folder):
    data = open_dataset(folder)
    return len(data.val) / (len(data.train) + len(data.val))


def test_lots_decide_where_they_are_fair(text, save):
    many = [f"text {i}" for i in range(1500)]
    train, val = documents(text(save("a.jsonl", jsonl(many)), "--val_fraction=0.2"))
    assert val == [document for document in many if hashlib.sha256(document.encode()).digest() < b"\x33" * 6]
    more = [*many[::-1], *many, "new"]
    again = documents(text(save("b.jsonl", jsonl(more)), "--val_fraction=0.2"))
    assert [set(side) - {"new"} for side in again] == [set(train), set(val)]


@pytest.mark.parametrize("seed", range(40))
def test_any_mix_of_sizes(text, save, monkeypatch, capsys, seed):
    monkeypatch.setattr(split, "MANY", 50)  # so that both ways to plan are tried
    rng = random.Random(seed)
    fraction = rng.choice([0.01, 0.1, 0.1, 0.3, 0.9])
    sizes = [rng.choice([300, 3000, 100_000]) for _ in range(rng.randint(1, 5))] + [30_000]
    sizes += [rng.randint(12, 400) for _ in range(rng.choice([0, 1, 10, 200]))]
    texts = [prose(f"{seed} {i}", size) for i, size in enumerate(sizes)]
    texts += rng.choices(texts, k=rng.choice([0, 3]))
    rng.shuffle(texts)
    out = text(save("a.jsonl", jsonl(texts)), f"--val_fraction={fraction}")
    assert 0.5 <= share(out) / fraction <= 2 and 0.5 <= (1 - share(out)) / (1 - fraction) <= 2
    train, val = documents(out)
    assert not set(train) & set(val) and "too few" not in capsys.readouterr().err
    for document in texts:  # each is next in one split, or starts in training and ends in validation
        head = train.pop(0) if train and document.startswith(train[0]) else ""
        assert document == head or document == head + val.pop(0)
    assert train == val == []


def test_a_book_beside_a_note(text, save, capsys):
    book = prose(0, 120_000)
    save("README.md", "My book"), save("copy.txt", book)
    train, val = documents(text(save("book.txt", book).parent))
    assert (train, val) == (["My book", book[:108_000], book[:108_000]], [book[108_000:]] * 2)
    assert capsys.readouterr().err == ""


def test_documents_stay_whole_where_they_can(text, save):
    for seed in range(6):
        texts = [prose(f"{seed} {i}", 1000) for i in range(10)]
        assert [len(side) for side in documents(text(save("a.jsonl", jsonl(texts))))] == [9, 1]
    texts = [prose(i, 500) for i in range(100)] + [prose("spam", 500)] * 400
    assert sorted(sum(documents(text(save("a.jsonl", jsonl(texts)))), [])) == sorted(texts)


def test_the_share_is_of_tokens(text, save):
    lopsided = "a" * 9000 + "😀" * 1000  # by characters, 31% of the bytes would be held out
    assert contents(text(save("a.txt", lopsided))) == [lopsided[:-325], lopsided[-325:]]


def test_max_tokens_with_a_book_among_many_records(text, save, monkeypatch):
    monkeypatch.setattr(split, "MANY", 5)
    texts = [*(f"note {i}" for i in range(30)), prose(1, 50_000)]
    data = open_dataset(text(save("a.jsonl", jsonl(texts)), "--max_tokens=9000"))
    assert (len(data.train), len(data.val)) == (9000, 1000)


@pytest.mark.parametrize("fraction", [1e-6, 0.999999])
def test_each_side_gets_a_document_and_a_warning(text, save, capsys, fraction):
    sides = documents(text(save("a.jsonl", jsonl("abc")), f"--val_fraction={fraction}"))
    assert [len(side) for side in sides] == ([2, 1] if fraction < 0.5 else [1, 2])
    warnings = capsys.readouterr().err
    assert "train has only" in warnings and "too few, short or alike to hold out" in warnings


@pytest.mark.parametrize("name, data", [("a.txt", "a"), ("a.jsonl", jsonl("aaa"))])
def test_an_empty_split_is_refused(text, save, tmp_path, name, data):
    with pytest.raises(UserError, match="nothing is left for the .* split"):
        text(save(name, data))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("layout", ["checkouts", "folders", "named", "glob", "many"])
def test_a_repository_stays_on_one_side(code, save, tmp_path, monkeypatch, layout):
    root = tmp_path / "in"
    for i in range(40 if layout == "many" else 12):
        name = f"owner{i % 2}/repo{i}" if layout == "checkouts" else f"repo{i}"
        if layout == "checkouts":
            save(f"{name}/.git/HEAD", "")
        for j in range(6):
            save(f"{name}/src{j % 2}/{j}.py", f"{i} = {j}\n" * 9 * (1 + i % 3))
    if layout == "many":
        monkeypatch.setattr(split, "MANY", 9)
    paths = {"named": sorted(root.iterdir()), "glob": [root / "**" / "*.py"]}.get(layout, [root])
    out = code(*paths)
    train, val = ({document.split()[0] for document in side} for side in documents(out))
    assert not train & val and 0.05 <= share(out) <= 0.2


def test_a_few_repositories_are_split_by_file(code, save, tmp_path):
    for i in range(90):
        save(f"repo{i % 3}/{i}.py", f"x = {i}\n")
    assert 0.05 <= share(code(tmp_path / "in")) <= 0.2
