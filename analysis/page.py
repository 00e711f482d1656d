"""plot.py's page: one file with no links, where pointing at a token shows its view of the earlier text."""

import base64
import json

import numpy as np

from nanocope.analysis.counts import Head


def html(heads: list[Head], summaries: list[str], tokens: list[str], cap: int, reach: int | None) -> str:
    def pack(values: np.ndarray) -> str:
        """The lower triangle, row by row, in 65,535ths."""
        return base64.b64encode(np.rint(values[np.tri(len(values), dtype=bool)] * 65535).astype("<u2")).decode()

    packed = [
        {"name": h.name, "summary": summary, "maps": [pack(m) for m in (h.gates, h.attention, h.by_position)]}
        for h, summary in zip(heads, summaries, strict=True)
    ]
    # Without a "<" the data cannot end its script, and the script shows it only through textContent.
    limits = {"cap": cap, "reach": reach or len(tokens), "firstKey": heads[0].seen.argmax(1).tolist()}
    data = json.dumps({"tokens": tokens, "heads": packed} | limits).replace("<", "\\u003c")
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
const {tokens, cap, reach, firstKey, heads} = DATA;
const $ = id => document.getElementById(id);
let query = tokens.length - 1, key = query, held = false;

function row(packed) {  // the query's row of a lower triangle; four letters hold three bytes
  const start = query * (query + 1), skip = start % 3, from = (start - skip) / 3 * 4;
  const bytes = atob(packed.slice(from, from + 4 * (query + 2)));
  const byte = i => bytes.charCodeAt(skip + i);
  return Array.from({length: query + 1}, (_, j) => (byte(2 * j) + 256 * byte(2 * j + 1)) / 65535);
}

function draw() {
  const head = heads[$("head").selectedIndex], colour = $("colour").selectedIndex;
  const [gates, attention, byPosition] = head.maps.map(row), counts = [];
  const unseen = j => j > query || j < firstKey[query];
  for (let j = query, sum = 0; j >= 0; j--) {
    sum += gates[j];
    counts[j] = unseen(j) ? 0 : query - j >= reach ? cap : Math.min(cap, sum);
  }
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
