"""A run's files: nothing that a user does, and no failure, loses one."""

import json
import math
import re
import shlex
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from support import ROOT, TEXT, assert_same_weights, curve, load, log, prepare, resume

from nanocope import train
from nanocope.cli import checks, errors
from nanocope.cli.errors import UserError
from nanocope.training import checkpoint, loading, run_folder, used_folder

pytest_plugins = ["support"]


def files(out):
    return {path.name: path.read_bytes() for path in out.iterdir() if path.suffix in (".pt", ".jsonl", ".partial")}


def before_step(monkeypatch, number, action):
    """Do something just before the update that makes this step."""
    plain = train.train_step

    def train_step(model, batches, state, *rest):
        if state.step + 1 == number:
            action()
        return plain(model, batches, state, *rest)

    monkeypatch.setattr(train, "train_step", train_step)


def test_a_used_folder_is_kept_unless_asked(fit, monkeypatch):
    out = fit(init_from="auto", max_iters=2)
    before = files(out)
    for keys, message in [
        ({}, "--init_from=resume.*--overwrite"),
        (dict(overwrite=True, dataset="nowhere"), "no folder"),
        (dict(overwrite=True, init_from="auto"), "that --init_from=auto continues"),
        (dict(overwrite=True, init_from=out / "best.pt"), "would delete"),
    ]:
        with pytest.raises(UserError, match=message):
            fit(**keys)
    with run_folder.locked(out), pytest.raises(UserError, match=r"(?s)another run.*remove .*\.lock"):
        fit(overwrite=True)
    fit(init_from="auto", max_iters=2)  # nothing is left to do
    resume(out, eval_only=True, max_iters=50)
    assert not fit("other", eval_only=True).exists()
    monkeypatch.setenv("TORCHELASTIC_MAX_RESTARTS", "3")
    with pytest.raises(UserError, match="that --max-restarts continues"):
        fit(overwrite=True)
    assert files(out) == before


def test_a_run_that_saved_while_another_started_is_not_replaced(fit, run_flags, tmp_path):
    start = train.resolve(train.TrainConfig, run_flags())
    before, cfg = files(fit(max_iters=1)), train.TrainConfig(**start.options)
    with pytest.raises(UserError, match="has just saved"):
        train.train(cfg, start, train.Runtime(cfg))
    assert files(tmp_path / "out") == before


def test_a_log_that_is_no_runs_is_not_replaced(fit, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/log.jsonl").write_text('{"text": "mine"}\n')
    with pytest.raises(UserError, match="no run's log"):
        fit()
    (tmp_path / "out/log.jsonl").write_text('{"step": 0, "val_loss": 4}\n{"step": 1')  # killed before its first save
    assert [line["step"] for line in log(fit(max_iters=1))] == [0, 1]


def follow_advice(screen, *argv):
    advice = re.findall(r"with (--init_from=resume .*)", screen.readouterr().out)
    for command in advice:
        train.main([*shlex.split(command), *argv])
    return len(advice)


def test_an_overwrite_that_is_stopped_early_puts_the_old_run_back(fit, monkeypatch, capsys):
    out = fit("my run", max_iters=2, keep_interval=1)
    before = files(out)
    with monkeypatch.context() as patch, pytest.raises(UserError, match="out of memory"):
        before_step(patch, 1, Mock(side_effect=MemoryError))
        fit("my run", overwrite=True)
    assert files(out) == before and not any(path.is_dir() for path in out.iterdir())

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        before_step(patch, 1, lambda: signal.raise_signal(signal.SIGINT))
        fit("my run", overwrite=True)
    assert follow_advice(capsys, "--max_iters=3") == 1 and len(curve(out / "stopped-2")) == 3
    assert files(out) == before


def test_an_overwritten_run_is_deleted_only_when_the_new_one_is_complete(fit, monkeypatch, capsys):
    out = fit("my run", max_iters=1, keep_interval=1)
    before = files(out)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        before_step(patch, 2, lambda: signal.raise_signal(signal.SIGINT))
        fit("my run", overwrite=True, eval_interval=1)
    assert files(out / "replaced-2") == before and load(out)["iter_num"] == 2
    assert follow_advice(capsys, "--max_iters=3") == 2
    assert load(out)["iter_num"] == load(out / "replaced-2")["iter_num"] == 3

    fit("my run", overwrite=True, max_iters=1)
    assert files(out).keys() == {"ckpt.pt", "best.pt", "log.jsonl"} and len(log(out)) == 2
    assert list(out.glob("replaced*")) == [out / "replaced-2"]


def test_no_open_or_mapped_file_is_moved_which_windows_forbids(fit, monkeypatch):
    if not Path("/proc/self/maps").exists():
        pytest.skip("needs Linux's list of open files")

    def strict(move):
        def strict_move(path, target):
            opened = " ".join(str(link.resolve()) for link in Path("/proc/self/fd").iterdir())
            in_use = (opened + " " + Path("/proc/self/maps").read_text()).split()
            assert str(path) not in in_use and str(target) not in in_use
            return move(path, target)

        return strict_move

    monkeypatch.setattr(loading, "os", SimpleNamespace(**vars(loading.os) | {"name": "nt"}))
    for name in "replace", "rename":
        monkeypatch.setattr(Path, name, strict(getattr(Path, name)))
    out = fit(max_iters=2, keep_interval=1)
    resume(out, from_step=1)
    assert load(fit(overwrite=True, max_iters=1))["iter_num"] == 1


@pytest.mark.parametrize("what", ["the terminal", "the data", "memory in the evaluation"])
def test_a_run_that_loses_something_saves_its_last_whole_step(fit, monkeypatch, what):
    target, error, saved_step = {
        "the terminal": ("builtins.print", OSError(5, "Input/output error"), 3),
        "the data": ("nanocope.training.feeding.Text.training_batch", UserError("it changed"), 2),
        "memory in the evaluation": ("nanocope.train.evaluate", MemoryError(), 3),
    }[what]
    with monkeypatch.context() as patch, pytest.raises((OSError, UserError)):
        before_step(patch, 3, lambda: patch.setattr(target, Mock(side_effect=error)))
        fit(eval_interval=3)
    out = fit(init_from="resume", max_iters=0)
    assert load(out)["iter_num"] == saved_step and (out / "best.pt").exists() == (what == "the terminal")
    assert_same_weights(fit(init_from="resume", max_iters=4), fit("whole", max_iters=4))


def test_half_an_update_is_not_saved(fit, monkeypatch):
    out = fit(max_iters=1, optimizer="muon")
    before_step(monkeypatch, 3, lambda: monkeypatch.setattr(train.Muon, "step", Mock(side_effect=MemoryError)))
    with pytest.raises(UserError, match="out of memory"):
        resume(out, max_iters=3)
    assert load(out)["iter_num"] == 1


def test_a_full_disk_leaves_the_earlier_checkpoint(fit):
    resource = pytest.importorskip("resource")
    out, before = fit(max_iters=1), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, ((out / "ckpt.pt").stat().st_size * 2 // 3, before[1]))
    try:
        with pytest.raises(UserError, match="cannot save .*step-000002.pt.*too large"):
            resume(out, max_iters=3, keep_interval=2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert load(out)["iter_num"] == 1 and files(out).keys() == {"ckpt.pt", "best.pt", "log.jsonl"}
    with pytest.raises(UserError, match="not finite"):
        checkpoint.save(out / "ckpt.pt", {"model": {"weight": torch.tensor(math.inf)}})


def test_a_kill_within_the_first_save_leaves_a_state_to_resume(fit, monkeypatch):
    save = checkpoint.save
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(checkpoint, "save", lambda *args: save(*args) or Mock(side_effect=KeyboardInterrupt)())
        fit(eval_interval=1)
    assert len(curve(fit(init_from="auto", max_iters=2))) == 2


@pytest.mark.parametrize(
    "damage, steps",
    [
        (lambda text: text[:-20], [0, 1, 3]),
        (lambda text: text[:-1], [0, 1, 2, 3]),
        (lambda text: text + b"\0" * 99, [0, 1, 2, 3]),
        (lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n\r\n"), [0, 1, 2, 3]),
    ],
    ids=["cut in mid-line", "no last newline", "power cut", "saved by an editor"],
)
def test_a_damaged_log_loses_only_the_damaged_record(fit, damage, steps):
    path = fit(max_iters=2) / "log.jsonl"
    path.write_bytes(damage(path.read_bytes()))
    resume(path.parent, max_iters=3)
    assert [json.loads(line)["step"] for line in path.read_bytes().splitlines()] == steps


def test_best_is_the_lowest_loss_on_the_windows_of_the_day(fit):
    out = fit(max_iters=4, eval_iters=1)
    resume(out, max_iters=5, eval_iters=9, learning_rate=5)
    assert load(out)["best_val_loss"] == curve(fit("nine", max_iters=4, eval_iters=9), "val_loss")[-1][1]
    assert (load(out, "best.pt")["iter_num"], loading.load_trained(out)["iter_num"]) == (4, 5)
    resume(out, max_iters=6, always_save_checkpoint=False)
    assert loading.load_trained(out)["iter_num"] == 4


def test_each_data_has_its_own_best(fit, tmp_path, capsys):
    first, other = (prepare(tmp_path / name, name * 4000, "byte") for name in ("ab", "cd"))
    out = fit(dataset=first, max_iters=3)
    resume(out, max_iters=4, dataset=shutil.copytree(first, tmp_path / "copy"))
    assert "starts anew" not in capsys.readouterr().out
    best_loss = load(out)["best_val_loss"]

    resume(out, max_iters=5, dataset=other)
    assert "starts anew" in capsys.readouterr().out
    assert load(out, "best.pt")["iter_num"] == 5 and load(out)["best_val_loss"] > best_loss

    resume(out, max_iters=6, dataset=first, learning_rate=50)
    assert load(out, "best.pt")["iter_num"] == 4 and load(out)["best_val_loss"] == best_loss
    assert [load(out, path.name)["iter_num"] for path in out.glob("earlier-best-*")] == [5]


def test_going_back_keeps_the_later_states_as_a_run_of_their_own(fit, capsys):
    keys = dict(keep_interval=2, dropout=0.1, optimizer="muon")
    whole, out = fit("whole", **keys), fit(max_iters=5, **keys)
    with pytest.raises(UserError, match="no state of step 3. It has 2, 4"):
        resume(out, from_step=3)
    resume(out, from_step=2, max_iters=3, learning_rate=1e-3)
    (aside,) = out.glob("undone-*")
    assert str(aside) in capsys.readouterr().out
    assert [line["step"] for line in log(out)] == [0, 1, 2, 3] and list(checkpoint.kept_states(out)) == [2]
    assert load(out, "best.pt")["iter_num"] == 5
    resume(aside, max_iters=6)
    resume(out, from_step=2, max_iters=6)
    for again in aside, out:
        assert_same_weights(whole, again)
        assert curve(whole) == curve(again)

    later = (out / "step-000004.pt").read_bytes()
    shutil.copy(out / "step-000002.pt", out / "ckpt.pt")  # going back by hand
    resume(out, max_iters=4, seed=5)
    assert (out / "undone-4/step-000004.pt").read_bytes() == later


def test_a_renamed_project_resumes(fit, tmp_path):
    (tmp_path / "project/data").mkdir(parents=True)
    fit("project/runs/a", dataset=prepare(tmp_path / "project/data/text"), max_iters=1)
    out = (tmp_path / "project").rename(tmp_path / "renamed") / "runs/a"
    resume(out, max_iters=2)
    assert load(out)["config"]["dataset"] == str(tmp_path / "renamed/data/text")


class Payload:
    def __init__(self, folder):
        self.folder = str(folder)

    def __reduce__(self):
        return shutil.rmtree, (self.folder,)


def test_unfit_checkpoints_and_data_are_refused(fit, tmp_path):
    out = fit(max_iters=1)
    with pytest.raises(UserError, match="tokenizer"):
        resume(out, dataset=prepare(tmp_path / "other", TEXT.upper()))
    with pytest.raises(UserError, match="block_size=9999 needs 10000"):
        resume(out, block_size=9999)
    path, state, whole = out / "ckpt.pt", load(out), (out / "ckpt.pt").read_bytes()
    weights = whole.index(state["model"]["wte.weight"].numpy().tobytes())
    for damage, message in [
        (lambda: path.write_bytes(whole[:-999]), "truncated"),
        (lambda: path.write_bytes(whole[:weights] + bytes(8) + whole[weights + 8 :]), "damaged"),
        (lambda: torch.save(state | {"version": 2}, path), "format 2"),
        (lambda: torch.save({"version": "1.0"}, path), "not a nanocope checkpoint"),
        (lambda: torch.save({"version": 1, "model": {}}, path), "not a nanocope checkpoint"),
        (lambda: torch.save(state | {"model_args": {"mine": 1}}, path), r"model.py lacks \(mine\)"),
        (lambda: torch.save(state | {"x": Payload(tmp_path / "other")}, path), "not loaded"),
        (lambda: shutil.copy(out / "best.pt", path), "cannot be resumed. Start from its weights"),
        (lambda: shutil.rmtree(out), "no checkpoint"),
    ]:
        damage()
        with pytest.raises(UserError, match=message):
            resume(out)
    assert (tmp_path / "other").exists()


def test_format_version_1_opens_and_continues(tmp_path, capsys):
    out = shutil.copytree(ROOT / "tests/fixtures/v1/run", tmp_path / "run")
    step, loss = curve(out, "val_loss")[-1]
    resume(out, dataset=ROOT / "tests/fixtures/v1/data", max_iters=step + 1, learning_rate=0, min_lr=0)
    assert curve(out, "val_loss")[-1] == (step + 1, pytest.approx(loss, abs=1e-5))
    assert loading.restore(loading.load_state(out / "best.pt"), torch.device("cpu")).config.pos == "cope"
    assert "warning" not in capsys.readouterr().err


@pytest.mark.parametrize(
    "name, losses",  # of the next three steps, from the releases that saved them: 0364cf6 and 036e253
    [("run", [1.656004, 1.660522, 1.586766]), ("llama-run", [1.278010, 1.295780, 1.255804])],
)
def test_a_run_of_an_earlier_release_goes_on_as_it_would_have_there(tmp_path, name, losses):
    out = shutil.copytree(ROOT / "tests/fixtures/v1", tmp_path / "v1") / name
    resume(out, dataset=out.parent / "data", device="cpu", max_iters=33, log_interval=1)
    assert [loss for _, loss in curve(out)[-3:]] == pytest.approx(losses, abs=1e-5)


def test_no_command_may_write_over_a_runs_file(fit, tmp_path):
    out = fit(max_iters=1, keep_interval=1)
    (tmp_path / "link.json").symlink_to(out / "log.jsonl")
    for path in *used_folder.run_files(out), tmp_path / "link.json", out / "LOG.jsonl":
        with pytest.raises(UserError, match="a run's own file"):
            checks.output_file(SimpleNamespace(json=str(path)), "json")
    for path in out / "scores.json", tmp_path / "log.jsonl":
        checks.output_file(SimpleNamespace(json=str(path)), "json")


def test_advice_is_quoted_for_the_shell_at_hand(monkeypatch):
    assert errors.quote("it's $HOME") == "'it'\"'\"'s $HOME'"
    monkeypatch.setattr(errors, "os", SimpleNamespace(name="nt"))
    assert (errors.quote(r"out\ckpt.pt"), errors.quote(r"C:\my run")) == (r"out\ckpt.pt", r'"C:\my run"')
