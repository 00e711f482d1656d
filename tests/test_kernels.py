"""What the Triton kernels do to memory, watched in the interpreter, and every tile size's arithmetic."""

import numpy as np
import pytest
import torch
from test_attention import GATES, check, draw, rounded

pytest.importorskip("triton")
from triton.runtime.interpreter import InterpreterBuilder  # noqa: E402

from nanocope.kernels import triton_launch  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.* encountered")  # NumPy, on inf and NaN
interpreted = pytest.mark.skipif(not triton_launch.INTERPRETED, reason="only the interpreter can be watched")


class Watch:
    """Fails on an access outside the launch's tensors, and on one that would race on a GPU."""

    def __init__(self):
        self.barriers, self.kinds = 0, set()

    def launch(self, tensors):
        self.elements = [set(self.addresses(t)) for t in tensors if torch.is_tensor(t)]
        self.stored, self.added, self.loaded = {}, set(), {}

    @staticmethod
    def addresses(t):
        offsets = torch.arange(t.untyped_storage().nbytes()).as_strided(t.shape, t.stride())
        return (t.data_ptr() + offsets * t.element_size()).flatten().tolist()

    def access(self, kind, program, pointers, mask):
        self.kinds.add(kind)
        at = set(pointers.data[np.broadcast_to(mask.data, pointers.data.shape)].tolist())
        assert any(at <= elements for elements in self.elements), f"{kind} out of bounds"
        writers = {self.stored[a] for a in at & self.stored.keys()}
        assert all(who == program for who, _ in writers), f"{kind} of what another program stored"
        assert kind == "store" or all(when < self.barriers for _, when in writers), f"{kind} with no barrier"
        assert kind == "atomic" or not at & self.added, f"{kind} of an unfinished sum"
        if kind == "load":
            self.loaded |= dict.fromkeys(at, program)
        else:
            assert not at & self.loaded.keys(), f"{kind} over what was loaded"
            self.added.update(at) if kind == "atomic" else self.stored.update(
                dict.fromkeys(at, (program, self.barriers))
            )


@pytest.fixture
def watch(launcher, monkeypatch):
    watch = Watch()

    def before(owner, name, hook):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, **kwargs: (hook(*args), original(*args, **kwargs))[1])

    before(launcher, "launch", lambda kernel, T, heads, rest: watch.launch(heads + rest))
    for name, hook in {
        "masked_load": lambda b, at, mask, *_: watch.access("load", b.grid_idx, at, mask),
        "masked_store": lambda b, at, x, mask, *_: watch.access("store", b.grid_idx, at, mask),
        "atomic_rmw": lambda b, op, at, x, mask, *_: watch.access("atomic", b.grid_idx, at, mask),
        "barrier": lambda b: setattr(watch, "barriers", watch.barriers + 1),
    }.items():
        before(InterpreterBuilder, f"create_{name}", hook)
    torch.use_deterministic_algorithms(True)  # which fills empty tensors with NaN
    yield watch
    torch.use_deterministic_algorithms(False)


def run(x, dtype):
    """Both passes, on views with gaps around every token, so that one step too far is out of bounds."""
    z = x["q"] @ (x["pos_emb"] - x["pos_emb"][-1]).T
    x = {name: torch.nn.functional.pad(t, (1, 1))[..., 1:-1] for name, t in rounded(x, dtype).items()}
    inputs = x["q"], x["k"], x["v"], z, x.get("k_gate")
    out, stats = triton_launch.forward(*inputs, 0.3)
    return out, stats, *triton_launch.backward(x["q"], *inputs, out, stats, 0.3)


@interpreted
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize(
    "Tq, Tk, D, npos, gates, separate",
    [
        (1, 1, 1, 1, "typical", False),
        (1, 200, 16, 2, "typical", True),
        (133, 195, 5, 7, "typical", False),
        (65, 65, 24, 66, "shut", True),
        (3, 130, 16, 33, "mostly open", False),
        (64, 128, 16, 300, "mixed", False),
    ],
)
def test_accesses_are_in_bounds_and_ordered_and_outputs_written(watch, dtype, Tq, Tk, D, npos, gates, separate):
    assert torch.empty(1).isnan()
    results = run(draw(Tq, Tk, D, npos, H=2, logits=GATES[gates], separate=separate), dtype)
    assert watch.kinds == {"load", "store", "atomic"}
    assert all(t.isfinite().all() for t in results if t is not None)
    assert not results[5][..., -1].any()  # the last column of z is a constant


@interpreted
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_count_that_is_not_a_number_makes_no_wild_index(watch, dtype, value):
    x = draw(40, 100, D=16, npos=8)
    x["q"][0, 0, -1] = x["k"][0, 0, 70] = value
    assert run(x, dtype)[0][0, 0, -1].isnan().all()


def _shapes():
    launched = [tiles for row in triton_launch.TILES.values() for tiles in row]
    return list({tiles[:3]: triton_launch.Tiles(*tiles) for tiles in triton_launch.CANDIDATES + launched}.values())


@interpreted  # on a GPU, each would have to fit the card
@pytest.mark.parametrize("tiles", _shapes(), ids=lambda tiles: "x".join(map(str, tiles[:3])))
def test_every_tile_size(launcher, monkeypatch, tiles):
    monkeypatch.setattr(launcher, "tiles", lambda *_: tiles)
    check(draw(tiles.block + 5, 3 * tiles.block + 9, D=16, npos=6), torch.float16, "triton", "cpu")


def test_blocks_whose_bands_end_out_of_order(launcher, device, monkeypatch):
    """Shut queries cut the far region into runs, and one run is longer than a program looks ahead."""
    monkeypatch.setattr(launcher, "tiles", lambda *_: launcher.Tiles(16, 16, 16, 4, 1))
    x = draw(40 * 16, D=16, npos=3, logits=(1, 1))
    x["q"][0, 0, [3 * 16, 5 * 16, 38 * 16], 0] = -8
    check(x, torch.float32, "triton", device)


@interpreted
def test_the_band_ends_as_soon_as_its_rows_are_capped(launcher):
    x = draw(200, npos=40, logits=(40, 40))
    _, stats = launcher.forward(x["q"], x["k"], x["v"], torch.zeros(1, 1, 200, 40), None, 0.125)
    assert stats[0, 0, 1, ::64].tolist() == [0, 0, 64, 128]


@interpreted
def test_the_bare_interpreter_refuses_bfloat16():
    with pytest.raises(ValueError, match="interpreter gets torch.bfloat16 wrong"):
        run(draw(4), torch.bfloat16)
