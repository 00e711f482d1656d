import math

import pytest
import torch

from nanocope import cope
from nanocope.analysis import probe
from nanocope.model import GPT, GPTConfig, KVCache, rope
from nanocope.training.muon import Muon

NAMES = "cope", "abs", "rel", "rope", "alibi", "none", "cope+abs", "cope+rel", "cope+rope"
ENCODINGS = [dict(pos=pos) for pos in NAMES]
VARIANTS = [
    dict(cope_gate="separate"), dict(cope_gate="values"), dict(cope_gate="values", pos="cope+rope"),
    dict(cope_shared=False), dict(cope_scaled=True), dict(cope_every=2), dict(cope_kind="alibi"),
    dict(cope_kind="mlp"), dict(npos=41), dict(npos=1), dict(bias=True),
]  # fmt: skip
every_model = pytest.mark.parametrize("keys", ENCODINGS + VARIANTS, ids=str)
IDX = torch.randint(11, (2, 40), generator=torch.Generator().manual_seed(0))


def build(**keys):
    """In float64, and with random tables: a table of zeros hides every bug."""
    torch.manual_seed(0)
    size = dict(n_layer=3, n_head=2, n_embd=32, block_size=40, vocab_size=11, npos=6, rel_max=5, init_std=0.2)
    model = GPT(GPTConfig(**size | keys)).double()
    generator = torch.Generator().manual_seed(1)
    for name, weight in model.named_parameters():
        if name.endswith("_emb"):
            weight.data.normal_(std=0.3, generator=generator)
    return model


def gradients(model):
    model(IDX, IDX.roll(1))[1].backward()
    return {name: p.grad for name, p in model.named_parameters()}


@every_model
@torch.no_grad()
def test_the_cache_gives_the_logits_of_a_full_pass(keys):
    model, cache = build(**keys), KVCache()
    pieces = [model(piece, cache=cache)[0] for piece in IDX.split([7, 1, 1, 20, 1, 10], 1)]
    torch.testing.assert_close(torch.cat(pieces, 1), model(IDX)[0])


@every_model
def test_the_fast_path_and_recomputation_give_the_references_gradients(keys):
    expected = gradients(build(**keys, attn="reference"))
    assert all(grad.any() for grad in expected.values()) or keys == dict(npos=1)
    torch.testing.assert_close(gradients(build(**keys, recompute=True)), expected)


def test_every_setting_changes_the_model():
    losses = {str(keys): round(build(**keys)(IDX, IDX)[1].item(), 9) for keys in ENCODINGS + VARIANTS}
    assert losses.pop(str(dict(npos=1))) == losses[str(dict(pos="none"))]  # one row tells nothing apart
    assert len(set(losses.values())) == len(losses)


@pytest.mark.parametrize("pos", ["rel", "alibi"])
def test_distance_biases_against_a_loop(pos):
    attention, x = build(pos=pos).h[0].attn, torch.randn(1, 9, 32, dtype=torch.float64)
    q, k, v = attention.c_attn(x)[0].view(9, 3, 2, 16).unbind(1)
    rows = []
    for i in range(9):
        for h, slope in enumerate([2**-4, 2**-8]):
            bias = [
                q[i, h] @ attention.rel_emb[min(i - j, 5)] if pos == "rel" else -slope * (i - j) for j in range(i + 1)
            ]
            logits = torch.stack([q[i, h] @ k[j, h] / 4 + bias[j] for j in range(i + 1)])
            rows.append(logits.softmax(0) @ v[: i + 1, h])
    torch.testing.assert_close(attention(x, None), attention.c_proj(torch.cat(rows).view(1, 9, 32)))


def test_alibi_slopes_for_a_head_count_that_is_no_power_of_two():
    assert cope.alibi_slopes(6, "cpu").flatten().log2().tolist() == [-2, -4, -6, -8, -1, -3]


def test_rope_turns_each_pair_at_its_own_rate():
    turned = rope(torch.tensor([1.0, 1, 0, 0]).view(1, 1, 1, 4), 3).flatten().tolist()
    assert turned == pytest.approx([math.cos(3), math.cos(0.03), math.sin(3), math.sin(0.03)], abs=1e-6)


@pytest.mark.parametrize("gate", ["keys", "separate", "values"])
def test_cope_with_rope_knows_no_absolute_position(gate, monkeypatch):
    model = build(pos="cope+rope", cope_gate=gate)
    expected = model(IDX)[0]
    monkeypatch.setattr("nanocope.model.rope", lambda x, start: rope(x, start + 50))
    torch.testing.assert_close(model(IDX)[0], expected, rtol=0, atol=1e-3)


def test_cope_alibi_is_a_slope_times_the_capped_count():
    module, counts = cope.CoPE(4, 6, "alibi", False), torch.tensor([0.5, 2.25, 9]).expand(1, 2, 1, 3)
    bias = module.bias(torch.randn(1, 2, 1, 4), counts)[0, :, 0]
    torch.testing.assert_close(bias - bias[:, :1], -torch.tensor([[2**-4], [2**-8]]) * torch.tensor([0, 1.75, 4.5]))


def test_tables_are_shared_or_not_and_only_absolute_positions_limit_the_length():
    def tables(**keys):
        return sum("pos_emb" in name for name, _ in build(**keys).named_parameters())

    assert (tables(), tables(cope_shared=False), tables(cope_shared=False, cope_every=2)) == (1, 3, 2)
    assert build()(IDX.repeat(1, 5))[0].shape == (2, 200, 11)
    with pytest.raises(ValueError, match="40 tokens at most"):
        build(pos="abs")(IDX.repeat(1, 2))


@pytest.mark.parametrize("attn, dtype", [("auto", None), ("auto", torch.bfloat16), ("triton", torch.float16)])
def test_the_whole_model_compiles_into_one_graph(attn, dtype):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = build(attn=attn, n_layer=1, cope_gate="separate").float().to(device)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for idx in IDX.to(device), IDX[:, :19].to(device):
        results = []
        for forward in model, compiled:
            with torch.autocast(device, dtype, enabled=dtype is not None):
                loss = forward(idx, idx)[1]
            results.append([loss, *torch.autograd.grad(loss, list(model.parameters()))])
        for got, expected in zip(*results, strict=True):
            assert (got - expected).norm() <= (2e-2 if dtype else 1e-4) * expected.norm()


def test_near_share():
    q = torch.ones(1, 1, 256, 1)  # four tiles a side, so ten causal ones
    shares = [probe.near_share(q, logit * q, npos) for logit, npos in [(30, 1), (30, 2), (30, 64), (0, 64), (-30, 64)]]
    assert shares == [0.4, 0.4, 0.7, 0.9, 1]


def test_muon_follows_torchs():
    torch.manual_seed(0)
    start = [torch.randn(shape) for shape in [(48, 16), (16, 48), (48, 16), (16, 16)]]
    ours, theirs = ([torch.nn.Parameter(x.clone()) for x in start] for _ in range(2))
    optimizers = Muon(ours, 0.1), torch.optim.Muon(theirs, 0.01, 0.1, adjust_lr_fn="match_rms_adamw")
    optimizers[0].param_groups[0]["lr"] = 0.01
    for _ in range(4):
        for a, b in zip(ours, theirs, strict=True):
            a.grad = b.grad = torch.randn_like(a)
        for optimizer in optimizers:
            optimizer.step()
    for a, b, x in zip(ours, theirs, start, strict=True):
        assert (a - b).norm() < 0.03 * (b - x).norm()  # torch's iterates in bfloat16
