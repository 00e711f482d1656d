"""Train a GPT with CoPE: the settings, the set-up and the whole loop, in that order.

python train.py                                  a demo that needs no data, network or GPU
python train.py config/shakespeare_char.py       a recipe; add --key=value to change it
torchrun --standalone --nproc_per_node=8 train.py config/train_gpt2.py
"""

import math
import signal
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, Literal

import torch
import torch._functorch.config
from torch._dynamo.exc import ShortenTraceback as CompilerError
from torch.nn.parallel import DistributedDataParallel as DDP

from nanocope.cli.errors import UserError, require, run
from nanocope.configurator import configure
from nanocope.data.loader import Dataset, stable_hash
from nanocope.data.tasks import Task, TaskOptions
from nanocope.model import GPT, GPTConfig, ModelOptions
from nanocope.training import checkpoint, logs, starting
from nanocope.training.muon import Muon
from nanocope.training.runtime import DeviceOptions, Runtime, out_of_memory
from nanocope.training.scoring import Batch, open_data, task_report, validate

__all__: list[str] = []
_DIVERGED = "the {} is not finite at step {}; the last checkpoint is kept. Try a lower learning_rate"


@dataclass(kw_only=True)
class TrainConfig(DeviceOptions, TaskOptions, ModelOptions):
    """python train.py [config/x.py ...] [--key=value ...]"""

    out_dir: str = "out"  # for ckpt.pt, best.pt and log.jsonl
    init_from: str = "scratch"  # or resume, auto (resume if possible), a checkpoint's path, or gpt2[-medium...]
    overwrite: bool = False  # start anew in an out_dir that holds a run
    dataset: str = "openwebtext"  # a folder of prepared data, or the NAME of data/NAME
    seed: int = 1337  # decides the first weights, the order of the data, and dropout

    batch_size: int = 12  # windows in a micro-batch
    gradient_accumulation_steps: int = 40  # micro-batches in a step, over all ranks
    max_iters: int = 600000  # updates to make
    optimizer: Literal["adamw", "muon"] = "adamw"  # or muon: on the blocks' matrices, with AdamW on the rest
    learning_rate: float = 6e-4  # its peak
    weight_decay: float = 0.1  # on matrices only
    beta1: float = 0.9  # AdamW's memory of the gradient
    beta2: float = 0.95  # and of its square
    grad_clip: float = 1.0  # the largest gradient norm; 0: no limit
    decay_lr: bool = True  # follow the schedule; False holds learning_rate throughout
    schedule: Literal["cosine", "linear"] = "cosine"  # the shape of the decay: cosine or linear
    warmup_iters: int = 2000  # the rate rises for so many steps,
    flat_fraction: float = 0.0  # stays flat until this share of lr_decay_iters,
    lr_decay_iters: int = 600000  # and falls until this step,
    min_lr: float = 6e-5  # to this rate

    eval_interval: int = 2000  # steps between evaluations, each followed by a save
    eval_iters: int = 200  # micro-batches in an evaluation
    eval_only: bool = False  # evaluate once, and write nothing
    always_save_checkpoint: bool = True  # False makes sample.py and eval.py read best.pt
    log_interval: int = 1  # steps between logged losses
    wandb_log: bool = False  # also log to Weights & Biases
    wandb_project: str = "owt"  # its project
    wandb_run_name: str = "gpt2"  # and the run's name there

    compile: bool | None = None  # use torch.compile; auto: on a GPU that it supports
    backend: str = "auto"  # for torchrun: nccl on GPUs, gloo on CPUs

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(1, "batch_size", "gradient_accumulation_steps", "task_size")
        self.at_least(1, "eval_interval", "eval_iters", "log_interval")
        self.at_least(0, "max_iters", "warmup_iters", "lr_decay_iters", "task_ramp", "task_pass")
        self.at_least(0, "learning_rate", "min_lr", "weight_decay", "grad_clip")
        self.below_one("beta1", "beta2", "flat_fraction")


def _learning_rate(cfg: TrainConfig, step: int) -> float:
    """The rate of the update that follows `step` earlier ones."""
    if not cfg.decay_lr:
        return cfg.learning_rate
    if step < cfg.warmup_iters:
        return cfg.learning_rate * (step + 1) / (cfg.warmup_iters + 1)
    if step >= cfg.lr_decay_iters:
        return cfg.min_lr
    start = max(cfg.warmup_iters, cfg.flat_fraction * cfg.lr_decay_iters)
    done = max(0, step - start) / (cfg.lr_decay_iters - start)
    left = 1 - done if cfg.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2
    return cfg.min_lr + left * (cfg.learning_rate - cfg.min_lr)


def _optimizers(model: GPT, cfg: TrainConfig) -> list[torch.optim.Optimizer]:
    linear = [m.weight for m in model.modules() if isinstance(m, torch.nn.Linear) and cfg.optimizer == "muon"]
    rest = [p for p in model.parameters() if all(p is not weight for weight in linear)]
    groups = [
        {"params": [p for p in rest if p.ndim >= 2], "weight_decay": cfg.weight_decay},
        {"params": [p for p in rest if p.ndim < 2], "weight_decay": 0.0},
    ]
    adamw = torch.optim.AdamW(groups, betas=(cfg.beta1, cfg.beta2), fused=rest[0].device.type in ("cuda", "cpu"))
    return [adamw, Muon(linear, cfg.weight_decay)] if linear else [adamw]


def _batch(data: Dataset | Task, cfg: TrainConfig, step: int, micro: int) -> Batch:
    """Inputs and targets (B, T), whichever rank asks."""
    first = (step * cfg.gradient_accumulation_steps + micro) * cfg.batch_size
    if isinstance(data, Task):
        grown = min(1, (step + 1) / (cfg.task_ramp + 1)) ** 2  # short examples are cheap, so linger there
        return data.batch("train", cfg.seed, range(first, first + cfg.batch_size), grown)
    windows = data.train.windows(cfg.block_size, cfg.seed, first, cfg.batch_size)
    return windows[:, :-1], windows[:, 1:]


@contextmanager
def _signals() -> Iterator[list[int]]:
    """Collect SIGTERM, Ctrl-C and a lost terminal, so that the loop can stop between two steps."""
    caught: list[int] = []
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGHUP") if hasattr(signal, name)]
    heeded = [n for n in numbers if n.name != "SIGHUP" or signal.getsignal(n) != signal.SIG_IGN]  # nohup
    before = {n: signal.signal(n, lambda number, _: caught.append(number)) for n in heeded}
    try:
        yield caught
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _train(cfg: TrainConfig, rt: Runtime, start: starting.Start, stack: ExitStack) -> None:
    out_dir, accumulation, state = Path(cfg.out_dir), cfg.gradient_accumulation_steps, start.state
    starting.check_ranks(rt, accumulation, state)
    say = print if rt.rank == 0 else lambda *_, **__: None

    # Data and model
    data = open_data(cfg, cfg.dataset, state)
    if isinstance(data, Task):
        cfg.block_size = data.longest
    else:
        data.check(cfg.block_size)
        cfg.dataset = str(data.folder.resolve())  # so that the run resumes from any folder
    vocab_size = data.tokenizer.vocab_size
    vocab_size += -vocab_size % 64 if vocab_size > 1024 else 0  # tensor cores like round sizes
    torch.manual_seed(stable_hash(f"{cfg.seed}"))
    model_keys = {f.name: getattr(cfg, f.name) for f in fields(ModelOptions)}
    model = GPT(GPTConfig(**model_keys, vocab_size=state.get("model_args", {}).get("vocab_size", vocab_size)))
    if state:
        starting.load_weights(model, state.pop("model"))
    model.to(rt.device)
    try:
        path, reason = cfg.attention_path(rt.device, rt.dtype)
    except ValueError as error:
        raise UserError(str(error)) from error
    if rt.rank == 0 and not cfg.eval_only:
        stack.enter_context(checkpoint.claim(out_dir, start.stamp))

    # Optimizers, and the state of a resumed run. Popping the loaded copies frees them.
    optimizers = _optimizers(model, cfg)
    scaler = torch.amp.GradScaler(rt.device.type, enabled=rt.dtype == torch.float16)
    resumed = "optimizers" in state
    progress: dict[str, Any] = {"iter_num": 0, "best_val_loss": math.inf, "log_size": 0, "id": uuid.uuid4().hex}
    if resumed:
        progress = {key: state[key] for key in progress}
        for optimizer, moments in zip(optimizers, state.pop("optimizers"), strict=True):
            optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})  # settings come from cfg
        if state["scaler"]:
            scaler.load_state_dict(state["scaler"])
    step = progress["iter_num"]

    compiled = rt.should_compile if cfg.compile is None else cfg.compile
    if rt.cuda:
        torch.set_float32_matmul_precision("high")  # TF32, as in nanoGPT
    torch._functorch.config.backward_pass_autocast = "off"  # backward runs outside autocast; tell the compiler
    ddp = DDP(model, device_ids=[rt.device] if rt.cuda else None) if rt.world > 1 else None
    forward = torch.compile(ddp or model) if compiled else ddp or model

    facts: dict[str, Any] = logs.environment(rt.device) | {"ranks": rt.world, "attention": path, "id": progress["id"]}
    say(f"model: {sum(p.numel() for p in model.parameters()) / 1e6:.2f}M parameters, pos={cfg.pos}")
    say(f"device: {rt.world} x {rt.device.type} ({facts['hardware']}), {rt.dtype}, compile={compiled}")
    say(f"attention: {path} ({reason})")
    say(f"tokens per step: {'up to ' * bool(cfg.task)}{accumulation * cfg.batch_size * cfg.block_size:,}")
    say(f"steps: {step:,} to {cfg.max_iters:,}, on {cfg.task or cfg.dataset}, into {out_dir}", flush=True)

    def evaluate() -> dict[str, float]:
        record = validate(model, data, cfg.eval_iters * cfg.batch_size, cfg.batch_size, rt)
        require(math.isfinite(record["val_loss"]), _DIVERGED.format("validation loss", step))
        return record

    def save(record: dict[str, float]) -> None:
        assert log
        best = {"model": model.state_dict(), "model_args": asdict(model.config), "iter_num": step}
        best |= {"config": asdict(cfg), "tokenizer": data.tokenizer.spec}
        latest = best | {"optimizers": [o.state_dict()["state"] for o in optimizers], "scaler": scaler.state_dict()}
        progress["log_size"] = log.sync()
        if record.get("val_loss", math.inf) < progress["best_val_loss"]:
            if not (out_dir / "ckpt.pt").exists():  # a kill must not leave a run that cannot resume
                checkpoint.save(out_dir / "ckpt.pt", progress | latest)
            checkpoint.save(out_dir / "best.pt", best)
            progress["best_val_loss"] = record["val_loss"]
        checkpoint.save(out_dir / "ckpt.pt", progress | latest)

    if cfg.eval_only or (resumed and step >= cfg.max_iters):
        record = evaluate()
        say(f"step {step}: val loss {record['val_loss']:.4f}")
        if isinstance(data, Task):
            say(task_report(model, data, record, rt))
        if not cfg.eval_only:
            say("This run is complete. To extend it, raise max_iters and lr_decay_iters.")
        return

    # The loop
    record = {} if resumed else evaluate()
    caught, stop, log = stack.enter_context(_signals()), 0.0, None
    if rt.rank == 0:
        if not resumed:
            starting.clear(out_dir)
        peak = logs.peak_flops(facts["hardware"]) if rt.dtype != torch.float32 else None
        speed_limit = peak and rt.world * peak / logs.flops_per_token(model)
        log = logs.Log(asdict(cfg), facts, step, progress["log_size"], speed_limit)
        stack.callback(log.close)
        if record:
            log.write(step, record)
        if cfg.max_iters == 0:
            save(record)

    while step < cfg.max_iters and not stop:
        started, total, seen = time.perf_counter(), torch.zeros((), device=rt.device), 0
        for micro in range(rt.rank, accumulation, rt.world):
            x, y = map(rt.put, _batch(data, cfg, step, micro))
            if cfg.dropout:  # like the batch, a function of the step: there is no random state to save
                torch.manual_seed(stable_hash(f"{cfg.seed} {step} {micro}"))
            # Reduce gradients after the last micro-batch only. DDP reads this switch in the forward pass.
            with ddp.no_sync() if ddp and micro + rt.world < accumulation else nullcontext():
                with rt.autocast():
                    loss = forward(x, y)[1]
                scaler.scale(loss * rt.world / accumulation).backward()  # DDP averages over the ranks
            total, seen = total + loss.detach() / accumulation, seen + x.numel()

        for optimizer in optimizers:
            scaler.unscale_(optimizer)
        own_norm = torch.nn.utils.clip_grad_norm_(model.parameters(), cfg.grad_clip or math.inf)
        loss, norm, tokens, stop = rt.sum(total, own_norm / rt.world, seen, len(caught))  # the one host sync
        overflow = not math.isfinite(norm) and scaler.get_scale() > 1  # routine in float16: skip the update
        require(math.isfinite(loss), _DIVERGED.format("loss", step + 1))
        require(math.isfinite(norm) or overflow, _DIVERGED.format("gradient", step + 1))
        rate = _learning_rate(cfg, step)
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = rate
            if not overflow:
                optimizer.step()
        scaler.update()
        model.zero_grad()
        step += 1

        record = {}
        if step % cfg.log_interval == 0 or step in (1, cfg.max_iters):
            record = {"loss": loss, "lr": rate, "tokens_per_s": tokens / (time.perf_counter() - started)}
        try:
            if step % cfg.eval_interval == 0 or step == cfg.max_iters:
                record |= evaluate()
            if log:
                log.write(step, record)
        except (OSError, RuntimeError):  # such as a closed pipe, or no memory: the update itself is sound
            stop = True
            raise
        finally:
            if log and (stop or "val_loss" in record):
                save(record)

    if log:
        log.close()
    rt.sum(0)  # torchrun kills every rank once one fails, so wait for the last save
    if step < cfg.max_iters:
        say(f"Stopped and saved at step {step}. Continue with --init_from=resume --out_dir={out_dir}")
        raise SystemExit(128 + (caught or [signal.SIGTERM])[0])
    if isinstance(data, Task):
        say(task_report(model, data, record, rt))


def main(argv: list[str]) -> None:
    start = starting.resolve(TrainConfig, argv)
    cfg = configure(TrainConfig, [], start.settings)
    rt, is_demo = Runtime(cfg), cfg.dataset == "stdlib" and not cfg.task
    with rt.joined(cfg.backend), ExitStack() as stack:
        if is_demo:
            demo.prepare()
        try:
            _train(cfg, rt, start, stack)
        except CompilerError as error:
            raise UserError(f"torch.compile failed ({str(error).splitlines()[0]}); pass --compile=False") from error
        except (RuntimeError, MemoryError) as error:
            require(
                not out_of_memory(error),
                f"out of memory. Lower batch_size ({cfg.batch_size}) and raise gradient_accumulation_steps "
                f"({cfg.gradient_accumulation_steps}) by the same factor, or pass --recompute",
            )
            raise
    if is_demo and rt.rank == 0 and not cfg.eval_only:
        demo.show(cfg.out_dir, cfg.device)


if __name__ == "__main__":
    run(main)
