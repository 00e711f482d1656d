"""What the Triton kernels do to memory, watched in the interpreter; what they skip; every tile size's arithmetic."""

import itertools
from collections import Counter

import numpy as np
import pytest
import torch
from op_cases import BOUNDS, GATES, attention, check, doubled, draw, error, rounded

pytest.importorskip("triton")
from triton.runtime.interpreter import InterpreterBuilder  # noqa: E402

from nanocope import cope  # noqa: E402
from nanocope.kernels import gate, triton_launch  # noqa: E402
from nanocope.kernels.tiles import Tiles, candidates  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.* encountered")  # NumPy, on inf and NaN
interpreted = pytest.mark.skipif(not triton_launch.INTERPRETED, reason="only the interpreter can be watched")
both_schemes = pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
heavy = pytest.mark.heavy


@pytest.fixture
def use_tiles(launcher, monkeypatch):
    def use_tiles(tiles):
        monkeypatch.setattr(launcher, "plan_for", lambda call, source: plan(call, tiles, source))

    def plan(call, tiles, source):
        return launcher.make_plan(
            launcher.arch_of(call.q.device), launcher.kind_of(call.variant(call.pos_emb.size(-2))), tiles, source
        )

    return use_tiles


@pytest.fixture
def tiny_tiles(use_tiles):
    use_tiles(Tiles(16, 16, 16, 16, stages=1))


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
        self.barriers, self.accesses, self.needs_barriers = 0, Counter(), True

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
            # A segment's sums replace its line, and are made from every load of it, so they need no barrier.
            replaces_a_line = (earlier, kind, storage.dtype) == ("load", "store", torch.int64)
            in_order = earlier == kind or replaces_a_line or (when < self.barriers).all()
            assert in_order or not self.needs_barriers, f"{kind} after a {earlier} with no barrier"
        storage.last[kind][:, at] = [[program], [self.barriers]]
        self.accesses[kind, storage.dtype] += addresses.size


@pytest.fixture
def watch(launcher, monkeypatch):
    watch = Watch()

    def before(owner, name, hook):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, **kwargs: (hook(*args), original(*args, **kwargs))[1])

    before(launcher, "launch", lambda kernel, programs, heads, rest, plan: watch.launch(heads + rest))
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


def run(x, dtype, **options):
    """Both passes, on views with gaps around every token, so that one step too far is out of bounds."""
    gapped = {name: torch.nn.functional.pad(t, (1, 1))[..., 1:-1] for name, t in rounded(x, dtype).items()}
    call, source = cope.make_call(**gapped, scale=0.3, **options), gate.translate(cope.gate)
    out, stats = triton_launch.forward(call, source)
    results = {"out": out, "lse": stats[:, :, 0]}
    if call.q.size(2) == 1:
        results["decoded"] = triton_launch.one_query(call, source)
    if call.power is None:
        gradients = triton_launch.backward(call, source, call.q, out, stats)
        results |= zip(["q", "k", "v", "pos_emb", "k_gate", "q_pos"], gradients, strict=True)
    return results


def all_finite(results):
    return all(t.isfinite().all() for t in results.values() if t is not None)


@interpreted
@both_schemes
@pytest.mark.parametrize(
    "Tq, Tk, D, npos, gates, separate",
    [
        (1, 127, 16, 200, "typical", True),
        (70, 133, 5, 7, "typical", False),
        pytest.param(1, 1, 1, 1, "typical", False, marks=heavy),
        pytest.param(65, 65, 24, 66, "shut", True, marks=heavy),
        pytest.param(3, 130, 16, 32, "mostly open", False, marks=heavy),
        pytest.param(64, 128, 16, 300, "mixed", False, marks=heavy),
    ],
)
def test_accesses_are_in_bounds_and_ordered_and_outputs_written(watch, dtype, Tq, Tk, D, npos, gates, separate):
    assert torch.empty(1).isnan()
    x = draw(
        Tq,
        Tk,
        D,
        npos,
        H=1 + separate,
        H_kv=1,
        logits=GATES[gates],
        separate=separate,
        per_head=separate,
        q_pos=separate,
    )
    assert all_finite(run(x, dtype))
    assert {kind for kind, _ in watch.accesses} == {"load", "store", "atomic"}
    assert all_finite(run(x, dtype, train_length=4))


@interpreted
def test_no_first_key_leads_astray(watch, tiny_tiles):
    x = draw(20, 50, D=16, npos=3, logits=(2, 2))
    first_key = torch.randint(-20, 70, (20, 2)).T[:1]
    first_key[0, 3], first_key[0, 16] = torch.iinfo(torch.int64).min, torch.iinfo(torch.int64).max
    results = run(x, torch.float16, first_key=first_key, reach=2**40)
    assert all_finite(results) and not results["out"][0, 0, 16].any() and results["out"][0, 0, 3].all()


@interpreted
@both_schemes
@pytest.mark.parametrize("value", [float("nan"), pytest.param(float("inf"), marks=heavy)])
def test_a_count_that_is_not_a_number_makes_no_wild_index(watch, dtype, value):
    x = draw(20, 70, D=16, npos=8)
    x["q"][0, 0, -1] = x["k"][0, 0, 60] = value
    watch.needs_barriers = False  # such a row may spoil its own lines, but all of its results are NaN anyway
    assert run(x, dtype)["out"][0, 0, -1].isnan().all()


def _shapes():
    cards = itertools.product([80, 89, 90, "gfx942"], [torch.float32, torch.float16], [64, 128])
    return list({tiles[:4]: tiles for card in cards for tiles in candidates(*card)}.values())


@heavy
@interpreted  # on a GPU, each would have to fit the card
@pytest.mark.parametrize("tiles", _shapes(), ids=lambda tiles: "x".join(map(str, tiles[:4])))
def test_every_tile_size(use_tiles, tiles):
    use_tiles(tiles)
    Tq, Tk = tiles.block + 5, 4 * tiles.block + 9
    first_key = torch.arange(Tq).view(1, Tq) // 2 + 3
    check(draw(Tq, Tk, D=16, npos=6), torch.float16, "triton", "cpu", first_key=first_key)


@pytest.mark.parametrize(
    "dtype, gates, reach",
    [
        (torch.float16, "typical", None),
        (torch.float16, "rare", 33),
        *(pytest.param(torch.float32, gates, reach, marks=heavy) for gates, reach in [("typical", 33), ("rare", None)]),
        *(
            pytest.param(dtype, "mixed", reach, marks=heavy)
            for dtype, reach in [(torch.float32, 33), (torch.half, None)]
        ),
    ],
)
def test_every_argument_over_many_tiles(tiny_tiles, device, dtype, gates, reach):
    """Padding, a document that starts inside a block, and a sliding window, each with a band and a far region."""
    x = draw(43, 121, D=16, npos=4, H=2, H_kv=1, logits=GATES[gates], separate=bool(reach), per_head=True, q_pos=True)
    own = torch.arange(78, 121)
    first_key = {"typical": own - 70, "rare": torch.where(own < 101, 5, 101), "mixed": torch.where(own < 115, 17, 118)}
    check(x, dtype, "triton", device, first_key=first_key[gates][None], reach=reach)


@heavy
def test_blocks_whose_bands_end_out_of_order(tiny_tiles, device):
    """Shut queries cut the far region into runs, and one run is longer than a program looks ahead."""
    x = draw(40 * 16, D=16, npos=3, logits=(1, 1))
    x["q"][0, 0, [3 * 16, 5 * 16, 38 * 16], 0] = -8
    check(x, torch.float32, "triton", device)


@both_schemes
def test_a_run_of_tiles_that_goes_too_far(tiny_tiles, device, dtype):
    """The recent keys are shut and the older ones open, so the forward pass's band is wider than the backward's."""
    x = draw(16, 208, D=16, npos=4, logits=(-6, -6))
    x["k"][:, :, :130, 0] = -4
    check(x, dtype, "triton", device)


@interpreted
@pytest.mark.parametrize("gates", [pytest.param("shut", marks=heavy), "mostly open"])
def test_hidden_tiles_are_skipped(tiny_tiles, gates):
    """A tile that was computed and masked would pass its NaN on, as 0 * NaN."""
    x = draw(32, 160, D=16, npos=3, logits=GATES[gates])
    x["k"][:, :, :48] = x["v"][:, :, :48] = float("nan")
    first_key = torch.tensor([[50] * 16 + [120] * 16])
    results = run(x, torch.float16, first_key=first_key)
    assert all_finite(results) and not results["k"][:, :, :50].any()

    x["v"][:, :, 64:80] = x["k"][:, :, 64:80] = float("nan")  # which only the first block of queries sees
    assert run(x, torch.float16, first_key=first_key)["q"][:, :, 16:].isfinite().all()


@interpreted
@pytest.mark.parametrize(
    "logit, npos, masks, band_tiles",
    [
        (40, 10, {}, 1 + 4 * 2),  # a block's first row has counted 1 on the diagonal
        pytest.param(40, 19, {}, 1 + 2 + 3 * 3, marks=heavy),
        pytest.param(-40, 10, {}, 15, marks=heavy),
        (-40, 10, {"reach": 17}, 1 + 4 * 2),
        pytest.param(-40, 10, {"reach": 18}, 1 + 2 + 3 * 3, marks=heavy),
        (-40, 10, {"first_key": torch.arange(80)[None] // 48 * 48}, 6 + 3),
    ],
)
def test_the_band_is_no_wider_than_it_must_be(watch, tiny_tiles, logit, npos, masks, band_tiles):
    """Only in the band are the gates' own keys read."""
    x = draw(80, D=16, npos=npos, logits=(logit, logit), separate=True)
    reads = []
    for k_gate in x.pop("k_gate"), None:
        x["k"][..., 0] = 4
        watch.accesses.clear()
        run(x if k_gate is None else x | {"k_gate": k_gate}, torch.float16, **masks)
        reads.append(watch.accesses["load", torch.float16])
    assert reads[0] - reads[1] == 2 * band_tiles * 16 * 16  # a tile of k_gate, in each pass


@pytest.mark.parametrize("gates", ["shut", "typical"])
def test_decoding_merges_more_parts_than_a_program_takes_at_once(launcher, device, gates):
    x = draw(1, 4200, D=16, npos=16, logits=GATES[gates])
    x["k"][0, 0, 0, 1:] = 3 * x["q"][0, 0, 0, 1:]  # the largest logit comes last, so all before it are scaled down
    out = attention({name: t.to(device) for name, t in x.items()}, "triton", train_length=64)
    assert error(out.cpu(), attention(doubled(x), "reference", train_length=64)) < BOUNDS[torch.float32]


@interpreted
def test_the_bare_interpreter_refuses_bfloat16():
    pytest.importorskip("nanocope.kernels.triton_launch").make_plan.cache_clear()
    with pytest.raises(ValueError, match="interpreter gets torch.bfloat16 wrong"):
        run(draw(4), torch.bfloat16)
