"""The kernels compile for real GPUs and stay within their limits. This needs no device."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")


def python(*args):
    """Compiling gets its own process, because this one may be interpreting."""
    done = subprocess.run(
        [sys.executable, *args],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def report(folder, *cases):
    """Rows by target and loop."""
    python("-m", "kernels.report", *cases, f"--json={folder / 'rows.json'}")
    rows = json.loads((folder / "rows.json").read_text())
    assert len(rows) >= 6 * len(cases)
    for row in rows:
        assert row["fits"] and row["tensor_core"], row
        assert not count(row, "TF32"), row
        if row["target"] == "sm_90":
            assert not row["spills"], row
            assert row["loop"] == "band diagonal" or count(row, "LDGSTS"), row  # it loads ahead
    return {(row["target"], row["loop"]): row for row in rows}


def count(row, part):
    return sum(n for opcode, n in row["opcodes"].items() if part in opcode)


def test_the_main_case_is_nearly_flash_attention(tmp_path):
    rows = report(tmp_path, *(f"{target},bfloat16,64,64" for target in ("sm_90", "sm_80", "sm_89")))
    for (target, loop), row in rows.items():
        assert row["spills"] <= 128, row
        if loop.startswith("far"):
            assert row["instructions"] <= 1.1 * rows[target, loop.replace("far", "flash")]["instructions"], row
        if loop == "band forward":
            assert row["instructions"] <= 3.2 * rows[target, "flash forward"]["instructions"], row
        if target == "sm_90":  # when ptxas gives up on overlapping products, it waits after every one
            assert count(row, "WARPGROUP.DEPBAR") < row["tensor_core"], row
    forward, backward = rows["sm_90", "band forward"], rows["sm_90", "band backward"]
    assert backward["instructions"] < 2200

    # The interpreter cannot run the inline assembly. For each of a thread's pairs, it must become a reciprocal,
    # a floor, one instruction for the address, one load and, going backward, two stores.
    for row, pairs in (forward, 32), (backward, 16):
        assert count(row, "MUFU.RCP") == count(row, "LDG.E.64") == pairs, row
        assert row["opcodes"]["FMUL.RM"] == pairs, row  # and not FMUL.FTZ.RM: the floor is a denormal
        assert count(row, "IMAD.WIDE") >= pairs, row
    assert backward["opcodes"]["STG.E"] == 2 * 16, backward


def test_every_target_dtype_and_variant_compiles_and_fits(tmp_path):
    report(
        tmp_path,
        "sm_86,float32,16,512",
        "sm_90,float16,32,512,gate_keys,z_extra,first_key,reach",
        "sm_100,bfloat16,64,512",
        "sm_120,float16,128,64,gate_keys",
        "gfx942,bfloat16,128,64,gate_keys",
    )


DECODING = """
import torch
from nanocope.kernels import report, triton_launch

cache, pos_emb = torch.empty(2, 2, 40, 16).half(), torch.empty(40, 16)
first_keys = torch.zeros(2, 40, dtype=torch.int32)
with report.compile_only("sm_80") as compiled:
    for Tq, Tk in [(1, 1), (16, 16), (7, 7)] + [(1, Tk) for Tk in range(2, 35)]:
        q, k, P = torch.empty(2, 4, Tq, 16).half(), cache[:, :, :Tk], Tk + 2
        z_extra, first_key = torch.empty(2, 1, Tq, P), first_keys[:, Tk - Tq : Tk]
        triton_launch.forward(q, k, k, None, pos_emb[:P], z_extra, first_key, 0.25, 32, triton_launch.SMALLEST)
print(len(compiled), len({kernel.hash for kernel in compiled}))
"""


def test_decoding_compiles_one_kernel_for_every_length():
    assert python("-c", DECODING).split() == ["36", "1"]
