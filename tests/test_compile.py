"""The kernels compile for real GPUs and stay within their limits. This needs no device."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")


def report(folder, *cases):
    """Rows by target and loop. The report gets its own process, because this one may be interpreting."""
    done = subprocess.run(
        [sys.executable, "-m", "kernels.report", *cases, f"--json={folder / 'rows.json'}"],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    rows = json.loads((folder / "rows.json").read_text())
    assert len(rows) >= 6 * len(cases)
    for row in rows:
        assert row["fits"] and row["tensor_core"], row
        assert not count(row, "TF32"), row
    return {(row["target"], row["loop"]): row for row in rows}


def count(row, part):
    return sum(n for opcode, n in row["opcodes"].items() if part in opcode)


def test_the_main_case_is_nearly_flash_attention(tmp_path):
    spills = {"sm_90": 0, "sm_80": 128, "sm_89": 128}
    rows = report(tmp_path, *(f"{target},bfloat16,64,64" for target in spills))
    for (target, loop), row in rows.items():
        assert row["spills"] <= spills[target], row
        if loop.startswith("far"):
            assert row["instructions"] <= 1.1 * rows[target, loop.replace("far", "flash")]["instructions"], row
        if loop == "band forward":
            assert row["instructions"] <= 4.5 * rows[target, "flash forward"]["instructions"], row
        if target == "sm_90":  # when ptxas gives up on overlapping products, it waits after every one
            assert count(row, "WARPGROUP.DEPBAR") < row["tensor_core"], row
    forward, backward = rows["sm_90", "band forward"], rows["sm_90", "band backward"]
    assert backward["instructions"] < 2700

    # The interpreter cannot run the inline assembly. For each of a thread's 16 pairs, it must become a
    # reciprocal, two table loads and, going backward, two stores.
    for row in forward, backward:
        assert count(row, "MUFU.RCP") >= 16 and count(row, "CONSTANT") == 2 * 16, row
    assert count(backward, "STG") == 2 * 16, backward


def test_every_target_dtype_and_variant_compiles_and_fits(tmp_path):
    report(
        tmp_path,
        "sm_86,float32,16,512",
        "sm_90,float16,24,512,gate_keys",
        "sm_100,bfloat16,64,512",
        "sm_120,float16,128,64,gate_keys",
        "gfx942,bfloat16,128,64,gate_keys",
    )
