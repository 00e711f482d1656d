"""What people do to a run after starting it: overwrite, extend, change the data, go back, fine-tune, move it."""

import re
import shutil
import sys
from unittest.mock import Mock

import pytest
import torch
from support import TEXT, assert_same_weights, curve, flags, load, log, prepare, resume

from nanocope import train
from nanocope.cli.errors import UserError
from nanocope.data.mixture import Mixture
from nanocope.training import checkpoint, loading, run_folder

pytest_plugins = ["support"]


def files(out):
    return {path.name: path.read_bytes() for path in out.iterdir() if path.name != ".lock"}


@pytest.mark.parametrize("target", ["nanocope.train.validate", "nanocope.training.logs.Log", "nanocope.model.GPT.loss"])
def test_an_overwritten_run_stays_whole_until_the_first_new_save(fit, monkeypatch, target):
    out = fit(keep_interval=3)
    before = files(out)
    with monkeypatch.context() as patch, pytest.raises(UserError, match="out of memory"):
        patch.setattr(target, Mock(side_effect=MemoryError))
        fit(overwrite=True)
    assert files(out) == before
    fit(overwrite=True, max_iters=2)
    assert files(out).keys() == {"ckpt.pt", "best.pt", "log.jsonl"}
    assert [line["step"] for line in log(out)] == [0, 1, 2] and load(out, "best.pt")["iter_num"] == 2


def test_a_kill_in_the_middle_of_overwriting_is_mended_on_resuming(fit, monkeypatch):
    out = fit(keep_interval=3)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(run_folder.RunFolder, "replace_old_run", Mock(side_effect=KeyboardInterrupt))
        fit(overwrite=True, max_iters=2, seed=1)
    resume(out, max_iters=3)
    assert files(out).keys() == {"ckpt.pt", "best.pt", "log.jsonl"}
    assert curve(out) == curve(fit("plain", max_iters=3, seed=1)) and load(out, "best.pt")["iter_num"] == 3


def test_a_schedule_that_ends_at_zero_is_stretched_for_a_new_run_and_named_on_a_resume(run_flags, tmp_path, capsys):
    (tmp_path / "recipe.py").write_text("max_iters = lr_decay_iters = 4\nmin_lr = 0.0\neval_interval = 3")
    command, out = [*run_flags(), str(tmp_path / "recipe.py"), "--max_iters=7", "--init_from=auto"], tmp_path / "out"
    train.main([*command, "--keep_interval=5"])
    assert "stretched to lr_decay_iters=7" in capsys.readouterr().out
    rates = curve(out, "lr")
    assert len(rates) == 7 and min(rate for _, rate in rates) > 0
    train.main([*command, "--init_from=resume", "--from_step=5"])  # the same command goes on as it began
    assert curve(out, "lr") == rates
    with pytest.raises(UserError, match="pass --lr_decay_iters=9"):
        resume(out, max_iters=9)
    resume(out, max_iters=9, lr_decay_iters=8)
    assert "As asked" in capsys.readouterr().out and curve(out, "lr")[-1] == (9, 0)


def test_the_learning_rate_is_never_above_its_peak(fit, capsys):
    rates = [rate for _, rate in curve(fit(learning_rate=1e-5, lr_decay_iters=4), "lr")]
    assert (max(rates), rates[-1]) == pytest.approx((1e-5, 1e-6)) and "min_lr" in capsys.readouterr().out


@pytest.mark.parametrize("by", ["flag", "replacing the folder"])
def test_other_data_is_noticed_and_the_best_loss_starts_anew(fit, tmp_path, capsys, by):
    easy = prepare(tmp_path / "easy", "ab" * 4000, "byte")
    hard = prepare(tmp_path / "hard", TEXT, "byte")
    out = fit(dataset=easy, max_iters=20)
    resume(out, max_iters=21, dataset=shutil.copytree(easy, tmp_path / "copy"))
    assert "does not count" not in capsys.readouterr().out
    if by != "flag":
        shutil.copytree(hard, tmp_path / "copy", dirs_exist_ok=True)
    resume(out, max_iters=22, **(dict(dataset=hard) if by == "flag" else {}))
    assert "best validation loss on that does not count" in capsys.readouterr().out
    (_, old_loss), (_, new_loss) = curve(out, "val_loss")[-2:]
    assert load(out, "best.pt")["iter_num"] == 22 and load(out)["best_val_loss"] == new_loss > old_loss
    assert load(out, "earlier-best-2.pt")["iter_num"] == 21


@pytest.mark.parametrize("by", ["flag", "going back", "the run that was undone"])
def test_back_on_earlier_data_its_best_weights_count_again(fit, tmp_path, by):
    first, other = (prepare(tmp_path / name, name * 4000, "byte") for name in ("ab", "cd"))
    out = fit(dataset=first, max_iters=4, keep_interval=2)
    best_loss = load(out)["best_val_loss"]
    resume(out, max_iters=5, dataset=other)

    harmful = dict(learning_rate=50, min_lr=50)
    if by != "flag":
        resume(out, from_step=2, max_iters=3, **harmful)
    if by != "going back":
        out = out if by == "flag" else out / "undone-2"
        resume(out, max_iters=6, dataset=first, **harmful)
    assert load(out, "best.pt")["iter_num"] == 4
    assert load(out)["best_val_loss"] == best_loss < curve(out, "val_loss")[-1][1]
    assert [load(out, path.name)["iter_num"] for path in out.glob("earlier-best-*")] == [5]


def test_an_overwritten_runs_earlier_best_goes_with_it(fit, tmp_path):
    first, other = (prepare(tmp_path / name, name * 4000, "byte") for name in ("ab", "cd"))
    out = fit(dataset=first, max_iters=2)
    resume(out, max_iters=3, dataset=other)
    assert "earlier-best-2.pt" in files(out)
    fit(max_iters=1, overwrite=True)
    assert files(out).keys() == {"ckpt.pt", "best.pt", "log.jsonl"}


def test_the_best_loss_is_measured_anew_on_other_windows(fit):
    out = fit(eval_iters=1)
    resume(out, max_iters=7, eval_iters=9, learning_rate=5)
    assert load(out, "best.pt")["iter_num"] == 6
    assert load(out)["best_val_loss"] == curve(fit("nine", eval_iters=9), "val_loss")[-1][1]


@pytest.mark.parametrize("released_format", [False, True])
def test_another_batch_size_goes_on_with_unseen_windows(fit, monkeypatch, released_format):
    drawn, windows = [], Mixture.windows
    monkeypatch.setattr(Mixture, "windows", lambda *a: drawn.extend(range(a[3], a[3] + a[4])) or windows(*a))
    out = fit(max_iters=3)
    if released_format:
        torch.save({key: value for key, value in load(out).items() if key not in ("windows", "data")}, out / "ckpt.pt")
    resume(out, max_iters=5, batch_size=1)
    resume(out, max_iters=6, gradient_accumulation_steps=5)
    assert drawn == list(range(3 * 4 + 2 * 2 + 5))


def test_going_back_keeps_the_later_states_as_a_run_of_their_own(fit, capsys):
    keys = dict(keep_interval=2, dropout=0.1, optimizer="muon")
    whole, out = fit("whole", max_iters=8, **keys), fit(max_iters=7, **keys)
    assert list(run_folder.kept_states(out)) == [2, 4, 6]
    with pytest.raises(UserError, match="no state of step 3. It has 2, 4, 6"):
        resume(out, from_step=3)
    (out / "ckpt.pt").rename(out / "elsewhere")
    with pytest.raises(UserError, match="--init_from=resume --from_step=6"):
        resume(out)
    (out / "elsewhere").rename(out / "ckpt.pt")

    resume(out, from_step=2, max_iters=3, learning_rate=1e-3)
    (aside,) = out.glob("undone-*")
    assert str(aside) in capsys.readouterr().out
    assert [line["step"] for line in log(out)] == [0, 1, 2, 3] and list(run_folder.kept_states(out)) == [2]
    assert load(out, "best.pt")["iter_num"] == 7
    resume(aside, max_iters=8)
    resume(out, from_step=2, max_iters=8)
    for again in aside, out:
        assert_same_weights(whole, again)
        assert curve(whole) == curve(again)


def test_a_kept_state_copied_over_the_latest_does_not_destroy_the_later_ones(fit):
    out = fit(keep_interval=2)
    later = (out / "step-000004.pt").read_bytes()
    shutil.copy(out / "step-000002.pt", out / "ckpt.pt")
    resume(out, seed=5)
    assert [path.read_bytes() for path in out.glob("undone-*/step-000004.pt")] == [later]


def test_a_disk_that_fills_while_keeping_leaves_a_state_to_resume(fit, monkeypatch):
    whole, out, save = fit("whole"), fit(max_iters=2), torch.save

    def full_disk(state, file):
        if "step-" in file.name:
            file.write(b"some")
            raise OSError(28, "No space left on device")
        save(state, file)

    with monkeypatch.context() as patch, pytest.raises(UserError, match="cannot save .*step-000004.pt.*No space"):
        patch.setattr(torch, "save", full_disk)
        resume(out, max_iters=6, keep_interval=4)
    assert files(out).keys() == {"ckpt.pt", "best.pt", "log.jsonl"}
    resume(out, max_iters=6)
    assert_same_weights(whole, out)


def test_fine_tuning_without_a_recipe_takes_the_checkpoints_data_and_optimizer(fit, tmp_path):
    base = fit("base", optimizer="muon", norm="rms", n_kv_head=1)
    train.main(flags(init_from=base / "best.pt", out_dir=tmp_path / "new", max_iters=1))
    before, after = load(base)["config"], load(tmp_path / "new")["config"]
    assert {key for key in after if after[key] != before[key]} == {"init_from", "out_dir", "max_iters", "device"}


def test_a_checkpoints_model_beats_a_recipe_and_refuses_a_flag(fit, run_flags, tmp_path, capsys):
    (tmp_path / "recipe.py").write_text("mlp = 'swiglu'\nn_layer = 5\nrope_theta = 99.0\noptimizer = 'muon'")
    whole, out = fit("whole", pos="rope"), fit(max_iters=3, pos="rope")
    train.main([*run_flags(init_from="resume"), str(tmp_path / "recipe.py")])
    assert "checkpoint's mlp=gelu stands" in capsys.readouterr().out
    assert_same_weights(whole, out)
    for init_from, name in ("resume", "out"), (out / "best.pt", "tuned"):
        with pytest.raises(UserError, match="mlp=swiglu contradicts"):
            train.main([str(tmp_path / "recipe.py"), *run_flags(name, init_from=init_from, mlp="swiglu")])


@pytest.mark.parametrize("pos", ["rope", "abs", "none"])
def test_a_model_without_a_table_takes_cope_on_and_starts_as_it_was(fit, pos):
    base, with_cope = fit("base", pos=pos), "cope" if pos == "none" else f"cope+{pos}"
    tuned = fit("tuned", init_from=base / "ckpt.pt", pos=with_cope, npos=5, max_iters=1)
    assert curve(tuned, "val_loss")[0][1] == pytest.approx(curve(base, "val_loss")[-1][1], abs=1e-6)
    assert load(tuned)["model"]["h.0.attn.cope.pos_emb"].shape == (5, 16)
    with pytest.raises(UserError, match=re.escape(f"needs pos={with_cope} or")):
        fit("wrong", init_from=base / "ckpt.pt", pos="alibi")
    with pytest.raises(UserError, match="npos=8 contradicts"):
        fit("again", init_from=tuned / "ckpt.pt")


def test_the_correction_is_on_for_new_runs_on_text_and_knows_their_length(fit):
    def saved(out):
        return tuple(load(out)["model_args"][key] for key in ("length_correction", "train_length"))

    base = fit("base", max_iters=1)
    assert saved(base) == (True, 16) and saved(fit("off", max_iters=0, length_correction=False)) == (False, 16)
    for block_size, length in (8, 16), (32, 32):
        assert saved(fit(str(block_size), init_from=base / "best.pt", block_size=block_size, max_iters=0)) == (
            True,
            length,
        )


def test_a_renamed_project_resumes(fit, tmp_path):
    (tmp_path / "project/data").mkdir(parents=True)
    whole = fit("whole")
    fit("project/runs/a", dataset=prepare(tmp_path / "project/data/text"), max_iters=3)
    out = (tmp_path / "project").rename(tmp_path / "renamed") / "runs/a"
    assert loading.load_trained(out)["config"]["dataset"] == str(tmp_path / "renamed/data/text")
    resume(out, max_iters=6)
    assert_same_weights(whole, out)


def advice(error):
    return re.search(r"with (--[^;]*)", str(error.value))[1].split()


@pytest.mark.parametrize("init_from", ["scratch", "resume", "auto"])
def test_the_advice_works_when_only_the_best_weights_are_left(fit, run_flags, tmp_path, init_from):
    out = fit()
    (out / "ckpt.pt").unlink()
    with pytest.raises(UserError, match="no state to resume") as error:
        fit(init_from=init_from)
    train.main([*run_flags(init_from=init_from, max_iters=0), *advice(error)])
    torch.testing.assert_close(load(tmp_path / "out-2")["model"], load(out, "best.pt")["model"])


@pytest.mark.parametrize("init_from", ["resume", "auto"])
def test_the_advice_to_start_anew_names_the_flag_that_would_forbid_it(fit, monkeypatch, init_from):
    (fit(max_iters=1) / "ckpt.pt").unlink()
    with pytest.raises(UserError, match=f"drop --init_from={init_from} and start anew .* --overwrite"):
        fit(init_from=init_from)
    with pytest.raises(UserError, match=f"that --init_from={init_from} continues; drop one of the two"):
        fit(init_from=init_from, overwrite=True)
    monkeypatch.setenv("TORCHELASTIC_MAX_RESTARTS", "3")
    with pytest.raises(UserError, match="that --max-restarts continues; drop one of the two"):
        fit(overwrite=True)


@pytest.mark.parametrize("init_from", ["scratch", "resume", "auto"])
def test_a_run_of_nanogpts_is_recognised_and_never_offered_for_deletion(fit, tmp_path, init_from):
    (tmp_path / "out").mkdir()
    torch.save({"model": {}, "optimizer": {}, "model_args": {}, "config": {}}, tmp_path / "out/ckpt.pt")
    with pytest.raises(UserError, match="nanoGPT") as error:
        fit(init_from=init_from)
    assert advice(error) == flags(init_from=tmp_path / "out/ckpt.pt", out_dir=tmp_path / "out-2")


def test_a_checkpoint_is_mapped_and_checked_by_one_rank_of_a_node(fit, monkeypatch):
    path = fit() / "ckpt.pt"
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setattr("zipfile.ZipFile.testzip", None)
    state = checkpoint.load(path)
    assert state["iter_num"] == 6 and str(path) in open("/proc/self/maps").read()  # noqa: SIM115


def test_going_back_is_another_run_to_wandb_which_drops_steps_that_it_has_had(fit, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", wandb := Mock())
    out = fit(keep_interval=2, wandb_log=True)
    resume(out, from_step=2, max_iters=3)
    resume(out, max_iters=4)
    resume(out / "undone-2", max_iters=7)
    first, back, back_resumed, first_resumed = (call.kwargs["id"] for call in wandb.init.call_args_list)
    assert first == first_resumed != back == back_resumed


def test_a_model_option_that_has_since_been_taken_out_of_the_code_is_named(fit):
    out = fit(max_iters=1)
    state = load(out)
    state["model_args"]["qk_norm"] = True
    torch.save(state, out / "ckpt.pt")
    for name, init_from in ("out", "resume"), ("tuned", out / "ckpt.pt"):
        with pytest.raises(UserError, match="qk_norm.*use the code that saved it"):
            fit(name, init_from=init_from)
