"""Score a model on text or on a task. Training and eval.py share this."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nanocope.data.loader import Tokens
from nanocope.data.mixture import Mixture
from nanocope.kernels.loss import chunk_rows
from nanocope.model import GPT
from nanocope.training.runtime import Runtime

Batch = tuple[np.ndarray, np.ndarray]  # inputs and targets (B, T); a target of -1 is not scored


@torch.no_grad()
def token_scores(model: GPT, x: np.ndarray, y: np.ndarray, rt: Runtime) -> tuple[Tensor, Tensor]:
    """Each target's loss, and whether the likeliest token is another one. Both are (B, T), and 0 where y is -1.

    Only a few scored tokens' logits exist at a time. The vocabulary's padding is left out.
    """
    targets = rt.to_device(y)
    scored = targets >= 0
    rows = chunk_rows(model.config.vocab_size, rt.device)
    losses, misses = [], []
    with rt.autocast():
        hidden = model(rt.to_device(x), return_logits=False)[0][scored]  # (N, C)
        for part, wanted in zip(hidden.split(rows), targets[scored].split(rows), strict=True):
            logits = model.logits(part)[:, : model.config.n_tokens].float()
            losses.append(F.cross_entropy(logits, wanted, reduction="none"))
            misses.append(logits.argmax(1) != wanted)
            del logits  # before the next ones are made
    loss = torch.zeros(targets.shape, device=rt.device).masked_scatter(scored, torch.cat(losses))
    return loss, scored.masked_scatter(scored, torch.cat(misses))


def score(model: GPT, batches: Iterable[Batch], rt: Runtime) -> dict[str, float]:
    """The loss per scored token, and the errors in percent, over the batches of all ranks."""
    was_training, totals = model.training, np.zeros(5)
    model.eval()
    for x, y in batches:
        loss, wrong = token_scores(model, x, y, rt)
        totals += [float(n) for n in (loss.sum(), (y >= 0).sum(), wrong.sum(), wrong.any(1).sum(), len(y))]
    model.train(was_training)
    nats, tokens, errors, failures, rows = rt.sum(*totals)
    rates = {"error": 100 * errors / tokens, "sequence_error": 100 * failures / rows}
    return {"loss": nats / tokens, "tokens": int(tokens), **rates}


def share(count: int, batch_size: int, rt: Runtime) -> Iterator[range]:
    """This rank's batches of range(count). It may have none."""
    for first in range(rt.rank * batch_size, count, rt.world * batch_size):
        yield range(first, min(first + batch_size, count))


def window_loss(model: GPT, tokens: Tokens, count: int, batch_size: int, rt: Runtime) -> float:
    """The loss on up to `count` fixed windows, spread over the tokens."""
    T = model.config.block_size
    total = (len(tokens) - 1) // T
    count = min(count, total)
    starts = ([i * total // count * T for i in part] for part in share(count, batch_size, rt))
    rows = (np.stack([tokens.read(start, start + T + 1) for start in part]) for part in starts)
    return score(model, ((row[:, :-1], row[:, 1:]) for row in rows), rt)["loss"]


def validate(model: GPT, data: Mixture, count: int, batch_size: int, rt: Runtime) -> dict[str, float]:
    """What training logs: the loss on up to `count` fixed windows of each part."""
    losses = [window_loss(model, part.dataset.val, count, batch_size, rt) for part in data.parts]
    weighted = {"val_loss": sum(data.share(part) * loss for part, loss in zip(data.parts, losses, strict=True))}
    by_part = {f"val_loss/{part.name}": loss for part, loss in zip(data.parts, losses, strict=True)}
    return weighted | by_part if len(data.parts) > 1 else weighted
