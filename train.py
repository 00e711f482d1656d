"""Train a GPT with CoPE: the options, the parts of a step, and then the whole loop.

python train.py                                  a demo that needs no data, network or GPU
python train.py config/shakespeare_char.py       a recipe; add --key=value to change it
torchrun --standalone --nproc_per_node=8 train.py config/train_gpt2.py
"""

import math
import re
import signal
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from nanocope.cli import checks
from nanocope.cli.errors import UserError, quote, require, run
from nanocope.configurator import PathText, configure
from nanocope.model import GPT, ModelOptions
from nanocope.training.feeding import Data, TaskOptions, open_training_data
from nanocope.training.gates import gate_figures
from nanocope.training.logs import announce
from nanocope.training.muon import Muon
from nanocope.training.run_folder import recording
from nanocope.training.runtime import DeviceOptions, Runtime, if_compiling_fails, if_out_of_memory, stop_signals
from nanocope.training.start import resolve
from nanocope.training.state import RunState, Start, build_model

DIVERGED = "the {} is not finite at step {}; the last checkpoint is kept. Try a lower learning_rate"
OUT_OF_MEMORY = (
    "out of memory. Halve batch_size and double gradient_accumulation_steps, which makes the same updates.\n"
    "If that is not enough, pass --recompute, or lower block_size (or task_size), npos, n_layer or n_embd"
)


@dataclass(kw_only=True)
class TrainConfig(DeviceOptions, TaskOptions, ModelOptions):
    """python train.py [config/x.py ...] [--key=value ...]"""

    # Where from, and where to
    out_dir: PathText = "out"  # for ckpt.pt, best.pt and log.jsonl
    init_from: PathText = "scratch"  # or resume, auto (resume if possible), a checkpoint's path, gpt2, hf:NAME
    from_step: int | None = None  # with resume: go back to the state that keep_interval kept; auto: the latest
    overwrite: bool = False  # start anew in an out_dir that holds a run, which is deleted once this one is complete
    dataset: PathText = "openwebtext"  # a folder of prepared data, the NAME of data/NAME, or code:3,text:1
    seed: int = 1337  # decides the initial weights, the order of the data, and all other randomness

    # A step
    batch_size: int = 12  # windows in a micro-batch
    gradient_accumulation_steps: int = 40  # micro-batches in a step, over all ranks
    sequence_parallel: int = 1  # ranks that share each window
    optimizer: str = "adamw"  # or muon: on the blocks' matrices, with AdamW on the rest
    weight_decay: float = 0.1  # on matrices only
    beta1: float = 0.9  # AdamW's memory of the gradient
    beta2: float = 0.95  # and of its square
    grad_clip: float = 1.0  # the largest gradient norm; 0: no limit

    # The schedule
    max_iters: int = 600000  # updates to make
    learning_rate: float = 6e-4  # its peak
    decay_lr: bool = True  # follow the schedule; False holds learning_rate throughout
    schedule: Literal["cosine", "linear"] = "cosine"  # the shape of the decay: cosine or linear
    warmup_iters: int = 2000  # the learning rate rises for so many steps,
    flat_fraction: float = 0.0  # stays flat until this share of lr_decay_iters,
    lr_decay_iters: int = 600000  # and falls until this step,
    min_lr: float = 6e-5  # to this value

    # Evaluating, saving and logging
    eval_interval: int = 2000  # steps between evaluations, each followed by a save
    eval_iters: int = 200  # micro-batches in an evaluation
    eval_only: bool = False  # evaluate once, and write nothing
    always_save_checkpoint: bool = True  # False makes sample.py and eval.py read best.pt
    keep_interval: int = 0  # also keep the whole state every so many steps, as step-N.pt; 0: never
    log_interval: int = 1  # steps between logged losses
    wandb_log: bool = False  # also log to Weights & Biases
    wandb_project: str = "owt"  # its project
    wandb_run_name: str = "gpt2"  # and the run's name there

    compile: bool | None = None  # use torch.compile; auto: on a GPU that it supports, without sequence_parallel
    backend: str = "auto"  # for torchrun: nccl on GPUs, gloo on CPUs

    def __post_init__(self) -> None:
        ModelOptions.__post_init__(self)
        TaskOptions.__post_init__(self)
        checks.at_least(self, 1, "batch_size", "gradient_accumulation_steps", "sequence_parallel")
        checks.at_least(self, 1, "eval_interval", "eval_iters", "log_interval")
        checks.at_least(self, 0, "max_iters", "warmup_iters", "lr_decay_iters", "keep_interval")
        checks.at_least(self, 0, "learning_rate", "min_lr", "weight_decay", "grad_clip")
        checks.at_most(self, 2**16, "batch_size", "gradient_accumulation_steps")
        checks.below_one(self, "beta1", "beta2", "flat_fraction")


def lr_multiplier(cfg: TrainConfig, step: int) -> float:
    """The share of its peak learning rate that each group has after `step` updates."""
    if not cfg.decay_lr:
        return 1.0
    if step < cfg.warmup_iters:
        return (step + 1) / (cfg.warmup_iters + 1)
    floor = cfg.min_lr / cfg.learning_rate if cfg.learning_rate else 0.0
    if step >= cfg.lr_decay_iters:
        return floor
    decay_start = max(cfg.warmup_iters, cfg.flat_fraction * cfg.lr_decay_iters)
    done = max(0, step - decay_start) / (cfg.lr_decay_iters - decay_start)
    left = 1 - done if cfg.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2
    return floor + left * (1 - floor)


def parameter_groups(parameters: dict[str, Tensor], cfg: TrainConfig) -> list[dict[str, Any]]:
    """A group may have its own "lr", which is its peak."""
    return [
        {"params": [p for p in parameters.values() if p.ndim >= 2], "weight_decay": cfg.weight_decay},
        {"params": [p for p in parameters.values() if p.ndim < 2], "weight_decay": 0.0},  # norms and biases
    ]


def make_optimizers(model: GPT, cfg: TrainConfig) -> list[torch.optim.Optimizer]:
    parameters: dict[str, Tensor] = dict(model.named_parameters())
    fused = model.wte.weight.device.type in ("cuda", "cpu")
    adamw: dict[str, Any] = dict(lr=cfg.learning_rate, betas=(cfg.beta1, cfg.beta2), fused=fused)
    optimizers: list[torch.optim.Optimizer]
    if cfg.optimizer == "adamw":
        optimizers = [torch.optim.AdamW(parameter_groups(parameters, cfg), **adamw)]
    elif cfg.optimizer == "muon":
        linear = [name for name, p in parameters.items() if re.fullmatch(r"h\..*\.weight", name) and p.ndim == 2]
        rest = {name: p for name, p in parameters.items() if name not in linear}
        muon = Muon([parameters[name] for name in linear], cfg.learning_rate, cfg.weight_decay)
        optimizers = [torch.optim.AdamW(parameter_groups(rest, cfg), **adamw), muon]
    else:
        raise UserError(f"optimizer must be adamw, muon or a new branch of make_optimizers, not {cfg.optimizer!r}")
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["peak_lr"] = group["lr"]
    return optimizers


def compiles(cfg: TrainConfig, rt: Runtime) -> bool:
    if cfg.compile is None:
        return rt.gpu is not None and rt.gpu.can_compile and cfg.sequence_parallel == 1
    return cfg.compile


def wrap(model: GPT, cfg: TrainConfig, rt: Runtime) -> Any:
    """The model under DDP and torch.compile, where they apply."""
    wrapped: Any = model
    if rt.cuda:
        torch.set_float32_matmul_precision("high")  # TF32, as in nanoGPT
    if rt.world > 1:
        from nanocope.training import parallel

        wrapped = parallel.distribute(model, rt)
    if compiles(cfg, rt):
        wrapped = torch.compile(wrapped)
        torch._functorch.config.backward_pass_autocast = "off"  # our backward runs outside autocast
    return wrapped


def micro_batches(
    data: Data, split: Callable | None, state: RunState, cfg: TrainConfig, rt: Runtime
) -> Iterator[tuple]:
    """This rank's inputs and targets (B, T) for the next step. They depend on the seed, not on the ranks."""
    replica, replicas = rt.rank // cfg.sequence_parallel, rt.world // cfg.sequence_parallel
    for micro in range(replica, cfg.gradient_accumulation_steps, replicas):
        x, y = data.training_batch(cfg.seed, state.windows + micro * cfg.batch_size, cfg.batch_size, state.step)
        rt.seed(f"{cfg.seed} {state.step} {micro}")  # so there is no random state to save
        batch = rt.to_device(x), rt.to_device(y)
        yield split(*batch) if split else batch


def train_step(
    model: Any, batches: Iterable[tuple], state: RunState, cfg: TrainConfig, rt: Runtime, signals: Sequence[int] = ()
) -> tuple[dict[str, float], bool]:
    """One update of the wrapped model. Returns its figures for the log, and whether any rank was told to stop."""
    started, scaler = time.perf_counter(), state.scaler
    own_batches = cfg.gradient_accumulation_steps * cfg.sequence_parallel // rt.world

    # Forward and backward. DDP averages the gradients over the ranks, after the last micro-batch only.
    own: dict[str, Tensor] = {}  # this rank's figures, still on the device
    own_tokens = 0
    for number, batch in enumerate(batches, 1):
        with model.no_sync() if rt.world > 1 and number < own_batches else nullcontext():
            with rt.autocast():
                losses, loss = model(*batch, return_logits=False)
            scaler.scale(loss / own_batches).backward()
        for name, value in losses.items():
            own[name] = own.get(name, 0) + value / own_batches
        own_tokens += batch[0].numel()

    # Clip the gradients, and meet the other ranks. This is the step's one wait for the device.
    for optimizer in state.optimizers:
        scaler.unscale_(optimizer)
    own["grad_norm"] = torch.nn.utils.clip_grad_norm_(state.model.parameters(), cfg.grad_clip or math.inf)
    figures = rt.mean(own, tokens=own_tokens, stop=len(signals))
    tokens, stop = rt.world * figures.pop("tokens"), figures.pop("stop") > 0
    state.is_sound, is_finite = False, math.isfinite(figures["grad_norm"])
    require(
        all(math.isfinite(figures[name]) for name in figures.keys() - {"grad_norm"}),
        DIVERGED.format("loss", state.step + 1),
    )
    require(is_finite or scaler.get_scale() > 1, DIVERGED.format("gradient", state.step + 1))

    # Update the weights, unless float16 has overflowed. That is routine, and only lowers the scale.
    multiplier = lr_multiplier(cfg, state.step)
    for optimizer in state.optimizers:
        for group in optimizer.param_groups:
            group["lr"] = group["peak_lr"] * multiplier
        if is_finite:
            optimizer.step()
    scaler.update()
    state.model.zero_grad()
    state.step += 1
    state.windows += cfg.gradient_accumulation_steps * cfg.batch_size
    state.is_sound = True

    figures["lr"] = cfg.learning_rate * multiplier
    figures["tokens_per_s"] = tokens / (time.perf_counter() - started)
    return figures, stop


def evaluate(state: RunState, data: Data, cfg: TrainConfig, rt: Runtime) -> dict[str, float]:
    figures = data.validate(state.model, cfg.eval_iters * cfg.batch_size, cfg.batch_size, rt)
    state.is_sound = math.isfinite(figures["val_loss"])
    require(state.is_sound, DIVERGED.format("validation loss", state.step))
    return figures | gate_figures(state.model, data.first_window(), rt)


def train(cfg: TrainConfig, start: Start, rt: Runtime) -> None:
    # The data, the model and its optimizers, new or from a checkpoint
    data = open_training_data(cfg, start.saved)
    rt.seed(str(cfg.seed))
    model = build_model(cfg, data, start, rt)
    optimizers = make_optimizers(model, cfg)
    state = RunState(model, optimizers, rt.scaler(), asdict(cfg), data.tokenizer.spec, data.fingerprint())
    if start.saved:
        from nanocope.training import resuming

        resuming.take_state(state, start)
    split = None
    if rt.world > 1 or cfg.sequence_parallel > 1:
        from nanocope.training import ranks

        split = ranks.share_work(state, rt)
    wrapped = wrap(model, cfg, rt)
    facts = announce(state, start.notes, compiles(cfg, rt), rt)

    # With nothing to train, evaluate and write nothing.
    if cfg.eval_only or (start.resumed_from and state.step >= cfg.max_iters):
        evaluation = evaluate(state, data, cfg, rt)
        rt.say(f"step {state.step}: val loss {evaluation['val_loss']:.4f}")
        rt.say(data.report(model, evaluation, rt))
        if not cfg.eval_only:
            rt.say("This run is complete. To extend it, raise max_iters and lr_decay_iters.")
        return

    with recording(state, data, start, facts, rt) as recorder:
        if not start.resumed_from:
            evaluation = evaluate(state, data, cfg, rt)
            recorder.log({}, evaluation)
            if cfg.max_iters == 0:
                recorder.save()

        # The loop. A signal ends it after the step at hand.
        with stop_signals() as signals:
            stop = False
            while state.step < cfg.max_iters and not stop:
                batches = micro_batches(data, split, state, cfg, rt)
                figures, stop = train_step(wrapped, batches, state, cfg, rt, signals)
                is_last = state.step == cfg.max_iters
                is_logged = state.step % cfg.log_interval == 0 or state.step == 1 or is_last
                is_evaluated = state.step % cfg.eval_interval == 0 or is_last

                evaluation = evaluate(state, data, cfg, rt) if is_evaluated else {}
                recorder.log(figures if is_logged else {}, evaluation)
                if is_evaluated or state.is_kept or stop:
                    recorder.save()

    rt.gather(None)  # torchrun kills every rank once one has failed, so all wait for the save
    if state.step < cfg.max_iters:
        way_on = f"--init_from=resume --out_dir={quote(state.config['out_dir'])}"
        rt.say(f"Stopped and saved at step {state.step}. Continue with {way_on}")
        raise SystemExit(128 + (signals[0] if signals else signal.SIGTERM))
    rt.say(data.report(model, evaluation, rt))


def main(argv: list[str]) -> None:
    start = resolve(TrainConfig, argv)
    cfg = configure(TrainConfig, [], start.options)
    rt = Runtime(cfg)
    with rt.joined(cfg.backend), if_compiling_fails(), if_out_of_memory(OUT_OF_MEMORY):
        train(cfg, start, rt)


if __name__ == "__main__":
    run(main)
