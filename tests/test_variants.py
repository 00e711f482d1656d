"""What each variant in cope.py makes of a count, against values worked out by hand."""

import math

import pytest
import torch

from nanocope import cope
from nanocope.analysis.measure import peak_mb


def half_open(q, reach=None):
    """Keys of zero open every gate by one half, so the newest T keys stand at T / 2, ..., 1, 0.5."""
    zeros = torch.zeros_like(q)
    return cope.Inputs(q, zeros, torch.randn_like(q), None, None, None, None, 1.0, reach)


def last_row(module, q, reach=None):
    """The last query's position logits (H, T), from its own key backwards."""
    return module.terms(half_open(q, reach), q, None).position_logits[0, :, -1].flip(-1)


def assert_close(got, expected):
    torch.testing.assert_close(got, torch.tensor(expected), atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("scaled, gain", [(False, 1.0), (True, 0.25)])
def test_the_table_is_interpolated_and_scaled_by_the_root_of_the_head_size(scaled, gain):
    module = cope.Table(3, 16, scaled)
    module.pos_emb.data[:, 0] = torch.tensor([8.0, 2.0, -4.0])
    assert_close(last_row(module, torch.ones(1, 1, 5, 16)), [[gain * z for z in (5.0, 2.0, -1.0, -4.0, -4.0)]])


@pytest.mark.parametrize("scaled, gain", [(False, 1.0), (True, 0.5)])
def test_the_sinusoidal_table(scaled, gain):
    q = torch.eye(4)[None, :, None].expand(1, 4, 4, 4)  # head h reads channel h
    at_whole_counts = last_row(cope.Sinusoidal(8, 4, scaled), q)[:, 1::2]
    waves = (math.sin, 1), (math.sin, 0.01), (math.cos, 1), (math.cos, 0.01)
    assert_close(at_whole_counts, [[gain * wave(n * rate) for n in (1, 2)] for wave, rate in waves])


@pytest.mark.parametrize(
    "exponents", [[8], [2, 4, 6, 8], [2, 4, 6, 8, 1, 3], [1, 2, 3, 4, 5, 6, 7, 8, 0.5, 1.5, 2.5, 3.5]], ids=len
)
def test_alibis_slopes(exponents):
    assert_close(cope.alibi_slopes(len(exponents), "cpu").flatten(), [2.0**-e for e in exponents])


def test_cope_alibi_falls_with_the_count_as_far_as_the_cap():
    logits = last_row(cope.Slopes(3, 4, False), torch.randn(1, 2, 5, 4))
    assert_close(logits, [[slope * left for left in (1.5, 1, 0.5, 0, 0)] for slope in (1 / 16, 1 / 256)])


@pytest.mark.parametrize("scaled, gain", [(False, 1.0), (True, 0.5)])
def test_a_ramp_of_cope_mlp_starts_at_its_knot(scaled, gain):
    module = cope.Ramps(4, 4, scaled)
    module.pos_emb.data[21, 0], module.ramp.data[21] = 9.0, 0.5  # this ramp's knot is (21 / 63)² = 1 / 9
    expected = [gain * max(9 * 0.5 * count / 4 - 1, 0) for count in (0.5, 1, 1.5, 2, 2.5, 3, 3)]
    assert_close(last_row(module, torch.ones(1, 1, 7, 4)), [expected])


def test_the_length_correction_is_the_log_of_the_stretch_below_the_cap():
    z = cope.length_correction(torch.tensor([[1, 10, 15, 80]]), 10, 3)
    assert_close(z, [[[[boost, boost, 0.0] for boost in (0.0, 0.0, math.log(1.5), math.log(8))]]])


def with_random_weights(kind, npos):
    torch.manual_seed(0)
    module = cope.KINDS[kind](npos, 8, True)
    if hasattr(module, "pos_emb"):
        module.pos_emb.data.normal_()
    return module


def test_beside_rope_the_table_reads_the_plain_queries():
    module, (q, turned) = with_random_weights("table", 5), torch.randn(2, 1, 2, 12, 8)
    inputs = half_open(q)  # with keys of zero, the queries reach the output through the table alone
    torch.testing.assert_close(module(inputs._replace(q=turned), q, None, "eager"), module(inputs, q, None, "eager"))


@pytest.mark.parametrize("kind", cope.KINDS)
def test_every_kind_works_in_bfloat16(kind):
    module, inputs = with_random_weights(kind, 5), half_open(torch.randn(1, 2, 12, 8))
    expected = module(inputs, inputs.q, None, "auto")
    q, k, v = (t.bfloat16().requires_grad_() for t in inputs[:3])
    out = module.bfloat16()(inputs._replace(q=q, k=k, v=v), q, None, "auto")
    out.sum().backward()
    assert out.dtype == torch.bfloat16 and (out - expected).norm() < 2e-2 * expected.norm() and k.grad.any()


@pytest.mark.parametrize("turned", [False, True])
@pytest.mark.parametrize("kind", cope.KINDS)
def test_a_long_table_is_cut_without_a_trace(monkeypatch, kind, turned):
    """Keys beyond the reach still read its true last row."""
    module, plain_q = with_random_weights(kind, 1000), torch.randn(1, 2, 12, 8)
    inputs = half_open(plain_q.clone() if turned else plain_q, reach=5)
    inputs = inputs._replace(k=torch.randn_like(plain_q))

    def terms():
        corrected = cope.with_z(inputs, cope.length_correction(torch.arange(1, 13)[None], 4, 1000))
        return module.terms(corrected, plain_q, None), module(corrected, plain_q, None, "eager")

    cut = terms()
    monkeypatch.setattr(cope.ops, "readable_rows", lambda table, *_: table)
    torch.testing.assert_close(cut, terms())


@pytest.mark.parametrize("T", range(61, 67))
def test_open_gates_read_every_row_up_to_the_length(T):
    module, ones = cope.Table(128, 1, False), torch.ones(1, 1, T, 1)
    module.pos_emb.data[:, 0] = torch.arange(128.0)
    logits = module.terms(half_open(ones)._replace(k=99 * ones), ones, None).position_logits
    assert logits[0, 0, -1].tolist() == list(range(T, 0, -1))


@pytest.mark.parametrize("kind", ["table", "alibi"])
def test_a_variants_z_does_not_grow_with_a_long_table(kind):
    plain_q = torch.randn(2, 8, 64, 8, requires_grad=True)

    def peak(npos):
        module, correction = with_random_weights(kind, npos), cope.length_correction(torch.ones(1, 64), 4, npos)

        def step():
            module(cope.with_z(half_open(2 * plain_q), correction), plain_q, None, "eager").sum().backward()

        return peak_mb(step, torch.device("cpu"))

    assert peak(16384) < 2 * peak(65) + 1
