"""The log's figures on the gates."""

import numpy as np

from nanocope.analysis import probe
from nanocope.model import GPT
from nanocope.training.runtime import Runtime


def gate_figures(model: GPT, window: np.ndarray, rt: Runtime) -> dict[str, float]:
    with rt.autocast():
        return probe.gate_figures(model, rt.to_device(window))
