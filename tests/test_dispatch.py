"""Which back end a call takes: edits, the self-check, the tuner, and what happens when one of them fails."""

import contextlib

import pytest
import torch
from op_cases import attention, doubled, draw, error

from nanocope import cope
from nanocope.cli.errors import UserError
from nanocope.kernels import dispatch, eager, gate, self_check
from nanocope.kernels.call import Variant
from nanocope.model import GPT, GPTConfig
from nanocope.training import backend

SMALL = Variant(torch.device("cpu"), torch.float32, 16, 8)
SIGMOID = gate.translate(cope.gate)
OPTIONS = ["k_gate", "q_pos", "first_key", "reach"]


def forget():
    """As a new process would have."""
    dispatch._faults.clear()
    dispatch._warn_once.cache_clear()


@pytest.fixture(autouse=True)
def fresh():
    forget()
    yield
    forget()


# Edits


def edit_distances(monkeypatch):
    original = cope.distances

    def distances(Tq, Tk, device):
        return original(Tq, Tk, device).where(original(Tq, Tk, device) < 5, -1)

    monkeypatch.setattr(cope, "distances", distances)


@pytest.mark.parametrize(
    "edit, cause",
    [
        (edit_distances, "cope.equations or a helper of it has been edited"),
        (lambda m: m.setattr(cope, "gate", lambda x: 2 * x.sigmoid()), "cope.gate leaves [0, 1]"),
        (lambda m: m.setattr(cope, "gate", lambda x: x.softmax(-1)), "cope.gate uses softmax"),
        (lambda m: m.setattr(cope, "gate", lambda x: x.sigmoid() * torch.tensor(0.5)), "a tensor of its own"),
        (lambda m: m.setattr(cope, "gate", lambda x: torch.add(x.sigmoid() / 2, 1, alpha=0.25)), "other values"),
    ],
)
def test_an_edit_that_the_fast_paths_lack_takes_the_equations_and_says_so_once(monkeypatch, capsys, edit, cause):
    x = doubled(draw(20, D=8, npos=8))
    before = attention(x, "auto")
    edit(monkeypatch)
    after = attention(x, "auto")
    assert torch.equal(after, attention(x, "auto")) and torch.equal(after, attention(x, "reference"))
    assert error(after, before) > 0.01
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line and "slower" in line
    with pytest.raises(UserError, match="eager attention cannot run.*Use auto or reference"):
        attention(x, "eager")


def test_fingerprints_name_the_part_that_was_edited(monkeypatch):
    assert cope.fingerprints() == cope.RELEASED
    monkeypatch.setattr(cope, "gate", lambda x: x.sigmoid() ** 2)
    assert [part for part, digest in cope.fingerprints().items() if digest != "paper"] == ["gate"]
    edit_distances(monkeypatch)
    assert "paper" not in cope.fingerprints().values()


def test_the_callers_modes_do_not_reach_the_translation_of_a_gate(monkeypatch):
    x = draw(20, D=8, npos=8)
    monkeypatch.setattr(cope, "gate", lambda x: x.sigmoid() ** 3)
    with torch.inference_mode(), torch.autocast("cpu"):
        attention(x, "eager")
    grads = [torch.func.grad(lambda q, i=i: attention(x | {"q": q}, i).sum())(x["q"]) for i in ("eager", "reference")]
    assert error(*grads) < 1e-5


# The self-check


@pytest.fixture
def gpu(launcher, monkeypatch, tmp_path):
    """The CPU passes for a GPU, whose kernels are the eager path. Returns the list of the passes that ran."""
    calls = []
    for name in "forward", "backward", "one_query":
        run = getattr(eager, name)
        monkeypatch.setattr(launcher, name, lambda *inputs, name=name, run=run: (calls.append(name), run(*inputs))[1])
    monkeypatch.setattr(dispatch, "UNCHECKED", ())
    monkeypatch.setattr(dispatch, "_obstacle_of", lambda *_: "")
    monkeypatch.setattr(launcher, "_arch_of", lambda *_: 90)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return calls


def choose(impl="auto", variant=SMALL):
    return dispatch.choose(impl, cope.__name__, variant)


def spoil(monkeypatch, module, index=0, factor=1.02, when=lambda call: True):
    def spoilt(call, *rest, backward=module.backward):
        grads = backward(call, *rest)
        if when(call):
            grads[index].mul_(factor)
        return grads

    monkeypatch.setattr(module, "backward", spoilt)


def fail_with(failure):
    def fail(*_, **__):
        raise failure

    return fail


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore:.* encountered in")
@pytest.mark.parametrize(
    "dtype, flags",
    [
        (torch.float32, {}),
        (torch.bfloat16, dict.fromkeys(OPTIONS, True)),
        (torch.float16, dict(backward=False, power=True, first_key=True)),
        (torch.bfloat16, dict(backward=False, power=True, decoding=True)),
    ],
)
def test_the_real_kernels_pass(launcher, device, dtype, flags):
    assert self_check.check("triton", Variant(torch.device(device), dtype, 16, 8, **flags), SIGMOID) == ""


def test_auto_checks_once_and_draws_no_random_numbers(gpu):
    state = torch.get_rng_state()
    with torch.autocast("cpu"), torch.no_grad():  # which must not reach the check
        assert choose().name == choose().name == "triton"
    assert gpu == ["forward", "backward"] and torch.equal(state, torch.get_rng_state())


def test_sampling_neither_tunes_nor_checks_the_backward_pass(gpu, monkeypatch):
    from nanocope.kernels import tuning

    monkeypatch.setattr(tuning, "tune", fail_with(AssertionError()))
    GPT(GPTConfig(n_layer=1, n_head=1, n_embd=16, npos=8, vocab_size=9)).eval().generate(torch.tensor([[1, 2]]), 3)
    assert set(gpu) == {"forward", "one_query"}


@pytest.mark.parametrize("index, factor", [(0, 1.02), (1, 0.0), (2, float("nan")), (3, 1.02), (4, 1.02), (5, -1)])
def test_any_wrong_gradient_is_found_and_named(gpu, launcher, monkeypatch, index, factor):
    spoil(monkeypatch, launcher, index, factor)
    choice = choose(variant=SMALL._replace(k_gate=True, q_pos=True))
    assert choice.name == "eager" and choice.reason.endswith(f"in {self_check.RESULTS[1 + index]}")


@pytest.mark.parametrize("flag", [*OPTIONS, "power"])
def test_a_kernel_that_ignores_an_argument_is_found(gpu, launcher, monkeypatch, flag):
    monkeypatch.setattr(launcher, "forward", lambda call, source: eager.forward(call._replace(**{flag: None}), source))
    assert choose(variant=SMALL._replace(backward=False)).name == "triton"
    assert choose(variant=SMALL._replace(backward=False, **{flag: True})).name == "eager"


def test_a_large_table_is_checked_as_a_short_call_cuts_it(gpu, launcher, monkeypatch, capsys):
    spoil(monkeypatch, launcher, when=lambda call: len(call.pos_emb) <= 64)
    attention({name: t.requires_grad_() for name, t in draw(20, D=16, npos=1024).items()}, "auto")
    assert "takes the eager path" in capsys.readouterr().err


def test_a_failed_check_warns_once_and_stops_a_call_that_asked_for_triton(gpu, launcher, monkeypatch, capsys):
    monkeypatch.setattr(launcher, "forward", fail_with(RuntimeError("out of resource:\n shared memory")))
    assert choose().name == choose().name == "eager"
    (line,) = capsys.readouterr().err.splitlines()
    assert "RuntimeError: out of resource: shared memory" in line
    with pytest.raises(UserError, match="triton attention cannot run.*Use auto or eager"):
        choose("triton")


def test_a_kernel_that_kills_the_gpu_stops_the_program(gpu, launcher, monkeypatch):
    def crash(*_):
        monkeypatch.setattr(torch, "ones", fail_with(RuntimeError("CUDA error")))
        raise RuntimeError("an illegal memory access")

    monkeypatch.setattr(launcher, "backward", crash)
    with pytest.raises(UserError, match="crashed the GPU.*illegal memory access.*--attn=eager"):
        choose()


def test_the_eager_path_is_checked_too_on_any_device_but_a_cpu(gpu, monkeypatch):
    monkeypatch.setattr(dispatch, "_obstacle_of", lambda *_: "Triton needs a GPU")
    assert choose() == ("eager", "Triton needs a GPU")
    forget()
    spoil(monkeypatch, eager, index=3, factor=2, when=lambda call: call.q.dtype == torch.float32)
    assert choose().name == "reference" and "dpos_emb" in choose().reason


@pytest.mark.parametrize(
    "options",
    [
        {},
        dict(pos="cope+rope", cope_gate="values", window=4),
        dict(cope_kind="alibi", cope_reach=3, mask_documents=True, eot=0),
    ],
)
def test_training_checks_what_its_layers_will_ask_for(gpu, options):
    config = GPTConfig(n_layer=1, n_head=2, n_embd=32, npos=8, block_size=16, vocab_size=9, **options)
    assert backend.attention_backend(config, SMALL.device, SMALL.dtype).name == "triton"
    GPT(config)(*torch.randint(9, (2, 1, 16)))
    assert len(dispatch._faults) == 1


def test_deterministic_algorithms_rule_out_the_kernels_gradients(gpu):
    torch.use_deterministic_algorithms(True)
    try:
        assert choose().name == "eager" and "deterministic" in choose().reason
        assert choose(variant=SMALL._replace(backward=False)).name == "triton"
    finally:
        torch.use_deterministic_algorithms(False)


# The tuner

HALF = SMALL._replace(dtype=torch.float16)


@pytest.fixture
def card(gpu, launcher, monkeypatch):
    """A card with three candidates, of which a later one is faster. Returns those that were timed."""
    from nanocope.kernels import tiles, tuning

    options, timed = tiles.candidates(90, torch.float16, 16)[:3], []

    def milliseconds(*_):
        timed.append(options.index(*launcher.tuned.values()))
        return 9.0 - timed[-1]

    monkeypatch.setattr(tiles, "candidates", lambda *_: options)
    monkeypatch.setattr(tuning, "milliseconds", milliseconds)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "a card")
    monkeypatch.setattr(launcher, "tuned", {})
    monkeypatch.delenv("NANOCOPE_TUNE")
    return timed


def tuned_in_a_new_process(launcher):
    from nanocope.kernels import tiles

    forget()
    launcher.tuned.clear()
    assert choose(variant=HALF).name == "triton"
    call = self_check.inputs(HALF, SIGMOID)[0].to(HALF.dtype)
    in_use = launcher.plan_for(call, SIGMOID).plain[:4]
    return [option[:4] for option in tiles.candidates()].index(in_use)


def test_the_fastest_tiles_are_used_and_kept(card, launcher, monkeypatch):
    assert tuned_in_a_new_process(launcher) == tuned_in_a_new_process(launcher) == 2 and card == [0, 1, 2]
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "another card")
    assert tuned_in_a_new_process(launcher) == 2 and card == [0, 1, 2] * 2
    monkeypatch.setenv("NANOCOPE_TUNE", "0")
    assert tuned_in_a_new_process(launcher) == 0 and len(card) == 6


def test_a_wrong_candidate_cannot_win(card, launcher, monkeypatch):
    spoil(monkeypatch, launcher, when=lambda call: launcher.plan_for(call, SIGMOID).plain.far == 32)
    assert tuned_in_a_new_process(launcher) == 1


@pytest.mark.parametrize("failure", [KeyboardInterrupt, torch.OutOfMemoryError])
def test_an_unfinished_search_is_not_kept(card, launcher, monkeypatch, tmp_path, failure):
    from nanocope.kernels import tuning

    timer = tuning.milliseconds
    monkeypatch.setattr(tuning, "milliseconds", lambda *_: fail_with(failure())() if card else timer())
    with contextlib.suppress(KeyboardInterrupt):
        choose(variant=HALF)
    assert card == [0] and not list(tmp_path.glob("nanocope/*"))


def test_a_card_that_is_short_of_memory_is_not_taken_for_a_wrong_kernel(card, launcher, monkeypatch, tmp_path):
    monkeypatch.setattr(launcher, "forward", fail_with(torch.OutOfMemoryError()))
    with pytest.raises(torch.OutOfMemoryError):
        choose(variant=HALF)
    assert not dispatch._faults and not list(tmp_path.glob("nanocope/*"))


def test_the_tuner_times_a_large_call_of_the_kind_that_it_tunes(launcher, monkeypatch):
    from nanocope.kernels import tuning

    calls, variant = [], HALF._replace(k_gate=True, q_pos=True, first_key=True, reach=True)
    monkeypatch.setattr(launcher, "forward", lambda call, _: [])
    monkeypatch.setattr(launcher, "backward", lambda call, *_: calls.append(call))
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr("triton.testing.do_bench", lambda job, **_: job())
    tuning.milliseconds(variant, SIGMOID)
    (call,) = calls
    assert call.variant(variant.npos) == variant and call.q.shape[:3] == (24, 4, 1024)
    assert cope.make_call(*call[:6], first_key=call.first_key).q is call.q  # its shapes fit together


def test_a_damaged_or_unwritable_cache_costs_only_time(card, launcher, monkeypatch, tmp_path):
    tuned_in_a_new_process(launcher)
    (path,) = tmp_path.glob("nanocope/*")
    path.write_bytes(b"\xff")
    assert tuned_in_a_new_process(launcher) == 2 and path.read_text() == "2"
    monkeypatch.setenv("XDG_CACHE_HOME", str(path))  # a file, not a folder
    assert tuned_in_a_new_process(launcher) == 2
