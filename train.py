"""Train a GPT with CoPE: the options, the parts of a step, and then the whole loop.

python train.py                                  a demo that needs no data, network or GPU
python train.py config/shakespeare_char.py       a recipe; add --key=value to change it
torchrun --standalone --nproc_per_node=8 train.py config/train_gpt2.py
"""

import math
import signal
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from typing import Any, Literal

import torch
import torch._functorch.config
from torch import Tensor
from torch._dynamo.exc import ShortenTraceback as CompilerError
from torch.nn.parallel import DistributedDataParallel as DDP

from nanocope import sample
from nanocope.analysis.probe import gate_figures
from nanocope.cli import checks
from nanocope.cli.errors import UserError, require, run
from nanocope.configurator import PathText, configure
from nanocope.data.loader import stable_hash
from nanocope.data.mixture import Mixture
from nanocope.model import GPT, ModelOptions
from nanocope.tasks.synthetic import Task, TaskOptions
from nanocope.training import demo
from nanocope.training.feeding import fingerprint, first_window, open_data
from nanocope.training.muon import Muon
from nanocope.training.parallel import Loss, check_ranks
from nanocope.training.recorder import announce, recording
from nanocope.training.runtime import DeviceOptions, Runtime, if_out_of_memory, stop_signals
from nanocope.training.scoring import task_report, validate
from nanocope.training.start import Start, resolve
from nanocope.training.state import RunState, build_model

DIVERGED = "the {} is not finite at step {}; the last checkpoint is kept. Try a lower learning_rate"


@dataclass(kw_only=True)
class TrainConfig(DeviceOptions, TaskOptions, ModelOptions):
    """python train.py [config/x.py ...] [--key=value ...]"""

    # Where from, and where to
    out_dir: PathText = "out"  # for ckpt.pt, best.pt and log.jsonl
    init_from: PathText = "scratch"  # or resume, auto (resume if possible), a checkpoint's path, gpt2, hf:NAME
    from_step: int | None = None  # with resume: go back to the state that keep_interval kept; auto: the latest
    overwrite: bool = False  # start anew in an out_dir that holds a run
    dataset: PathText = "openwebtext"  # a folder of prepared data, the NAME of data/NAME, or code:3,text:1
    seed: int = 1337  # decides the initial weights, the order of the data, and dropout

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
        super().__post_init__()
        checks.at_least(self, 1, "batch_size", "gradient_accumulation_steps", "sequence_parallel", "task_size")
        checks.at_least(self, 1, "eval_interval", "eval_iters", "log_interval")
        checks.at_least(self, 0, "max_iters", "warmup_iters", "lr_decay_iters", "keep_interval")
        checks.at_least(self, 0, "learning_rate", "min_lr", "weight_decay", "grad_clip", "task_ramp", "task_pass")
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


def take(parameters: dict[str, Tensor], wanted: Callable[[str, Tensor], bool]) -> list[Tensor]:
    """Remove the wanted parameters and return them, so that each lands in one group."""
    return [parameters.pop(name) for name, p in list(parameters.items()) if wanted(name, p)]


def parameter_groups(parameters: dict[str, Tensor], cfg: TrainConfig) -> list[dict[str, Any]]:
    """A group may have its own "lr", which is its peak."""
    return [
        {"params": take(parameters, lambda name, p: p.ndim >= 2), "weight_decay": cfg.weight_decay},
        {"params": list(parameters.values()), "weight_decay": 0.0},  # norms and biases
    ]


def make_optimizers(model: GPT, cfg: TrainConfig) -> list[torch.optim.Optimizer]:
    parameters: dict[str, Tensor] = dict(model.named_parameters())
    fused = model.head_weight.device.type in ("cuda", "cpu")
    adamw: dict[str, Any] = dict(lr=cfg.learning_rate, betas=(cfg.beta1, cfg.beta2), fused=fused)
    optimizers: list[torch.optim.Optimizer]
    if cfg.optimizer == "adamw":
        optimizers = [torch.optim.AdamW(parameter_groups(parameters, cfg), **adamw)]
    elif cfg.optimizer == "muon":
        matrices = take(parameters, lambda name, p: name.startswith("h.") and name.endswith(".weight") and p.ndim == 2)
        muon = Muon(matrices, cfg.learning_rate, cfg.weight_decay)
        optimizers = [torch.optim.AdamW(parameter_groups(parameters, cfg), **adamw), muon]
    else:
        raise UserError(f"optimizer must be adamw, muon or a new branch of make_optimizers, not {cfg.optimizer!r}")
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["peak_lr"] = group["lr"]
    return optimizers


def wrap_loss(model: GPT, cfg: TrainConfig, rt: Runtime) -> Any:
    """A module from inputs and targets to the loss, under DDP and torch.compile where they apply."""
    if rt.cuda:
        torch.set_float32_matmul_precision("high")  # TF32, as in nanoGPT
    torch._functorch.config.backward_pass_autocast = "off"  # backward runs outside autocast; tell the compiler
    loss: Any = Loss(model, cfg.sequence_parallel)
    if rt.world > 1:
        loss = DDP(loss, device_ids=[rt.device] if rt.cuda else None)
    return torch.compile(loss) if compiles(cfg, rt) else loss


def compiles(cfg: TrainConfig, rt: Runtime) -> bool:
    if cfg.compile is None:
        return rt.should_compile and cfg.sequence_parallel == 1
    return cfg.compile


def micro_batches(
    data: Mixture | Task, state: RunState, cfg: TrainConfig, rt: Runtime
) -> Iterator[tuple[Tensor, Tensor]]:
    """This rank's inputs and targets (B, T) for the next step. They depend on the seed, not on the ranks."""
    replica, part = divmod(rt.rank, cfg.sequence_parallel)
    for micro in range(replica, cfg.gradient_accumulation_steps, rt.world // cfg.sequence_parallel):
        first = state.windows + micro * cfg.batch_size
        if isinstance(data, Task):
            grown = min(1, (state.step + 1) / (cfg.task_ramp + 1)) ** 2  # short examples are cheap, so linger there
            x, y = data.batch("train", cfg.seed, range(first, first + cfg.batch_size), grown)
        else:
            windows = data.windows(cfg.block_size, cfg.seed, first, cfg.batch_size)  # (B, T + 1)
            x, y = windows[:, :-1], windows[:, 1:]
        if cfg.dropout:  # like the batch, a function of the step: there is no random state to save
            torch.manual_seed(stable_hash(f"{cfg.seed} {state.step} {micro}") ^ part)
        yield rt.to_device(x), rt.to_device(y)


def train_step(
    loss_of: Any,
    batches: Iterable[tuple[Tensor, Tensor]],
    state: RunState,
    cfg: TrainConfig,
    rt: Runtime,
    signals: Sequence[int] = (),
) -> tuple[dict[str, float], bool]:
    """One update. Returns its figures for the log, and whether any rank has had a signal to stop."""
    started, scaler = time.perf_counter(), state.scaler
    replicas = rt.world // cfg.sequence_parallel
    own_batches = cfg.gradient_accumulation_steps // replicas

    # Forward and backward. DDP averages the gradients over the ranks, after the last micro-batch only.
    own_loss, own_tokens = torch.zeros((), device=rt.device), 0
    for number, (x, y) in enumerate(batches, 1):
        with loss_of.no_sync() if rt.world > 1 and number < own_batches else nullcontext():
            with rt.autocast():
                micro_loss = loss_of(x, y) / own_batches
            scaler.scale(micro_loss).backward()
        own_loss += micro_loss.detach()
        own_tokens += x.numel() // cfg.sequence_parallel

    # Clip the gradients, and meet the other ranks. This is the step's one wait for the device.
    for optimizer in state.optimizers:
        scaler.unscale_(optimizer)
    own_norm = torch.nn.utils.clip_grad_norm_(state.model.parameters(), cfg.grad_clip or math.inf)
    loss, grad_norm, tokens, stops = rt.sum(own_loss / rt.world, own_norm / rt.world, own_tokens, len(signals))
    overflow = not math.isfinite(grad_norm) and scaler.get_scale() > 1  # routine in float16: skip the update
    require(math.isfinite(loss), DIVERGED.format("loss", state.step + 1))
    require(math.isfinite(grad_norm) or overflow, DIVERGED.format("gradient", state.step + 1))

    # Update the weights.
    multiplier = lr_multiplier(cfg, state.step)
    for optimizer in state.optimizers:
        for group in optimizer.param_groups:
            group["lr"] = group["peak_lr"] * multiplier
        if not overflow:
            optimizer.step()
    scaler.update()
    state.model.zero_grad()
    state.step += 1
    state.windows += cfg.gradient_accumulation_steps * cfg.batch_size

    figures = {"loss": loss, "lr": cfg.learning_rate * multiplier, "grad_norm": grad_norm}
    figures["tokens_per_s"] = tokens / (time.perf_counter() - started)
    return figures, stops > 0


def evaluate(state: RunState, data: Mixture | Task, cfg: TrainConfig, rt: Runtime) -> dict[str, float]:
    figures = validate(state.model, data, cfg.eval_iters * cfg.batch_size, cfg.batch_size, rt)
    require(math.isfinite(figures["val_loss"]), DIVERGED.format("validation loss", state.step))
    with rt.autocast():
        return figures | gate_figures(state.model, rt.to_device(first_window(data, cfg.block_size)))


def train(cfg: TrainConfig, start: Start, rt: Runtime) -> None:
    # The data
    data = open_data(cfg, cfg.dataset, start.saved)
    if isinstance(data, Task):
        cfg.block_size = data.longest
    else:
        data.check(cfg.block_size)
        cfg.dataset = data.absolute_name  # so that the run resumes from any folder

    # The model and its optimizers, new or from a checkpoint
    torch.manual_seed(stable_hash(str(cfg.seed)))
    model = build_model(cfg, data, start.saved).to(rt.device)
    scaler = torch.amp.GradScaler(rt.device.type, enabled=rt.dtype == torch.float16)
    state = RunState(model, make_optimizers(model, cfg), scaler, asdict(cfg), data.tokenizer.spec, fingerprint(data))
    if start.resumed_from:
        start.notes += state.resume(start.saved)
    check_ranks(state, rt)
    loss_of = wrap_loss(model, cfg, rt)
    facts = announce(state, start.notes, compiles(cfg, rt), rt)

    # Nothing to train: evaluate, and write nothing.
    is_complete = start.resumed_from and state.step >= cfg.max_iters and not state.owes_evaluation
    if cfg.eval_only or is_complete:
        evaluation = evaluate(state, data, cfg, rt)
        rt.say(f"step {state.step}: val loss {evaluation['val_loss']:.4f}")
        report_task(model, data, evaluation, rt)
        if not cfg.eval_only:
            rt.say("This run is complete. To extend it, raise max_iters and lr_decay_iters.")
        return

    with recording(state, data, start, facts, rt) as recorder:
        # A new run's starting point, or the step at which an evaluation failed
        evaluation = {}
        if not start.resumed_from or state.owes_evaluation:
            evaluation = evaluate(state, data, cfg, rt)
            recorder.log({}, evaluation)
            if cfg.max_iters == 0 or state.owes_evaluation:
                state.owes_evaluation = False
                recorder.save(evaluation)

        # The loop. A signal ends it between two steps.
        with stop_signals() as signals:
            stop = False
            while state.step < cfg.max_iters and not stop:
                batches = micro_batches(data, state, cfg, rt)
                figures, stop = train_step(loss_of, batches, state, cfg, rt, signals)
                is_last = state.step == cfg.max_iters
                is_logged = state.step % cfg.log_interval == 0 or state.step == 1 or is_last
                is_evaluated = state.step % cfg.eval_interval == 0 or is_last

                # Evaluate and log. If that fails, as on a closed pipe, the update is still worth saving.
                evaluation = {}
                try:
                    if is_evaluated:
                        evaluation = evaluate(state, data, cfg, rt)
                    recorder.log(figures if is_logged else {}, evaluation)
                except (OSError, RuntimeError, MemoryError):
                    state.owes_evaluation = is_evaluated and not evaluation
                    recorder.save(evaluation)
                    raise

                if is_evaluated or state.is_kept or stop:
                    recorder.save(evaluation)
            rt.barrier()  # torchrun kills every rank once one fails, so wait for the last save

    if state.step < cfg.max_iters:
        rt.say(f"Stopped and saved at step {state.step}. Continue with --init_from=resume --out_dir={cfg.out_dir}")
        raise SystemExit(128 + (signals[0] if signals else signal.SIGTERM))
    report_task(model, data, evaluation, rt)


def report_task(model: GPT, data: Mixture | Task, evaluation: dict[str, float], rt: Runtime) -> None:
    if isinstance(data, Task):
        rt.say(task_report(model, data, evaluation, rt))


def memory_advice(cfg: TrainConfig) -> str:
    if cfg.batch_size > 1:
        remedy = (
            f"Lower batch_size ({cfg.batch_size}) and raise gradient_accumulation_steps "
            f"({cfg.gradient_accumulation_steps}) by the same factor"
        )
    elif cfg.task:
        remedy = "Lower task_size"
    else:
        remedy = "Lower block_size, or split each window over more GPUs with sequence_parallel"
    return f"out of memory. {remedy}" if cfg.recompute else f"out of memory. {remedy}, or pass --recompute"


def prepare_demo_data() -> None:
    from nanocope.data import prepare_code  # other runs do without its imports

    with demo.data_lock():
        if not (demo.FOLDER / "meta.json").exists():
            prepare_code.main([f"--out_dir={demo.FOLDER}", "--tokenizer=byte"])


def main(argv: list[str]) -> None:
    start = resolve(TrainConfig, argv)
    cfg = configure(TrainConfig, [], start.options)
    rt = Runtime(cfg)
    is_demo = cfg.dataset == demo.FOLDER.name and not cfg.task
    with rt.joined(cfg.backend):
        if is_demo:
            prepare_demo_data()
        try:
            with if_out_of_memory(memory_advice(cfg)):
                train(cfg, start, rt)
        except CompilerError as error:
            raise UserError(f"torch.compile failed ({str(error).splitlines()[0]}); pass --compile=False") from error
    if is_demo and rt.rank == 0 and not cfg.eval_only:
        print("\nA sample:\n")
        sample.main([f"--out_dir={cfg.out_dir}", f"--device={cfg.device}", *demo.SAMPLE_FLAGS])
        print(demo.next_steps(cfg.out_dir))


if __name__ == "__main__":
    run(main)
