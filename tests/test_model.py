import copy
import math

import pytest
import torch
import torch.nn.functional as F

from nanocope import cope
from nanocope.cli.errors import UserError
from nanocope.model import GPT, MLP, GPTConfig, KVCache, lay_out, plain_attention, rope, rope_rotation
from nanocope.training import scoring
from nanocope.training.runtime import DeviceOptions, Runtime

NAMES = "cope", "abs", "rel", "rope", "alibi", "none", "cope+abs", "cope+rel", "cope+rope"
ENCODINGS = [dict(pos=pos) for pos in NAMES]
VARIANTS = [
    dict(cope_gate="separate"), dict(cope_gate="values"), dict(cope_gate="values", pos="cope+rope"),
    dict(cope_shared=False), dict(cope_scaled=True), dict(cope_every=2), dict(cope_kind="alibi"),
    dict(cope_kind="mlp"), dict(npos=41), dict(npos=1), dict(bias=True), dict(cope_kind="sinusoidal"),
    dict(n_kv_head=1), dict(n_kv_head=1, cope_gate="separate"), dict(n_kv_head=1, pos="rope"), dict(cope_reach=7),
    dict(window=9), dict(window=9, pos="rope"), dict(mask_documents=True, eot=3),
    dict(mask_documents=True, eot=3, pos="abs"), dict(length_correction=True, train_length=12),
    dict(length_correction=True, train_length=12, pos="rel"), dict(pos="rope", rope_theta=100.0),
    dict(pos="rope", rope_factor=4.0, train_length=10), dict(norm_eps=0.01),
    dict(norm="rms", mlp="swiglu", tie_embeddings=False), dict(qk_norm=True), dict(head_dim=6),
    dict(pos="rope", rope_factor=4.0, rope_length=10, rope_scaling="llama3"),
    dict(length_correction=True, train_length=12, pos="cope+rel", cope_every=2, n_kv_head=1, window=30),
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


@pytest.mark.parametrize("pos, train_length", [("rel", 9), ("rel", 3), ("alibi", 3)])
def test_distance_biases_and_the_length_correction_against_a_loop(pos, train_length):
    attention = build(pos=pos, length_correction=True, train_length=train_length).h[0].attn
    x = torch.randn(1, 9, 32, dtype=torch.float64, requires_grad=True)
    q, k, v = attention.c_attn(x)[0].view(9, 3, 2, 16).unbind(1)
    rows = []
    for i in range(9):
        for h, slope in enumerate([2**-4, 2**-8]):
            bias = [
                q[i, h] @ attention.rel_emb[min(i - j, 5)] if pos == "rel" else -slope * (i - j) for j in range(i + 1)
            ]
            weights = torch.stack([q[i, h] @ k[j, h] / 4 + bias[j] for j in range(i + 1)]).exp()
            if pos == "rel" and i >= 5:  # keys 0 to i - 5 are at the cap
                power = cope.correction_power(1, i + 1, None, train_length, x.device)
                power = 1 if power is None else power.item()
                far = weights[: i - 4] ** power
                weights = torch.cat([far / far.sum() * far.sum() ** (1 / power), weights[i - 4 :]])
            rows.append(weights / weights.sum() @ v[: i + 1, h])
    outputs = attention(x, lay_out(IDX[:1, :9], attention.config, None, None), None)
    outputs = outputs, attention.c_proj(torch.cat(rows).view(1, 9, 32))
    got, expected = ([y.float(), torch.autograd.grad(y.square().sum(), x)[0].float()] for y in outputs)
    torch.testing.assert_close(got, expected)  # in float32, as the power is


def test_qk_norm_makes_the_size_of_queries_and_keys_irrelevant():
    model = build(qk_norm=True, norm_eps=1e-12, head_dim=6, n_head=3)
    expected = model(IDX)[0]
    model.h[0].attn.c_attn.weight.data[:6] *= 5  # one query head
    model.h[0].attn.c_attn.weight.data[24:30] /= 3  # one key head
    torch.testing.assert_close(model(IDX)[0], expected)


def rotation(positions, **keys):
    return rope_rotation(torch.tensor([positions]), GPTConfig(n_head=1, pos="rope", **keys))


def test_rope_turns_each_pair_at_its_own_rate():
    turned = rope(torch.tensor([1.0, 1, 0, 0]).view(1, 1, 1, 4), rotation([3], n_embd=4)).flatten().tolist()
    assert turned == pytest.approx([math.cos(3), math.cos(0.03), math.sin(3), math.sin(0.03)], abs=1e-6)


def test_yarn_keeps_fast_pairs_slows_slow_ones_and_sharpens():
    """Over 1,000 tokens the eight pairs turn 159, 50, 16, 5, 1.6, 0.5, 0.16 and 0.05 times."""
    cos, sin = rotation([1], n_embd=16, train_length=1000, rope_factor=4.0)
    stretch = torch.atan2(sin, cos).flatten() / 10 ** (-torch.arange(8) / 2)
    assert stretch.tolist() == pytest.approx([1, 1, 0.8125, 0.625, 0.4375, 0.25, 0.25, 0.25], rel=1e-5)
    torch.testing.assert_close(cos.hypot(sin), torch.full_like(cos, 1 + 0.1 * math.log(4)))


def test_llama3_keeps_fast_pairs_slows_slow_ones_and_does_not_sharpen():
    """The fifth pair turns 1.59 times, which is 0.197 of the way from 1 to 4."""
    cos, sin = rotation([1], n_embd=16, rope_length=1000, rope_factor=4.0, rope_scaling="llama3")
    stretch = torch.atan2(sin, cos).flatten() / 10 ** (-torch.arange(8) / 2)
    assert stretch.tolist() == pytest.approx([1, 1, 1, 1, 0.25 + 0.75 * 0.19718, 0.25, 0.25, 0.25], rel=1e-4)
    torch.testing.assert_close(cos.hypot(sin), torch.ones_like(cos))


@pytest.mark.parametrize("keys", [dict(pos="rope"), dict(pos="alibi"), dict(cope_kind="sinusoidal")], ids=str)
def test_a_default_dtype_of_bfloat16_does_not_coarsen_positions(keys):
    model, idx = build(**keys, n_layer=1, n_head=8, n_embd=48).float(), IDX[:1].repeat(1, 25)
    expected = model(idx)[0]
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert torch.equal(model(idx)[0], expected)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("gate", ["keys", "separate", "values"])
def test_cope_with_rope_knows_no_absolute_position(gate, monkeypatch):
    model = build(pos="cope+rope", cope_gate=gate)
    expected = model(IDX)[0]
    monkeypatch.setattr("nanocope.model.rope_rotation", lambda at, config: rope_rotation(at + 50, config))
    torch.testing.assert_close(model(IDX)[0], expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("keys", [*ENCODINGS, dict(n_kv_head=1), dict(cope_kind="mlp"), dict(window=4)], ids=str)
@torch.no_grad()
def test_a_packed_document_or_a_padded_row_has_the_logits_that_it_has_alone(keys):
    keys = keys | dict(length_correction=True, train_length=5)
    packed, plain = build(**keys, mask_documents=True, eot=3), build(**keys)
    for row, logits in zip(IDX, packed(IDX)[0], strict=True):
        documents = row.tensor_split(((row == 3).nonzero()[:, 0] + 1).tolist())
        assert len(documents) > 2
        torch.testing.assert_close(logits, torch.cat([plain(ids[None])[0][0] for ids in documents if len(ids)]))
    logits = plain(IDX, first_key=torch.tensor([[0], [13]]))[0]
    torch.testing.assert_close(logits[0], plain(IDX[:1])[0][0])
    torch.testing.assert_close(logits[1, 13:], plain(IDX[1:, 13:])[0][0])
    assert logits.isfinite().all()


@pytest.mark.parametrize("pos", ["cope", "rope", "alibi"])
def test_a_window_sees_exactly_its_last_tokens(pos):
    model, alone = build(pos=pos, n_layer=1, window=9), build(pos=pos, n_layer=1)
    torch.testing.assert_close(model(IDX)[0][:, -1], alone(IDX[:, -9:])[0][:, -1], rtol=0, atol=1e-5)


def test_the_length_correction_counts_only_the_keys_in_the_window():
    model = build(n_layer=1, window=20, length_correction=True, train_length=10)
    torch.testing.assert_close(model(IDX)[0][:, -1], model(IDX[:, -20:])[0][:, -1], rtol=0, atol=1e-5)


@pytest.mark.parametrize("keys", [{}, dict(pos="rel"), dict(pos="cope+rope"), dict(cope_kind="alibi")], ids=str)
def test_the_length_correction_begins_after_the_training_length(keys):
    plain, corrected = build(**keys)(IDX)[0], build(**keys, length_correction=True, train_length=20)(IDX)[0]
    torch.testing.assert_close(corrected[:, :20], plain[:, :20], rtol=0, atol=1e-12)
    assert (corrected - plain)[:, 20:].abs().amax(2).min() > 1e-5
    assert GPTConfig().length_correction is False


@pytest.mark.parametrize("pos", ["cope", "rel"])
@torch.no_grad()
def test_a_layer_without_a_window_keeps_its_padding_and_its_correction(pos):
    model = build(pos=pos, length_correction=True, train_length=8)
    model.h[1].attn.window = 6
    logits = model(IDX, first_key=torch.tensor([[0], [13]]))[0]
    torch.testing.assert_close(logits[1, 13:], model(IDX[1:, 13:])[0][0])
    model.config.length_correction = False
    assert (model(IDX)[0] - logits)[0, -1].abs().max() > 1e-3


def test_grouped_heads_are_full_heads_with_repeated_weights_and_a_smaller_cache():
    grouped, full = build(n_head=4, n_kv_head=2), build(n_head=4)
    weights = grouped.state_dict()
    for name in [name for name in weights if "c_attn" in name]:
        q, kv = weights[name].split([32, 32])
        weights[name] = torch.cat([q, kv.view(4, 8, 32).repeat_interleave(2, 0).flatten(0, 1)])
    full.load_state_dict(weights)
    caches = KVCache(), KVCache()
    torch.testing.assert_close(grouped(IDX, cache=caches[0])[0], full(IDX, cache=caches[1])[0])
    small, large = (sum(store.numel() for store in cache.stores.values()) for cache in caches)
    assert 2 * small == large


@torch.no_grad()
def test_a_cache_can_be_copied_to_branch_and_survives_a_refusal():
    model, cache = build(mask_documents=True, eot=3), KVCache()
    model(IDX[:, :20], cache=cache)
    branch = copy.deepcopy(cache)
    model(IDX[:, :9], cache=cache)
    with pytest.raises(ValueError, match="batch size of 2, not 1"):
        model(IDX[:1, 20:], cache=branch)
    with pytest.raises(IndexError):
        model(IDX + 99, cache=branch)
    torch.testing.assert_close(model(IDX[:, 20:], cache=branch)[0], model(IDX)[0][:, 20:])


IN_BLOCKS = [
    dict(pos="alibi"), dict(pos="rope", mask_documents=True, eot=3, n_kv_head=1), dict(pos="cope+rel", window=30),
    dict(pos="rel", length_correction=True, train_length=12, n_kv_head=1, window=30), dict(cope_kind="mlp"),
]  # fmt: skip


def with_small_blocks(monkeypatch, factor):
    in_blocks = cope.in_blocks
    monkeypatch.setattr(cope, "in_blocks", lambda attend, q, Tk, width=1: in_blocks(attend, q, Tk, factor))


@pytest.mark.parametrize("keys", IN_BLOCKS, ids=str)
def test_blocks_of_queries_change_no_gradient(keys, monkeypatch):
    expected = gradients(build(**keys))
    with_small_blocks(monkeypatch, 2**11)  # 6 or 13 queries
    torch.testing.assert_close(gradients(build(**keys, recompute=True)), expected)


def largest_and_kept(step):
    """The most numbers in any one tensor, and the bytes that are kept for the backward pass."""
    sizes, kept = [], {}

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            out = function(*args, **kwargs or {})
            sizes.append(out.numel() if isinstance(out, torch.Tensor) else 0)
            return out

    def keep(x):
        kept[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with Watch(), torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
        step()
    return max(sizes), sum(kept.values())


@pytest.mark.parametrize("keys", IN_BLOCKS, ids=str)
def test_memory_is_linear_in_the_length(keys, monkeypatch):
    with_small_blocks(monkeypatch, 2**7)
    model, idx = build(**keys, n_layer=1).float(), IDX[:1].repeat(1, 10)
    short, long = (largest_and_kept(lambda x=x: model(x, x, return_logits=False)) for x in (idx[:, :200], idx))
    assert long[0] < 2.1 * short[0] and long[1] < 2.1 * short[1]


def test_an_extra_loss_is_the_mean_over_the_layers_and_stays_out_of_the_reported_one():
    model = build()
    plain = model(IDX, IDX)[1]
    for block in model.h:
        block.register_forward_pre_hook(
            lambda b, args: args[1].extra_losses.setdefault("gain", []).append(b.attn.layer * b.ln_1.weight.sum())
        )
    figures, loss = model(IDX, IDX, return_logits=False)
    torch.testing.assert_close([figures["loss"], loss, model(IDX, IDX)[1]], [plain, plain + 32, plain + 32])
    assert figures["gain"] == 32
    extra, own = (torch.autograd.grad(x, model.h[2].ln_1.weight)[0] for x in (loss, plain))
    torch.testing.assert_close(extra - own, torch.full_like(own, 2 / 3))


def test_scoring_and_sampling_go_through_forward_and_never_cut_the_output_layer():
    """GPT-2's 50,257 rows would misalign a GPU's largest product."""
    model, calls = build(vocab_size=64, n_tokens=11, tie_embeddings=False), []
    model.register_forward_hook(lambda *_: calls.append("forward"))
    model.lm_head.register_forward_hook(lambda _, args, out: calls.append(out.size(-1)))
    model.generate(IDX, 1)
    scoring.score(model, [(IDX.numpy(), IDX.numpy())], Runtime(DeviceOptions(device="cpu")))
    assert calls == ["forward", 64] * 2


@pytest.mark.parametrize("key", ["npos", "n_layer", "n_embd", "head_dim", "mlp_width", "rel_max", "block_size"])
def test_an_absurd_size_is_refused_by_name(key):
    with pytest.raises(UserError, match=f"^{key} must be at most"):
        GPTConfig(**{key: 10**9})


@pytest.mark.parametrize("pos", ["cope", "cope+abs", "rope"])
def test_generate_is_greedy_full_passes_and_never_draws_padding(pos):
    model, ids = build(pos=pos, block_size=8, vocab_size=64, n_tokens=11, init_std=0.5), IDX[:, :3]
    for _ in range(12):
        logits = model(ids[:, -8:] if "abs" in pos else ids)[0]
        ids = torch.cat([ids, logits[:, -1:, :11].argmax(2)], 1)
    assert torch.equal(model.generate(IDX[:, :3], 12, temperature=0), ids)
    assert torch.equal(model.generate(IDX[:, :3], 12, top_k=1), ids)
    assert model.generate(IDX[:, :1].repeat(50, 1), 3, temperature=100).max() == 10


def test_generate_draws_from_the_tempered_top_k():
    model = build(n_layer=1)
    top = (model(IDX[:1, :2])[0][0, -1] / 2).topk(3)
    drawn = model.generate(IDX[:1, :2].repeat(4000, 1), 1, temperature=2, top_k=3)[:, -1]
    shares = torch.stack([(drawn == token).double().mean() for token in top.indices])
    assert shares.sum() == pytest.approx(1) and (shares - top.values.softmax(0)).abs().max() < 0.03


@pytest.mark.parametrize(
    "kind, function",
    [
        ("gelu", lambda x: x / 2 * (1 + math.tanh((2 / math.pi) ** 0.5 * (x + 0.044715 * x**3)))),
        ("gelu_exact", lambda x: x / 2 * (1 + math.erf(x / 2**0.5))),
        ("relu2", lambda x: max(x, 0) ** 2),
        ("swiglu", lambda x: x * 3 * x / (1 + math.exp(-3 * x))),
    ],
)
def test_each_mlp_is_its_formula(kind, function):
    mlp = MLP(GPTConfig(n_embd=1, n_head=1, mlp=kind, mlp_width=1)).double()
    for name, weight in mlp.named_parameters():
        weight.data.fill_(3 if "gate" in name else 1)
    xs = [-2.0, -0.5, 0.7, 2.5]
    assert mlp(torch.tensor(xs, dtype=torch.float64)[:, None]).flatten().tolist() == pytest.approx(
        list(map(function, xs))
    )


def test_rms_norm_does_not_centre_and_an_untied_head_is_its_own():
    model = build(norm="rms", norm_eps=0.5, tie_embeddings=False)
    x = torch.full((32,), 2.0, dtype=torch.float64)
    torch.testing.assert_close(model.ln_f(x), x / 4.5**0.5)
    torch.testing.assert_close(model(IDX)[0], model(IDX, return_logits=False)[0] @ model.lm_head.weight.T)


def test_initial_weights_shrink_with_depth_only_in_the_residual_projections():
    torch.manual_seed(0)
    model = GPT(GPTConfig(n_layer=8, n_head=2, n_embd=64, vocab_size=99, init_std=0.1, bias=True, pos="cope+abs"))
    for name, weight in model.named_parameters():
        if name.endswith(("bias", "pos_emb")):
            assert not weight.any()
        elif weight.ndim == 2:
            assert weight.std().item() == pytest.approx(0.025 if "c_proj" in name else 0.1, rel=0.05), name


def test_only_scored_targets_count_and_none_give_a_loss_of_zero():
    model, targets = build(), IDX.masked_fill(IDX < 5, -1)
    expected = F.cross_entropy(model(IDX)[0][IDX >= 5], IDX[IDX >= 5])
    for return_logits in True, False:
        torch.testing.assert_close(model(IDX, targets, return_logits=return_logits)[1], expected)
        loss = model(IDX, torch.full_like(IDX, -1), return_logits=return_logits)[1]
        assert loss == 0 and not any(grad.any() for grad in torch.autograd.grad(loss, list(model.parameters())))


def test_tables_are_shared_or_not_and_only_absolute_positions_limit_the_length():
    def tables(**keys):
        return sum("pos_emb" in name for name, _ in build(**keys).named_parameters())

    assert (tables(), tables(cope_shared=False), tables(cope_shared=False, cope_every=2)) == (1, 3, 2)
    assert build()(IDX.repeat(1, 5))[0].shape == (2, 200, 11)
    with pytest.raises(ValueError, match="40 tokens at most"):
        build(pos="abs")(IDX.repeat(1, 2))


@pytest.mark.parametrize(
    "pos, attn, dtype, backend",
    [
        ("cope", "auto", torch.bfloat16, "eager"),
        ("rope", "auto", None, "eager"),
        pytest.param("rel", "auto", torch.bfloat16, "eager", marks=pytest.mark.heavy),
        pytest.param("cope", "triton", torch.float16, "aot_eager", marks=pytest.mark.heavy),
    ],
)
def test_the_whole_model_compiles_into_one_graph_for_any_length(pos, attn, dtype, backend):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    keys = dict(cope_gate="separate", n_kv_head=1, mask_documents=True, eot=3, length_correction=True, train_length=9)
    model = build(pos=pos, attn=attn, n_layer=1, **keys | dict(mask_documents=pos != "rope")).float().to(device)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    for idx in IDX.to(device).clone(), IDX[:, :19].to(device).clone():
        torch._dynamo.maybe_mark_dynamic(idx, 1)
        results = []
        for forward in model, compiled:
            with torch.autocast(device, dtype, enabled=dtype is not None):
                loss = forward(idx, idx)[1]
            results.append([loss, *torch.autograd.grad(loss, list(model.parameters()))])
        for got, expected in zip(*results, strict=True):
            assert (got - expected).norm() <= (2e-2 if dtype else 1e-4) * expected.norm()


def test_on_a_gpu_sdpa_never_gets_shared_heads_with_a_mask(monkeypatch):
    """torch 2.11 has no fused kernel for both at once, and would keep T × T floats for every head."""
    sdpa, calls = F.scaled_dot_product_attention, []
    q, k, v = (torch.randn(1, heads, 5, 8) for heads in (4, 2, 2))
    first_key = torch.tensor([[0, 0, 2, 2, 2]])
    expected = plain_attention(q, k, v, first_key, None, None, 0)

    def spy(q, k, v, *mask, **options):
        calls.append((k.size(1), v.size(1)))
        return sdpa(q, k, v, *mask, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", spy)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    torch.testing.assert_close(plain_attention(q, k, v, first_key, None, None, 0), expected)
    plain_attention(q, k, v, None, None, None, 0)
    assert calls == [(4, 4), (2, 2)]
