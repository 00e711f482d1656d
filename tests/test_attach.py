"""add_cope, and the manual's examples."""

import re

import pytest
import torch
from random_models import random_model, save_run, save_theirs, their_model
from support import ROOT

from nanocope import cope, sample
from nanocope.data.tokenization import named
from nanocope.training import loading

pytestmark = pytest.mark.heavy
pytest_plugins = ["hf_fixtures"]
YARN = dict(rope_type="yarn", rope_theta=100.0, factor=4.0, original_max_position_embeddings=16)
FAMILIES = dict(gpt2={}, llama=dict(rope_parameters=YARN), mistral=dict(sliding_window=5), qwen2={}, qwen3={})
IDS = torch.arange(5, 485, 20).view(2, 12)
MASK = (torch.arange(12) >= torch.tensor([[0], [5]])).long()


def with_cope(model):
    from nanocope.hf.attach import add_cope

    tables = [weight for name, weight in add_cope(model, npos=4).named_parameters() if name.endswith("pos_emb")]
    assert len(tables) == 2
    return model, tables


def with_random_tables(model):
    model, tables = with_cope(model)
    for table in tables:
        torch.nn.init.normal_(table, std=0.5)
    return model, tables


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_it_is_the_original_at_first_and_then_our_own_model_with_those_tables(family, tmp_path):
    model = save_theirs(tmp_path, family, **FAMILIES[family])
    original, (_, tables) = model(IDS).logits, with_cope(model)
    torch.testing.assert_close(model(IDS).logits, original, atol=1e-4, rtol=0)

    state = loading.load_state(f"hf:{tmp_path}")
    for layer, table in enumerate(tables):
        state["model"][f"h.{layer}.attn.cope.pos_emb"] = table.normal_(std=0.5)
    changes = dict(pos="cope+" + state["model_args"]["pos"], npos=4, cope_shared=False)
    logits = loading.restore(state, torch.device("cpu"), **changes)(IDS)[0]
    torch.testing.assert_close(model(IDS).logits, logits, atol=1e-4, rtol=0)
    assert (logits - original).abs().max() > 0.05


@pytest.mark.parametrize("family", FAMILIES)
def test_it_generates_with_padding_saves_and_loads_again(transformers, family, tmp_path):
    model, _ = with_random_tables(their_model(family, eos_token_id=None, **FAMILIES[family]))

    def generate(model, ids, **keys):
        out = model.generate(ids, max_new_tokens=4, output_logits=True, return_dict_in_generate=True, **keys)
        return torch.stack(out.logits, 1)

    batch = generate(model, IDS, attention_mask=MASK)
    torch.testing.assert_close(batch[1:], generate(model, IDS[1:, 5:], use_cache=False), atol=1e-4, rtol=0)
    for folder in tmp_path / "once", tmp_path / "twice":
        model.save_pretrained(folder)
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
        torch.testing.assert_close(generate(model, IDS, attention_mask=MASK), batch)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_trainer_trains_it_and_resumes(transformers, family, tmp_path):
    def fit(name, resume=None):
        model, tables = with_cope(their_model(family))
        keys = dict(max_steps=4, save_steps=2, learning_rate=1e-2, label_smoothing_factor=0.1, use_cpu=True)
        options = transformers.TrainingArguments(tmp_path / name, gradient_checkpointing=True, report_to=[], **keys)
        rows = [
            dict(input_ids=ids, labels=ids, attention_mask=mask) for ids, mask in zip(IDS, MASK.flip(1), strict=True)
        ]
        before = model(IDS, labels=IDS).loss
        transformers.Trainer(model, options, train_dataset=rows).train(resume)
        assert model.eval()(IDS, labels=IDS).loss < before - 0.5 and all(table.any() for table in tables)
        return tables

    torch.testing.assert_close(fit("whole"), fit("resumed", str(tmp_path / "whole/checkpoint-2")))


@torch.no_grad()
def test_packed_texts_are_kept_apart_and_half_precision_runs():
    model, _ = with_random_tables(their_model())
    alone = model(IDS).logits.flatten(0, 1)
    packed = model(IDS.view(1, 24), position_ids=torch.arange(12).repeat(1, 2), use_cache=False).logits[0]
    torch.testing.assert_close(packed, alone, atol=1e-4, rtol=0)
    with torch.autocast("cpu"):
        mixed = model(IDS).logits
    for logits in mixed, model.bfloat16()(IDS).logits:
        assert (logits.flatten(0, 1) - alone).square().mean() < 0.01 * alone.square().mean()


def test_what_it_cannot_serve_is_refused(transformers, tmp_path, monkeypatch):
    from nanocope.hf.attach import add_cope
    from nanocope.hf.attention import ATTENTION

    model, _ = with_random_tables(their_model())
    model.save_pretrained(tmp_path)
    load = transformers.AutoModelForCausalLM.from_pretrained
    for attempt, message in [
        (lambda: model.generate(IDS, max_new_tokens=2, cache_implementation="static"), "StaticCache"),
        (lambda: model.generate(IDS, attention_mask=MASK.flip(1), max_new_tokens=2), "pad on the left"),
        (lambda: load(tmp_path)(IDS), "trust_remote_code=True"),
        (lambda: sample.load(f"hf:{tmp_path}"), "code of its own"),
        (lambda: add_cope(model), "has CoPE already"),
        (lambda: add_cope(their_model().model), "not LlamaModel"),
        (lambda: add_cope(their_model(), npos=0), "npos"),
    ]:
        with pytest.raises(ValueError, match=message):
            attempt()

    with monkeypatch.context() as patch, pytest.raises(ValueError, match="trust_remote_code=True"):
        patch.delitem(transformers.AttentionInterface._global_mapping, ATTENTION)  # as if nanocope were not imported
        load(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(cope, "gate", lambda logits: torch.sigmoid(logits - 2))
        with_cope(their_model())[0].save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="edited cope.py"):
        load(tmp_path, trust_remote_code=True)


def test_the_manuals_examples(exported, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save_theirs(tmp_path / "small")
    exported(save_run(tmp_path / "out", random_model(named("byte")), named("byte")) / "best.pt", "my-model")
    page = (ROOT / "docs/pretrained.md").read_text("utf-8").replace("HuggingFaceTB/SmolLM2-135M-Instruct", "small")
    scope = {}
    for code in re.findall(r"^```python\n(.*?)^```", page, re.S | re.M):
        exec(code, scope)
    assert "['def main(" in capsys.readouterr().out and scope["model"].model.layers[0].self_attn.pos_emb.shape[0] == 64
