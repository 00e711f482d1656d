import math
import shutil
import sys
from unittest.mock import Mock

import pytest
import torch
from support import ROOT, TEXT, assert_same_weights, curve, flags, load, log, prepare, python, resume

from nanocope import train
from nanocope.cli.errors import UserError
from nanocope.model import GPT
from nanocope.training import checkpoint, loading, logs, run_folder

pytest_plugins = ["support"]


def test_a_run_learns_reports_and_saves_its_last_step(fit, capsys):
    out = fit(max_iters=47, lr_decay_iters=47, eval_iters=20)
    (_, first), (step, last) = curve(out, "val_loss")
    assert last < first - 1 and step == load(out)["iter_num"] == load(out, "best.pt")["iter_num"] == 47
    assert [line["step"] for line in log(out)] == list(range(48))
    assert log(out)[0]["run"].keys() >= {"torch", "python", "hardware", "commit", "config"}
    screen = capsys.readouterr().out
    for words in (
        "0.03M parameters",
        "cpu",
        "float32",
        "attention: eager",
        "grad_norm",
        "mean_gate",
        "per step: 64",
        "tokens/s",
        "left",
    ):
        assert words in screen
    assert "MFU" not in screen and "\r" not in screen


def test_a_terminal_gets_a_progress_bar(fit, capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    fit()
    assert "100%|" in capsys.readouterr().out


def test_triton_trains_as_the_reference_does(fit):
    keys = dict(device="auto", dtype="float32", compile=False, max_iters=8, gradient_accumulation_steps=1, eval_iters=1)
    fused, plain = (fit(attn, attn=attn, **keys) for attn in ("triton", "reference"))
    assert log(fused)[0]["run"]["attention"] == "triton"
    assert load(fused)["model"]["h.0.attn.cope.pos_emb"].abs().max() > 0.01
    assert dict(curve(fused)) == pytest.approx(dict(curve(plain)), abs=1e-3)


@pytest.mark.parametrize(
    "keys",
    [
        {},
        dict(optimizer="muon", schedule="linear"),
        dict(dtype="float16"),
        dict(dtype="bfloat16", recompute=True),
        dict(task="counting", task_ramp=15),
    ],
    ids=str,
)
def test_resuming_gives_the_same_bits(fit, keys):
    keys = keys | dict(dropout=0.2, eval_interval=5)
    whole, halves = fit("whole", max_iters=20, **keys), fit("halves", max_iters=10, **keys)
    with (halves / "log.jsonl").open("a") as file:  # as if killed some time after the save
        file.write('{"step": 11, "loss": 9}\n{"ste')
    resume(halves, max_iters=20)
    assert_same_weights(whole, halves)
    assert curve(whole) == curve(halves) and curve(whole, "val_loss") == curve(halves, "val_loss")
    for key in "best_val_loss", "scaler":
        assert load(whole)[key] == load(halves)[key]


def test_evaluation_and_micro_batches_do_not_change_training(fit):
    assert_same_weights(fit("a", dropout=0.2), fit("b", dropout=0.2, eval_interval=2, eval_iters=5))
    split, whole = fit("c"), fit("d", batch_size=4, gradient_accumulation_steps=1)
    assert_same_weights(split, whole, 1e-4)
    assert dict(curve(split)) == pytest.approx(dict(curve(whole)), abs=1e-5)


@pytest.mark.parametrize(
    "keys",
    [dict(seed=1), dict(dropout=0.2), dict(grad_clip=0), dict(weight_decay=0), dict(beta1=0), dict(optimizer="muon")],
    ids=str,
)
def test_settings_take_effect(fit, keys):
    assert curve(fit("a"))[-1] != curve(fit("b", **keys))[-1]


def test_flags_override_a_resumed_run_unless_they_contradict_it(fit):
    a, b = fit("a"), fit("b")
    resume(a, max_iters=8)
    resume(b, max_iters=8, beta1=0.1)
    assert curve(a)[:7] == curve(b)[:7] and curve(a)[7] != curve(b)[7]
    for key, value in dict(n_layer=3, npos=4, pos="rope", optimizer="muon").items():
        with pytest.raises(UserError, match=f"{key}={value} contradicts"):
            resume(a, **{key: value})


def test_a_used_folder_is_kept_unless_asked(fit):
    before = (fit(init_from="auto") / "ckpt.pt").read_bytes()
    with pytest.raises(UserError, match="--init_from=resume.*--overwrite"):
        fit()
    with pytest.raises(UserError, match="no folder"):
        fit(overwrite=True, dataset="nowhere")
    with pytest.raises(UserError, match="would discard"):
        fit(overwrite=True, init_from="auto")
    out = fit(init_from="auto")  # nothing is left to do, so nothing is saved
    with pytest.raises(UserError, match="would delete"):
        fit(overwrite=True, init_from=out / "best.pt")
    resume(out, eval_only=True, max_iters=50)
    assert (out / "ckpt.pt").read_bytes() == before
    assert len(curve(fit(init_from="auto", max_iters=8))) == 8
    assert len(curve(fit(overwrite=True, max_iters=2))) == 2
    assert not fit("other", eval_only=True).exists()


def test_two_runs_cannot_share_a_folder(fit):
    out = fit()
    with (
        run_folder.claim(out, run_folder.stamp_of(out)),
        pytest.raises(UserError, match=r"(?s)another run.*remove .*\.lock"),
    ):
        fit(overwrite=True)
    assert len(curve(out)) == 6


def test_the_last_weights_are_not_lost_to_a_restart_a_race_or_a_rescue(fit, monkeypatch):
    out = fit()
    with pytest.raises(UserError, match="while this one started"), run_folder.claim(out, None):
        pass
    (out / "ckpt.pt").unlink()
    for init_from in "auto", out / "best.pt":
        with pytest.raises(UserError, match="already holds a run"):
            fit(init_from=init_from)
    monkeypatch.setenv("TORCHELASTIC_MAX_RESTARTS", "3")
    with pytest.raises(UserError, match="restart"):
        fit(overwrite=True)
    assert load(out, "best.pt")["iter_num"] == 6


def test_auto_starts_a_fine_tune_and_then_resumes_it(fit, run_flags, tmp_path):
    base = fit("base")
    for steps in 0, 2:
        train.main([*run_flags(init_from=base / "best.pt", max_iters=steps), "--init_from", "auto"])
        assert load(tmp_path / "out")["iter_num"] == steps
        if not steps:
            assert_same_weights(base, tmp_path / "out")


@pytest.mark.parametrize(
    "target, error",
    [
        ("nanocope.training.logs.Log.write", BrokenPipeError()),
        ("nanocope.train.validate", RuntimeError("CUDA out of memory")),
        ("nanocope.train.validate", MemoryError()),
    ],
)
def test_a_failure_after_the_update_still_saves_it(fit, monkeypatch, target, error):
    out = fit()
    monkeypatch.setattr(target, Mock(side_effect=error))
    with pytest.raises((BrokenPipeError, UserError)):
        resume(out, max_iters=7)
    assert load(out)["iter_num"] == 7


@pytest.mark.parametrize("max_iters", [4, 6])
def test_a_failed_evaluation_is_made_up_for_on_resuming(fit, monkeypatch, max_iters):
    whole, out = fit("whole", max_iters=max_iters, eval_interval=2), fit(max_iters=2, eval_interval=2)
    with monkeypatch.context() as patch, pytest.raises(UserError, match="out of memory"):
        patch.setattr("nanocope.train.validate", Mock(side_effect=MemoryError))
        resume(out, max_iters=max_iters)
    for _ in range(2):
        resume(out)
        assert curve(out, "val_loss") == curve(whole, "val_loss")
        assert load(out, "best.pt")["iter_num"] == load(whole, "best.pt")["iter_num"] == max_iters


@pytest.mark.parametrize("other_data", [False, True])
def test_a_lost_terminal_costs_neither_the_step_nor_the_best_weights(fit, tmp_path, monkeypatch, other_data):
    out, step = fit(max_iters=2), train.train_step

    def losing_the_terminal(*args):
        monkeypatch.setattr("builtins.print", Mock(side_effect=OSError(5, "Input/output error")))
        return step(*args)

    keys = dict(dataset=prepare(tmp_path / "other", TEXT[::-1])) if other_data else {}
    monkeypatch.setattr(train, "train_step", losing_the_terminal)
    with pytest.raises(OSError, match="Input/output"):
        resume(out, max_iters=3, **keys)
    assert load(out)["iter_num"] == load(out, "best.pt")["iter_num"] == 3
    assert load(out)["best_val_loss"] == curve(out, "val_loss")[-1][1]


def test_a_missing_compiler_names_the_remedy(run_flags):
    output = python("train.py", *run_flags(compile=True, n_layer=1), env={"CXX": "/no/compiler"}, code=1)
    assert "pass --compile=False" in output and "Traceback" not in output


def test_fine_tuning_starts_from_the_weights_and_shape_alone(fit, dataset, tmp_path):
    base, tuned = fit(pos="cope+abs"), tmp_path / "tuned"
    train.main(flags(init_from=base / "ckpt.pt", dataset=dataset, out_dir=tuned, max_iters=0, eval_iters=1))
    assert_same_weights(base, tuned)
    assert load(tuned)["iter_num"] == 0 and load(tuned)["optimizers"] == [{}]
    short = fit("short", init_from=base / "best.pt", block_size=8)
    assert len(load(short)["model"]["wpe.weight"]) == 8
    with pytest.raises(UserError, match="16 absolute positions; pass --block_size=16"):
        fit("long", init_from=base / "best.pt", block_size=32)


def test_best_is_the_lowest_validation_loss_also_after_resuming(fit):
    out = fit(max_iters=10, eval_interval=5)
    resume(out, max_iters=15, learning_rate=5)
    step, _ = min(curve(out, "val_loss")[1:], key=lambda point: point[1])
    assert load(out, "best.pt")["iter_num"] == step < load(out)["iter_num"]
    assert loading.load_trained(out, "resume")["iter_num"] == 15
    resume(out, max_iters=16, always_save_checkpoint=False)
    assert loading.load_trained(out, "resume")["iter_num"] == step


def spoil(monkeypatch, change):
    loss = GPT.loss
    monkeypatch.setattr(GPT, "loss", lambda *args: change(loss(*args)))


@pytest.mark.parametrize(
    "change", [lambda loss: loss + math.nan, lambda loss: loss + (0 * loss).sqrt()], ids=["loss", "gradient"]
)
def test_a_nan_stops_the_run_and_keeps_the_last_good_state(fit, monkeypatch, change):
    before = ((out := fit()) / "ckpt.pt").read_bytes()
    spoil(monkeypatch, change)
    with pytest.raises(UserError, match="not finite at step 7"):
        resume(out, max_iters=9, eval_interval=1)
    assert (out / "ckpt.pt").read_bytes() == before


def test_an_overflow_in_float16_only_lowers_the_scale(fit, monkeypatch):
    spoil(monkeypatch, lambda loss: 100 * loss)
    state = load(fit(dtype="float16", max_iters=15))
    assert state["scaler"]["scale"] < 2**16 and 0 < state["optimizers"][0][0]["step"] < 15


def test_running_out_of_memory_names_the_remedy(fit, monkeypatch):
    spoil(monkeypatch, lambda loss: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(UserError, match="batch_size.*gradient_accumulation_steps"):
        fit()


def test_a_task_that_runs_out_of_memory_is_not_told_to_change_options_that_it_ignores(fit, monkeypatch):
    spoil(monkeypatch, lambda loss: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(UserError, match="out of memory. Lower task_size, or pass --recompute"):
        fit(task="flipflop", task_size=8, batch_size=1)


def test_a_failed_save_leaves_the_earlier_checkpoint(fit):
    resource = pytest.importorskip("resource")
    out, before = fit(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, ((out / "ckpt.pt").stat().st_size * 2 // 3, before[1]))  # a full disk
    try:
        with pytest.raises(UserError, match="cannot save .*ckpt.pt.*too large"):
            resume(out, max_iters=8)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert load(out)["iter_num"] == 6 and not list(out.glob("*.partial"))
    with pytest.raises(UserError, match="not finite"):
        checkpoint.save(out / "ckpt.pt", {"model": {"weight": torch.tensor(math.inf)}})


class Payload:
    def __init__(self, folder):
        self.folder = str(folder)

    def __reduce__(self):
        return shutil.rmtree, (self.folder,)


def test_unfit_checkpoints_and_data_are_refused(fit, tmp_path):
    out = fit()
    with pytest.raises(UserError, match="tokenizer"):
        resume(out, dataset=prepare(tmp_path / "other", "some other letters " * 50))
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
        (lambda: torch.save(state | {"x": Payload(tmp_path / "other")}, path), "not loaded"),
        (lambda: shutil.rmtree(out), "no checkpoint"),
    ]:
        damage()
        with pytest.raises(UserError, match=message):
            resume(out)
    assert (tmp_path / "other").exists()


def test_format_version_1_opens_and_continues(tmp_path):
    out = shutil.copytree(ROOT / "tests/fixtures/v1/run", tmp_path / "run")
    step, loss = curve(out, "val_loss")[-1]
    resume(out, dataset=ROOT / "tests/fixtures/v1/data", max_iters=step + 1, learning_rate=0, min_lr=0)
    assert curve(out, "val_loss")[-1] == (step + 1, pytest.approx(loss, abs=1e-5))
    assert loading.restore(checkpoint.load(out / "best.pt"), torch.device("cpu")).config.pos == "cope"


def test_mfu_is_for_known_gpus_only(fit, monkeypatch):
    names = ("NVIDIA A100-SXM4-40GB", "NVIDIA H100 PCIe", "NVIDIA H100 80GB HBM3", "NVIDIA RTX A4000", "AMD EPYC")
    assert [logs.peak_flops(name) for name in names] == [312e12, 756e12, 989e12, None, None]
    monkeypatch.setattr(logs, "hardware", lambda _: "Tesla T4")
    out = fit(dtype="float16", max_iters=1)
    weights = sum(w.numel() for name, w in load(out)["model"].items() if name != "h.1.attn.cope.pos_emb")
    flops = (6 * weights + 12 * 2 * 32 * 16) * log(out)[1]["tokens_per_s"]
    assert log(out)[1]["mfu"] == pytest.approx(100 * flops / 65e12)


def test_wandb_gets_the_losses_offline(run_flags, tmp_path):
    env = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    python("train.py", *run_flags(wandb_log=True, wandb_project="my-project", wandb_run_name="my-run"), env=env)
    (record,) = (tmp_path / "out/wandb").glob("offline-run-*/*.wandb")
    for words in "my-project", "my-run", repr(curve(tmp_path / "out")[-1][1]):
        assert words.encode() in record.read_bytes()


def test_the_demo_needs_nothing_and_is_not_overwritten(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("socket.socket", None)
    monkeypatch.setitem(sys.modules, "triton", None)
    train.main(flags(max_iters=2, eval_iters=1, device="cpu"))
    assert "A sample:\n\ndef " in (screen := capsys.readouterr().out) and "try next" in screen
    with pytest.raises(UserError, match="--init_from=resume"):
        train.main([])
