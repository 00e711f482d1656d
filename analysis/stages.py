"""Run the stages of a check, each in a process of its own, and keep their rows in a file that is always whole.

A faulty kernel can hang or end its process. That costs one stage, and only the rows that it had yet to give.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

MARK = "row of the report: "  # starts a line of a stage's output

Row = dict[str, Any]


def row(name: str, summary: str, status: str = "ok", **figures: Any) -> Row:
    """The status is ok, FAILED, NO TIME or skipped. A row with minor=True is in the table only if it went wrong."""
    return {"name": name, "status": status, "summary": summary, **figures}


def send(rows: Iterable[Row]) -> None:
    """For a stage's process: hand each row over as soon as it exists."""
    for found in rows:
        print(f"\n{MARK}{json.dumps(found)}", flush=True)


class Report:
    def __init__(self, path: Path, facts: dict[str, Any]) -> None:
        self.path, self.facts = path, facts
        self.rows: list[Row] = []
        self.save("unfinished")

    def add(self, found: Row) -> None:
        self.rows.append(found)
        self.save("unfinished")
        print(_line(found), flush=True)

    def save(self, verdict: str) -> None:
        draft = self.path.with_suffix(".tmp")
        draft.write_text(json.dumps({"verdict": verdict, **self.facts, "rows": self.rows}, indent=1) + "\n")
        draft.replace(self.path)

    def verdict(self) -> str:
        statuses = {found["status"] for found in self.rows}
        if "FAILED" in statuses:
            return "FAILED"
        return "INCOMPLETE" if "NO TIME" in statuses else "PASSED"

    def table(self) -> str:
        shown = [found for found in self.rows if not found.get("minor") or found["status"] in ("FAILED", "NO TIME")]
        return "\n".join(_line(found) for found in shown)


def _line(found: Row) -> str:
    return f"{found['status']:8}{found['name']:38} {found['summary']}"


class Stage(NamedTuple):
    name: str
    code: str  # Python that calls `send`
    env: dict[str, str]  # on top of this process's


class _Running:
    def __init__(self, stage: Stage, log: Path, cwd: Path) -> None:
        self.name, self.log, self.rows_read = stage.name, log, 0
        with log.open("wb") as output:
            self.process = subprocess.Popen(
                [sys.executable, "-u", "-c", stage.code],
                cwd=cwd,
                env=os.environ | stage.env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                process_group=0,  # so that its own children can be stopped with it
            )

    def lines(self) -> list[str]:
        """The last may be incomplete."""
        return self.log.read_text(errors="replace").split("\n")

    def new_rows(self) -> Iterator[Row]:
        sent = [line for line in self.lines()[:-1] if line.startswith(MARK)]
        for line in sent[self.rows_read :]:
            self.rows_read += 1
            yield json.loads(line.removeprefix(MARK))

    def ending(self, status: str, cause: str) -> Row:
        output = [line for line in self.lines() if line.strip() and not line.startswith(MARK)]
        last = f", after: {output[-1].strip()[:200]}" if output else ""
        return row(self.name, cause + last, status, output=output[-100:])

    def stop(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


def run_side_by_side(
    stages: list[Stage], at_once: int, deadline: float, cwd: Path, logs: Path
) -> Generator[Row, None, None]:
    """Their rows as they come, and one for each stage that fails or is not done when time.monotonic() is `deadline`."""
    waiting = list(stages)
    running: list[_Running] = []
    try:
        while waiting or running:
            late = time.monotonic() > deadline
            while waiting and (late or len(running) < at_once):
                stage = waiting.pop(0)
                if late:
                    yield row(stage.name, "not started", "NO TIME")
                else:
                    running.append(_Running(stage, logs / f"{len(waiting)}.log", cwd))
            time.sleep(0.05)
            for one in list(running):
                code = one.process.poll()  # first, so that a finished stage's rows are all there
                yield from one.new_rows()
                if code is None and not late:
                    continue
                one.stop()
                running.remove(one)
                if code is None:
                    yield one.ending("NO TIME", "stopped")
                elif code != 0:
                    yield one.ending("FAILED", f"exit code {code}")
    finally:
        for one in running:
            one.stop()
