from types import SimpleNamespace

import pytest
import torch
from ranks import codes, fork_ranks
from support import TEXT, assert_same_weights, curve, flags, load, resume

from nanocope.cli.errors import UserError
from nanocope.data import prepare_text
from nanocope.model import GPTConfig
from nanocope.training import parallel
from nanocope.training.ranks import share_work

pytest_plugins = ["support"]


@pytest.fixture(scope="module")
def lines(tmp_path_factory):
    """Documents so short that most windows hold an end-of-text token."""
    folder = tmp_path_factory.mktemp("lines")
    words = sorted({word for word in TEXT.split() if word.isalpha()})
    (folder / "a.jsonl").write_text("".join(f'{{"text": "{word}"}}\n' for word in words))
    prepare_text.main([str(folder / "a.jsonl"), *flags(out_dir=folder / "data", tokenizer="byte")])
    return folder / "data"


@pytest.mark.parametrize(
    "world, split, keys",
    [
        (2, 2, dict(cope_gate="separate", recompute=True, pos="cope+rope", mask_documents=True, block_size=14, npos=3)),
        pytest.param(4, 2, dict(mask_documents=True, n_kv_head=1, optimizer="muon", npos=4), marks=pytest.mark.heavy),
        pytest.param(
            2, 2, dict(pos="rel", window=9, train_length=4, rel_max=3, learning_rate=3e-3), marks=pytest.mark.heavy
        ),
        pytest.param(2, 2, dict(pos="abs", mask_documents=True, window=5), marks=pytest.mark.heavy),
        pytest.param(4, 4, dict(pos="rope", block_size=4), marks=pytest.mark.heavy),
    ],
    ids=str,
)
def test_split_windows_train_as_one_process_does(fit, run_flags, lines, tmp_path, world, split, keys):
    keys = keys | dict(dataset=lines, max_iters=5)  # every row of a table must be read, or Adam magnifies rounding
    assert codes(*fork_ranks(run_flags("split", sequence_parallel=split, **keys), world=world)) == [0] * world
    one = fit("one", **keys)
    assert_same_weights(one, tmp_path / "split", 1e-4)
    for key in "loss", "grad_norm", "val_loss":
        assert dict(curve(tmp_path / "split", key)) == pytest.approx(dict(curve(one, key)), abs=1e-4)


@pytest.mark.heavy
def test_a_run_resumes_with_another_split(fit):
    whole, out = fit("whole"), fit(max_iters=2)
    assert codes(*fork_ranks(flags(init_from="resume", out_dir=out, max_iters=4, sequence_parallel=2))) == [0, 0]
    resume(out, max_iters=6)
    assert load(out)["config"]["sequence_parallel"] == 1
    assert_same_weights(whole, out, 1e-4)


@pytest.mark.parametrize("T, n", [(1024, 2), (32768, 8), (1020, 4), (4096, 64)])
def test_the_ranks_share_all_tokens_and_have_equal_work(T, n):
    """The work is the pairs of a query and a key that a rank's attention is given."""
    x, tokens, pairs = torch.zeros(1, 1, T, 1), [], []
    for rank in range(n):
        share = parallel.Share(T, SimpleNamespace(size=lambda: n, rank=lambda rank=rank: rank))
        tokens += share.index(x).tolist()
        count = SimpleNamespace(attend=lambda q, k, *_: q + k.size(2) - (q.size(2) - 1) / 2)  # a query's mean
        pairs.append(share.attend(count, x[:, :, : T // n], x, x, None, None, SimpleNamespace(first_key=None)).sum())
    assert sorted(tokens) == list(range(T))
    assert sum(pairs).item() == pytest.approx(T * (T + 1) / 2) and max(pairs) < 1.02 * min(pairs)


@pytest.mark.parametrize(
    "world, block_size, message", [(3, 16, "does not divide the number of ranks, 3"), (2, 15, "block_size=15")]
)
def test_sizes_that_do_not_divide_are_named(world, block_size, message):
    with pytest.raises(UserError, match=message):
        parallel.window_splitter(2, GPTConfig(block_size=block_size), SimpleNamespace(world=world))


@pytest.mark.parametrize(
    "world, keys, message", [(6, {}, "multiple of 3, or use 2, 4, 8 ranks"), (2, dict(task="flipflop"), "task")]
)
def test_a_run_that_cannot_be_split_is_refused(world, keys, message, monkeypatch):
    monkeypatch.setattr(parallel, "window_splitter", lambda *_: None)
    config = dict(sequence_parallel=2, gradient_accumulation_steps=4, task="") | keys
    state = SimpleNamespace(config=config, model=SimpleNamespace(config=None))
    with pytest.raises(UserError, match=message):
        share_work(state, SimpleNamespace(world=world))
