"""Write the queries and keys of all of a model's heads on a text, for `bench.py --heads`."""

import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

if not __package__:  # run as a script
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from nanocope.cli import checks
from nanocope.cli.errors import require, run
from nanocope.configurator import PathText, configure
from nanocope.data.tokenization import from_spec
from nanocope.model import Attention, KVCache
from nanocope.training import loading


@dataclass(kw_only=True)
class HeadsConfig:
    """python experiments/save_heads.py TEXT [--key=value ...]"""

    paths: list[str] = field(default_factory=list)  # a text file, whose first tokens are read
    init_from: PathText = "hf:openai-community/gpt2"  # or another hf:NAME, or a checkpoint's path
    out: PathText = "heads.npz"  # q and k, each (layers × heads, T, D) in float16
    length: int = 1024  # T

    def __post_init__(self) -> None:
        require(len(self.paths) == 1, "name one text file")
        checks.at_least(self, 1, "length")
        checks.output_file(self, "out")


class Recorder(KVCache):
    def __init__(self) -> None:
        super().__init__()
        self.heads: list[torch.Tensor] = []  # for each layer, (2, H, T, D)

    def attend(self, attention: Attention, *inputs: Any) -> torch.Tensor:
        q, k = inputs[0][0], inputs[1][0]
        self.heads.append(torch.stack([q, k.repeat_interleave(len(q) // len(k), 0)]).half())
        return super().attend(attention, *inputs)


@torch.no_grad()
def main(argv: list[str]) -> None:
    cfg = configure(HeadsConfig, argv)
    with open(cfg.paths[0], encoding="utf-8-sig", errors="replace") as file:
        text = file.read(100 * cfg.length)
    state = loading.load_state(cfg.init_from)
    ids = from_spec(state["tokenizer"]).prompt(text)[: cfg.length]
    require(len(ids) == cfg.length, f"{cfg.paths[0]} has only {len(ids)} tokens; lower --length")
    model, recorder = loading.restore(state, torch.device("cpu")), Recorder()
    require(
        model.wpe is None or cfg.length <= model.config.block_size, f"length must be at most {model.config.block_size}"
    )
    model(torch.tensor([ids]), cache=recorder, return_logits=False)
    q, k = torch.cat(recorder.heads, 1).numpy()
    with open(cfg.out, "wb") as out:
        np.savez(out, q=q, k=k)
    print(f"{cfg.out}: {len(q)} heads of size {q.shape[2]}, on {cfg.length} tokens")


if __name__ == "__main__":
    run(main)
