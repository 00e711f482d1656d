"""Run an edited copy of the source. Nothing here imports nanocope before the copy is in its place."""

import contextlib
import io
import json
import sys
from pathlib import Path
from unittest import mock

import torch


def in_copy(job, _):
    """The entry of a process that `ranks.fork` starts. Trains each run; scores and samples the one named."""
    clone, runs, observed, prompt = job
    sys.path.insert(0, str(clone.parent))
    torch.set_num_threads(1)
    from nanocope import train

    assert Path(train.__file__).parent == clone
    for argv in runs:
        train.main(argv)
    if observed:
        torch.save(observe(observed, prompt), observed / "observed.pt")


def observe(out_dir, prompt):
    """eval.py's loss, the logits that sample.py draws from (less their largest), and those of a whole pass."""
    from nanocope import eval as evaluate
    from nanocope import sample

    evaluate.main([f"--out_dir={out_dir}", f"--json={out_dir / 'eval.json'}", "--device=cpu"])
    loss = json.loads((out_dir / "eval.json").read_text())[0]["loss"]

    drawn = []

    def draw(weights, count):
        drawn.append(weights[0].log())
        return torch.zeros(1, 1, dtype=torch.long)  # the likeliest

    with mock.patch("torch.multinomial", draw), contextlib.redirect_stdout(io.StringIO()):
        sample.main([f"--out_dir={out_dir}", f"--start={prompt}", "--device=cpu", *SAMPLING])

    model, tokenizer = sample.load(out_dir)
    idx = model.generate(torch.tensor([tokenizer.prompt(prompt)]), 1, temperature=0)
    whole = model(idx)[0][0, -2:].detach().sort(descending=True).values
    return loss, torch.stack(drawn), whole - whole[:, :1]


SAMPLING = "--num_samples=1", "--max_new_tokens=2", "--temperature=1", "--top_k=0"
