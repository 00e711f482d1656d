import math
import random
import signal
import sys
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from support import assert_same_weights, curve, flags, load, log, python, resume

from nanocope import train
from nanocope.cli.errors import UserError
from nanocope.model import GPT, Block

pytest_plugins = ["support"]


def test_a_run_learns_reports_and_saves_its_last_step(fit, capsys):
    out = fit(max_iters=47, lr_decay_iters=47, eval_iters=20)
    (_, first), (step, last) = curve(out, "val_loss")
    assert last < first - 1 and step == load(out)["iter_num"] == load(out, "best.pt")["iter_num"] == 47
    assert [line["step"] for line in log(out)] == list(range(48))
    assert log(out)[0]["run"].keys() >= {"torch", "python", "hardware", "commit", "config"}
    screen = capsys.readouterr().out
    for words in "0.03M parameters", "float32", "attention: eager", "per step: 64", "grad_norm", "mean_gate", "left":
        assert words in screen
    assert log(out)[1].keys() == {"step", "loss", "grad_norm", "lr", "tokens_per_s"}
    assert "MFU" not in screen and "\r" not in screen


def test_a_terminal_gets_a_progress_bar(fit, capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    fit()
    assert "100%|" in capsys.readouterr().out


@pytest.mark.heavy
def test_triton_trains_as_the_reference_does(fit):
    keys = dict(device="auto", dtype="float32", compile=False, max_iters=4, gradient_accumulation_steps=1, eval_iters=1)
    fused, plain = (fit(attn, attn=attn, **keys) for attn in ("triton", "reference"))
    assert log(fused)[0]["run"]["attention"] == "triton"
    assert load(fused)["model"]["h.0.attn.cope.pos_emb"].abs().max() > 0.01
    assert dict(curve(fused)) == pytest.approx(dict(curve(plain)), abs=1e-3)


@pytest.mark.parametrize(
    "keys",
    [
        dict(dtype="float16"),
        dict(optimizer="muon", dtype="bfloat16", recompute=True),
        dict(task="counting", task_size=16, task_ramp=6),
    ],
    ids=str,
)
def test_resuming_gives_the_same_bits(fit, keys):
    keys = keys | dict(dropout=0.2, eval_interval=4)
    whole, halves = fit("whole", max_iters=8, **keys), fit("halves", max_iters=4, **keys)
    with (halves / "log.jsonl").open("a") as file:  # as if killed some time after the save
        file.write('{"step": 5, "loss": 9}\n{"ste')
    resume(halves, max_iters=8)
    assert_same_weights(whole, halves)
    assert curve(whole) == curve(halves) and curve(whole, "val_loss") == curve(halves, "val_loss")
    for key in "best_val_loss", "scaler":
        assert load(whole)[key] == load(halves)[key]


@pytest.mark.parametrize(
    "draw", [lambda: torch.rand(()), random.random, np.random.rand], ids=["torch", "random", "numpy"]
)
def test_a_block_that_is_skipped_at_random_trains_and_resumes_bit_for_bit(fit, monkeypatch, draw):
    plain, skips = Block.forward, []

    def forward(block, x, *rest):
        skips.append(block.training and draw() < 0.6)
        return x if skips[-1] else plain(block, x, *rest)

    monkeypatch.setattr(Block, "forward", forward)
    keys = dict(optimizer="muon", gradient_accumulation_steps=1)  # so that some steps leave a block out altogether
    whole, halves = fit("whole", **keys), fit("halves", max_iters=3, **keys)
    resume(halves, max_iters=6)
    assert any(skips)
    assert_same_weights(whole, halves)


def change_the_loss(monkeypatch, change, **extras):
    plain = GPT.forward

    def forward(model, *args, **options):
        figures, loss = plain(model, *args, **options)
        if not model.training:
            return figures, loss
        return figures | {name: torch.tensor(value) for name, value in extras.items()}, change(loss)

    monkeypatch.setattr(GPT, "forward", forward)


def test_an_extra_loss_is_trained_on_and_logged_under_its_own_name(fit, monkeypatch):
    plain = log(fit("plain", max_iters=1))[1]
    change_the_loss(monkeypatch, lambda loss: 3 * loss, gate_loss=0.25)
    edited = log(fit("edited", max_iters=1))[1]
    assert (edited["loss"], edited["gate_loss"]) == (plain["loss"], 0.25)
    assert edited["grad_norm"] == pytest.approx(3 * plain["grad_norm"])


def test_evaluation_and_micro_batches_do_not_change_training(fit):
    assert_same_weights(fit("a", dropout=0.2), fit("b", dropout=0.2, eval_interval=2, eval_iters=5))
    split, whole = fit("c"), fit("d", batch_size=4, gradient_accumulation_steps=1)
    assert_same_weights(split, whole, 1e-4)
    assert dict(curve(split)) == pytest.approx(dict(curve(whole)), abs=1e-5)


def test_settings_take_effect(fit):
    plain = curve(fit(max_iters=3))[-1]
    for key, value in dict(seed=1, dropout=0.2, grad_clip=0, weight_decay=0, beta1=0, optimizer="muon").items():
        assert curve(fit(key, max_iters=3, **{key: value}))[-1] != plain, key


@pytest.mark.heavy
def test_a_missing_compiler_names_the_remedy(run_flags):
    output = python("train.py", *run_flags(compile=True, n_layer=1), env={"CXX": "/no/compiler"}, code=1)
    assert "pass --compile=False" in output and "Traceback" not in output


@pytest.mark.parametrize("what", ["loss", "gradient", "validation loss"])
def test_a_nan_stops_the_run_and_keeps_the_last_checkpoint(fit, monkeypatch, what):
    out, step = fit(max_iters=1), train.train_step
    before = (out / "ckpt.pt").read_bytes()

    def spoil_the_third_step(model, batches, state, *rest):
        if state.step == 2 and what == "loss":
            change_the_loss(monkeypatch, lambda loss: loss, extra=math.nan)
        elif state.step == 2 and what == "gradient":
            change_the_loss(monkeypatch, lambda loss: loss + (0 * loss).sqrt())
        return step(model, batches, state, *rest)

    monkeypatch.setattr(train, "train_step", spoil_the_third_step)
    validate = Mock(side_effect=[{"val_loss": 1.0}, {"val_loss": math.nan}])  # of best.pt, and of the last step
    monkeypatch.setattr("nanocope.training.feeding.Text.validate", validate)
    with pytest.raises(UserError, match=f"the {what} is not finite at step 3"):
        resume(out, max_iters=3)
    assert (out / "ckpt.pt").read_bytes() == before


def test_an_overflow_in_float16_only_lowers_the_scale(fit, monkeypatch):
    change_the_loss(monkeypatch, lambda loss: 100 * loss)
    state = load(fit(dtype="float16", max_iters=15))
    assert state["scaler"]["scale"] < 2**16 and 0 < state["optimizers"][0][0]["step"] < 15


def test_running_out_of_memory_names_the_remedy(fit, monkeypatch):
    change_the_loss(monkeypatch, lambda loss: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(UserError, match="(?s)batch_size.*gradient_accumulation_steps.*npos"):
        fit()


def test_a_model_that_the_memory_cannot_hold_is_refused_before_it_is_built(fit, monkeypatch):
    monkeypatch.setattr(train.Runtime, "memory", 16e9)
    monkeypatch.setattr(GPT, "__init__", None)
    with pytest.raises(UserError, match="n_layer=1000 and n_embd=768 make weights of over 24 GB, and the cpu has 16"):
        fit(n_layer=1000, n_embd=768)


def test_mfu_is_the_share_of_the_gpus_peak_speed(run_flags, tmp_path):
    start = train.resolve(train.TrainConfig, run_flags(dtype="bfloat16", compile=False, max_iters=1))
    rt = train.Runtime(cfg := train.TrainConfig(**start.options))
    rt.gpu = Mock(memory=1e9, speed_limit=lambda model: 1e6)
    train.train(cfg, start, rt)
    assert log(tmp_path / "out")[1]["mfu"] == pytest.approx(log(tmp_path / "out")[1]["tokens_per_s"] / 1e4)


def test_wandb_hears_how_a_run_ended_and_that_going_back_is_another_run(fit, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", wandb := Mock())
    out = fit(max_iters=2, keep_interval=1, wandb_log=True)
    resume(out, from_step=1)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        change_the_loss(patch, lambda loss: signal.raise_signal(signal.SIGTERM) or loss)
        fit("stopped", wandb_log=True)
    change_the_loss(monkeypatch, lambda loss: 1 / 0)
    for run in out, out / "undone-2":
        with pytest.raises(ZeroDivisionError):
            resume(run, max_iters=3)
    first, back, _, back_resumed, first_resumed = (call.kwargs["id"] for call in wandb.init.call_args_list)
    assert first == first_resumed != back == back_resumed  # wandb drops steps that a run has had
    assert [call.kwargs["exit_code"] for call in wandb.init.return_value.finish.call_args_list] == [0, 0, 1, 1, 1]


@pytest.mark.heavy
def test_wandb_gets_the_losses_offline(run_flags, tmp_path):
    env = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    python("train.py", *run_flags(wandb_log=True, wandb_project="my-project", wandb_run_name="my-run"), env=env)
    (record,) = (tmp_path / "out/wandb").glob("offline-run-*/*.wandb")
    for words in "my-project", "my-run", repr(curve(tmp_path / "out")[-1][1]):
        assert words.encode() in record.read_bytes()


@pytest.mark.heavy
def test_the_demo_needs_nothing_and_is_not_overwritten(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("socket.socket", None)
    monkeypatch.setitem(sys.modules, "triton", None)
    train.main(flags(max_iters=2, eval_iters=1, device="cpu"))
    assert "A sample:\n\ndef " in (screen := capsys.readouterr().out) and "try next" in screen
    with pytest.raises(UserError, match="--init_from=resume"):
        train.main([])
