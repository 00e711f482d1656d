import dataclasses
import json
import re
from statistics import mean

import pytest
from support import ROOT, curve, flags, load

from nanocope import eval, train
from nanocope.analysis import contexts
from nanocope.configurator import configure
from nanocope.experiments import grid, measures, run, tables
from nanocope.training.runtime import DeviceOptions, Runtime

pytest_plugins = ["support"]
RESULTS = ROOT / "experiments/results"
CPU = Runtime(DeviceOptions(device="cpu"))
TINY = grid.TASK | dict(pos="cope", task="flipflop", task_size=8, n_embd=16, max_iters=30)


@pytest.mark.parametrize("table", sorted({row.table for row in grid.rows()}))
def test_the_page_shows_the_stored_runs_of_every_row(table):
    assert all(tables.finished(row, RESULTS) for row in tables.rows_of(table))
    if not table.endswith("_training"):  # those are seen through their views
        page = (ROOT / "experiments/README.md").read_text("utf-8")
        assert f"<!-- {table} -->\n{tables.markdown(table, RESULTS)}<!-- end -->" in page


def test_the_grid_searches_reports_and_runs_only_what_is_missing(tmp_path, monkeypatch):
    arm = grid.Arm("tiny", "cope", dict(TINY), {"examples": 16}, seeds=(1, 2), rates=(1e-9, 1e-2))
    monkeypatch.setattr(grid, "arms", lambda: [arm])
    monkeypatch.setattr(grid, "views", lambda: [grid.View("view", "again", arm, "splits", (16, 16, 16))])
    page, stored = tmp_path / "page.md", tmp_path / "tiny.jsonl"
    page.write_text("Before\n<!-- tiny -->\nstale\n<!-- end -->\nAfter\n")
    argv = flags(jobs=1, out_dir=tmp_path / "out", results=tmp_path, page=page)

    def runs():
        run.main(argv)
        return [json.loads(line) for line in stored.read_text().splitlines()]

    first = runs()
    assert [(r["rate"], r["seed"]) for r in first] == [(1e-9, 1), (1e-2, 1), (1e-2, 2)]
    error = mean(r["scores"]["error/id"] for r in first[1:])
    assert re.fullmatch(rf"Before\n.*\| cope \| 0.01 \| {error:.2f} ± .*After\n", page.read_text("utf-8"), re.S)

    error = mean(r["scores"]["error/dense"] for r in first[1:])  # the view has the same models
    assert re.search(rf"\| again \|.* \| {error:.2f} ± ", tables.markdown("view", tmp_path))

    stored.write_text("".join(json.dumps(r | {"kept": True}) + "\n" for r in first[:2]))
    *kept, again = runs()
    assert [r["kept"] for r in kept] == [True, True] and again["scores"] == first[2]["scores"]

    arm.train["max_iters"] += 1
    assert tables.markdown("tiny", tmp_path) == tables.markdown("view", tmp_path) == "Not run yet.\n"


def test_an_arm_begins_where_its_start_ended(tmp_path):
    start = grid.Arm("tiny", "first", TINY, {"examples": 1})
    arm = grid.Arm("tiny", "second", TINY, {"examples": 1}, start=start)
    run.trained(arm, 1e-2, 1, tmp_path)
    first, second = (dict(curve(a.folder(tmp_path, 1e-2, 1), "val_loss")) for a in (start, arm))
    assert second[0] == first[30] != first[0]


def test_the_views_give_what_the_documented_commands_do(fit, dataset, monkeypatch):
    out, arm = fit(pos="rope", n_layer=1), grid.Arm("tiny", "rope", {"dataset": dataset})
    monkeypatch.setattr(measures, "CONTEXTS", (64,))
    monkeypatch.setattr(contexts, "TARGETS", 32)
    for stretch, value in ("rope_factor", 4), ("rope_theta", 10000 * 4 ** (16 / 14)):
        (row,) = eval.main(flags(out_dir=out, contexts=64, **{stretch: value}))
        view = grid.View("tiny", "rope", arm, "contexts", (64,), stretch=stretch)
        assert measures.by_context(view, load(out), CPU) == {"64": pytest.approx(row["loss"])}


def test_the_needle_recipe_is_the_one_that_was_measured():
    arm = tables.rows_of("needle_training")[0]
    recipe = vars(configure(train.TrainConfig, ["config/needle.py"]))
    recipe["batch_size"] *= recipe["gradient_accumulation_steps"]
    assert recipe["length_correction"] and recipe["learning_rate"] == grid.best_rate(arm, RESULTS)
    others = "gradient_accumulation_steps length_correction device dtype compile eval_interval eval_iters log_interval"
    assert {key for key, value in arm.settings.items() if recipe[key] != value} <= set(others.split())


@pytest.mark.heavy
def test_the_correction_keeps_a_far_letter(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run.prepare_data({"letters"})
    plain, corrected = (dataclasses.replace(view, sizes=(512,)) for view in tables.rows_of("letters"))
    state = load(run.trained(plain.arm, 1e-2, 1, tmp_path))
    assert measures.by_filler(corrected, state, CPU)["512"] >= measures.by_filler(plain, state, CPU)["512"] > 50
