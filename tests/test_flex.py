"""FlexAttention's mask, which needs no GPU to check. test_model_gpu.py runs the kernels."""

import pytest
import torch
import torch.nn.functional as F

from nanocope.kernels import flex
from nanocope.model import GPT, GPTConfig


def tile_sets(counts, lists):
    rows = zip(counts.flatten().tolist(), lists.flatten(0, 2).tolist(), strict=True)
    return [set(tiles[:count]) for count, tiles in rows]


@pytest.mark.parametrize("T, Tk", [(512, 512), (300, 300), (256, 900), (257, 512)])
def test_hidden_tiles_are_skipped_and_only_whole_ones_go_unmasked(T, Tk):
    torch.manual_seed(0)
    index = torch.arange(Tk)
    rows = [0 * index, index // 385 * 385, (index - 127).clamp(min=0), (index - 255).clamp(min=0), index]
    first_key = torch.stack([*rows, (torch.rand(Tk) * index).long()])[:, -T:].contiguous()
    visible = (first_key[..., None] <= index) & (index <= index[-T:, None])
    seen = F.avg_pool2d(F.pad(visible.float(), (0, -Tk % 128, 0, -T % 128)), 128).flatten(0, 1)

    mask = flex.block_mask(first_key, Tk)
    assert torch.equal(mask.mask_mod(torch.arange(6)[:, None, None], 0, index[:T, None], index), visible)
    for got, tiles in [
        (tile_sets(mask.full_kv_num_blocks, mask.full_kv_indices), seen == 1),
        (tile_sets(mask.kv_num_blocks, mask.kv_indices), (seen > 0) & (seen < 1)),
    ]:
        assert got == [set(row.nonzero().flatten().tolist()) for row in tiles]


@pytest.fixture
def masked(monkeypatch):
    """A model and its input, its logits by the mask, and from then on a device that suits FlexAttention."""
    torch.manual_seed(0)
    keys = dict(n_layer=1, n_head=2, n_kv_head=1, n_embd=32, vocab_size=99, init_std=0.2)
    model = GPT(GPTConfig(**keys, pos="rope", window=150, mask_documents=True, eot=0)).requires_grad_(False)
    idx = torch.randint(99, (2, 200))
    expected = model(idx)[0]
    monkeypatch.setattr(flex, "_suits", lambda device: True)
    monkeypatch.setattr(flex, "_failed", False)
    return model, idx, expected


def test_a_compiled_model_takes_flex_in_one_graph(masked):
    model, idx, expected = masked
    graphs = []
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph)
    torch.testing.assert_close(compiled(idx)[0], expected)
    assert "flex_attention" in graphs[0] and "scaled_dot_product" not in graphs[0]


def test_without_a_compiler_it_warns_once_and_takes_the_mask(masked, monkeypatch):
    def fail(*_):
        raise RuntimeError("no Triton\nand a long story")

    model, idx, expected = masked
    monkeypatch.setattr(flex, "_compiled", fail)
    with pytest.warns(UserWarning, match=r"did not compile \(no Triton\)") as warnings:
        torch.testing.assert_close([model(idx)[0], model(idx)[0]], [expected, expected])
    assert len(warnings) == 1
