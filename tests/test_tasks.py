"""Each generator against a solver that sees only the text."""

import ast
import re
from collections import Counter

import pytest
from support import TEXT, curve, flags, prepare

from nanocope import train
from nanocope.cli.errors import UserError
from nanocope.tasks import open_task
from nanocope.tasks.synthetic import TASKS


def flipflop(seen):
    assert seen[0] == "w" and seen[-1] == "r"
    return re.findall(r"w(.)", "".join(seen))[-1]


def selective_copy(seen):
    source, copied = "".join(seen).split("|")
    return source.replace(".", "")[len(copied)]


def counting(seen):
    name = seen[-1][len("print(")]
    assert f"{name}=0" in seen
    return str(" ".join(seen).rpartition(f"{name}=0")[2].count(f"{name}++"))


def word_count(seen):
    *sentences, _ = " ".join(seen).split(".")
    return str(sentences[int(seen[-2].rstrip(":"))].split().count(seen[-1]))


def recall(seen):
    variables = {}
    for name, value in re.findall(r"(\w)=(\d+)", " ".join(seen)):
        variables.setdefault(name, []).append(value)
    return eval(seen[-1], variables)  # a question is Python


def argument(seen):
    call = ast.parse(" ".join(seen).partition("#")[0], mode="eval").body
    return ast.unparse(call.args[int(seen[-1][1:]) - 1])[0]


def needle(seen):
    return seen[seen.index(seen[-1]) + 1]


def examples(name, split, count=40, dataset="", grown=1, **keys):
    task = open_task(dict(task=name, dataset=dataset, **keys))
    x, y = task.batch(split, 0, range(count), grown)
    assert x.shape[1] < (task.longest_trained if split in ("train", "id") else task.longest)
    for inputs, targets in zip(x, y, strict=True):
        words = [task.words[i] for i in inputs]
        yield [(words[: t + 1], task.words[target]) for t, target in enumerate(targets) if target >= 0]


@pytest.mark.parametrize(
    "solve, keys",
    [(flipflop, {}), (selective_copy, {}), (word_count, dict(task_size=4)), (recall, {}), (argument, dict(task_size=6))]
    + [(needle, dict(task_size=12))]
    + [(counting, dict(task_variables=n, task_size=512)) for n in (1, 3, 5)],
)
def test_the_answers_are_right(solve, keys):
    for split, grown in [("train", 0.3), *((split, 1) for split in TASKS[solve.__name__].splits)]:
        questions = [q for example in examples(solve.__name__, split, grown=grown, **keys) for q in example]
        assert [solve(seen) for seen, _ in questions] == [answer for _, answer in questions]
        assert max(Counter(answer for _, answer in questions).values()) < 0.7 * len(questions)


@pytest.mark.parametrize(
    "name, word, shares",
    [
        ("flipflop", "i", dict(id=0.4, sparse=0.49, dense=0.05)),
        ("selective_copy", ".", dict(id=1 / 3, dense=1 / 5, sparse=1 / 2)),
        ("counting", "a=0", dict(id=1 / 58, longer=1 / 108, shorter=1 / 18)),
    ],
)
def test_the_splits_have_the_papers_proportions(name, word, shares):
    for split, share in shares.items():
        words = [
            w
            for example in examples(name, split, 30, task_size=512 if name != "counting" else 8192)
            for w in example[-1][0]
        ]
        assert words.count(word) / len(words) == pytest.approx(share, rel=0.1)


@pytest.mark.parametrize("name", TASKS)
def test_the_stated_lengths_are_reached(name):
    task = open_task(dict(task=name, task_size=dict(flipflop=8, counting=8, recall=16, needle=6).get(name, 1)))
    longest = {split: task.batch(split, 0, range(300))[0].shape[1] + 1 for split in ("train", *task.splits)}
    assert longest["train"] == task.longest_trained
    assert 0.9 * task.longest <= max(longest.values()) <= task.longest


def test_recall_asks_for_every_count_and_longer_has_four_times_the_assignments():
    for split, count in ("id", 40), ("longer", 160):
        asked = [seen for example in examples("recall", split, task_size=40) for seen, _ in example]
        assert {"".join(seen).count("=") for seen in asked} == {count}
        assert {seen[-1][1:] for seen in asked} == {f"[-{n}]" for n in range(1, 7)}


@pytest.mark.parametrize("split", ["id", "longer"])
def test_counting_commas_does_not_find_the_argument(split):
    asked = [question for example in examples("argument", split, task_size=6) for question in example]
    starts = [re.findall(r", (\w)", " ".join(seen)) for seen, _ in asked]
    for direction in 0, 1:  # from the start, or back from the end
        numbers = [int(seen[-1][1:]) - (2, 7)[direction] for seen, _ in asked]
        right = [names[n] == answer for names, n, (_, answer) in zip(starts, numbers, asked, strict=True)]
        assert sum(right) < 0.4 * len(right)


def test_needles_grow_in_number_and_lie_all_over_the_longer_split():
    task = open_task(dict(task="needle", task_ramp=100))
    for step, questions, length in (0, 6, 16), (62, 8, 24), (100, 10, 64):
        x, y = task.training_batch(0, 0, 1, step)
        assert ((y >= 0).sum(), x.shape[1] + 1) == (questions, length)
    asked = [seen for example in examples("needle", "longer", 4) for seen, _ in example]
    assert all(seen.count(seen[-1]) == 2 for seen, _ in next(examples("needle", "longer", 1)))  # none asked twice
    assert len(asked) == 40 and max(map(len, asked)) == 16383
    assert {seen.index(seen[-1]) // 4096 for seen in asked} == {0, 1, 2, 3}


def test_every_read_and_every_copied_letter_is_scored():
    assert all(len(example) == example[-1][0].count("r") for example in examples("flipflop", "id"))
    assert all(len(example) == 64 for example in examples("selective_copy", "sparse"))


def test_word_counting_takes_the_users_sentences(tmp_path):
    prose = "".join(f"The cat saw {'the dog and ' * n}no bird. " for n in (0, 1, 2, 3, 4) * 40)
    folder = str(prepare(tmp_path / "prose", prose))
    for split, lengths in ("id", {5, 8}), ("longer", {11, 14, 17}):
        passages = [
            " ".join(e[0][0]).split(" .")[:-1] for e in examples("word_count", split, dataset=folder, task_size=3)
        ]
        assert {len(s.split()) for passage in passages for s in passage if s.split()[:2] == ["the", "cat"]} == lengths
    with pytest.raises(UserError, match="no sentences"):
        next(examples("word_count", "id", dataset=str(prepare(tmp_path / "poor", TEXT.replace(" ", "")[:300]))))


def test_cope_learns_flipflop_beyond_its_training_distribution(tmp_path, capsys):
    train.main(["config/flipflop.py", *flags(out_dir=tmp_path, task_size=32, max_iters=200, lr_decay_iters=200)])
    assert curve(tmp_path, "error/sparse")[0][1] > 30 and curve(tmp_path, "error/sparse")[-1][1] < 1
    assert re.search(r"sparse .*%.*%\n.*\nexample: +w .*\nexpected: (.*)\nanswered: \1\n", capsys.readouterr().out)
