"""The diffs of docs/hacking.md, each applied to a copy of the source and run."""

import re
import runpy
import shutil

import pytest
import torch
from edited import in_copy, observe
from ranks import codes, fork
from support import ROOT, TEXT, curve, load, log
from test_model import largest_and_kept, with_small_blocks

pytest_plugins = ["support"]
PAGE = (ROOT / "docs/hacking.md").read_text("utf-8")
DIFFS = dict(re.findall(r"^#+ ([^\n]*)\n(?:(?!^#).)*?^```diff\n(.*?)^```", PAGE, re.S | re.M))
LONG = dict(block_size=600, batch_size=1, gradient_accumulation_steps=1, max_iters=2, eval_iters=1)

# Each edit's heading, its flags, the back end that it must take, and whether it shows outside training.
EDITS = [
    ("Change the gate", {}, "eager", True),
    ("Leave the query's own token out of its counts", {}, "reference", True),
    ("See only 512 tokens", LONG, "reference", True),
    ("A new model option", {}, "eager", True),
    ("Cap the logits", {}, "eager", True),
    ("Skip blocks at random", {}, "eager", False),
    ("A window in every other layer", dict(window=4), "eager", True),
    ("A z-loss", {}, "eager", False),
    ("A loss on the gates", dict(recompute=True), "eager", False),
]
OF_TRAINING = "A new optimizer", "Another learning rate for the position table", "A new figure in the log", "A new task"


def apply(diff, clone):
    for hunk in re.split(r"^--- ", diff, flags=re.M)[1:]:
        name, *lines = hunk.splitlines(keepends=True)
        old, new = ("".join(line[1:] for line in lines if line[0] in kinds) for kinds in (" -", " +"))
        path = clone / name.strip()
        source = path.read_text("utf-8")
        assert source.count(old) == 1, hunk
        path.write_text(source.replace(old, new), "utf-8")


def run_edited(folder, headings, runs, observed=None, prompt=""):
    clone = folder / "nanocope"
    clone.mkdir()
    for name in "analysis", "cli", "data", "kernels", "tasks", "training", ".":
        (clone / name).mkdir(exist_ok=True)
        for path in (ROOT / name).glob("*.py"):
            shutil.copy(path, clone / name)

    for heading in headings:
        apply(DIFFS[heading], clone)
    assert codes(fork((clone, runs, observed, prompt), target=in_copy)) == [0]


def differ(a, b):
    """By more than rounding, which is all that separates the back ends."""
    return (torch.as_tensor(a) - torch.as_tensor(b)).abs().max().item() > 2e-5


def test_every_diff_is_run():
    assert set(DIFFS) == {edit[0] for edit in EDITS} | set(OF_TRAINING) and len(DIFFS) == PAGE.count("```diff")


@pytest.mark.parametrize("heading, keys, backend, in_inference", EDITS, ids=[edit[0] for edit in EDITS])
def test_an_edit_takes_effect(heading, keys, backend, in_inference, fit, run_flags, tmp_path):
    keys = keys | dict(init_std=0.2, learning_rate=0.03)
    stock, edited, prompt = fit("stock", **keys), tmp_path / "edited", TEXT[: keys.get("block_size", 12)]
    new_flags = ["--gate_temperature"] if "option" in heading else []
    run_edited(tmp_path, [heading], [run_flags("edited", **keys) + new_flags], edited, prompt)

    assert log(edited)[0]["run"]["attention"] == backend
    assert differ(curve(edited, "grad_norm"), curve(stock, "grad_norm"))
    assert not differ(curve(fit("control", **keys, attn="reference"), "grad_norm"), curve(stock, "grad_norm"))
    for word, key in ("z-loss", "extra_token_loss"), ("on the gates", "gate_loss"):
        assert len(curve(edited, key)) == (6 if word in heading else 0)
        if word in heading:
            assert not differ(curve(edited)[0], curve(stock)[0]) and curve(edited, key)[0][1] > 1e-3

    # The same weights under the edited code and under this one.
    state = load(edited)
    state["model_args"].pop("gate_temperature", None)
    state["model"] = {name: state["model"][name] for name in load(stock)["model"]}
    torch.save(state, stock / "ckpt.pt")
    loss, sampled, whole = torch.load(edited / "observed.pt")
    stock_loss, stock_sampled, _ = observe(stock, prompt)
    assert [differ(loss, stock_loss), differ(sampled, stock_sampled)] == [in_inference] * 2
    assert not differ(sampled, whole)


def test_the_loss_on_the_gates_takes_memory_linear_in_the_length(tmp_path, monkeypatch):
    shutil.copy(ROOT / "model.py", tmp_path)
    apply(DIFFS["A loss on the gates"], tmp_path)
    edited = runpy.run_path(tmp_path / "model.py")
    model = edited["GPT"](edited["GPTConfig"](n_layer=1, n_head=2, n_embd=8, vocab_size=9, npos=4))
    with_small_blocks(monkeypatch, 2**7)
    monkeypatch.setattr("nanocope.cope.attend", lambda call, impl: call.v)  # leave only what the edit adds
    rows = [torch.zeros(1, T, dtype=torch.long) for T in (200, 400)]
    short, long = (largest_and_kept(lambda x=x: model(x, x, return_logits=False)[0]["gate_loss"]) for x in rows)
    assert long[0] < 2.1 * short[0] and long[1] < 2.1 * short[1]


def test_a_new_option_on_old_weights_an_optimizer_a_group_a_figure_and_a_task(fit, run_flags, tmp_path):
    older = fit("older")
    runs = [
        run_flags("tuned", init_from=older / "best.pt", gate_temperature=True),
        run_flags("sgd", optimizer="sgd"),
        run_flags("halves", optimizer="sgd", max_iters=3),
        run_flags("halves", optimizer="sgd", init_from="resume"),
        run_flags("one_step", max_iters=1, warmup_iters=3),
        run_flags("star", task="after_star", task_size=8),
    ]
    run_edited(tmp_path, ["A new model option", *OF_TRAINING], runs)

    assert not differ(curve(tmp_path / "tuned", "val_loss")[0][1], min(loss for _, loss in curve(older, "val_loss")))
    assert load(tmp_path / "tuned")["model"]["h.1.attn.log_temperature"].all()

    assert "momentum_buffer" in load(tmp_path / "sgd")["optimizers"][0][0]
    assert curve(tmp_path / "sgd") == curve(tmp_path / "halves")

    # Adam's first update moves each weight by its learning rate, here a quarter of the peak.
    weights = load(tmp_path / "one_step")["model"]
    assert weights["h.0.attn.cope.pos_emb"].abs().max().item() == pytest.approx(0.025, rel=1e-2)
    assert (weights["ln_f.weight"] - 1).abs().max().item() == pytest.approx(0.0025, rel=1e-2)

    assert len(curve(tmp_path / "sgd", "embedding_norm")) == 6
    assert len(curve(tmp_path / "star", "error/sparse")) == 2
