import base64
import html
import json
import math
import os
import re
import shutil
import subprocess
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from support import curve, prepare

from nanocope import cope, plot, train
from nanocope import eval as evaluate
from nanocope.analysis import counts, figures, page
from nanocope.analysis.curves import read_curves
from nanocope.cli.errors import UserError
from nanocope.data import prepare_text, tokenization
from nanocope.model import GPT, GPTConfig
from nanocope.training import loading

pytest_plugins = ["support"]
Figure = pytest.importorskip("matplotlib.figure").Figure
SEEDS = {"a": dict(seed=1), "b": dict(seed=2), "other": dict(seed=3, npos=4)}
AWKWARD = "</script><!--<script> $x$ $\\no$ DATA 中文\0\x1b[2J\u202e\n&lt;"
SMALL = "--n_layer=2 --n_head=2 --n_embd=16 --npos=8 --init_std=0.3 --batch_size=2 --eval_iters=1 --device=cpu"


def small_run(out, *flags):
    train.main([*SMALL.split(), "--max_iters=2", "--gradient_accumulation_steps=1", f"--out_dir={out}", *flags])
    return out


@pytest.fixture(scope="module")
def text_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plot")
    (folder / "text.txt").write_text("Some plain text. " * 50)
    prepare_text.main([str(folder / "text.txt"), f"--out_dir={folder / 'data'}", "--tokenizer=byte"])
    return small_run(folder / "_run $\\no$", f"--dataset={folder / 'data'}", "--block_size=16")


def page_data(page):
    return json.loads(re.search(r"heads\} = (.*);", page if isinstance(page, str) else page.read_text("utf-8"))[1])


@pytest.mark.parametrize(
    "variant",
    [{"pos": pos} for pos in ("cope", "cope+abs", "cope+rel", "cope+rope")]
    + [{"cope_gate": "separate"}, {"cope_gate": "values"}, {"cope_kind": "alibi"}, {"cope_kind": "mlp"}]
    + [{"cope_scaled": True}, {"cope_shared": False}, {"cope_every": 2}, {"cope_kind": "sinusoidal"}]
    + [{"n_kv_head": 2, "pos": "cope+rope", "norm": "rms"}, {"length_correction": True, "train_length": 4}]
    + [{"window": 12}, {"mask_documents": True, "eot": 8}, {"cope_reach": 5}],
    ids=str,
)
@torch.no_grad()
def test_the_attention_shown_is_the_one_that_the_model_uses(variant):
    torch.manual_seed(0)
    model = GPT(GPTConfig(vocab_size=9, n_layer=3, n_head=4, n_embd=32, npos=5, **variant))
    for weight in model.parameters():
        weight.normal_(std=0.5)
    ids, inputs, outputs = torch.randint(8, (1, 20)), [], []
    ids[0, 2] = 8
    model.h[2].attn.c_proj.register_forward_pre_hook(lambda _, args: outputs.append(args[0]))
    model.h[2].attn.cope.register_forward_pre_hook(lambda _, args: inputs.append(args))
    (head,) = counts.heads(model, ids[0].tolist(), [2], [1])
    v = inputs[-1][2][0, 1 // (4 // variant.get("n_kv_head", 4))]
    np.testing.assert_allclose(head.attention @ v.numpy(), outputs[0][0, :, 8:16], atol=1e-5)
    expected = head.gates[:, ::-1].cumsum(1)[:, ::-1].clip(max=4)
    expected[np.tri(20, k=-variant.get("cope_reach", 20), dtype=bool)] = 4
    np.testing.assert_allclose(head.counts, expected * head.seen, atol=1e-5)
    assert head.seen[19].argmax() == (8 if "window" in variant else 3 if "eot" in variant else 0)
    assert not any(values[~head.seen].any() or np.triu(values, 1).any() for values in head[1:])
    np.testing.assert_allclose(head.by_position.sum(1), 1, atol=1e-5)


def test_position_alone_leaves_out_the_content():
    model = GPT(GPTConfig(vocab_size=9, n_layer=1, n_head=1, n_embd=8, init_std=0.5, cope_kind="alibi"))
    (head,) = counts.heads(model, list(range(9)), [0], [0])
    expected = torch.tensor(-head.counts[-1] / 256).softmax(0)  # a lone head's slope is 2 ** -8
    np.testing.assert_allclose(head.by_position[-1], expected, atol=1e-6)


def test_the_summary_of_a_head_that_counts_letters():
    tokens = list("A.B.A.B.")
    gates = np.tril(np.tile([1, 0, 1, 0], (8, 2)))
    head = counts.Head("", gates, gates[:, ::-1].cumsum(1)[:, ::-1].clip(max=3), gates, gates, np.tri(8, dtype=bool))
    assert counts.summary(head, tokens, 3) == (
        "mean gate 0.56; cap reached in 6 tokens (50% of queries); opens most on  A 1.00  B 1.00  . 0.00"
    )
    assert "cap not reached" in counts.summary(head, tokens, 4)

    seen = head.seen & ~np.tri(8, k=-2, dtype=bool)  # a window of two tokens, which holds one letter
    head = counts.Head("", gates * seen, (gates * seen)[:, ::-1].cumsum(1)[:, ::-1] * seen, gates, gates, seen)
    assert counts.summary(head, tokens, 1) == (
        "mean gate 0.53; cap reached in 2 tokens (100% of queries); opens most on  A 1.00  B 1.00  . 0.00"
    )


def test_labels_are_visible_and_whole():
    tokenizer = tokenization.named("byte")
    labels = counts.labels(tokenizer, tokenizer.encode("a 中\n\t\x1b\u202e"))
    assert labels == ["a", "␣", "…", "…", "中", "↵", "\\t", "\\x1b", "…", "…", "\\u202e"]
    assert figures.drawable(["é\U00013000"]) == ["é\\U00013000"]  # none of the fonts has hieroglyphs


def test_awkward_text_stays_text(text_run, tmp_path, capsys):
    (tmp_path / "start.txt").write_text(AWKWARD, "utf-8")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Glyph")
        plot.main([f"--out_dir={text_run}", f"--start=FILE:{tmp_path / 'start.txt'}", "--layers=1", "--heads=0"])
    out = capsys.readouterr().out
    assert re.findall("layer.*head .", out) == ["layer 1, head 0"] and out.replace("\n", "").isprintable()
    assert (text_run / "counts.png").read_bytes().startswith(b"\x89PNG")
    shown = "".join(page_data(text_run / "counts.html")["tokens"]).replace("…", "")
    assert shown == "</script><!--<script>␣$x$␣$\\no$␣DATA␣中文\\x00\\x1b[2J\\u202e↵&lt;"


def test_a_task_brings_its_own_example(tmp_path, monkeypatch):
    monkeypatch.setattr(plot, "HEADS_DRAWN", 1)
    out = small_run(tmp_path, "--task=selective_copy", "--task_size=4", "--cope_every=2")
    plot.main([f"--out_dir={out}", f"--picture={tmp_path / 'new/a.svg'}"])
    data = page_data(tmp_path / "new/a.html")
    assert len(data["tokens"]) == 12 and data["tokens"][8] == "|"
    assert [head["name"] for head in data["heads"]] == ["layer 0, head 0", "layer 0, head 1"]
    with pytest.raises(UserError, match="'Z' is not one of this model's words"):
        plot.main([f"--out_dir={out}", "--start=A . Z"])


def test_a_model_without_cope_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"no CoPE \(pos=rope\).*--pos=cope\+rope"):
        plot.main([f"--out_dir={small_run(tmp_path, '--task=flipflop', '--pos=rope')}"])


@pytest.mark.parametrize(
    "flags, message",
    [
        ([], "no text"),
        (["--layers=2"], "layers must be among 0, 1"),
        (["--heads=-1"], "heads must be among 0, 1"),
        (["--start=" + "a" * 1025], "1025 tokens; shorten it to 1024"),
        (["--picture=a.html"], "must end in .png"),
        (["--start=two", "words"], "Quote the text"),
        (["nowhere"], "there is no nowhere"),
        (["--figures=lr"], "runs that you name"),
    ],
)
def test_mistakes_are_explained(text_run, flags, message):
    with pytest.raises(UserError, match=message):
        plot.main([f"--out_dir={text_run}", *flags])


def test_curves(text_run, tmp_path):
    measured, other = str(tmp_path / "measured.json"), tmp_path / "other.jsonl"
    sizes = "--lengths=4,8", "--contexts=2,8", "--distances=16"
    rows = evaluate.main([f"--out_dir={text_run}", *sizes, f"--json={measured}"])
    other.write_text('{"step": 4, "lo\n{"step": 5, "loss": 2, "lr": 1, "error/id": 50}\n{"step": 6, "lo')  # cut lines
    names, label = [str(text_run), str(other), measured], f"{measured}, {text_run}"
    curves = read_curves(names, [])
    for x, y in ("length", "loss"), ("context", "loss"), ("distance", "gain"):
        assert curves.pop((x, y)) == {label: {row[x]: [row[y]] for row in rows if x in row}}
    assert list(curves.pop(("position", "loss"))[label]) == [1, 2, 4, 8]
    assert curves.pop(("step", "error/id")) == {str(other): {5: [50]}}
    steps = {y: [list(curve) for curve in runs.values()] for (_, y), runs in curves.items()}
    evaluated = "val_loss", "mean_gate", "band_share", "mean_gate/layer0", "mean_gate/layer1"
    assert steps == {"loss": [[1, 2], [5]], "grad_norm": [[1, 2]]} | {key: [[0, 2]] for key in evaluated}

    assert set(read_curves(names, ["lr", "error"])) == {("step", "lr"), ("step", "error/id")}
    with pytest.raises(UserError, match="no figure rate; figures takes .* lr, "):
        read_curves(names, ["loss", "rate"])
    plot.main([*names, "--figures=val_loss,mean_gate", f"--picture={tmp_path / 'a.svg'}"])
    texts = re.findall("<!-- (.*) -->", (tmp_path / "a.svg").read_text("utf-8"))
    assert texts.count(str(text_run)) == 2 and {"mean gate by layer", "validation loss", "nats per token"} <= set(texts)


def test_a_mixtures_parts_are_curves_of_their_own(tmp_path):
    path = tmp_path / "a.json"
    path.write_text(json.dumps([{"context": 8, "loss": n, "part": f"p{n}"} for n in (1, 2)]), "utf-8-sig")
    assert read_curves([str(path)], []) == {("context", "loss"): {f"{path}, p{n}": {8: [n]} for n in (1, 2)}}


def test_seeds_of_one_setting_become_a_mean_and_a_range(fit, tmp_path):
    a, b, other = (str(fit(name, max_iters=2, **keys)) for name, keys in SEEDS.items())
    losses = [dict(curve(Path(run), "val_loss"))[2] for run in (a, b, other)]
    group = f"{a} (mean and range of 2 seeds)"
    curves = read_curves([a, other, b], ["val_loss"])["step", "val_loss"]
    assert {name: values[2] for name, values in curves.items()} == {group: losses[:2], other: losses[2:]}

    ax = Figure().add_subplot()
    line = figures.draw_line(ax, curves[group], "C0")
    band = ax.collections[0].get_paths()[0].vertices
    assert line.get_ydata()[-1] == pytest.approx(np.mean(losses[:2])) and set(band[band[:, 0] == 2, 1]) == {*losses[:2]}

    shutil.copytree(a, tmp_path / "again")  # the same seed twice is no sample of seeds
    assert len(read_curves([a, b, str(tmp_path / "again")], ["loss"])["step", "loss"]) == 3

    files = [str(tmp_path / name) for name in ("on.json", "off.json")]
    evaluate.main([a, b, other, "--contexts=32", "--max_tokens=8", f"--json={files[0]}"])
    evaluate.main([b, "--contexts=32", "--max_tokens=8", f"--json={files[1]}", "--length_correction=False"])
    assert [len(values[32]) for values in read_curves(files, ["loss"])["context", "loss"].values()] == [2, 1, 1]


def test_tokenizers_are_compared_in_bits_per_byte(fit, tmp_path, capsys):
    text, runs = "猫犬鳥魚" * 200, []  # each character is three bytes
    for name in "char", "byte":
        runs.append(str(fit(f"run-{name}", dataset=prepare(tmp_path / name, text, name), max_iters=1)))
    rows = evaluate.main([*runs, "--lengths=8", "--contexts=8", f"--json={tmp_path / 'a.json'}"])
    curves = read_curves([*runs, str(tmp_path / "a.json")], ["loss", "val_loss"])
    assert all(y.endswith(" in bits per byte") for _, y in curves)
    for y in "loss", "val_loss":
        for run, size in zip(runs, (3, 1), strict=True):
            expected = dict(curve(Path(run), y))[1] / size / math.log(2)
            assert curves["step", f"{y} in bits per byte"][run][1] == [pytest.approx(expected, rel=0.01)]
    for x in "length", "context":
        drawn = [values[8][0] for values in curves[x, "loss in bits per byte"].values()]
        nats = [row["loss"] for row in rows if x in row]
        assert drawn == pytest.approx([nats[0] / 3 / math.log(2), nats[1] / math.log(2)], rel=0.01)

    shutil.rmtree(tmp_path / "char")
    panels = {y: list(lines) for (_, y), lines in read_curves(runs, ["loss"]).items()}
    assert panels == {"loss": runs[:1], "loss in bits per byte": runs[1:]}
    assert "bytes cannot be counted" in capsys.readouterr().err


def test_no_file_is_lost_that_the_user_did_not_name(text_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(figures, "draw_last_row", lambda *_: None)  # for speed
    monkeypatch.setattr(figures, "draw_maps", lambda *_: None)
    mine = "notes.html", "curves.png", "counts.png"
    for name in mine:
        Path(name).write_text("mine")
    look = f"--init_from={text_run / 'ckpt.pt'}", "--out_dir=.", "--start=ab", "--layers=0", "--heads=0"
    for _ in range(2):  # the second time replaces what the first one wrote
        plot.main([*look, "--picture=notes.png"])
        plot.main(list(look))
        plot.main([str(text_run), "--figures=lr"])
    assert [Path(name).read_text() for name in mine] == ["mine"] * 3
    assert set(os.listdir()) == {*mine, "notes.png", "notes-2.html", "counts-2.png", "counts-2.html", "curves-2.png"}


def test_an_edit_of_the_equations_shows_in_the_maps_and_on_the_page(monkeypatch):
    equations = cope.equations

    def halved(*args):
        terms = equations(*args)
        return terms._replace(positions=terms.positions / 2)

    monkeypatch.setattr(cope, "gate", torch.ones_like)
    monkeypatch.setattr(cope, "equations", halved)
    model = GPT(GPTConfig(vocab_size=9, n_layer=1, n_head=1, n_embd=8, attn="reference"))
    (head,) = counts.heads(model, [1, 2, 3], [0], [0])
    assert head.gates[-1].tolist() == [1, 1, 1] and head.counts[-1].tolist() == [1.5, 1, 0.5]
    shown = page_data(page.html([head], [""], list("abc")))["heads"][0]["maps"][1]
    last_row = np.frombuffer(base64.b64decode(shown["packed"]), "<u2")[-3:] / 65535 * shown["most"]
    np.testing.assert_allclose(last_row, [1.5, 1, 0.5], atol=1e-4)


@pytest.mark.parametrize("content", [b"", b"\xff\n", b"words\n", b"[1]", b'[{"context": "x"}]', b'{"step": 1}\n'])
def test_a_file_without_a_curve_is_refused(tmp_path, content):
    (tmp_path / "log.jsonl").write_bytes(content)
    with pytest.raises(UserError, match="log.jsonl has no curve"):
        plot.main([str(tmp_path)])


POINTING = """<script>
const shown = [...document.querySelectorAll("#text span")];
const counts = () => shown.map(span => span.dataset.count);
const point = i => shown[i].dispatchEvent(new MouseEvent("mouseenter"));
$("head").selectedIndex = 1;
const rows = shown.map((_, i) => (point(i), counts()));
shown[20].click();
point(17);
const seen = {rows, held: counts(), readout: $("readout").textContent, tokens: shown.map(s => s.textContent)};
document.body.textContent = JSON.stringify(seen);
</script>"""


@pytest.mark.heavy
def test_the_page_in_a_browser(text_run, tmp_path):
    browser = shutil.which("chromium") or pytest.skip("needs chromium on PATH")
    look = "--layers=1", "--window=12", "--cope_reach=8", f"--picture={tmp_path / 'a.png'}"
    plot.main([f"--out_dir={text_run}", f"--start={AWKWARD}", *look])
    page = tmp_path / "a.html"
    tokens = page_data(page)["tokens"]
    page.write_text(page.read_text("utf-8") + POINTING, "utf-8")
    flags = "--headless --disable-gpu --no-first-run --disable-background-networking --disable-component-update"
    command = [browser, *flags.split(), f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom", page.as_uri()]
    command += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=120).stdout
    seen = json.loads(html.unescape(re.search("<body>(.*)</body>", dom, re.DOTALL)[1]))

    model = loading.restore(loading.read(text_run / "ckpt.pt"), torch.device("cpu"), window=12, cope_reach=8)
    (head,) = counts.heads(model, list(AWKWARD.encode()), [1], [1])
    assert seen["tokens"] == tokens and seen["held"] == seen["rows"][20]
    shown = [[float(count or 0) for count in row] for row in seen["rows"]]
    np.testing.assert_allclose(shown, head.counts, atol=0.051)  # they are shown to one decimal
    readout = [float(number) for number in re.findall(r"[\d.]+", seen["readout"])]
    np.testing.assert_allclose(readout, [20, 17, *(values[20, 17] for values in head[1:5])], atol=0.0051)
