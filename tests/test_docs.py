"""The manual's commands, run at small size, and its links."""

import importlib
import re
import shlex

from support import ROOT, TEXT, flags, load, prepare, python

SMALL = flags(n_layer=1, n_head=2, n_embd=16, block_size=16, batch_size=1, max_iters=2, eval_iters=1, device="cpu")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text("utf-8"), re.S | re.M)


def test_the_readmes_commands(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in ("my_text/a.txt", "The cat sat. " * 99), ("my_code/a.py", TEXT):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    for line in "".join(blocks("README.md", "sh")).splitlines():
        program, *words = shlex.split(line.replace("nproc_per_node=8", "nproc_per_node=2"))
        if "--source=fineweb" in words:  # tests do not download
            prepare(tmp_path / "data/fineweb", tokenizer="byte")
        elif program == "torchrun":
            words = [ROOT / word if word == "train.py" else word for word in words]
            python("-m", "torch.distributed.run", "--local-addr=127.0.0.1", *words, *SMALL, cwd=tmp_path)
        else:
            script = importlib.import_module("nanocope." + words[0].removesuffix(".py").replace("/", "."))
            shorter = {"train.py": SMALL, "sample.py": ["--max_new_tokens=5"], "eval.py": ["--max_tokens=16"]}
            script.main(words[1:] + shorter.get(words[0], []))
    assert [load(out)["iter_num"] for out in tmp_path.glob("out-*")] == [2] * 6
    assert (tmp_path / "out-code/counts.html").exists() and (tmp_path / "my-model/model.safetensors").exists()


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text("utf-8")):
            path = page.parent / target if target else page
            assert path.exists(), (page, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", path.read_text("utf-8").lower(), re.M)
                assert anchor in [heading.replace(" ", "-") for heading in headings], (page, anchor)
