from types import SimpleNamespace

import pytest
from ranks import codes, fork_ranks
from support import TEXT, assert_same_weights, curve, flags, load, resume

from nanocope.cli.errors import UserError
from nanocope.data import prepare_text
from nanocope.training.parallel import check_ranks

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
        (4, 2, dict(mask_documents=True, n_kv_head=1)),
        (4, 4, dict(cope_gate="separate", recompute=True, pos="cope+rope", optimizer="muon")),
        (2, 2, dict(pos="abs", mask_documents=True, window=5)),
    ],
    ids=str,
)
def test_split_windows_train_as_one_process_does(fit, run_flags, lines, tmp_path, world, split, keys):
    keys = keys | dict(dataset=lines, max_iters=5)
    assert codes(*fork_ranks(run_flags("split", sequence_parallel=split, **keys), world=world)) == [0] * world
    one = fit("one", **keys)
    assert_same_weights(one, tmp_path / "split", 1e-4)
    for key in "loss", "grad_norm", "val_loss":
        assert dict(curve(tmp_path / "split", key)) == pytest.approx(dict(curve(one, key)), abs=1e-4)


def test_a_run_resumes_with_another_split(fit):
    whole, out = fit("whole"), fit(max_iters=2)
    assert codes(*fork_ranks(flags(init_from="resume", out_dir=out, max_iters=4, sequence_parallel=2))) == [0, 0]
    resume(out, max_iters=6)
    assert load(out)["config"]["sequence_parallel"] == 1
    assert_same_weights(whole, out, 1e-4)


@pytest.mark.parametrize(
    "world, keys, message",
    [
        (3, {}, "sequence_parallel=2 does not divide the number of ranks, 3"),
        (2, dict(block_size=15), "does not divide block_size=15"),
        (6, {}, "multiple of 3, or use 2, 4, 8 ranks"),
        (2, dict(task="flipflop"), "task"),
    ],
)
def test_sizes_that_do_not_divide_are_named(world, keys, message):
    config = dict(sequence_parallel=2, block_size=16, gradient_accumulation_steps=4, task="") | keys
    with pytest.raises(UserError, match=message):
        check_ranks(SimpleNamespace(config=config), SimpleNamespace(world=world))
