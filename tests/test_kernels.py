"""What the Triton kernels do to memory, watched in the interpreter; what they skip; every tile size's arithmetic."""

from collections import Counter

import numpy as np
import pytest
import torch
from test_attention import GATES, check, draw, rounded

pytest.importorskip("triton")
from triton.runtime.interpreter import InterpreterBuilder  # noqa: E402

from nanocope.kernels import triton_launch  # noqa: E402
from nanocope.kernels.triton_launch import Tiles  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.* encountered")  # NumPy, on inf and NaN
interpreted = pytest.mark.skipif(not triton_launch.INTERPRETED, reason="only the interpreter can be watched")
both_schemes = pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
TINY = Tiles(16, 16, 16, 16, 4, 1, 1)


class Storage:
    """Which elements of a storage belong to a launch's tensors, and which program last touched each, and when."""

    def __init__(self, tensor):
        self.start, self.dtype = tensor.untyped_storage().data_ptr(), tensor.dtype
        self.size = tensor.untyped_storage().nbytes() // self.dtype.itemsize
        self.owned = np.zeros(self.size, bool)
        self.last = {kind: np.full((2, self.size), -1) for kind in ("load", "store", "atomic")}


class Watch:
    """Fails on an access outside the launch's tensors, and on one that would race on a GPU."""

    def __init__(self):
        self.barriers, self.accesses = 0, Counter()

    def launch(self, arguments):
        self.storages = {}
        for tensor in filter(torch.is_tensor, arguments):
            storage = self.storages.setdefault(tensor.untyped_storage().data_ptr(), Storage(tensor))
            elements = torch.arange(storage.size).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
            storage.owned[elements.flatten().numpy()] = True

    def access(self, kind, program, pointers, mask):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)].astype(np.int64)
        if not addresses.size:
            return
        storage = self.storages[max(start for start in self.storages if start <= addresses.min())]
        at = (addresses - storage.start) // storage.dtype.itemsize
        assert at.max() < storage.size and storage.owned[at].all(), f"{kind} out of bounds"
        for earlier, stamps in storage.last.items():
            if earlier == kind != "store":
                continue
            who, when = stamps[:, at]
            assert np.isin(who, [-1, program]).all(), f"{kind} meets another program's {earlier}"
            assert earlier == kind or (when < self.barriers).all(), f"{kind} after a {earlier} with no barrier"
        storage.last[kind][:, at] = [[program], [self.barriers]]
        self.accesses[kind, storage.dtype] += addresses.size


@pytest.fixture
def watch(launcher, monkeypatch):
    watch = Watch()

    def before(owner, name, hook):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, **kwargs: (hook(*args), original(*args, **kwargs))[1])

    before(launcher, "launch", lambda kernel, programs, heads, rest, tiles: watch.launch(heads + rest))
    for name, hook in {
        "masked_load": lambda b, at, mask, *_: watch.access("load", b.grid_idx[0], at, mask),
        "masked_store": lambda b, at, x, mask, *_: watch.access("store", b.grid_idx[0], at, mask),
        "atomic_rmw": lambda b, op, at, x, mask, *_: watch.access("atomic", b.grid_idx[0], at, mask),
        "barrier": lambda b: setattr(watch, "barriers", watch.barriers + 1),
    }.items():
        before(InterpreterBuilder, f"create_{name}", hook)
    torch.use_deterministic_algorithms(True)  # which fills empty tensors with NaN
    yield watch
    torch.use_deterministic_algorithms(False)


def run(x, dtype, first_key=None, reach=None, tiles=None):
    """Both passes, on views with gaps around every token, so that one step too far is out of bounds."""
    table = x.get("pos_emb")
    x = {name: torch.nn.functional.pad(t, (1, 1))[..., 1:-1] for name, t in rounded(x, dtype).items()}
    inputs = x["q"], x["k"], x["v"], x.get("k_gate"), table, x.get("z_extra"), first_key, 0.3, reach
    out, stats = triton_launch.forward(*inputs, tiles)
    gradients = triton_launch.backward(x["q"], out, stats, *inputs, "z_extra" in x, tiles)
    names = "q", "k", "v", "k_gate", "pos_emb", "z_extra"
    return {"out": out, "stats": stats} | dict(zip(names, gradients, strict=True))


def all_finite(results):
    return all(t.isfinite().all() for t in results.values() if t is not None)


@interpreted
@both_schemes
@pytest.mark.parametrize(
    "Tq, Tk, D, npos, gates, separate",
    [
        (1, 1, 1, 1, "typical", False),
        (1, 200, 16, 2, "typical", True),
        (133, 195, 5, 7, "typical", False),
        (65, 65, 24, 66, "shut", True),
        (3, 130, 16, 32, "mostly open", False),
        (64, 128, 16, 300, "mixed", False),
    ],
)
def test_accesses_are_in_bounds_and_ordered_and_outputs_written(watch, dtype, Tq, Tk, D, npos, gates, separate):
    assert torch.empty(1).isnan()
    x = draw(Tq, Tk, D, npos, H=2, H_kv=1 if separate else 2, logits=GATES[gates], separate=separate, per_head=separate)
    if separate:
        x["z_extra"] = torch.randn(1, 2, 1, npos) * (torch.arange(npos) < npos - 1)
    results = run(x, dtype)
    assert {kind for kind, _ in watch.accesses} == {"load", "store", "atomic"}
    assert all_finite(results)
    assert not separate or not results["z_extra"][..., -1].any()  # its last column is a constant


@interpreted
@pytest.mark.parametrize("integers", [torch.int32, torch.int64], ids=str)
def test_no_first_key_leads_astray(watch, integers):
    """Under torch.compile nothing has checked it, so it may fall, and hold any value."""
    x = draw(37, 90, D=16, npos=3, B=2, logits=(2, 2))
    extremes = torch.iinfo(integers).min, torch.iinfo(integers).max
    first_key = torch.randint(-20, 110, (37, 2), dtype=integers).T
    first_key[0, 3], first_key[0, 16], first_key[1, 0], first_key[1, 36] = extremes * 2
    results = run(x, torch.float16, first_key, reach=2**40, tiles=TINY)
    assert results["out"].isfinite().all() and not results["out"][0, 0, 16].any() and results["out"][0, 0, 3].all()


@interpreted
@both_schemes
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_count_that_is_not_a_number_makes_no_wild_index(watch, dtype, value):
    x = draw(40, 100, D=16, npos=8)
    x["q"][0, 0, -1] = x["k"][0, 0, 70] = value
    assert run(x, dtype)["out"][0, 0, -1].isnan().all()


def _shapes():
    tried = [triton_launch.candidates(D, dtype) for D in (64, 128) for dtype in (torch.float32, torch.float16)]
    return list({tiles[:4]: tiles for row in [*triton_launch.TILES.values(), *tried] for tiles in row}.values())


@interpreted  # on a GPU, each would have to fit the card
@pytest.mark.parametrize("tiles", _shapes(), ids=lambda tiles: "x".join(map(str, tiles[:4])))
def test_every_tile_size(launcher, monkeypatch, tiles):
    monkeypatch.setattr(launcher, "default_tiles", lambda *_: tiles)
    Tq, Tk = tiles.block + 5, 4 * tiles.block + 9
    first_key = torch.arange(Tq).view(1, Tq) // 2 + 3
    check(draw(Tq, Tk, D=16, npos=6), torch.float16, "triton", "cpu", first_key=first_key)


@both_schemes
@pytest.mark.parametrize("gates", ["typical", "rare", "mixed"])
@pytest.mark.parametrize("reach", [None, 33])
def test_every_argument_over_many_tiles(launcher, device, monkeypatch, dtype, gates, reach):
    """Padding, a document that starts inside a block, and a sliding window, each with a band and a far region."""
    monkeypatch.setattr(launcher, "default_tiles", lambda *_: TINY)
    x = draw(43, 121, D=16, npos=4, H=2, H_kv=1, logits=GATES[gates], separate=bool(reach), per_head=True)
    x["z_extra"] = torch.randn(1, 1, 43, 4)
    own = torch.arange(78, 121)
    first_key = {"typical": own - 70, "rare": torch.where(own < 101, 5, 101), "mixed": torch.where(own < 115, 17, 118)}
    check(x, dtype, "triton", device, first_key=first_key[gates][None], reach=reach)


def test_blocks_whose_bands_end_out_of_order(launcher, device, monkeypatch):
    """Shut queries cut the far region into runs, and one run is longer than a program looks ahead."""
    monkeypatch.setattr(launcher, "default_tiles", lambda *_: TINY)
    x = draw(40 * 16, D=16, npos=3, logits=(1, 1))
    x["q"][0, 0, [3 * 16, 5 * 16, 38 * 16], 0] = -8
    check(x, torch.float32, "triton", device)


@both_schemes
def test_a_run_of_tiles_that_goes_too_far(launcher, device, monkeypatch, dtype):
    """The recent keys are shut and the older ones open, so the forward pass's band is wider than the backward's."""
    monkeypatch.setattr(launcher, "default_tiles", lambda *_: TINY)
    x = draw(16, 208, D=16, npos=4, logits=(-6, -6))
    x["k"][:, :, :130, 0] = -4
    check(x, dtype, "triton", device)


@interpreted
@pytest.mark.parametrize("gates", ["shut", "mostly open"])
def test_hidden_tiles_are_skipped(launcher, gates):
    """A tile that was computed and masked would pass its NaN on, as 0 * NaN."""
    x = draw(32, 160, D=16, npos=3, logits=GATES[gates])
    x["k"][:, :, :48] = x["v"][:, :, :48] = float("nan")
    first_key = torch.tensor([[50] * 16 + [120] * 16])
    results = run(x, torch.float16, first_key, tiles=TINY)
    assert all_finite(results) and not results["k"][:, :, :50].any()

    x["v"][:, :, 64:80] = x["k"][:, :, 64:80] = float("nan")  # which only the first block of queries sees
    assert run(x, torch.float16, first_key, tiles=TINY)["q"][:, :, 16:].isfinite().all()


@interpreted
@pytest.mark.parametrize(
    "logit, npos, masks, band_tiles",
    [
        (40, 10, {}, 1 + 7 * 2),  # a block's first row has counted 1 on the diagonal
        (40, 19, {}, 1 + 2 + 6 * 3),
        (-40, 10, {}, 36),
        (-40, 10, {"reach": 17}, 1 + 7 * 2),
        (-40, 10, {"reach": 18}, 1 + 2 + 6 * 3),
        (-40, 10, {"first_key": torch.arange(128, dtype=torch.int32)[None] // 64 * 64}, 2 * 10),
    ],
)
def test_the_band_is_no_wider_than_it_must_be(watch, logit, npos, masks, band_tiles):
    run(draw(128, D=16, npos=npos, logits=(logit, logit)), torch.float16, **masks, tiles=TINY)
    assert watch.accesses["load", torch.int64] == 2 * band_tiles * 16 * 16  # a line per pair, in each pass


@interpreted
def test_the_bare_interpreter_refuses_bfloat16():
    with pytest.raises(ValueError, match="interpreter gets torch.bfloat16 wrong"):
        run(draw(4), torch.bfloat16)
