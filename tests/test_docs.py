"""The README's examples, run at small size, and the links of every page."""

import importlib
import re
import shlex

import pytest
from support import ROOT, TEXT, flags, load, prepare
from torch.distributed.run import get_args_parser

from nanocope.__main__ import SCRIPTS

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("experiments/*.md")])
SMALL = flags(
    n_layer=1, n_head=2, n_embd=16, block_size=16, batch_size=1, gradient_accumulation_steps=2, max_iters=2,
    eval_iters=1, device="cpu",
)  # fmt: skip
SHORTER = {"train": SMALL, "sample": ["--max_new_tokens=5"], "eval": ["--max_tokens=16"]}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text("utf-8"), re.S | re.M)


def readme_commands():
    """The script and the arguments of each line in a block marked `sh`. A line of torchrun's stands for one rank."""
    for line in filter(None, "".join(blocks("README.md", "sh")).splitlines()):
        program, *words = shlex.split(line, comments=True)
        if program == "torchrun":
            launch = get_args_parser().parse_args(words)
            words = [launch.training_script, *launch.training_script_args]
        assert program in ("python", "torchrun") and (ROOT / words[0]).is_file(), line
        yield (ROOT / words[0]).stem, words[1:]


@pytest.mark.parametrize("exports", [False, pytest.param(True, marks=pytest.mark.heavy)])
def test_the_readmes_commands(exports, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in ("my_text/a.txt", "The cat sat. " * 99), ("my_code/a.py", TEXT):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text, "utf-8")
    (tmp_path / "data").mkdir()
    prepare(tmp_path / "data/stdlib", tokenizer="byte")  # the demo's data, smaller

    for script, arguments in readme_commands():
        given = dict(word.split("=", 1) for word in arguments if "=" in word)
        if "--source" in given:  # in place of the download
            arguments = ["my_code/a.py", "--tokenizer=byte", f"--out_dir={given['--out_dir']}"]
        if script == "export" and not exports:
            continue
        importlib.import_module(SCRIPTS[script]).main(arguments + SHORTER.get(script, []))
        if script == "train" and "--out_dir" in given:
            assert load(tmp_path / given["--out_dir"])["iter_num"] == 2
    assert list(tmp_path.glob("out*/counts.html"))
    assert bool(list(tmp_path.glob("*/model.safetensors"))) == exports


def test_the_readmes_python():
    scope = {}
    exec("".join(blocks("README.md", "python")), scope)
    assert scope["y"].shape == scope["q"].shape and scope["y"].requires_grad


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.S | re.M)


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page).lower(), re.M)
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_links_lead_somewhere(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]*)\)", re.sub(r"`[^`]*`", "", prose(page))):
        target, _, anchor = link.partition("#")
        path = page.parent / target if target else page
        if not path.exists() or anchor and anchor not in anchors(path):
            broken.append(link)
    assert broken == []
