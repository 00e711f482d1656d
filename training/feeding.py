"""What a run trains on. Prepared text, a task and the demo all offer the members of `Text`."""

import hashlib
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from nanocope.cli import checks
from nanocope.data.mixture import open_mixture
from nanocope.data.tokenization import from_spec
from nanocope.model import GPT
from nanocope.training import scoring
from nanocope.training.runtime import Runtime

if TYPE_CHECKING:
    from nanocope.tasks.task import Task

Data: TypeAlias = "Text | Task"
DEMO_DATASET = "stdlib"


@dataclass(kw_only=True)
class TaskOptions:
    task: str = ""  # in place of text: flipflop, selective_copy, counting, word_count, recall, argument or needle
    task_size: int = 64  # for each of those: tokens, letters, operations, sentences, assignments, arguments, tokens
    task_ramp: int = 0  # training examples grow to their full size over this many steps
    task_variables: int = 1  # counting: variables, 1 to 5
    task_pass: int = 50  # counting: the weight of pass, beside 1 for a reset and 7 for an increment

    def __post_init__(self) -> None:
        checks.at_least(self, 1, "task_size")
        checks.at_most(self, 2**20, "task_size")
        checks.at_least(self, 0, "task_ramp", "task_pass")


class Text:
    """One or more folders of prepared data, cut into windows."""

    def __init__(self, config: dict[str, Any]) -> None:
        self.mixture = open_mixture(config["dataset"])
        self.tokenizer = self.mixture.tokenizer
        self.longest = self.longest_trained = config.get("block_size", 0)  # tokens in a row

    def training_batch(self, seed: int, first: int, count: int, step: int) -> tuple[np.ndarray, np.ndarray]:
        """Inputs and targets (count, T), from window number `first` of an endless stream."""
        windows = self.mixture.windows(self.longest, seed, first, count)  # (count, T + 1)
        return windows[:, :-1], windows[:, 1:]

    def first_window(self) -> np.ndarray:
        """Inputs (1, T) from the validation data, the same every time."""
        return self.mixture.parts[0].dataset.val.read(0, self.longest)[None]

    def validate(self, model: GPT, count: int, batch_size: int, rt: Runtime) -> dict[str, float]:
        return scoring.validate(model, self.mixture, count, batch_size, rt)

    def report(self, model: GPT, evaluation: dict[str, float], rt: Runtime) -> str:
        """What to say at the end of a run."""
        return ""

    def fingerprint(self) -> str:
        """A hash that follows the data's content, not its place. It reads only a sample."""
        digest = hashlib.sha256()
        for part in self.mixture.parts:
            for tokens in part.dataset.train, part.dataset.val:
                digest.update(f"{self.mixture.share(part)} {len(tokens)}".encode())
                for start in range(0, len(tokens), max(1024, len(tokens) // 64)):
                    digest.update(tokens.read(start, min(start + 1024, len(tokens))).tobytes())
        return digest.hexdigest()[:16]


def open_data(config: dict[str, Any], saved: dict[str, Any] | None = None) -> Data:
    """The data that these options name. It must have the tokenizer of the checkpoint `saved`, if there is one."""
    data: Data
    if config.get("task"):
        from nanocope.tasks import open_task

        data = open_task(config)
    elif config["dataset"] == DEMO_DATASET:
        from nanocope.training.demo import Demo

        data = Demo(config)
    else:
        data = Text(config)
    if saved:
        from nanocope.data.compatibility import require_same_tokenizer

        name = config.get("task") or config["dataset"]
        require_same_tokenizer(saved["tokenizer"], data.tokenizer.spec, name, saved["source"])
    return data


def open_training_data(cfg: Any, saved: dict[str, Any]) -> Data:
    """This also sets the two options of `cfg` that the data decides."""
    data = open_data(asdict(cfg), saved)
    cfg.block_size = data.longest
    if isinstance(data, Text):
        data.mixture.check(cfg.block_size)
        cfg.dataset = data.mixture.absolute_name  # so that the run resumes from any folder
        if saved:
            from nanocope.data.compatibility import for_run

            data.tokenizer = for_run(data.tokenizer.spec, saved["tokenizer"])
        else:  # a new model has none of the settings of the one that the tokenizer came with
            data.tokenizer = from_spec({key: x for key, x in data.tokenizer.spec.items() if key != "pretrained"})
    return data
