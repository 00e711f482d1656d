"""The log's mean gate and band share, against values worked out by hand and against a loop over tiles."""

import math

import pytest
import torch

from nanocope import cope
from nanocope.model import GPT, GPTConfig
from nanocope.training.gates import gate_figures, gate_summary
from nanocope.training.runtime import DeviceOptions, Runtime


def constant_gates(logits, T=256, group=1, first_key=None, reach=None):
    """A key head for each logit, which all of its gates have."""
    k_gate = torch.tensor(logits).view(1, -1, 1, 1).expand(1, -1, T, 1)
    q, k = torch.ones(1, group * len(logits), T, 1), torch.zeros_like(k_gate)
    return cope.make_call(q, k, k, torch.zeros(1, 1), k_gate, scale=1.0, first_key=first_key, reach=reach)


@pytest.mark.parametrize(
    "call, npos, gate, share",
    [
        # Four blocks of queries see ten tiles: four on the diagonal, then three, two and one.
        (constant_gates([30.0]), 3, 1, 4 / 10),  # the key before the query is at the cap already
        (constant_gates([30.0]), 4, 1, 7 / 10),
        (constant_gates([0.0]), 34, 0.5, 7 / 10),  # 66 halves reach the cap exactly
        (constant_gates([0.0]), 35, 0.5, 9 / 10),
        (constant_gates([-30.0]), 4, 0, 1),
        (constant_gates([-30.0], reach=65), 4, 0, 7 / 10),
        (constant_gates([-30.0], reach=66), 4, 0, 9 / 10),
        (constant_gates([30.0, -30.0], group=3), 3, 0.5, 14 / 20),
        (constant_gates([30.0], first_key=torch.arange(256)[None] // 128 * 128), 3, 1, 4 / 6),  # two documents
    ],
)
def test_constant_gates(call, npos, gate, share):
    assert gate_summary(call._replace(pos_emb=torch.zeros(npos, 1))) == pytest.approx((gate, share), abs=1e-6)


def test_random_gates_with_grouped_heads_and_documents():
    torch.manual_seed(0)
    q = torch.randn(2, 4, 200, 4) + torch.tensor([1.0, 2, 0.5, 3]).view(4, 1, 1)
    k = torch.randn(2, 2, 200, 4) - torch.tensor([1.0, 0.2]).view(2, 1, 1)
    first_key = torch.stack([torch.zeros(200).long(), torch.arange(200) // 90 * 90])
    call = cope.make_call(q, k, k, torch.zeros(4, 4), scale=1.0, first_key=first_key)
    terms, seen = cope.reference(call), cope.visible_keys(200, 200, first_key, q.device).expand(2, 4, -1, -1)
    band = tiles = 0
    for row in range(4):
        for column in range(row + 1):
            tile = ..., slice(64 * row, 64 * row + 64), slice(64 * column, 64 * column + 64)
            tiles += seen[tile].flatten(2).any(2).sum().item()
            band += (seen[tile] & ((terms.positions[tile] < 3) | (row == column))).flatten(2).any(2).sum().item()
    assert 0.6 < band / tiles < 1
    assert gate_summary(call) == pytest.approx((terms.gates[seen].mean().item(), band / tiles))


def test_a_long_window_is_sampled_evenly_and_a_block_at_a_time(monkeypatch):
    call, shapes, reference = constant_gates([30.0], T=1024)._replace(pos_emb=torch.zeros(3, 1)), [], cope.reference
    monkeypatch.setattr(cope, "reference", lambda call: shapes.append(call.q.size(2)) or reference(call))
    assert gate_summary(call, most_blocks=4) == pytest.approx((1, 4 / (3 + 7 + 11 + 15)))
    assert shapes == [64] * 4


def test_the_figures_follow_an_edited_gate(monkeypatch):
    monkeypatch.setattr(cope, "gate", lambda logits: logits.sigmoid() ** 2)
    assert gate_summary(constant_gates([0.0]))[0] == pytest.approx(0.25)


def test_the_figures_for_the_log():
    rt = Runtime(DeviceOptions(device="cpu"))
    sizes = dict(vocab_size=9, n_layer=3, n_head=2, n_embd=8, npos=4, bias=True, dropout=0.5)
    model, idx = GPT(GPTConfig(**sizes, cope_every=2, n_kv_head=1)), torch.randint(9, (1, 192))
    for layer, logit in (0, math.log(4)), (2, -30):  # q = 1 and k = logit / 2 in each of four channels
        model.h[layer].attn.c_attn.weight.data.zero_()
        model.h[layer].attn.c_attn.bias.data = torch.tensor([1.0] * 8 + [logit / 2] * 8)
    expected = {"mean_gate": 0.4, "band_share": (5 / 6 + 1) / 2, "mean_gate/layer0": 0.8, "mean_gate/layer2": 0}
    random_state = torch.get_rng_state()
    assert gate_figures(model, idx, rt) == pytest.approx(expected, abs=1e-6)
    assert model.training and torch.equal(torch.get_rng_state(), random_state)
    assert gate_figures(GPT(GPTConfig(**sizes, pos="rope")), idx, rt) == {}
