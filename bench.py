"""Time and peak memory of CoPE attention, of decoding and of a training step, beside the baselines, in one run."""

import contextlib
import functools
import importlib.util
import json
import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field, fields
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nanocope import cope, train
from nanocope.analysis import probe
from nanocope.analysis.measure import OUT_OF_MEMORY, memory_limit, race
from nanocope.cli import checks
from nanocope.cli.errors import require, run
from nanocope.configurator import PathText, configure
from nanocope.data.mixture import open_mixture
from nanocope.kernels import dispatch, gates
from nanocope.kernels.clock import device_seconds
from nanocope.kernels.self_check import Variant
from nanocope.model import GPT, GPTConfig, KVCache, ModelOptions, rope, rope_rotation
from nanocope.training import loading, logs
from nanocope.training.backend import attention_backend
from nanocope.training.runtime import DeviceOptions, Runtime
from nanocope.training.state import RunState

METHODS = ["sdpa", "sdpa+rope", "cope", "reference", "compiled", "x-transformers"]
REGIMES = [*gates.REGIMES, "trained"]
EXTRAS = ["grouped", "reach", "decoding", "shut_row", "loss"]
REACH = 256

Row = dict[str, Any]  # "what" it is, facts about its inputs, and the "cells" of a race
Method = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # of q, k, v and the table


@dataclass(kw_only=True)
class BenchConfig(DeviceOptions):
    """python bench.py [--json=FILE] [--key=value ...]"""

    lengths: list[int] = field(default_factory=lambda: [64, 1024, 4096])  # of the sequences given to the op
    methods: list[str] = field(default_factory=METHODS.copy)  # compiled is the reference under torch.compile
    regimes: list[str] = field(default_factory=REGIMES.copy)  # sparse is like real heads; shut never saturates
    extras: list[str] = field(default_factory=lambda: EXTRAS[:3])  # more rows; there are also shut_row and loss
    out_dir: PathText = "out"  # a run on text, for the trained regime: its middle layer gives q, k and the table
    n_head: int | None = None  # auto: 2, or 12 on a GPU
    head_size: int = 64  # D
    npos: int = 64  # rows of the table
    tokens: int | None = None  # batch size times length; auto: 6144, or 16384 on a GPU
    step: bool = True  # also time a training step: GPT-2 124M on a GPU, and a small model elsewhere
    repeats: int = 5  # timed rounds, after the warm-up
    memory_gb: float | None = None  # on Linux, a CPU is out of memory beyond this; auto: 70% of what is free
    json: PathText = ""  # also write the results to this file

    def __post_init__(self) -> None:
        for name, known in ("methods", METHODS), ("regimes", REGIMES), ("extras", EXTRAS):
            require(set(getattr(self, name)) <= set(known), f"{name} takes some of {','.join(known)}")
        checks.at_least(self, 1, "n_head", "head_size", "npos", "tokens", "repeats")
        require(self.memory_gb is None or self.memory_gb > 0, f"memory_gb must be positive, not {self.memory_gb}")
        require(min(self.lengths, default=1) > 0, f"lengths must be positive, not {self.lengths}")
        require(self.head_size % 2 == 0, f"RoPE needs an even head_size, not {self.head_size}")
        checks.output_file(self, "json")


# The methods


def sdpa(q: Tensor, k: Tensor, v: Tensor, table: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=q.size(1) != k.size(1))


def sdpa_with_rope(q: Tensor, k: Tensor, v: Tensor, table: Tensor) -> Tensor:
    rotation = _rotation(q.size(2), q.size(3), q.device)
    return sdpa(rope(q, rotation), rope(k, rotation), v, table)


@functools.cache  # a model, too, works it out once for all its layers
def _rotation(T: int, D: int, device: torch.device) -> tuple[Tensor, Tensor]:
    return rope_rotation(torch.arange(T, device=device)[None], GPTConfig(n_head=1, n_embd=D))


def x_transformers(q: Tensor, k: Tensor, v: Tensor, table: Tensor) -> Tensor:
    from x_transformers.x_transformers import CoPE

    _, H, T, D = q.shape
    with torch.device("meta"):
        module = CoPE(D, H, len(table))
    future = torch.ones(T, T, dtype=torch.bool, device=q.device).triu(1)
    logits = (q @ k.mT * D**-0.5).masked_fill(future, -math.inf)
    bias = torch.func.functional_call(module, {"pos_emb": table.to(q.dtype)}, (q, logits))
    return (logits + bias).softmax(-1).to(v.dtype) @ v


def named_methods(names: list[str]) -> dict[str, Method]:
    torch.compiler.reset()  # past a few shapes, a compiled function would quietly run uncompiled
    reference = partial(cope.cope_attention, impl="reference")
    methods: dict[str, Method] = {
        "sdpa": sdpa,
        "sdpa+rope": sdpa_with_rope,
        "cope": cope.cope_attention,
        "reference": reference,
        "compiled": torch.compile(reference, dynamic=False),
    }
    if importlib.util.find_spec("x_transformers"):
        methods["x-transformers"] = x_transformers
    return {name: methods[name] for name in names if name in methods}


# The op


def op_inputs(regime: str, T: int, cfg: BenchConfig, rt: Runtime) -> list[Tensor]:
    """q, k and v (B, H, T, D), and the table."""
    B = max(1, (cfg.tokens or (16384 if rt.cuda else 6144)) // T)
    if regime == "trained":
        q, k, v, table = _trained_inputs(B, T, cfg.out_dir, rt)
    else:
        q, k, v = gates.draw(regime, (B, cfg.n_head or (12 if rt.cuda else 2), T, cfg.head_size), rt.device)
        table = 0.1 * torch.randn(cfg.npos, cfg.head_size, generator=torch.Generator().manual_seed(0))
    return [*(x.to(rt.dtype).contiguous() for x in (q, k, v)), table.to(rt.device)]


def _trained_inputs(B: int, T: int, out_dir: str, rt: Runtime) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    state = loading.load_trained(out_dir)
    model, saved = loading.restore(state, rt.device), state["config"]
    kind = saved["pos"], saved["cope_kind"], saved["cope_gate"], saved["task"]
    require(kind == ("cope", "table", "keys", ""), f"out_dir={out_dir} must be plain CoPE on text, or drop trained")
    data = open_mixture(saved["dataset"]).parts[0].dataset
    data.check(T)
    layers = list(probe.layers(model, rt.to_device(data.val.windows(T, 0, 0, B)[:, :-1])).values())
    module, (q, k, v, *_), *_ = layers[len(layers) // 2]
    assert isinstance(module, cope.Table)
    k, v = (x.repeat_interleave(q.size(1) // x.size(1), 1) for x in (k, v))  # not every method takes groups
    return q, k, v, module.gain * module.pos_emb.detach()


def both_passes(method: Method, inputs: list[Tensor]) -> Callable[[], object]:
    leaves = [x.detach().requires_grad_() for x in inputs]
    dout = torch.randn_like(inputs[0])
    return lambda: torch.autograd.grad(method(*leaves), leaves, dout, allow_unused=True)


def _op_row(what: str, regime: str, inputs: list[Tensor], calls: dict[str, Any], cfg: BenchConfig, rt: Runtime) -> Row:
    q, k, _, table = inputs
    path = dispatch.choose("auto", Variant(rt.device, rt.dtype, q.size(3), len(table))).name
    facts = dict(regime=regime, shape=list(q.shape), npos=len(table), path=path)
    facts["near_share"] = probe.band_share(q, k, len(table))
    return {"what": what, **facts, "cells": race(calls, cfg.repeats, rt.device, device_seconds)}


def op_rows(regime: str, T: int, cfg: BenchConfig, rt: Runtime) -> Iterator[Row]:
    inputs, methods = op_inputs(regime, T, cfg, rt), named_methods(cfg.methods)
    calls: dict[str, Any] = {name: partial(method, *inputs) for name, method in methods.items()}
    yield _op_row("forward", regime, inputs, calls, cfg, rt)
    calls = {name: both_passes(method, inputs) for name, method in methods.items()}
    yield _op_row("forward + backward", regime, inputs, calls, cfg, rt)


def grouped_row(T: int, cfg: BenchConfig, rt: Runtime) -> Row:
    q, k, v, table = op_inputs("sparse", T, cfg, rt)
    group = 4 if q.size(1) % 4 == 0 else q.size(1)
    inputs = [q, k[:, ::group].contiguous(), v[:, ::group].contiguous(), table]

    def with_copies(q: Tensor, k: Tensor, v: Tensor, table: Tensor) -> Tensor:
        return cope.cope_attention(q, k.repeat_interleave(group, 1), v.repeat_interleave(group, 1), table)

    methods: dict[str, Method] = {"sdpa": sdpa, "cope": cope.cope_attention, "cope, copies": with_copies}
    calls = {name: both_passes(method, inputs) for name, method in methods.items()}
    return _op_row(f"groups of {group} query heads, both passes", "sparse", inputs, calls, cfg, rt)


def reach_row(T: int, cfg: BenchConfig, rt: Runtime) -> Row:
    inputs = op_inputs("sparse", T, cfg, rt)
    methods: dict[str, Method] = {"sdpa": sdpa, "cope": cope.cope_attention}
    methods["cope, reach"] = partial(cope.cope_attention, reach=REACH)
    calls = {name: both_passes(method, inputs) for name, method in methods.items()}
    return _op_row(f"reach {REACH}, both passes", "sparse", inputs, calls, cfg, rt)


def shut_row(T: int, cfg: BenchConfig, rt: Runtime) -> Row:
    """Does one query that never reaches the cap slow all the others?"""
    q, k, v, table = inputs = op_inputs("typical", T, cfg, rt)
    k[..., 0] = gates.KEY_LEVEL
    gates.shift_gates(q, 0.0)
    one_shut = q.clone()
    gates.shift_gates(one_shut[0, 0, -1], -20.0)
    calls = {"cope": both_passes(cope.cope_attention, inputs)}
    calls["one shut row"] = both_passes(cope.cope_attention, [one_shut, k, v, table])
    return _op_row("one shut row, both passes", "typical", inputs, calls, cfg, rt)


# Whole models. They are untrained, so their gates are typical.


def from_recipe(
    name: str, rt: Runtime, n_tokens: int, vocab_size: int, **changes: Any
) -> tuple[GPT, train.TrainConfig]:
    recipe = str(Path(__file__).parent / "config" / name)
    cfg = configure(train.TrainConfig, [recipe, *(f"--{key}={value}" for key, value in changes.items())])
    options = {option.name: getattr(cfg, option.name) for option in fields(ModelOptions)}
    torch.manual_seed(0)
    return GPT(GPTConfig(**options, vocab_size=vocab_size, n_tokens=n_tokens)).to(rt.device), cfg


def decoding_row(cfg: BenchConfig, rt: Runtime) -> Row:
    context = 256

    @torch.no_grad()
    def decode(model: GPT, ids: Tensor, cache: KVCache, start: int) -> None:
        cache.length = start  # forget the token of the last call
        with rt.autocast():
            model(ids, cache=cache)

    calls = {}
    for name, pos in ("sdpa+rope", "rope"), ("cope", "cope"):
        model, _ = from_recipe("demo.py", rt, 257, 257, pos=pos, length_correction=pos == "cope")
        ids, cache = torch.randint(257, (1, context + 1), device=rt.device), KVCache()
        decode(model.eval(), ids[:, :context], cache, 0)
        calls[name] = partial(decode, model, ids[:, context:], cache, context)
    return {
        "what": "decoding a token",
        "model": "demo",
        "context": context,
        "cells": race(calls, cfg.repeats, rt.device),
    }


def loss_row(cfg: BenchConfig, rt: Runtime) -> Row:
    """Forward and backward through all the logits, and through the loss alone, as train.py goes."""
    model, _ = from_recipe("demo.py", rt, 50257, 50304, block_size=256)
    x, y = torch.randint(50257, (2, 32, 256), device=rt.device)

    def step(loss_of: Callable[[], Tensor]) -> None:
        with rt.autocast():
            loss = loss_of()
        loss.backward()
        model.zero_grad()

    calls = {"GPT.forward": partial(step, lambda: model(x, y)[1]), "GPT.loss": partial(step, lambda: model.loss(x, y))}
    facts = {"model": "demo", "vocab_size": model.config.vocab_size, "tokens": x.numel()}
    return {"what": "the loss and its gradients", **facts, "cells": race(calls, cfg.repeats, rt.device)}


class _Swapped(torch.nn.Module):
    """Stands in for a model's CoPE module, with another method."""

    def __init__(self, method: Method, table: Tensor) -> None:
        super().__init__()
        self.method, self.table = method, table

    def forward(self, inputs: cope.Inputs, *_: object) -> Tensor:
        return self.method(inputs.q, inputs.k, inputs.v, self.table)


def training_row(cfg: BenchConfig, rt: Runtime) -> Row:
    """train.py's own step with config/train_gpt2.py, or off a GPU with a small model. The weights stay as they are."""
    small = dict(n_layer=4, n_head=4, n_embd=256, batch_size=2, gradient_accumulation_steps=1)
    changes = dict(npos=cfg.npos, learning_rate=0) | ({} if rt.cuda else small)
    n_tokens, vocab_size = (50257, 50304) if rt.cuda else (256, 256)
    facts: dict[str, Any] = {}
    calls, states = {}, {}
    for name, method in named_methods(cfg.methods).items():
        if name == "sdpa" or (rt.should_compile and name in ("reference", "x-transformers")):
            continue  # a model needs positions, and a compiled model compiles its attention too
        pos = "rope" if name == "sdpa+rope" else "cope"
        model, recipe = from_recipe("train_gpt2.py", rt, n_tokens, vocab_size, pos=pos, **changes)
        if name == "cope":
            facts["path"] = attention_backend(model.config, rt.device, rt.dtype).name
        elif pos == "cope":
            for block in model.h:
                attention: Any = block.attn
                attention.cope = _Swapped(method, attention.cope.pos_emb)
        scaler = torch.amp.GradScaler(rt.device.type, enabled=rt.dtype == torch.float16)
        states[name] = RunState(model, train.make_optimizers(model, recipe), scaler, {}, {}, "")
        windows = torch.randint(
            n_tokens, (recipe.gradient_accumulation_steps, recipe.batch_size, recipe.block_size + 1)
        )
        calls[name] = partial(_step, train.wrap_loss(model, recipe, rt), windows, states[name], recipe, rt)
        facts |= dict(n_layer=recipe.n_layer, micro_batches=len(windows), compiled=train.compiles(recipe, rt))
        facts["shape"] = [recipe.batch_size, recipe.n_head, recipe.block_size, recipe.head_size]

    cells = race(calls, cfg.repeats, rt.device)
    for name, cell in cells.items():
        if cell != OUT_OF_MEMORY:
            cell["tokens_per_s"] = round(1e3 * windows[..., 1:].numel() / cell["ms"])
            cell["state_mb"] = _state_mb(states[name])
    return {"what": "training step", **facts, "cells": cells}


def _step(loss_of: Any, windows: Tensor, state: RunState, recipe: train.TrainConfig, rt: Runtime) -> None:
    batches = ((rt.to_device(batch[:, :-1]), rt.to_device(batch[:, 1:])) for batch in windows)
    train.train_step(loss_of, batches, state, recipe, rt)


def _state_mb(state: RunState) -> float:
    """The weights and the optimizers' moments, which lie beneath a step's peak."""
    moments = [x for optimizer in state.optimizers for own in optimizer.state.values() for x in own.values()]
    return sum(x.nbytes for x in [*state.model.parameters(), *moments] if torch.is_tensor(x)) / 1e6


def measure_rows(cfg: BenchConfig, rt: Runtime) -> Iterator[Row]:
    for T in cfg.lengths:
        for regime in cfg.regimes:
            yield from op_rows(regime, T, cfg, rt)
    for name, row_at in ("grouped", grouped_row), ("reach", reach_row), ("shut_row", shut_row):
        if name in cfg.extras and cfg.lengths:
            yield row_at(max(cfg.lengths), cfg, rt)
    if "decoding" in cfg.extras:
        yield decoding_row(cfg, rt)
    if "loss" in cfg.extras:
        yield loss_row(cfg, rt)
    if cfg.step:  # last, since train.py changes global settings
        yield training_row(cfg, rt)


def show(row: Row) -> None:
    facts = [f"{key} {value}" for key, value in row.items() if key not in ("what", "cells", "near_share")]
    if "near_share" in row:
        facts.append(f"band share {row['near_share']:.0%}")
    print(f"\n{row['what']}: {', '.join(facts)}")
    first = next((name for name, cell in row["cells"].items() if cell != OUT_OF_MEMORY), "")
    for name, cell in row["cells"].items():
        text = cell
        if cell != OUT_OF_MEMORY:
            spread = f"({cell['min_ms']:.2f} to {cell['max_ms']:.2f})"
            ratio = cell["ms"] / row["cells"][first]["ms"]
            text = f"{cell['ms']:10.2f} ms {spread:22}{ratio:6.2f} x {first}{cell['peak_mb']:8.0f} MB"
            if "tokens_per_s" in cell:
                text += f"{cell['tokens_per_s']:10,} tokens/s"
        print(f"  {name:16}{text}", flush=True)


def main(argv: list[str]) -> dict[str, Any]:
    cfg = configure(BenchConfig, argv)
    require(not dispatch.interpreting(), "the interpreter's times mean nothing; unset TRITON_INTERPRET")
    rt = Runtime(cfg)
    facts = logs.environment(rt.device) | {"dtype": str(rt.dtype)}
    print(", ".join(f"{key} {value}" for key, value in facts.items()))
    print("Times are medians, with their range. Shapes are [B, H, T, D]. Memory is the peak above the inputs.")
    if rt.cuda:
        print("The op's times are the GPU's alone. Those of whole models include the host's.")
    if "trained" in cfg.regimes and not Path(cfg.out_dir, "ckpt.pt").exists():
        print(f"No trained regime: {cfg.out_dir} holds no run. Train one, or pass --out_dir.")
        cfg.regimes = [regime for regime in cfg.regimes if regime != "trained"]

    result: dict[str, Any] = {"environment": facts, "settings": asdict(cfg), "rows": []}
    limited = rt.device.type == "cpu" and sys.platform == "linux"
    with memory_limit(cfg.memory_gb) if limited else contextlib.nullcontext():
        for row in measure_rows(cfg, rt):
            show(row)
            result["rows"].append(row)
    if cfg.json:
        Path(cfg.json).write_text(json.dumps(result, indent=1) + "\n")
    return result


if __name__ == "__main__":
    run(main)
