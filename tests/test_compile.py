"""The kernels compile for real GPUs, fit them and load ahead. This needs no device."""

import itertools
import json

import pytest
import torch
from support import python

from nanocope.kernels.tiles import candidates

triton = pytest.importorskip("triton")

SHARED_MEMORY = {80: 166_912, 86: 101_376, 89: 101_376, 90: 232_448, 100: 232_448, 120: 101_376}  # bytes per block
EVERY_OPTION = "k_gate,q_pos,first_key,reach"

REPORT = """
import json, sys
from nanocope.experiments.compile_report import Config, loops
reports = [loops(Config(**case)) for case in json.loads(sys.argv[1])]
print(json.dumps([{name: loop._asdict() for name, loop in report.items()} for report in reports]))
"""


def compiling(script, *arguments):
    """In a process of its own, because this one may be interpreting."""
    return python("-c", script, *arguments, env={"TRITON_INTERPRET": "0"}).splitlines()[-1]


def report(*cases):
    found = json.loads(compiling(REPORT, json.dumps(cases)))
    for case, loops in zip(cases, found, strict=True):
        assert all(loop["shared"] <= SHARED_MEMORY[case["arch"]] for loop in loops.values()), (case, loops)
    return found


def test_the_main_case_compiles_and_fits():
    (loops,) = report({"arch": 90})
    assert {"band forward", "band backward", "far forward", "far dq", "far dk dv"} <= loops.keys()


def test_every_candidates_lines_fit_the_48_kb_that_a_kernel_may_declare():
    cases = itertools.product(SHARED_MEMORY, (torch.bfloat16, torch.float32), (64, 128))
    assert max(tiles.block for case in cases for tiles in candidates(*case)) * 64 * 8 <= 48 * 1024


# What follows holds a compiler to figures, so it names the releases of Triton that were measured.
SLACK = {"3.6": 1.1, "3.8": 1.0, "3.9": 1.1}
SPILLED = {"3.6": 0, "3.8": 0, "3.9": 24}  # bytes, which the query kernel parks before its band and fetches after
version = triton.__version__.rpartition(".")[0]
measured = pytest.mark.skipif(version not in SLACK, reason=f"Triton {version} has not been measured")


@pytest.mark.heavy
@measured
def test_the_band_is_lean_on_sm_90():
    (loops,) = report({"arch": 90})
    forward, backward = loops["band forward"], loops["band backward"]
    assert forward["instructions"] <= 700 * SLACK[version] and backward["instructions"] <= 1550 * SLACK[version]
    assert forward["registers"] <= 168
    assert forward["spilled"] == loops["far dk dv"]["spilled"] == 0 and backward["spilled"] <= SPILLED[version]


@pytest.mark.heavy
@measured
@pytest.mark.parametrize("arch, head_size", [(90, 64), (90, 128), (80, 64), (80, 128)])
def test_every_loop_has_loads_in_flight_while_it_computes(arch, head_size):
    (loops,) = report({"arch": arch, "head_size": head_size})
    assert all(loop["in_flight"] for loop in loops.values()), loops


@pytest.mark.heavy
@pytest.mark.parametrize(
    "case",
    [
        {"arch": 86, "dtype": "float32", "head_size": 16, "npos": 512},
        {"arch": 89, "given": EVERY_OPTION},
        {"arch": 90, "dtype": "float16", "head_size": 24, "npos": 512, "given": "first_key,power"},
        {"arch": 100},
        {"arch": 120, "dtype": "float16", "head_size": 128, "given": "k_gate"},
    ],
    ids=lambda case: str(case["arch"]),
)
def test_other_cards_and_variants_compile_and_fit(case):
    assert len(report(case)[0]) >= 4


SETUP = """
import torch
from nanocope import cope
from nanocope.experiments.compile_report import compile_only
from nanocope.kernels import gate, triton_launch
source = gate.translate(cope.gate)
"""

AMD = """
q, table = torch.empty(1, 2, 100, 128).bfloat16(), torch.empty(64, 128)
call = cope.make_call(q, q, q, table, k_gate=q)
with compile_only("gfx942") as compiled:
    triton_launch.backward(call, source, q, *triton_launch.forward(call, source))
print(len(compiled), max(kernel.metadata.shared for kernel in compiled))
"""


@pytest.mark.heavy
def test_the_plain_twins_compile_for_amd():
    kernels, shared = map(int, compiling(SETUP + AMD).split())
    assert kernels == 3 and shared <= 65_536


DECODING = """
q, cache = torch.empty(2, 4, 1, 16).half(), torch.empty(2, 2, 256, 16).half()
with compile_only(80) as compiled:
    for Tk in range(1, 200):
        window = torch.full((2, 1), Tk - 100) if Tk > 100 else None
        k, table = cache[:, :, :Tk], torch.empty(Tk + 2, 16)
        triton_launch.one_query(cope.make_call(q, k, k, table, first_key=window, reach=50, train_length=32), source)
print(len(compiled), len({kernel.hash for kernel in compiled}))
"""


def test_decoding_never_compiles_again_as_the_window_and_the_correction_begin():
    assert compiling(SETUP + DECODING).split() == [str(3 * 199), "3"]
