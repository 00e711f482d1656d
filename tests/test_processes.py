"""Real processes: ranks, signals and kills. KILLS=50 runs the long version of the kill test."""

import os
import random
import signal
import time
from pathlib import Path

import pytest
import torch
from ranks import codes, fork, fork_ranks, free_port, rank_entry, torchrun, two_ranks
from support import assert_same_weights, curve, finish, flags, load, log, logged_steps, python, started, wait_for

from nanocope import train
from nanocope.training import checkpoint, loading

pytest_plugins = ["support"]
LONG = dict(max_iters=150, lr_decay_iters=150, dropout=0.1, eval_interval=10, eval_iters=1)


def test_one_process_two_ranks_and_two_nodes_agree(fit, run_flags, tmp_path):
    keys = dict(gradient_accumulation_steps=4, dropout=0.1, eval_iters=3)
    one, port = fit("one", **keys), free_port()
    output = python(*two_ranks(), *run_flags("ranks", **keys))
    assert output.count("tokens per step: 128") == 1
    nodes = [(*torchrun("--nnodes=2", f"--node-rank={n}", port=port), "train.py") for n in range(2)]
    with started(*nodes[0], *run_flags("nodes", **keys)) as first:
        python(*nodes[1], *run_flags("nodes", **keys))
        finish(first)
    for out in tmp_path / "ranks", tmp_path / "nodes":
        assert_same_weights(one, out, 1e-4)
        for key in "loss", "val_loss":
            assert dict(curve(out, key)) == pytest.approx(dict(curve(one, key)), abs=1e-4)


@pytest.mark.parametrize(
    "keys",
    [dict(optimizer="muon"), dict(task="flipflop"), dict(attn="triton", max_iters=2), dict(batch_size=1, eval_iters=1)],
    ids=str,
)
def test_two_ranks_agree_with_one(fit, run_flags, tmp_path, keys):
    assert codes(*fork_ranks(run_flags("two", **keys), interpreted)) == [0, 0]
    one = fit("one", **keys | dict(attn="eager"))
    assert_same_weights(one, tmp_path / "two", 1e-4)
    assert dict(curve(tmp_path / "two", "val_loss")) == pytest.approx(dict(curve(one, "val_loss")), abs=1e-4)


def interpreted(argv, env):
    rank_entry(argv, env | {"TRITON_INTERPRET": "1"})


def counting_reductions(argv, env):
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    buckets, plain = [], train.DDP

    def counted(*args, **options):
        ddp = plain(*args, **options, bucket_cap_mb=1)
        ddp.register_comm_hook(None, lambda _, bucket: buckets.append(bucket.index()) or allreduce_hook(None, bucket))
        return ddp

    train.DDP = counted
    rank_entry(argv, env)
    assert buckets.count(0) == 3 and max(buckets) >= 2, buckets


def test_two_compiled_ranks_reduce_several_buckets_once_a_step(fit, run_flags, tmp_path):
    keys = dict(n_embd=192, gradient_accumulation_steps=4, max_iters=3, learning_rate=1e-3)
    assert codes(*fork_ranks(run_flags("two", compile=True, **keys), counting_reductions)) == [0, 0]
    assert_same_weights(fit("one", **keys), tmp_path / "two", 1e-4)
    loading.restore(load(tmp_path / "two"), torch.device("cpu"))


def test_ranks_that_cannot_share_the_work_or_the_checkpoint_are_refused(fit, run_flags, tmp_path):
    env = dict(WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
    uneven = run_flags(gradient_accumulation_steps=9)
    other = fork(uneven, env | {"RANK": "1"})
    assert "use 1, 3, 9 ranks" in python("train.py", *uneven, env=env | {"RANK": "0"}, code=1)
    assert codes(other) == [1]
    fit("0")
    ranks = [fork(run_flags(rank, init_from="auto", max_iters=9), env | {"RANK": rank}) for rank in "01"]
    assert codes(*ranks) == [1, 1] and load(tmp_path / "0")["iter_num"] == 6


def test_a_run_resumes_on_another_rank_count(fit, tmp_path):
    whole, out = fit("whole", dropout=0.1), fit(dropout=0.1, max_iters=3)
    assert codes(*fork_ranks(flags(init_from="resume", out_dir=out, max_iters=6))) == [0, 0]
    assert_same_weights(whole, out, 1e-4)


@pytest.mark.parametrize("ranks, number", [(1, signal.SIGINT), (1, signal.SIGHUP), (2, signal.SIGTERM)])
def test_a_signal_saves_and_the_rest_of_the_run_is_the_same(run_flags, tmp_path, ranks, number):
    start, out = fork_ranks if ranks == 2 else lambda argv: [fork(argv)], tmp_path / "out"
    assert codes(*start(run_flags("whole", **LONG))) == [0] * ranks
    processes = start(run_flags(**LONG | dict(eval_interval=1000)))
    wait_for(lambda: logged_steps(out) > 2)
    os.kill(processes[-1].pid, number)  # one rank's signal stops them all
    assert codes(*processes) == [128 + number] * ranks
    assert 2 < load(out)["iter_num"] == log(out)[-1]["step"] < 150
    assert codes(*start(flags(init_from="resume", out_dir=out))) == [0] * ranks
    assert_same_weights(tmp_path / "whole", out)
    assert curve(tmp_path / "whole") == curve(out)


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


def test_a_dead_rank_ends_the_other(run_flags, tmp_path):
    first, second = fork_ranks(run_flags(max_iters=10**6))
    wait_for(lambda: logged_steps(tmp_path / "out") > 2)
    second.kill()
    assert codes(first) == [1]


def test_torchrun_restarts_after_a_kill_and_saves_on_sigterm(run_flags, tmp_path):
    out, keys = tmp_path / "out", LONG | dict(init_from="auto", max_iters=300)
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


def test_kills_at_random_moments_lose_nothing(run_flags, tmp_path):
    kills, rng, out, saved = int(os.environ.get("KILLS", 6)), random.Random(0), tmp_path / "out", 0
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
        assert checkpoint.load(out / "best.pt")["iter_num"] > 0
        assert checkpoint.load(out / "ckpt.pt")["iter_num"] >= saved
        saved = load(out)["iter_num"]
    assert codes(fork(run_flags(**keys))) == [0]
    assert_same_weights(tmp_path / "whole", out)
    assert curve(tmp_path / "whole") == curve(out)
