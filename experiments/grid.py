"""Every experiment's settings. They are all spelt out, so that a new default or recipe changes nothing."""

import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

SEEDS = 1, 2, 3
TASK_RATES = 1.5e-3, 3e-3, 6e-3
TEXT_RATES = 2e-3, 5e-3, 1.2e-2
CONTEXTS = 64, 256, 1024, 4096, 16384
ENCODINGS = "cope", "abs", "rel", "rope", "alibi", "none"
RIVALS = "cope", "rel", "rope", "alibi"  # those that go beyond their training length

PINNED = dict(
    optimizer="muon", schedule="linear", flat_fraction=0.4, warmup_iters=20, min_lr=0, weight_decay=0,
    beta1=0.9, beta2=0.95, grad_clip=1, gradient_accumulation_steps=1, dropout=0, bias=False,
    length_correction=False,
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
    "npos 64, reach 256": dict(npos=64, cope_reach=256),
    "npos 64, reach 64": dict(npos=64, cope_reach=64),
    "sinusoidal table": dict(cope_kind="sinusoidal"),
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


def digest_of(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:8]


@dataclass
class Arm:
    """One row of a table: a search over `rates` on one seed, then all of `seeds` at the best rate."""

    table: str
    name: str
    train: dict[str, Any]
    measure: dict[str, Any] | None = None  # flags of eval.py; None: only views measure it
    seeds: tuple[int, ...] = SEEDS
    rates: tuple[float, ...] = TASK_RATES
    start: "Arm | None" = None  # trained first, with the same rate and seed, to give the initial weights
    search_seed: int = 1

    @property
    def settings(self) -> dict[str, Any]:
        return PINNED | self.train | {"lr_decay_iters": self.train["max_iters"]}

    @property
    def training_digest(self) -> str:
        return digest_of(self.settings, self.start.training_digest if self.start else None)

    @property
    def digest(self) -> str:
        """Changed settings make the stored numbers stale."""
        return digest_of(self.training_digest, self.measure)

    def folder(self, out_dir: str, rate: float, seed: int) -> Path:
        return Path(out_dir, self.table, f"{self.training_digest}-{rate}-{seed}")


@dataclass
class View:
    """A row that needs no training of its own: an arm's models at their best rate, measured in another way."""

    table: str
    name: str
    arm: Arm
    kind: Literal["contexts", "splits", "filler"]  # experiments/measures.py has a function for each
    sizes: tuple[int, ...]  # the contexts, each split's examples, or the lengths with filler
    changes: dict[str, Any] = field(default_factory=dict)  # to the model's options
    stretch: Literal["", "rope_factor", "rope_theta"] = ""  # the option that fits RoPE to each size

    @property
    def digest(self) -> str:
        return digest_of(self.arm.training_digest, self.kind, self.sizes, self.changes, self.stretch)


Row = Arm | View


def rows() -> list[Row]:
    return [*arms(), *views()]


def records(row: Row, results: Path) -> dict[tuple[float, int], dict[str, Any]]:
    """The row's stored runs, by learning rate and seed."""
    path = results / f"{row.table}.jsonl"
    stored = map(json.loads, path.read_text().splitlines()) if path.exists() else ()
    return {(record["rate"], record["seed"]): record for record in stored if record["settings"] == row.digest}


def best_rate(arm: Arm, results: Path) -> float | None:
    """None until the search is complete."""
    runs = records(arm, results)
    if any((rate, arm.search_seed) not in runs for rate in arm.rates):
        return None
    return min(arm.rates, key=lambda rate: runs[rate, arm.search_seed]["search_loss"])


def arms() -> list[Arm]:
    return [*task_arms(), *text_arms()]


def task_arms() -> list[Arm]:
    grid: list[Arm] = []

    def task(table: str, encodings: tuple[str, ...], examples: int, own: dict[str, dict], **train: Any) -> None:
        """`own` has the settings that only one encoding gets."""
        rates = train.pop("rates", TASK_RATES)
        for pos in encodings:
            settings = TASK | train | {"pos": pos} | own.get(pos.partition("+")[0], {})
            grid.append(Arm(table, pos, settings, {"examples": examples}, rates=rates))

    small = {"npos": 16}  # rows that training never reaches stay at zero, and mislead on the denser splits
    flipflop: dict[str, Any] = dict(task="flipflop", batch_size=8, max_iters=1000)
    task("flipflop", ENCODINGS, 500, {"cope": small}, **flipflop, task_size=128)
    # The rule is found only while examples are short, and at a high rate long ones undo it.
    flipflop |= dict(max_iters=2000, task_ramp=1900, flat_fraction=0, rates=(1e-3, 2e-3, 4e-3))
    task("flipflop_512", ("cope", "rope"), 300, {"cope": small}, **flipflop, task_size=512)
    copy: dict[str, Any] = dict(task="selective_copy", task_size=32, task_ramp=700, max_iters=1000)
    task("selective_copy", ENCODINGS, 200, {}, **copy)
    task("counting", ENCODINGS, 1000, {}, task="counting", task_size=64, task_pass=10, **small, max_iters=1500)
    words: dict[str, Any] = dict(task="word_count", task_size=4, task_ramp=700, max_iters=2000)
    task("word_count", ("cope", "cope+rope", "rope"), 500, {"cope": small}, **words, dataset="shakespeare_char")

    capped: dict[str, dict] = {"cope": small, "rel": {"rel_max": 47}}  # so that training reaches rel's last row too
    task("recall", RIVALS, 300, capped, task="recall", task_size=40, task_ramp=300, batch_size=32, max_iters=1500)
    argument: dict[str, Any] = dict(task="argument", task_size=6, max_iters=1000)
    task("argument", RIVALS, 500, capped, **argument)

    needle: dict[str, Any] = dict(task="needle", task_size=64, task_ramp=500, max_iters=800, batch_size=32, rel_max=31)
    for pos in *RIVALS, "none":
        train = TASK | small | needle | {"pos": pos}
        grid.append(Arm("needle_training", pos, train, None, (1, 2, 3, 4, 5), (2.5e-3, 5e-3, 1e-2), search_seed=0))

    for n in 1, 3, 5:
        train = TASK | small | dict(pos="cope", task="counting", task_size=512, task_pass=50, task_variables=n)
        train |= dict(task_ramp=1450, max_iters=1500)
        name = "cope, 1 variable" if n == 1 else f"cope, {n} variables"
        grid.append(Arm("counting_512", name, train, {"examples": 500}))

    train = TASK | copy | dict(pos="cope", npos=320)
    start = Arm("selective_copy_256", "32 letters", train)
    train = train | dict(task_size=256, task_ramp=0, batch_size=4, max_iters=2000)
    grid.append(Arm("selective_copy_256", "cope", train, {"examples": 100}, SEEDS[:1], (3e-3,), start))
    return grid


def text_arms() -> list[Arm]:
    grid, measure = [], {"max_tokens": 32768}
    for table, dataset in ("text", "shakespeare_char"), ("code", "stdlib"):
        train = TEXT | dict(dataset=dataset, max_iters=800)
        grid += [Arm(table, pos, train | {"pos": pos}, measure, rates=TEXT_RATES) for pos in (*RIVALS, "abs")]
    for pos in "rope", "cope":
        train = TEXT | dict(dataset="shakespeare_char", max_iters=800, pos=pos, qk_norm=True)
        grid.append(Arm("text", f"{pos}, qk_norm", train, measure, rates=TEXT_RATES))

    train = TEXT | dict(pos="cope", dataset="letters", n_layer=1, n_head=4, n_embd=32, block_size=32, npos=8)
    train |= dict(batch_size=24, beta2=0.99, max_iters=600)
    grid.append(Arm("letters_training", "cope", train, None, tuple(range(1, 9)), (1e-2,)))

    train = TEXT | dict(pos="cope", dataset="shakespeare_char", block_size=256, batch_size=3, max_iters=800)
    for name, change in VARIANTS.items():  # at one of the two rates that tie for CoPE on this text
        grid.append(Arm("variants", name, train | change, measure, SEEDS[:1], (1.2e-2,)))
    return grid


def views() -> list[View]:
    grid, arm = [], {(arm.table, arm.name): arm for arm in arms()}
    corrected = {"length_correction": True}
    ways: list[tuple[str, str, dict[str, Any]]] = [
        ("cope", "cope", {}),
        ("cope, corrected", "cope", dict(changes=corrected)),
        ("rel", "rel", {}),
        ("rel, corrected", "rel", dict(changes=corrected)),
        ("alibi", "alibi", {}),
        ("rope", "rope", {}),
        ("rope, larger theta", "rope", dict(stretch="rope_theta")),
        ("rope, YaRN", "rope", dict(stretch="rope_factor")),
        ("rope, window of 64", "rope", dict(changes={"window": 64})),
    ]
    for table in "text", "code":
        for name, pos, way in ways:
            sizes = CONTEXTS if pos == "cope" or name == "rel, corrected" else CONTEXTS[:-1]  # the last costs most
            grid.append(View(f"{table}_contexts", name, arm[table, pos], "contexts", sizes, **way))

    for name, pos, way in ways[:2]:
        grid.append(View("letters", name, arm["letters_training", pos], "filler", (32, 128, 512, 2048, 8192), **way))
        grid.append(View("argument_corrected", name, arm["argument", pos], "splits", (500, 500), **way))

    for name, pos, way in [*ways, ("none", "none", {})]:
        if name in ("cope", "cope, corrected", "rel, corrected", "alibi", "rope", "rope, YaRN", "none"):
            grid.append(View("needle", name, arm["needle_training", pos], "splits", (200, 10), **way))

    # A reach of 256 changes nothing in training on 256 tokens, so without it that model is the plain one.
    for name, variant, changes in [
        ("npos 64", "npos 64, reach 256", {"cope_reach": 0}),
        ("npos 64, reach 256", "npos 64, reach 256", {}),
        ("npos 64, reach 64", "npos 64, reach 64", {}),
        ("sinusoidal table", "sinusoidal table", {}),
    ]:
        grid.append(View("reach", name, arm["variants", variant], "contexts", CONTEXTS[1:-1], changes))
    return grid
