"""Where a run's options and weights come from: arguments, a checkpoint, and the defaults."""

import re
import shlex

import pytest
import torch
from support import ROOT, assert_same_weights, curve, flags, load, resume

from nanocope import cope, sample, train
from nanocope.cli.errors import UserError
from nanocope.data.mixture import Mixture
from nanocope.training import loading

pytest_plugins = ["support"]


def start(*argv):
    return train.resolve(train.TrainConfig, list(map(str, argv)))


def test_arguments_beat_the_checkpoint_but_for_its_shape(fit, tmp_path):
    out, recipe = fit(max_iters=1, pos="cope+abs", beta1=0.5, beta2=0.5, grad_clip=0.5), tmp_path / "recipe.py"
    recipe.write_text("beta2 = grad_clip = 0.6\nmlp = 'swiglu'\noptimizer = 'muon'\nwindow = 4")
    resumed = start(recipe, "--grad_clip=0.7", *flags(init_from="resume", out_dir=out))
    expected = dict(beta1=0.5, beta2=0.6, grad_clip=0.7, window=4, mlp="gelu", optimizer="adamw")
    assert resumed.options.items() >= expected.items()
    assert "The checkpoint's mlp=gelu stands, not the recipe's swiglu." in resumed.notes
    for key, value in dict(n_head=1, npos=4, pos="rope", mlp="relu2", optimizer="muon", block_size=8).items():
        with pytest.raises(UserError, match=f"{key}={value} contradicts"):
            resume(out, **{key: value})

    # With a recipe, a fine-tune takes only the model.
    tuned = start(recipe, *flags(init_from=out / "best.pt", out_dir=tmp_path / "new"))
    assert tuned.options.items() >= dict(beta1=0.9, beta2=0.6, optimizer="muon", mlp="gelu", n_embd=32).items()
    with pytest.raises(UserError, match="n_head=1 contradicts"):
        start(*flags(init_from=out / "best.pt", out_dir=tmp_path / "new", n_head=1))


def test_a_resumed_optimizer_follows_the_flags(fit, capsys):
    a, b = fit("a", max_iters=2), fit("b", max_iters=2)
    resume(a, max_iters=4)
    resume(b, max_iters=4, beta1=0.1)
    assert curve(a)[:3] == curve(b)[:3] and curve(a)[3] != curve(b)[3]
    assert "Changed since the checkpoint: beta1 from 0.9 to 0.1, max_iters from 2 to 4." in capsys.readouterr().out


def test_an_optimizers_state_is_not_given_to_other_parameters(fit, tmp_path, monkeypatch):
    out, groups = fit(max_iters=1), train.parameter_groups
    monkeypatch.setattr(train, "parameter_groups", lambda *args: groups(*args)[::-1])
    with pytest.raises(UserError, match="groups the parameters in another way") as error:
        resume(out, max_iters=2)
    train.main(advice(error))
    assert load(tmp_path / "out-2")["iter_num"] == 1


def squared(logits):
    return torch.sigmoid(logits) ** 2


def without_the_query(Tq, Tk, first_key, device):
    return cope.distances(Tq, Tk, device) > 0


@pytest.mark.parametrize(
    "name, edit, part", [("gate", squared, "gate"), ("visible_keys", without_the_query, "equations")]
)
def test_a_checkpoint_that_is_opened_under_another_cope_says_so(fit, monkeypatch, capsys, name, edit, part):
    def warns(action, *args, **options):
        capsys.readouterr()
        action(*args, **options)
        return re.findall(r"was trained with another cope\.(\w+) \(then (paper)?", capsys.readouterr().err)

    paper, rope = fit("paper", max_iters=1), fit("rope", pos="rope", max_iters=0)
    assert not warns(sample.load, paper)
    with monkeypatch.context() as patch:
        patch.setattr(cope, name, edit)
        edited = fit("edited", max_iters=1, always_save_checkpoint=False)
        assert not warns(sample.load, edited) and not warns(sample.load, rope)
        assert warns(sample.load, paper) == warns(sample.load, ROOT / "tests/fixtures/v1/run") == [(part, "paper")]
    assert warns(fit, "tuned", init_from=edited / "best.pt", max_iters=0) == [(part, "")]
    assert warns(sample.load, edited) == warns(resume, edited) == [(part, "")]


@pytest.mark.parametrize(
    "argument, key, value, note",
    [
        ("--seed=1", "lr_decay_iters", 700, ""),
        ("--max_iters=200", "lr_decay_iters", 700, "before the learning rate has fallen; pass --lr_decay_iters=200"),
        ("--max_iters=20", "lr_decay_iters", 700, "still rising; lower warmup_iters=20"),
        ("--max_iters=900", "lr_decay_iters", 900, "stretched to lr_decay_iters=900"),
        ("--lr_decay_iters=600", "lr_decay_iters", 600, "the steps after that change nothing"),
        ("--min_lr=1", "min_lr", 4e-4, "above learning_rate"),
        ("--learning_rate=0", "min_lr", 0, "will not change"),
    ],
)
def test_an_odd_schedule_is_mended_or_named(tmp_path, argument, key, value, note):
    decided = start("config/demo.py", argument, f"--out_dir={tmp_path}")
    assert decided.options[key] == value and len(decided.notes) == bool(note) and note in "".join(decided.notes)


def test_a_resumed_schedule_is_stretched_only_if_the_run_is_extended(fit):
    argv = flags(init_from="resume", out_dir=fit(max_iters=4, lr_decay_iters=3, min_lr=0))
    assert start(*argv).options["lr_decay_iters"] == 3
    assert start(*argv, "--max_iters=9").options["lr_decay_iters"] == 9


@pytest.mark.parametrize("first_format", [False, True])
def test_another_batch_size_goes_on_with_unseen_windows(fit, monkeypatch, first_format):
    drawn, windows = [], Mixture.windows
    monkeypatch.setattr(Mixture, "windows", lambda *a: drawn.extend(range(a[3], a[3] + a[4])) or windows(*a))
    out = fit(max_iters=2)
    if first_format:
        torch.save({key: value for key, value in load(out).items() if key not in ("windows", "data")}, out / "ckpt.pt")
    resume(out, max_iters=3, batch_size=1)
    resume(out, max_iters=4, gradient_accumulation_steps=5)
    resume(out, max_iters=5, gradient_accumulation_steps=1, block_size=8)
    assert drawn == [*range(2 * 4 + 2 + 5), 30]


def test_a_fine_tune_without_a_recipe_takes_the_checkpoints_weights_data_and_optimizer(fit, tmp_path):
    base, tuned = fit("base", max_iters=1, optimizer="muon", norm="rms", n_kv_head=1), tmp_path / "tuned"
    command = [*flags(init_from=base / "ckpt.pt", out_dir=tuned), "--init_from", "auto"]
    train.main([*command, "--max_iters=0"])
    assert_same_weights(base, tuned)
    assert load(tuned)["iter_num"] == 0 and load(tuned)["optimizers"] == [{}, {}]
    before, after = load(base)["config"], load(tuned)["config"]
    assert {key for key in after if after[key] != before[key]} == {"init_from", "out_dir", "max_iters", "device"}
    assert start(*command).resumed_from == tuned / "ckpt.pt"


def test_a_fine_tune_keeps_the_first_absolute_positions(fit):
    base = fit(pos="cope+abs", max_iters=1)
    short = fit("short", init_from=base / "best.pt", block_size=8, max_iters=0)
    assert load(short)["model"]["wpe.weight"].equal(load(base)["model"]["wpe.weight"][:8])
    with pytest.raises(UserError, match="16 absolute positions; pass --block_size=16"):
        fit("long", init_from=base / "best.pt", block_size=32)


def test_only_a_fine_tune_switches_on_an_option_with_new_parameters(fit, capsys):
    base = fit("base", max_iters=1)
    state = load(base)
    del state["model_args"]["qk_norm"], state["config"]["qk_norm"]  # saved before there was such an option
    torch.save(state, base / "ckpt.pt")
    tuned = fit("tuned", init_from=base / "ckpt.pt", qk_norm=True, max_iters=1)
    names = "h.*.attn.k_norm.weight, h.*.attn.q_norm.weight"
    assert f"start fresh: {names}\n" in capsys.readouterr().out
    assert loading.restore(loading.load_trained(tuned), torch.device("cpu")).config.qk_norm
    with pytest.raises(UserError, match=re.escape(f"lacks {names}")):
        resume(base, qk_norm=True)
    with pytest.raises(UserError, match=re.escape(f"do not fit this model ({names})")):
        fit("back", init_from=tuned / "best.pt", qk_norm=False)


@pytest.mark.parametrize("pos", ["rope", "abs", "none"])
def test_a_model_without_a_table_takes_cope_on_and_starts_as_it_was(fit, pos):
    base, with_cope = fit("base", pos=pos, max_iters=2), "cope" if pos == "none" else f"cope+{pos}"
    tuned = fit("tuned", init_from=base / "ckpt.pt", pos=with_cope, npos=5, max_iters=1)
    assert curve(tuned, "val_loss")[0][1] == pytest.approx(curve(base, "val_loss")[-1][1], abs=1e-6)
    assert load(tuned)["model"]["h.0.attn.cope.pos_emb"].shape == (5, 16)
    with pytest.raises(UserError, match=re.escape(f"needs pos={with_cope} or")):
        fit("wrong", init_from=base / "ckpt.pt", pos="alibi")
    with pytest.raises(UserError, match="npos=8 contradicts"):
        fit("again", init_from=tuned / "ckpt.pt")


def test_the_correction_is_on_for_new_runs_on_text_and_knows_their_length(fit):
    def saved(name, **keys):
        args = load(fit(name, max_iters=0, **keys))["model_args"]
        return args["length_correction"], args["train_length"]

    assert saved("on") == (True, 16) and saved("off", length_correction=False) == (False, 16)
    on, off = (fit(name, init_from="resume", max_iters=0) / "ckpt.pt" for name in ("on", "off"))
    assert saved("shorter", init_from=on, block_size=8) == (True, 16)
    assert saved("longer", init_from=off, block_size=32, length_correction="auto") == (False, 32)


def advice(error):
    return shlex.split(re.search(r"with (--[^;]*)", str(error.value))[1])


@pytest.mark.parametrize("init_from", ["scratch", "resume", "auto"])
def test_the_advice_on_a_folder_without_its_latest_state_pastes_and_works(fit, run_flags, tmp_path, init_from):
    out = fit("my run", max_iters=1, keep_interval=1)
    (out / "ckpt.pt").unlink()
    with pytest.raises(UserError, match="already holds a run") as error:
        fit("my run", init_from=init_from)
    assert advice(error) == flags(init_from="resume", from_step=1)
    assert (f"drop --init_from={init_from}" in str(error.value)) == (init_from != "scratch")

    (out / "step-000001.pt").unlink()
    with pytest.raises(UserError, match="already holds a run") as error:
        fit("my run", init_from=init_from)
    train.main([*run_flags("my run", init_from=init_from, max_iters=0), *advice(error)])
    torch.testing.assert_close(load(tmp_path / "my run-2")["model"], load(out, "best.pt")["model"])
