"""Run tasks of EleutherAI's lm-eval, such as HellaSwag, on a checkpoint."""

import itertools
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from nanocope.cli import checks
from nanocope.cli.errors import UserError, extra, require, run
from nanocope.configurator import PathText, configure
from nanocope.data.tokenization import from_spec
from nanocope.training import loading
from nanocope.training.runtime import DeviceOptions, Runtime, if_out_of_memory
from nanocope.training.scoring import token_scores

__all__: list[str] = []


@dataclass(kw_only=True)
class HarnessConfig(DeviceOptions, loading.SourceOptions):
    """python harness.py --out_dir=DIR --tasks=hellaswag [--key=value ...]"""

    tasks: list[str] = field(default_factory=list)  # lm-eval's names, or the paths of tasks' YAML files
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


class Window(NamedTuple):
    request: int  # its number
    ids: list[int]
    scored: int  # so many of the last ids


class Adapter:
    """The abstract methods of lm-eval's TemplateLM, which `adapt` mixes in: lm-eval may not be installed."""

    def __init__(self, cfg: HarnessConfig) -> None:
        super().__init__()
        self.rt, state = Runtime(cfg), loading.load_trained(cfg.out_dir, cfg.init_from)
        self.model = loading.restore(state, self.rt.device, **cfg.model_changes)
        self.vocabulary = from_spec(state["tokenizer"])
        block_size = self.model.config.block_size
        self.max_length, self.batch_tokens = cfg.max_length or block_size, cfg.batch_tokens
        fits = self.model.wpe is None or self.max_length <= block_size
        require(fits, f"max_length={self.max_length} is more than this model's {block_size} absolute positions")

    @property
    def eot_token_id(self) -> int:
        """What stands before a text that has no context, as in sample.py."""
        return loading.prompt_ids(self.vocabulary, "")[0]

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        start = [] if add_special_tokens is False else self.vocabulary.start_ids()
        try:
            return start + self.vocabulary.encode(string)
        except UserError as error:
            cause = str(error).removesuffix("; leave it out")
            raise UserError(f"{cause}\nThese tasks need a model of bytes or of tiktoken's tokens") from error

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        """The log-probability of each continuation, and whether greedy decoding would write it."""
        windows = []
        for number, (_, context, continuation) in enumerate(requests):
            ids = (context or [self.eot_token_id]) + continuation
            for start in range(len(ids) - len(continuation), len(ids), self.max_length):
                end = min(start + self.max_length, len(ids))
                windows.append(Window(number, ids[max(0, end - self.max_length - 1) : end], end - start))
        windows.sort(key=lambda window: len(window.ids))  # so that a batch has little padding

        results = [(0.0, True)] * len(requests)
        with tqdm(total=len(windows), desc="Scoring", disable=None) as bar:
            while windows:
                size = min(len(windows), max(1, self.batch_tokens // len(windows[-1].ids)))
                batch = [windows.pop() for _ in range(size)]
                for window, (loss, is_wrong) in zip(batch, self._score(batch), strict=True):
                    total, greedy = results[window.request]
                    results[window.request] = total - loss, greedy and not is_wrong
                bar.update(size)
        return results

    def _score(self, batch: list[Window]) -> list[tuple[float, bool]]:
        """Each window's summed loss, and whether any scored token is not the likeliest. The longest is first."""
        tokens = np.zeros((len(batch), len(batch[0].ids)), np.int64)
        targets = np.full_like(tokens, -1)
        for row, (_, ids, scored) in enumerate(batch):
            tokens[row, : len(ids)] = ids
            targets[row, len(ids) - scored : len(ids)] = ids[-scored:]
        with if_out_of_memory(f"out of memory. Lower batch_tokens ({self.batch_tokens}), or max_length"):
            loss, wrong = token_scores(self.model, tokens[:, :-1], targets[:, 1:], self.rt)
        return list(zip(loss.sum(1).tolist(), wrong.any(1).tolist(), strict=True))

    def loglikelihood_rolling(self, requests: list[Any], **_: Any) -> list[float]:
        texts: list[Any] = [(None, [], self.tok_encode(request.args[0], False)) for request in requests]
        return [total for total, _ in self._loglikelihood_tokens(texts)]

    def generate_until(self, requests: list[Any], **_: Any) -> list[str]:
        with self.rt.autocast():
            return [self._write(*request.args) for request in tqdm(requests, "Generating", disable=None)]

    def _write(self, context: str, options: dict[str, Any]) -> str:
        options = extra("lm_eval.models.utils").normalize_gen_kwargs(options)
        most, stops = options["max_gen_toks"], [stop.encode() for stop in options["until"] if stop]
        room = self.max_length - most if most < self.max_length else self.max_length
        prompt = self.tok_encode(context)[-room:] or [self.eot_token_id]
        temperature, top_k = options.get("temperature", 0), options.get("top_k", 0)
        tokens, text = self.model.stream(self.rt.to_device([prompt]), temperature, top_k), b""
        for token in map(int, itertools.islice(tokens, most)):
            if token == self.vocabulary.eot:
                break
            text += self.vocabulary.decode([token])
            if found := [text.index(stop) for stop in stops if stop in text]:
                text = text[: min(found)]
                break
        return text.decode(errors="replace")


def adapt(cfg: HarnessConfig) -> Any:
    return type("nanocope", (Adapter, extra("lm_eval.api.model", "lm-eval").TemplateLM), {})(cfg)


def main(argv: list[str]) -> dict[str, Any]:
    cfg = configure(HarnessConfig, argv)
    model, manager = adapt(cfg), extra("lm_eval.tasks").TaskManager()
    for name in cfg.tasks:
        require(
            name in manager.all_tasks or Path(name).is_file(),
            f"tasks: {name!r} is neither a task of lm-eval nor a YAML file; see `lm-eval ls tasks`",
        )
    try:
        tasks = manager.load(cfg.tasks)
    except Exception as error:  # a task's file, its code and its data set's loader may raise anything
        cause = f"{type(error).__name__}: {' '.join(str(error).split())}"
        raise UserError(f"cannot load the tasks ({cause})\nCheck their files and the connection") from error
    for name, task in tasks["tasks"].items():
        require(not task.config.unsafe_code, f"{name} would run code that the model writes; leave it out")
        require(not getattr(task, "MULTIMODAL", False), f"{name} needs more than text; leave it out")
    manager.load = lambda _: tasks  # or simple_evaluate would load every data set again
    results = extra("lm_eval").simple_evaluate(
        model, tasks=cfg.tasks, task_manager=manager, num_fewshot=cfg.num_fewshot, limit=cfg.limit or None
    )
    print(extra("lm_eval.utils").make_table(results))
    if cfg.json:
        Path(cfg.json).write_text(json.dumps(results["results"], indent=1, default=float) + "\n")
    return results


if __name__ == "__main__":
    run(main)
