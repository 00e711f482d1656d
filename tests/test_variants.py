"""What each variant in cope.py makes of a count, against values worked out by hand."""

import math

import pytest
import torch

from nanocope import cope

KINDS = "table", "sinusoidal", "alibi", "mlp"


def last_row(module, q):
    """The last query's position logits (H, T), from its own key backwards.

    Keys of zero open every gate by one half, so those keys stand at 0.5, 1, ..., T / 2.
    """
    return module.terms(q, torch.zeros_like(q), q).position_logits[0, :, -1].flip(-1)


def assert_close(got, expected):
    torch.testing.assert_close(got, torch.tensor(expected), atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("scaled, gain", [(False, 1.0), (True, 0.25)])
def test_the_table_is_interpolated_and_scaled_by_the_root_of_the_head_size(scaled, gain):
    module = cope.CoPE("table", 3, 16, scaled)
    module.pos_emb.data[:, 0] = torch.tensor([8.0, 2.0, -4.0])
    assert_close(last_row(module, torch.ones(1, 1, 5, 16)), [[gain * z for z in (5.0, 2.0, -1.0, -4.0, -4.0)]])


@pytest.mark.parametrize("scaled, gain", [(False, 1.0), (True, 0.5)])
def test_the_sinusoidal_table(scaled, gain):
    q = torch.eye(4)[None, :, None].expand(1, 4, 4, 4)  # head h reads channel h
    at_whole_counts = last_row(cope.CoPE("sinusoidal", 8, 4, scaled), q)[:, 1::2]
    waves = (math.sin, 1), (math.sin, 0.01), (math.cos, 1), (math.cos, 0.01)
    assert_close(at_whole_counts, [[gain * wave(n * rate) for n in (1, 2)] for wave, rate in waves])


@pytest.mark.parametrize(
    "exponents", [[8], [2, 4, 6, 8], [2, 4, 6, 8, 1, 3], [1, 2, 3, 4, 5, 6, 7, 8, 0.5, 1.5, 2.5, 3.5]], ids=len
)
def test_alibis_slopes(exponents):
    assert_close(cope.alibi_slopes(len(exponents), "cpu").flatten(), [2.0**-e for e in exponents])


def test_cope_alibi_falls_with_the_count_as_far_as_the_cap():
    logits = last_row(cope.CoPE("alibi", 3, 4, False), torch.randn(1, 2, 5, 4))
    assert_close(logits, [[slope * left for left in (1.5, 1, 0.5, 0, 0)] for slope in (1 / 16, 1 / 256)])


@pytest.mark.parametrize("scaled, gain", [(False, 1.0), (True, 0.5)])
def test_a_ramp_of_cope_mlp_starts_at_its_knot(scaled, gain):
    module = cope.CoPE("mlp", 4, 4, scaled)
    module.pos_emb.data[21, 0], module.ramp.data[21] = 9.0, 0.5  # this ramp's knot is (21 / 63)² = 1 / 9
    expected = [gain * max(9 * 0.5 * count / 4 - 1, 0) for count in (0.5, 1, 1.5, 2, 2.5, 3, 3)]
    assert_close(last_row(module, torch.ones(1, 1, 7, 4)), [expected])


def with_random_weights(kind, npos):
    torch.manual_seed(0)
    module = cope.CoPE(kind, npos, 8, True)
    if hasattr(module, "pos_emb"):
        module.pos_emb.data.normal_()
    return module


def test_beside_rope_the_table_reads_the_plain_queries():
    module, (q, turned, v) = with_random_weights("table", 5), torch.randn(3, 1, 2, 12, 8)
    k = torch.zeros_like(q)  # so the queries reach the output through the table alone
    torch.testing.assert_close(module(turned, k, v, q_pos=q), module(q, k, v))
    assert not torch.allclose(module(turned, k, v), module(q, k, v), atol=1e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_works_in_bfloat16(kind):
    module, heads = with_random_weights(kind, 5), torch.randn(3, 1, 2, 12, 8)
    expected = module(*heads)
    q, k, v = (t.bfloat16().requires_grad_() for t in heads)
    out = module.bfloat16()(q, k, v)
    out.sum().backward()
    assert out.dtype == torch.bfloat16 and (out - expected).norm() < 2e-2 * expected.norm() and k.grad.any()


@pytest.mark.parametrize("kind", KINDS[:3])
def test_a_long_table_is_cut_without_a_trace(kind):
    """Keys beyond the reach still read its true last row."""
    module, heads = with_random_weights(kind, 1000), torch.randn(3, 1, 2, 12, 8)
    options = dict(reach=5, train_length=4)
    with torch.no_grad():
        torch.testing.assert_close(module(*heads, impl="eager", **options), module.terms(*heads, **options).out)


@pytest.mark.parametrize("T", range(61, 67))
def test_open_gates_read_every_row_up_to_the_length(T):
    module, ones = cope.CoPE("table", 128, 1, False), torch.ones(1, 1, T, 1)
    module.pos_emb.data[:, 0] = torch.arange(128.0)
    index = torch.arange(float(T))
    last = module(ones, 99 * ones, index.view(1, 1, T, 1), impl="eager")[0, 0, -1, 0]
    torch.testing.assert_close(last, (T - index).softmax(0) @ index)  # key j stands at T - j
