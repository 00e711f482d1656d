"""Run tasks of EleutherAI's lm-eval, such as HellaSwag, on a checkpoint."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nanocope.cli import checks
from nanocope.cli.errors import UserError, extra, require, run
from nanocope.configurator import PathText, configure
from nanocope.hf import files
from nanocope.training import loading
from nanocope.training.runtime import DeviceOptions, Runtime, if_out_of_memory

__all__: list[str] = []


@dataclass(kw_only=True)
class HarnessConfig(DeviceOptions, loading.SourceOptions):
    """python harness.py --out_dir=DIR --tasks=hellaswag [--key=value ...]"""

    tasks: list[str] = field(default_factory=list)  # lm-eval's names, or the YAML files of tasks and groups
    num_fewshot: int | None = None  # solved examples before each question; auto: as the task says
    limit: int = 0  # use only so many questions of each task; 0: all
    max_length: int | None = None  # tokens in a window; a longer context is cut on the left; auto: block_size
    batch_tokens: int = 4096  # tokens in a forward pass, or one window if that is more
    json: PathText = ""  # also write the results to this file

    def __post_init__(self) -> None:
        require(self.tasks, "name the tasks to run, as in --tasks=hellaswag,lambada_openai")
        checks.at_least(self, 0, "limit", "num_fewshot")
        checks.at_least(self, 1, "max_length", "batch_tokens")
        checks.output_file(self, "json")


def group_in(path: Path) -> str:
    """The name of the group that a YAML file defines, if it does."""
    yaml = extra("yaml", "pyyaml")
    return yaml.load(path.read_bytes(), yaml.BaseLoader).get("group", "") if path.is_file() else ""


def load_tasks(names: list[str]) -> Any:
    """lm-eval's manager, which has loaded them."""
    try:
        # lm-eval finds a group only by its name, and its tasks by theirs. So let it search the group's folder.
        paths = [Path(name).expanduser() for name in names]
        folders = [path.resolve().parent for path in paths if group_in(path)]
        manager = extra("lm_eval.tasks").TaskManager(include_path=folders)
        for name, path in zip(names, paths, strict=True):
            known = name in manager.all_tasks or path.is_file()
            require(known, f"{name!r} is neither a task of lm-eval nor a YAML file; see `lm-eval ls tasks`")
        tasks = manager.load([group_in(path) or name for name, path in zip(names, paths, strict=True)])
    except UserError:
        raise
    except Exception as error:  # a task's file, its code and its data set's loader may raise anything
        cause = f"{type(error).__name__}: {' '.join(str(error).split())}"
        advice = "Check their files, the names in a group, and that their data can be read or downloaded"
        raise UserError(f"cannot load the tasks ({cause})\n{advice}") from error
    for name, task in tasks["tasks"].items():
        require(not task.config.unsafe_code, f"{name} would run code that the model writes; leave it out")
        require(not getattr(task, "MULTIMODAL", False), f"{name} needs more than text; leave it out")
    manager.load = lambda _: tasks  # or simple_evaluate would load every data set again
    return manager


def main(argv: list[str]) -> dict[str, Any]:
    cfg = configure(HarnessConfig, argv)
    files.transformers_package()
    extra("accelerate")
    lm_eval = extra("lm_eval", "lm-eval")
    from nanocope.hf.scorer import Scorer

    state = loading.load_trained(cfg.out_dir, cfg.init_from)
    model = Scorer(state, cfg.model_changes, cfg.max_length, cfg.batch_tokens, Runtime(cfg))
    del state
    manager = load_tasks(cfg.tasks)
    with if_out_of_memory(f"out of memory. Lower batch_tokens ({cfg.batch_tokens}), or max_length ({model.window})"):
        results = lm_eval.simple_evaluate(
            model, tasks=cfg.tasks, task_manager=manager, num_fewshot=cfg.num_fewshot, limit=cfg.limit or None
        )
    print(extra("lm_eval.utils").make_table(results))
    if cfg.json:
        Path(cfg.json).write_text(json.dumps(results["results"], indent=1, default=float) + "\n")
    return results


if __name__ == "__main__":
    run(main)
