import importlib
from dataclasses import fields, replace

import pytest
import torch
from support import ROOT, flags, load, python

from nanocope import train
from nanocope.cli.errors import UserError
from nanocope.configurator import configure, read_assignments
from nanocope.model import GPT, GPTConfig, ModelOptions

pytest_plugins = ["support"]
RECIPES = sorted(path.name for path in (ROOT / "config").glob("*.py"))


def parse(*argv):
    return configure(train.TrainConfig, list(argv))


@pytest.mark.parametrize(
    "argv, key, value",
    [
        (["--dropout=0"], "dropout", 0.0),
        (["--learning_rate=1"], "learning_rate", 1.0),
        (["--compile=false"], "compile", False),
        (["--compile=True", "--compile=auto"], "compile", None),
        (["--batch_size", "8"], "batch_size", 8),
        (["--max_iters=6e5"], "max_iters", 600000),
        (["--seed=12345678901234567891"], "seed", 12345678901234567891),
        (["--overwrite", "--seed=1"], "overwrite", True),
        (["--bias", "False"], "bias", False),
        (["--out_dir=007"], "out_dir", "007"),
        (["--wandb_run_name=x = 1"], "wandb_run_name", "x = 1"),
        (["--n_layer=3", "config/demo.py"], "n_layer", 4),
        (["config/demo.py", "--n_layer=3"], "n_layer", 3),
    ],
)
def test_values_take_the_declared_type_and_the_last_wins(argv, key, value):
    got = getattr(parse(*argv), key)
    assert (got, type(got)) == (value, type(value))


@pytest.mark.parametrize(
    "argument, message",
    [
        ("--learning_rat=1", "did you mean 'learning_rate'"),
        ("--batch_size=1.5", "batch_size must be a whole number"),
        ("--batch_size", "needs a value"),
        ("--learning_rate=nan", "finite"),
        ("--compile=maybe", "True or False"),
        ("--n_embd=100", "n_embd=100 must be a multiple of n_head=12"),
        ("--n_layer=-1", "n_layer must be at least 1"),
        ("--n_layer=1000000", "n_layer must be at most"),
        ("--npos=1000000000", "npos must be at most"),
        ("--block_size=1e9", "block_size must be at most"),
        ("--batch_size=1e9", "batch_size must be at most"),
        ("--gradient_accumulation_steps=1e9", "gradient_accumulation_steps must be at most"),
        ("--task_size=1e9", "task_size must be at most"),
        ("--eval_interval=0", "eval_interval"),
        ("--dropout=1", "dropout"),
        ("--n_kv_head=5", "n_head=12 must be a multiple of n_kv_head=5"),
        ("--cope_reach=-1", "cope_reach must be at least 0"),
        ("--pos=rope+abs", "pos must be one of"),
        ("--attn=flash", "attn must be one of"),
        ("--device=cuda:99", "cuda:99 is not there"),
        ("--device=tpu", "device must be"),
        ("n_layer=2", "--key=value"),
    ],
)
def test_mistakes_are_refused_before_any_work(argument, message, tmp_path):
    with pytest.raises(UserError, match=message):
        train.main([*flags(dataset="nowhere", out_dir=tmp_path / "out"), argument])
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "source, message",
    [("n_layers = 2", "did you mean 'n_layer'"), ("n_layer = True", "whole number"), ("n_layer =", "SyntaxError")],
)
def test_mistakes_in_files(source, message, tmp_path):
    (tmp_path / "x.py").write_text(source)
    with pytest.raises(UserError, match=message):
        parse(str(tmp_path / "x.py"))


@pytest.mark.parametrize("script", ["train", "sample", "eval", "plot", "bench", "harness", "export"])
def test_help_explains_every_key(script, capsys):
    with pytest.raises(SystemExit) as stop:
        importlib.import_module(f"nanocope.{script}").main(["--help"])
    lines = [line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines() if line.startswith("  --")]
    assert stop.value.code == 0 and lines
    assert len({meaning for _, meaning in lines}) == len(lines)


def test_a_file_reads_defaults_and_earlier_values_and_sets_only_what_it_assigns(tmp_path):
    (tmp_path / "x.py").write_text("lr_decay_iters = max_iters\nn_layer *= 2\nwarmup_iters = min(max_iters, 9)")
    path = str(tmp_path / "x.py")
    assert (parse(path).lr_decay_iters, parse(path).n_layer) == (600000, 24)
    cfg = parse("config/demo.py", "--max_iters=5", path)
    assert (cfg.lr_decay_iters, cfg.n_layer, cfg.warmup_iters) == (5, 8, 5)
    assert [key for key, *_ in read_assignments(train.TrainConfig, [path])] == [
        "lr_decay_iters",
        "n_layer",
        "warmup_iters",
    ]


def test_a_tilde_is_the_home_folder_in_paths_alone(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    cfg = parse("--out_dir=~/x", "--init_from=~/y.pt", "--wandb_run_name=~/z")
    assert (cfg.out_dir, cfg.init_from, cfg.wandb_run_name) == (f"{tmp_path}/x", f"{tmp_path}/y.pt", "~/z")


@pytest.mark.heavy
def test_a_mistake_is_one_line_from_any_folder(tmp_path):
    output = python(ROOT / "train.py", "config/demo.py", "--n_head=3", cwd=tmp_path, code=1)
    assert output == "error: n_embd=128 must be a multiple of n_head=3\n"


def test_a_file_with_all_of_nanogpts_keys_runs_on_adamw_and_cosine(dataset, tmp_path):
    keys = dict(
        out_dir=str(tmp_path), eval_interval=2, log_interval=1, eval_iters=1, eval_only=False,
        always_save_checkpoint=False, init_from="scratch", wandb_log=False, wandb_project="p",
        dataset=str(dataset), gradient_accumulation_steps=1, batch_size=2, block_size=8, n_layer=1, n_head=1,
        n_embd=16, dropout=0, bias=True, learning_rate=1e-3, max_iters=3, weight_decay=1e-1, beta1=0.9,
        beta2=0.99, grad_clip=1.0, decay_lr=True, warmup_iters=100, lr_decay_iters=3, min_lr=1e-4,
        backend="nccl", device="cpu", dtype="float32", compile=False,
    )  # fmt: skip
    lines = ["import time", "wandb_run_name = 'ft-' + str(time.time())", *(f"{k} = {v!r}" for k, v in keys.items())]
    (tmp_path / "x.py").write_text("\n".join(lines))
    train.main([str(tmp_path / "x.py")])
    assert load(tmp_path)["config"].items() >= (keys | dict(optimizer="adamw", schedule="cosine")).items()


def test_schedules():
    cfg = parse(*flags(learning_rate=1, min_lr=0.2, warmup_iters=3, lr_decay_iters=103))

    def rates(*steps, **keys):
        return pytest.approx([train.lr_multiplier(replace(cfg, **keys), step) for step in steps])

    assert rates(0, 2, 3, 28, 53, 103, 999) == [0.25, 0.75, 1, 0.6 + 0.4 * 0.5**0.5, 0.6, 0.2, 0.2]
    assert rates(3, 60, 70, 100, schedule="linear", flat_fraction=0.6, lr_decay_iters=100) == [1, 1, 0.8, 0.2]
    assert rates(2, 3, lr_decay_iters=3) == rates(2, 3, lr_decay_iters=0).expected == [0.75, 0.2]
    assert rates(0, 999, decay_lr=False) == [1, 1]


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_recipe_builds_and_steps(recipe, tmp_path):
    assert (
        train.resolve(train.TrainConfig, [f"config/{recipe}", *flags(init_from="scratch", out_dir=tmp_path)]).notes
        == []
    )
    cfg = parse(f"config/{recipe}")
    with torch.device("meta" if cfg.n_embd > 128 else "cpu"):
        model = GPT(GPTConfig(**{f.name: getattr(cfg, f.name) for f in fields(ModelOptions)}, vocab_size=320, eot=0))
        idx = torch.zeros(1, cfg.block_size, dtype=torch.long)
    optimizers = train.make_optimizers(model, cfg)
    model(idx, idx)[1].backward()
    for optimizer in optimizers:
        optimizer.step()
    assert sum(len(optimizer.state) for optimizer in optimizers) == len(list(model.parameters()))
