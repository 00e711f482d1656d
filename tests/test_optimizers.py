import pytest
import torch
from support import flags

from nanocope import train
from nanocope.cli.errors import UserError
from nanocope.configurator import configure
from nanocope.model import GPT, GPTConfig
from nanocope.training.muon import Muon

pytest_plugins = ["support"]


def build(**keys):
    model = GPT(GPTConfig(n_layer=1, n_head=1, n_embd=8, vocab_size=9, bias=True, pos="cope+rel", tie_embeddings=False))
    return model, train.make_optimizers(model, configure(train.TrainConfig, flags(**keys)))


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_weight_decay_shrinks_matrices_and_spares_norms_and_biases(optimizer):
    model, optimizers = build(optimizer=optimizer, learning_rate=0.5, weight_decay=0.2)
    for weight in model.parameters():
        weight.data.fill_(1)
        weight.grad = torch.zeros_like(weight)
    for each in optimizers:
        each.step()
    for name, weight in model.named_parameters():
        spared = "ln_" in name or name.endswith("bias")
        torch.testing.assert_close(weight.data, torch.full_like(weight, 1 if spared else 0.9), msg=name)


def test_adamw_remembers_as_the_betas_say():
    model, (adamw,) = build(beta1=0.75, beta2=0.5)
    model.wte.weight.grad = torch.full_like(model.wte.weight, 2)
    adamw.step()
    moments = adamw.state[model.wte.weight]
    assert (moments["exp_avg"][0, 0], moments["exp_avg_sq"][0, 0]) == (0.25 * 2, 0.5 * 2**2)


def test_muon_takes_the_blocks_linear_layers_alone():
    model, (_, muon) = build(optimizer="muon")
    names = [name for name, p in model.named_parameters() if any(p is q for q in muon.param_groups[0]["params"])]
    assert names == [f"h.0.{name}.weight" for name in ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")]


def test_an_unknown_optimizer_is_an_error(fit, tmp_path):
    with pytest.raises(UserError, match="optimizer must be .*not 'sgd'"):
        fit(optimizer="sgd")
    assert not (tmp_path / "out").exists()


def test_muon_follows_torchs():
    torch.manual_seed(0)
    start = [torch.randn(shape) for shape in [(48, 16), (16, 48), (48, 16), (16, 16)]]
    ours, theirs = ([torch.nn.Parameter(x.clone()) for x in start] for _ in range(2))
    optimizers = Muon(ours, 0.01, 0.1), torch.optim.Muon(theirs, 0.01, 0.1, adjust_lr_fn="match_rms_adamw")
    for _ in range(4):
        for a, b in zip(ours, theirs, strict=True):
            a.grad = b.grad = torch.randn_like(a)
        for optimizer in optimizers:
            optimizer.step()
    for a, b, x in zip(ours, theirs, start, strict=True):
        assert (a - b).norm() < 0.03 * (b - x).norm()  # torch's iterates in bfloat16
