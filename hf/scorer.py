"""lm-eval's own Hugging Face back end, around a checkpoint, with answers and continuations of any length."""

import itertools
import logging
from typing import Any

import torch
from lm_eval.models.huggingface import HFLM
from lm_eval.models.utils import normalize_gen_kwargs

from nanocope.cli.errors import UserError, require
from nanocope.data.tokenization import from_spec
from nanocope.hf.converting import convert
from nanocope.training.runtime import Runtime


class Scorer(HFLM):
    def __init__(
        self, state: dict[str, Any], changes: dict[str, Any], max_length: int | None, batch_tokens: int, rt: Runtime
    ) -> None:
        model, tokenizer = convert(state, **changes)
        block_size = model.gpt.config.block_size
        self.window, self.batch_tokens = max_length or block_size, batch_tokens
        fits = model.gpt.wpe is None or self.window <= block_size
        require(fits, f"max_length={max_length} is more than this model's {block_size} absolute positions")
        self.ours = from_spec(state["tokenizer"])
        logging.getLogger(HFLM.__module__).setLevel(logging.ERROR)  # it warns of any model that it did not load
        super().__init__(
            model.to(rt.device),
            backend="causal",
            tokenizer=tokenizer,
            max_length=self.window,
            batch_size=max(1, batch_tokens // self.window),
            mixed_precision_dtype=None if rt.dtype == torch.float32 else rt.dtype,
            softmax_dtype=torch.float32,
        )

    def tok_encode(self, string: str, *args: Any, **options: Any) -> list[int]:
        try:
            if self.ours.spec["name"] in ("char", "words", "ids"):  # ours says which one it lacks
                self.ours.encode(string)
        except UserError as error:
            cause = str(error).removesuffix("; leave it out")
            raise UserError(f"{cause}\nThese tasks need a model of bytes or of tiktoken's tokens") from error
        return super().tok_encode(string, *args, **options)

    def _loglikelihood_tokens(self, requests: list[Any], *args: Any, **options: Any) -> list[tuple[float, bool]]:
        """A continuation that is longer than the window is scored in several."""
        windows, owners = [], []
        for number, (_, context, continuation) in enumerate(requests):
            for start in range(0, len(continuation), self.window):
                before = (context + continuation[:start])[-self.window :]
                windows.append((None, before, continuation[start : start + self.window]))
                owners.append(number)
        longest = max((len(before) + len(scored) for _, before, scored in windows), default=1)
        self.batch_size_per_gpu = max(1, self.batch_tokens // min(longest, self.window))

        results = [(0.0, True)] * len(requests)
        scores = super()._loglikelihood_tokens(windows, *args, **options)
        for number, (score, is_greedy) in zip(owners, scores, strict=True):
            results[number] = results[number][0] + score, results[number][1] and is_greedy
        return results

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        """An answer that may fill the window by itself still gets a window of context."""

        def most_tokens(request: Any) -> int:
            return normalize_gen_kwargs(request.args[1], self.max_gen_toks)["max_gen_toks"]

        texts = []
        for most, group in itertools.groupby(requests, most_tokens):
            self._max_length = self.window + most if most >= self.window else self.window
            self.batch_size_per_gpu = max(1, self.batch_tokens // self._max_length)
            texts += super().generate_until(list(group), disable_tqdm)
        self._max_length = self.window
        return texts
