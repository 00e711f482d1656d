"""Continue prompts with a trained model: from the command line, streaming the text, or from Python."""

import codecs
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from nanocope.cli import checks
from nanocope.cli.errors import UserError, require, run
from nanocope.configurator import configure
from nanocope.data.tokenization import Tokenizer, from_spec
from nanocope.model import GPT
from nanocope.training import loading
from nanocope.training.runtime import DeviceOptions, Runtime, if_out_of_memory

__all__ = ["load", "complete"]


@dataclass(kw_only=True)
class SampleConfig(DeviceOptions, loading.SourceOptions):
    """python sample.py --out_dir=DIR --start="def f(x=1):" [--key=value ...]"""

    start: str = "\n"  # the prompt, or FILE:path for a UTF-8 file
    num_samples: int = 10  # continuations to write
    max_new_tokens: int = 500  # tokens in each
    temperature: float = 0.8  # lower is safer; 0 always takes the likeliest token
    top_k: int | None = 200  # draw among so many tokens; 0: all
    seed: int = 1337  # the same seed gives the same text
    compile: bool = False  # use torch.compile

    def __post_init__(self) -> None:
        checks.at_least(self, 0, "num_samples", "max_new_tokens", "temperature", "top_k")


def load(source: str | Path, device: str | torch.device = "cpu", **changes: Any) -> tuple[GPT, Tokenizer]:
    """A model in evaluation mode, and its tokenizer, from a run's folder, a checkpoint, "gpt2" or "hf:NAME".

    `changes` are model options that need no training, such as window=256.
    """
    path = Path(source).expanduser()
    if loading.is_pretrained(source):
        state = loading.load_state(source)
    else:
        state = loading.load_trained(path) if path.is_dir() else loading.load_state(path)
    return loading.restore(state, torch.device(device), **changes), from_spec(state["tokenizer"])


def complete(
    model: GPT,
    tokenizer: Tokenizer,
    prompts: Sequence[str],
    max_new_tokens: int = 100,
    temperature: float = 1.0,
    top_k: int | None = None,
) -> list[str]:
    """Each prompt's continuation, up to a token that ends a text. The prompts are one batch, of any lengths."""
    require(not isinstance(prompts, str), "prompts must be a list of texts; write [prompt] for one")
    require(max_new_tokens >= 0, f"max_new_tokens must not be negative, and is {max_new_tokens}")
    rows = [tokenizer.prompt(prompt) for prompt in prompts]
    if not rows:
        return []

    # Pad on the left, so that all rows end together.
    device, longest = model.wte.weight.device, max(map(len, rows))
    padding = [longest - len(row) for row in rows]
    idx = torch.tensor([[0] * count + row for count, row in zip(padding, rows, strict=True)], device=device)
    first_key = torch.tensor(padding, device=device)[:, None] if any(padding) else None

    continuations: list[list[int]] = [[] for _ in rows]
    unfinished, was_training = list(range(len(rows))), model.training
    try:
        for step in itertools.islice(model.eval().stream(idx, temperature, top_k, first_key), max_new_tokens):
            tokens = step[:, 0].tolist()
            unfinished = [row for row in unfinished if tokens[row] not in tokenizer.stops]
            if not unfinished:
                break
            for row in unfinished:
                continuations[row].append(tokens[row])
    finally:
        model.train(was_training)
    return [tokenizer.decode(ids).decode(errors="replace") for ids in continuations]


def read_prompt(start: str) -> str:
    if not start.startswith("FILE:"):
        return start
    try:
        return Path(start.removeprefix("FILE:")).expanduser().read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"start={start} is not UTF-8 at byte {error.start}; save it as UTF-8") from error


def stream_text(model: GPT, tokenizer: Tokenizer, prompt: list[int], cfg: SampleConfig) -> Iterator[str]:
    """The continuation, token by token. A character that spans tokens waits until it is whole."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    idx = torch.tensor([prompt], device=model.wte.weight.device)
    for token in itertools.islice(model.stream(idx, cfg.temperature, cfg.top_k), cfg.max_new_tokens):
        yield decoder.decode(tokenizer.decode([int(token)]))


def main(argv: list[str]) -> None:
    cfg = configure(SampleConfig, argv)
    rt, text = Runtime(cfg), read_prompt(cfg.start)
    state = loading.load_trained(cfg.out_dir, cfg.init_from)
    model, tokenizer = loading.restore(state, rt.device, **cfg.model_changes), from_spec(state["tokenizer"])
    del state
    if cfg.start == "\n" and tokenizer.spec["name"] == "char" and "\n" not in tokenizer.spec["chars"]:
        text = ""  # the default prompt must not fail
    prompt = tokenizer.prompt(text)
    if cfg.compile:
        model.compile(dynamic=True)

    torch.manual_seed(cfg.seed % 2**64)
    with if_out_of_memory(f"out of memory with a prompt of {len(prompt):,} tokens; shorten --start"):
        for _ in range(cfg.num_samples):
            print(text, end="", flush=True)
            with rt.autocast():
                for piece in stream_text(model, tokenizer, prompt, cfg):
                    print(piece, end="", flush=True)
            print("\n---------------")


if __name__ == "__main__":
    run(main)
