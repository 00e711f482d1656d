"""Every experiment's settings. They are all spelt out, so that a new default or recipe changes nothing."""

import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

SEEDS = 1, 2, 3  # the search for the learning rate uses the first
TASK_RATES = 1.5e-3, 3e-3, 6e-3
TEXT_RATES = 2e-3, 5e-3, 1.2e-2
LENGTHS = [64, 128, 256, 512, 1024]
ENCODINGS = "cope", "abs", "rel", "rope", "alibi", "none"

PINNED = dict(
    optimizer="muon", schedule="linear", flat_fraction=0.4, warmup_iters=20, min_lr=0, weight_decay=0,
    beta1=0.9, beta2=0.95, grad_clip=1, gradient_accumulation_steps=1, dropout=0, bias=False,
    device="cpu", dtype="float32", compile=False, eval_interval=10**6, eval_iters=1, log_interval=1,
)  # fmt: skip
TASK: dict[str, Any] = dict(n_layer=2, n_head=2, n_embd=64, init_std=0.05, npos=64, rel_max=127, batch_size=16)
TEXT: dict[str, Any] = dict(
    n_layer=2, n_head=3, n_embd=96, init_std=0.02, npos=16, rel_max=31, batch_size=12, block_size=64
)
VARIANTS: dict[str, dict[str, Any]] = {
    "npos 16": {},
    "npos 4": dict(npos=4),
    "npos 64": dict(npos=64),
    "uncapped": dict(npos=257),
    "separate gate keys": dict(cope_gate="separate"),
    "value gates": dict(cope_gate="values"),
    "a table per layer": dict(cope_shared=False),
    "position term / √d": dict(cope_scaled=True),
    "every 2nd layer": dict(cope_every=2),
    "cope+rope": dict(pos="cope+rope"),
    "cope+abs": dict(pos="cope+abs"),
    "cope+rel": dict(pos="cope+rel"),
    "CoPE-ALiBi": dict(cope_kind="alibi"),
    "CoPE-MLP": dict(cope_kind="mlp"),
    "rope": dict(pos="rope"),
}


@dataclass
class Arm:
    """One row of a table: a search over `rates` on the first seed, then the other seeds at the best rate."""

    table: str
    name: str
    train: dict[str, Any]
    measure: dict[str, Any] = field(default_factory=dict)  # for eval.py
    seeds: tuple[int, ...] = SEEDS
    rates: tuple[float, ...] = TASK_RATES
    start: "Arm | None" = None  # trained first, with the same rate and seed, to give the first weights

    @property
    def settings(self) -> dict[str, Any]:
        return PINNED | self.train | {"lr_decay_iters": self.train["max_iters"]}

    @property
    def evaluation(self) -> dict[str, Any]:
        """Absolute positions end at the training length."""
        return self.measure | (
            {"lengths": [self.train["block_size"]]} if "abs" in self.train["pos"] and "lengths" in self.measure else {}
        )

    @property
    def digest(self) -> str:
        """Changed settings make the stored numbers stale."""
        parts = [self.settings, self.evaluation, *([self.start.digest] if self.start else [])]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:8]

    def folder(self, out_dir: str, rate: float, seed: int) -> Path:
        return Path(out_dir, self.table, f"{self.digest}-{rate}-{seed}")


def records(arm: Arm, path: Path) -> list[dict[str, Any]]:
    lines = map(json.loads, path.read_text().splitlines()) if path.exists() else ()
    return [record for record in lines if record["settings"] == arm.digest]


def arms() -> list[Arm]:
    grid: list[Arm] = []

    def task(table: str, encodings: tuple[str, ...], examples: int, cope: dict[str, Any], **train: Any) -> None:
        rates = train.pop("rates", TASK_RATES)
        for pos in encodings:
            own = {"pos": pos} | (cope if "cope" in pos else {})
            grid.append(Arm(table, pos, TASK | train | own, {"examples": examples}, rates=rates))

    small = {"npos": 16}  # rows that training never reaches stay at zero, and mislead on the denser splits
    flipflop: dict[str, Any] = dict(task="flipflop", batch_size=8, max_iters=1000)
    task("flipflop", ENCODINGS, 500, small, **flipflop, task_size=128)
    # The rule is found only while examples are short, and at a high rate long ones undo it.
    flipflop |= dict(max_iters=2000, task_ramp=1900, flat_fraction=0, rates=(1e-3, 2e-3, 4e-3))
    task("flipflop_512", ("cope", "rope"), 300, small, **flipflop, task_size=512)
    copy: dict[str, Any] = dict(task="selective_copy", task_size=32, task_ramp=700, max_iters=1000)
    task("selective_copy", ENCODINGS, 200, {}, **copy)
    task("counting", ENCODINGS, 1000, {}, task="counting", task_size=64, task_pass=10, **small, max_iters=1500)
    words: dict[str, Any] = dict(task="word_count", task_size=4, task_ramp=700, max_iters=2000)
    task("word_count", ("cope", "cope+rope", "rope"), 500, small, **words, dataset="shakespeare_char")

    for n in 1, 3, 5:
        train = TASK | small | dict(pos="cope", task="counting", task_size=512, task_pass=50, task_variables=n)
        train |= dict(task_ramp=1450, max_iters=1500)
        grid.append(Arm("counting_512", f"cope, {n} variable" + "s" * (n > 1), train, {"examples": 500}))

    train = TASK | copy | dict(pos="cope", npos=320)
    start = Arm("selective_copy_256", "32 letters", train, {"examples": 1})
    train = train | dict(task_size=256, task_ramp=0, batch_size=4, max_iters=2000)
    grid.append(Arm("selective_copy_256", "cope", train, {"examples": 100}, SEEDS[:1], (3e-3,), start))

    for table, dataset in ("text", "shakespeare_char"), ("code", "stdlib"):
        train, measure = TEXT | dict(dataset=dataset, max_iters=800), dict(lengths=LENGTHS, max_tokens=32768)
        grid += [Arm(table, pos, train | {"pos": pos}, measure, rates=TEXT_RATES) for pos in ENCODINGS[:5]]

    for name, change in VARIANTS.items():  # at the rate that CoPE's search on this text chose
        train = TEXT | dict(pos="cope", dataset="shakespeare_char", block_size=256, batch_size=3, max_iters=800)
        lengths = [256] if name in ("uncapped", "cope+rel", "CoPE-MLP") else [256, 16384]
        grid.append(
            Arm("variants", name, train | change, dict(lengths=lengths, max_tokens=32768), SEEDS[:1], (1.2e-2,))
        )
    return grid
