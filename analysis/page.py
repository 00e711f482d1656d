"""plot.py's page: one file with no links, where pointing at a token shows its view of the earlier text."""

import base64
import json
from typing import Any

import numpy as np

from nanocope.analysis.counts import Head

TITLE = "<title>What CoPE counts</title>"


def html(heads: list[Head], summaries: list[str], tokens: list[str]) -> str:
    def pack(values: np.ndarray) -> dict[str, Any]:
        """The lower triangle, row by row, in 65,535ths of its largest value."""
        most = float(values.max()) or 1.0
        whole = np.rint(values[np.tri(len(values), dtype=bool)] / most * 65535).astype("<u2")
        return {"most": most, "packed": base64.b64encode(whole).decode()}

    shown = []
    for head, summary in zip(heads, summaries, strict=True):
        maps = [pack(values) for values in (head.gates, head.counts, head.attention, head.by_position)]
        shown.append({"name": head.name, "summary": summary, "maps": maps, "firstKey": head.seen.argmax(1).tolist()})
    # Without a "<" the data cannot end its script, and the script shows it only through textContent.
    data = json.dumps({"tokens": tokens, "heads": shown}).replace("<", "\\u003c")
    return PAGE.replace("DATA", data, 1)


PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>What CoPE counts</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; margin: 0 auto 2em; padding: 0 1em; max-width: 70em; }
header { position: sticky; top: 0; z-index: 1; background: white; padding: 1em 0 .5em; }
header p { margin: .4em 0; white-space: pre-wrap; }
#readout { height: 3em; overflow: hidden; }
#text span { display: inline-block; min-width: 1.9em; margin: 0 1px 4px 0; padding: 0 2px; text-align: center;
             font: 16px/1.5 monospace; border-radius: 3px; cursor: pointer; vertical-align: top; }
#text span::after { content: attr(data-count); display: block; height: 1.5em; font-size: 10px; }
#text .query { outline: 2px solid #222; }
#text .unseen { color: #aaa; }
</style>
<header>
<label>Head <select id="head"></select></label>
<label>Colour <select id="colour">
<option>gates<option>counts<option>attention<option>attention from position alone</select></label>
<p id="summary"></p>
<p>Point at a token, or use ← and →, to see its count under each earlier token.
Click to hold it while you point at those; click it again to let go.</p>
<p id="readout"></p>
</header>
<main id="text"></main>
<script>
const {tokens, heads} = DATA;
const $ = id => document.getElementById(id);
let query = tokens.length - 1, key = query, held = false;

function row({packed, most}) {  // the query's row of a lower triangle; four letters hold three bytes
  const start = query * (query + 1), skip = start % 3, from = (start - skip) / 3 * 4;
  const bytes = atob(packed.slice(from, from + 4 * (query + 2)));
  const byte = i => bytes.charCodeAt(skip + i);
  return Array.from({length: query + 1}, (_, j) => (byte(2 * j) + 256 * byte(2 * j + 1)) / 65535 * most);
}

function draw() {
  const head = heads[$("head").selectedIndex], colour = $("colour").selectedIndex;
  const [gates, counts, attention, byPosition] = head.maps.map(row);
  const unseen = j => j > query || j < head.firstKey[query];
  const values = [gates, counts, attention, byPosition][colour];
  const most = colour ? Math.max(...values) || 1 : 1;
  const rgb = ["42 157 111", "59 120 195", "224 102 43", "224 102 43"][colour];
  spans.forEach((span, j) => {
    span.className = unseen(j) ? "unseen" : j == query ? "query" : "";
    span.dataset.count = unseen(j) ? "" : counts[j].toFixed(1);
    span.style.background = unseen(j) ? "" : `rgb(${rgb} / ${0.8 * values[j] / most})`;
  });
  $("summary").textContent = head.summary;
  $("readout").textContent = unseen(key) ? "" :
    `From token ${query} to token ${key}: gate ${gates[key].toFixed(3)}, count ${counts[key].toFixed(2)}, ` +
    `attention ${attention[key].toFixed(3)}, from position alone ${byPosition[key].toFixed(3)}`;
}

const spans = tokens.map((token, j) => {
  const span = $("text").appendChild(document.createElement("span"));
  span.textContent = token;
  span.onmouseenter = () => { key = j; if (!held) query = j; draw(); };
  span.onclick = () => { held = !held || query != j; query = key = j; draw(); };
  if (token.includes("↵")) $("text").append(document.createElement("br"));
  return span;
});
for (const head of heads) $("head").add(new Option(head.name));
$("head").onchange = $("colour").onchange = draw;
onkeydown = event => {
  const step = {ArrowLeft: -1, ArrowRight: 1}[event.key];
  if (!step || event.altKey || event.metaKey) return;
  event.preventDefault();
  query = key = Math.max(0, Math.min(tokens.length - 1, query + step));
  draw();
};
draw();
</script>
</html>
"""
