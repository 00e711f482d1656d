"""Continue a prompt with a trained model, streaming the text."""

import codecs
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch

from nanocope.cli.errors import UserError, require, run
from nanocope.configurator import configure
from nanocope.data.tokenization import Tokenizer, from_spec
from nanocope.model import GPT, KVCache
from nanocope.training import loading
from nanocope.training.runtime import DeviceOptions, Runtime

__all__: list[str] = []


@dataclass(kw_only=True)
class _SampleConfig(DeviceOptions):
    """python sample.py --out_dir=DIR --start="def f(x=1):" [--key=value ...]"""

    out_dir: str = "out"  # the run to sample from
    init_from: str = "resume"  # resume (the run in out_dir), a checkpoint's path, or gpt2[-medium|-large|-xl]
    start: str = "\n"  # the prompt, or FILE:path for a UTF-8 file
    num_samples: int = 10  # continuations to write
    max_new_tokens: int = 500  # tokens in each
    temperature: float = 0.8  # lower is safer; 0 always takes the likeliest token
    top_k: int | None = 200  # draw among so many tokens; 0: all
    seed: int = 1337  # the same seed gives the same text
    compile: bool = False  # use torch.compile
    attn: Literal["auto", "triton", "eager", "reference"] = "auto"  # or triton, eager, reference

    def __post_init__(self) -> None:
        for key in "num_samples", "max_new_tokens", "temperature", "top_k":
            require((getattr(self, key) or 0) >= 0, f"{key} must not be negative, and is {getattr(self, key)}")


def read_prompt(start: str) -> str:
    if not start.startswith("FILE:"):
        return start
    try:
        return Path(start[5:]).read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"start={start} is not UTF-8 at byte {error.start}; save it as UTF-8") from error


@torch.no_grad()
def generate(model: GPT, prompt: list[int], vocab_size: int, temperature: float, top_k: int) -> Iterator[int]:
    """Draw tokens without end. Ids from vocab_size up are padding, and are never drawn."""
    ids, cache, seen = list(prompt), KVCache(), 0
    limit = model.config.block_size if "abs" in model.config.pos else None
    while True:
        if limit and len(ids) > limit:  # absolute positions shift, so the cache is of no use
            ids, cache, seen = ids[-limit:], KVCache(), 0
        for chunk in torch.tensor([ids[seen:]], device=model.wte.weight.device).split(1024, 1):
            logits = model(chunk, cache=cache)[0][0, -1, :vocab_size].float()
        logits, candidates = logits.topk(1 if temperature == 0 else min(top_k or vocab_size, vocab_size))
        weights = ((logits - logits[0]) / max(temperature, 1e-30)).exp()
        seen = len(ids)
        ids.append(int(candidates[torch.multinomial(weights, 1)]))
        yield ids[-1]


def _stream(model: GPT, tokenizer: Tokenizer, text: str, cfg: _SampleConfig) -> Iterator[str]:
    """The prompt, then its continuation. A character that spans tokens waits until it is whole."""
    prompt = tokenizer.encode(text)
    if not prompt:  # start as a new document does
        prompt = [tokenizer.eot if tokenizer.eot is not None else 0]
    yield text
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    tokens = generate(model, prompt, tokenizer.vocab_size, cfg.temperature, cfg.top_k or 0)
    for _ in range(cfg.max_new_tokens):
        yield decoder.decode(tokenizer.decode([next(tokens)]))


def main(argv: list[str]) -> None:
    cfg = configure(_SampleConfig, argv)
    rt, text = Runtime(cfg), read_prompt(cfg.start)
    state = loading.load_trained(cfg.out_dir, cfg.init_from)
    model, tokenizer = loading.restore(state, rt.device, attn=cfg.attn), from_spec(state["tokenizer"])
    del state
    if cfg.compile:
        model.compile(dynamic=True)
    torch.manual_seed(cfg.seed % 2**64)
    for _ in range(cfg.num_samples):
        with rt.autocast():
            for piece in _stream(model, tokenizer, text, cfg):
                print(piece, end="", flush=True)
        print("\n---------------")


if __name__ == "__main__":
    run(main)
