"""Real processes: ranks, signals and kills. KILLS=50 runs the long version of the kill test."""

import functools
import os
import random
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
from ranks import codes, fork, fork_ranks, free_port, rank_entry, torchrun, two_ranks
from support import (
    assert_same_weights,
    curve,
    finish,
    flags,
    load,
    log,
    logged_steps,
    python,
    resume,
    started,
    wait_for,
)

from nanocope.model import GPT, Block
from nanocope.training import loading, parallel

pytest_plugins = ["support"]
LONG = dict(n_layer=1, max_iters=40, lr_decay_iters=40, dropout=0.1, eval_interval=10, eval_iters=1)


@pytest.mark.heavy
def test_two_nodes_of_torchrun_agree_with_one_process(fit, run_flags, tmp_path):
    keys = dict(gradient_accumulation_steps=4, dropout=0.1, eval_iters=3)
    one, port = fit("one", **keys), free_port()
    nodes = [(*torchrun("--nnodes=2", f"--node-rank={n}", port=port), "train.py") for n in range(2)]
    with started(*nodes[0], *run_flags("nodes", **keys)) as first:
        output = python(*nodes[1], *run_flags("nodes", **keys)) + finish(first)
    assert output.count("tokens per step: 128") == 1 and "unused" not in output
    assert_same_run(one, tmp_path / "nodes")


def assert_same_run(one, several):
    assert_same_weights(one, several, 1e-4)
    for key in "loss", "val_loss", "grad_norm":
        assert dict(curve(several, key)) == pytest.approx(dict(curve(one, key)), abs=1e-4)


def test_two_ranks_agree_with_one_on_a_task(fit, run_flags, tmp_path):
    keys = dict(task="flipflop", task_size=16, batch_size=1, eval_iters=1, max_iters=3)
    assert codes(*fork_ranks(run_flags("two", **keys))) == [0, 0]
    assert_same_run(fit("one", **keys), tmp_path / "two")


def edit_the_model(patch):
    """Each block is skipped at random, and some micro-batches report a loss that others do not."""
    block, model = Block.forward, GPT.forward

    def skipping(self, x, *rest):
        return x if self.training and torch.rand(()) < 0.7 else block(self, x, *rest)

    def reporting(self, *args, **options):
        figures, loss = model(self, *args, **options)
        if self.training and torch.rand(()) < 0.5:
            figures["extra"] = torch.ones(())
        return figures, loss

    patch.setattr(Block, "forward", skipping)
    patch.setattr(GPT, "forward", reporting)


def edited(argv, env):
    edit_the_model(pytest.MonkeyPatch())
    rank_entry(argv, env)


def test_ranks_that_skip_blocks_agree_with_one_process_and_resume_bit_for_bit(fit, run_flags, tmp_path, monkeypatch):
    keys = dict(optimizer="muon", dropout=0.1, gradient_accumulation_steps=4)
    assert codes(*fork_ranks(run_flags("whole", keep_interval=3, **keys), edited)) == [0, 0]
    again = shutil.copytree(tmp_path / "whole", tmp_path / "again")
    assert codes(*fork_ranks(flags(init_from="resume", out_dir=again, from_step=3), edited)) == [0, 0]
    assert_same_weights(tmp_path / "whole", again)

    edit_the_model(monkeypatch)
    one = fit("one", **keys)
    assert_same_run(one, tmp_path / "whole")
    assert curve(one, "extra") == curve(again, "extra") != []
    resume(again, from_step=3)  # on another number of ranks
    assert_same_run(one, again)


def counting_reductions(argv, env):
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    buckets, plain = [], parallel.DDP

    def counted(*args, **options):
        ddp = plain(*args, **options, bucket_cap_mb=1)
        ddp.register_comm_hook(None, lambda _, bucket: buckets.append(bucket.index()) or allreduce_hook(None, bucket))
        return ddp

    parallel.DDP = counted
    torch.compile = functools.partial(torch.compile, backend="aot_eager")  # the same graphs, without a C compiler
    rank_entry(argv, env)
    assert buckets.count(0) == 3 and max(buckets) >= 2, buckets


@pytest.mark.heavy
def test_two_compiled_ranks_reduce_several_buckets_once_a_step(fit, run_flags, tmp_path):
    keys = dict(n_embd=192, gradient_accumulation_steps=4, max_iters=3, learning_rate=1e-3)
    assert codes(*fork_ranks(run_flags("two", compile=True, **keys), counting_reductions)) == [0, 0]
    assert_same_weights(fit("one", **keys), tmp_path / "two", 1e-4)
    loading.restore(load(tmp_path / "two"), torch.device("cpu"))


@pytest.mark.heavy
def test_ranks_that_cannot_share_the_work_or_the_checkpoint_are_refused(fit, run_flags, tmp_path):
    env = dict(WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
    uneven = run_flags(gradient_accumulation_steps=9)
    other = fork(uneven, env | {"RANK": "1"})
    assert "use 1, 3, 9 ranks" in python("train.py", *uneven, env=env | {"RANK": "0"}, code=1)
    assert codes(other) == [1]
    fit("0")
    ranks = [fork(run_flags(rank, init_from="auto", max_iters=9), env | {"RANK": rank}) for rank in "01"]
    assert codes(*ranks) == [1, 1] and load(tmp_path / "0")["iter_num"] == 6


@pytest.mark.parametrize("ranks, number", [(1, "SIGHUP"), (2, "SIGTERM")])
def test_a_signal_to_one_rank_stops_and_saves_the_run(run_flags, tmp_path, ranks, number):
    out, number = tmp_path / "out", getattr(signal, number)
    argv = run_flags(max_iters=10**6, eval_interval=10**6)
    processes = fork_ranks(argv) if ranks == 2 else [fork(argv)]
    wait_for(lambda: logged_steps(out) > 2)
    os.kill(processes[-1].pid, number)
    assert codes(*processes) == [128 + number] * ranks
    assert 2 < load(out)["iter_num"] == log(out)[-1]["step"]


@pytest.mark.heavy
def test_ranks_meet_again_in_an_old_store_whatever_their_restart_counts(run_flags, tmp_path):
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    env = dict(
        WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(store.port), TORCHELASTIC_USE_AGENT_STORE="True"
    )
    for steps, counts in (2, "00"), (4, "01"):
        store.set("exception_dump", "as NCCL leaves it after a timeout")
        argv = run_flags(init_from="auto", max_iters=steps)
        ranks = [fork(argv, env | dict(RANK=str(r), TORCHELASTIC_RESTART_COUNT=counts[r])) for r in range(2)]
        assert codes(*ranks) == [0, 0] and load(tmp_path / "out")["iter_num"] == steps
        assert not store.check(["exception_dump"])


@pytest.mark.heavy
def test_a_dead_rank_ends_the_other_which_saves(run_flags, tmp_path):
    first, second = fork_ranks(run_flags(max_iters=10**6, eval_interval=10**6))
    wait_for(lambda: logged_steps(tmp_path / "out") > 2)
    second.kill()
    assert codes(first) == [1] and load(tmp_path / "out")["iter_num"] > 2


@pytest.mark.heavy
@pytest.mark.skipif(sys.platform != "linux", reason="finds a rank through /proc")
def test_torchrun_restarts_after_a_kill_and_saves_on_sigterm(run_flags, tmp_path):
    out, keys = tmp_path / "out", LONG | dict(init_from="auto", max_iters=150)
    assert codes(*fork_ranks(run_flags("whole", **keys))) == [0, 0]
    with started(*two_ranks("--max-restarts=1"), *run_flags(**keys)) as launcher:
        wait_for(lambda: logged_steps(out) > 15)
        children = "".join(path.read_text() for path in Path(f"/proc/{launcher.pid}/task").glob("*/children"))
        os.kill(int(children.split()[-1]), signal.SIGKILL)
        wait_for(lambda: (out / "log.jsonl").read_text().count('"run"') == 2 or launcher.poll() is not None)
        launcher.terminate()
        assert "Stopped and saved" in finish(launcher, code=1)
    assert load(out)["iter_num"] == log(out)[-1]["step"]
    assert codes(*fork_ranks(run_flags(**keys))) == [0, 0]
    assert_same_weights(tmp_path / "whole", out)


@pytest.mark.heavy
def test_kills_at_random_moments_lose_nothing(run_flags, tmp_path):
    kills, rng, out, saved = int(os.environ.get("KILLS", 4)), random.Random(0), tmp_path / "out", 0
    keys = LONG | dict(init_from="auto", eval_interval=1, max_iters=15 * kills, optimizer="muon")
    assert codes(fork(run_flags("whole", **keys))) == [0]
    for kill in range(kills):
        (out / "ckpt.pt.partial").unlink(missing_ok=True)
        process = fork(run_flags(**keys))
        wait_for(lambda: logged_steps(out) > saved + 1)  # noqa: B023
        time.sleep(rng.uniform(0, 0.05))
        if kill % 2:  # aim at a save
            wait_for((out / "ckpt.pt.partial").exists)
        process.kill()
        assert codes(process) == [-signal.SIGKILL]
        assert loading.read(out / "best.pt")["iter_num"] > 0
        assert loading.read(out / "ckpt.pt")["iter_num"] >= saved
        saved = load(out)["iter_num"]
    assert codes(fork(run_flags(**keys))) == [0]
    assert_same_weights(tmp_path / "whole", out)
    assert curve(tmp_path / "whole") == curve(out)
