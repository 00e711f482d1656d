import json
import re
from statistics import mean

import pytest
from support import ROOT, curve, flags

from nanocope.experiments import grid, run, tables

RESULTS = ROOT / "experiments/results"
TINY = grid.TASK | dict(pos="cope", task="flipflop", task_size=8, n_embd=16, max_iters=30)


@pytest.mark.parametrize("table", sorted({arm.table for arm in grid.arms()}))
def test_the_page_shows_the_stored_runs_of_every_arm(table):
    assert [row[0] for row in tables.finished(table, RESULTS)] == [arm for arm in grid.arms() if arm.table == table]
    page = (ROOT / "docs/results.md").read_text("utf-8")
    assert f"<!-- {table} -->\n{tables.markdown(table, RESULTS)}<!-- end -->" in page


def test_the_grid_searches_reports_and_runs_only_what_is_missing(tmp_path, monkeypatch):
    arm = grid.Arm("tiny", "cope", dict(TINY), {"examples": 16}, seeds=(1, 2), rates=(1e-9, 1e-2))
    monkeypatch.setattr(grid, "arms", lambda: [arm])
    page, stored = tmp_path / "page.md", tmp_path / "tiny.jsonl"
    page.write_text("Before\n<!-- tiny -->\nstale\n<!-- end -->\nAfter\n")
    argv = flags(jobs=1, out_dir=tmp_path / "out", results=tmp_path, page=page)

    def runs():
        run.main(argv)
        return [json.loads(line) for line in stored.read_text().splitlines()]

    first = runs()
    assert [(r["rate"], r["seed"]) for r in first] == [(1e-9, 1), (1e-2, 1), (1e-2, 2)]
    error = mean(r["scores"][0]["error/id"] for r in first[1:])
    assert re.fullmatch(rf"Before\n.*\| cope \| 0.01 \| {error:.2f} ± .*After\n", page.read_text("utf-8"), re.S)

    stored.write_text("".join(json.dumps(r | {"kept": True}) + "\n" for r in first[:2]))
    *kept, again = runs()
    assert [r["kept"] for r in kept] == [True, True] and again["scores"] == first[2]["scores"]

    arm.train["max_iters"] += 1
    assert tables.markdown("tiny", tmp_path) == "Not run yet.\n"


def test_an_arm_begins_where_its_start_ended(tmp_path):
    start = grid.Arm("tiny", "first", TINY, {"examples": 1})
    arm = grid.Arm("tiny", "second", TINY, {"examples": 1}, start=start)
    run._train(arm, 1e-2, 1, run._Config(out_dir=str(tmp_path)))
    first, second = (dict(curve(a.folder(tmp_path, 1e-2, 1), "val_loss")) for a in (start, arm))
    assert second[0] == first[30] != first[0]
