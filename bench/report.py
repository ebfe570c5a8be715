"""What a benchmark found, and how: printed as Markdown, and saved as JSON for figures.py."""

import argparse
import dataclasses
import json
import re
import shlex
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
Cell = str | int | float
Row = dict[str, Cell]  # by heading, which has the unit; the first cell names the row


@dataclasses.dataclass(frozen=True, kw_only=True)
class Report:
    command: str | None = None  # none if the program is not in the repository
    hardware: str
    model: str  # and its kind: published, rounded, constructed or random weights
    commit: str
    rows: list[Row]

    @classmethod
    def read(cls, path: Path) -> "Report":
        return cls(**json.loads(path.read_text()))

    def write(self, path: Path) -> None:
        fields = {key: value for key, value in dataclasses.asdict(self).items() if value is not None}
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(fields, indent=1, ensure_ascii=False) + "\n")


def show(cell: Cell) -> str:
    if isinstance(cell, str):
        return cell
    return f"{cell:,.0f}" if abs(cell) >= 100 else f"{cell:.3g}"


def markdown_table(rows: list[Row]) -> str:
    headings = list(dict.fromkeys(heading for row in rows for heading in row))
    lines = [headings, ["---"] * len(headings), *([show(row.get(key, "")) for key in headings] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def side_by_side(rows: Iterable[Row]) -> list[Row]:
    """Makes one row of all that have the same name."""
    merged: dict[Cell, Row] = {}
    for row in rows:
        merged.setdefault(next(iter(row.values())), {}).update(row)
    return list(merged.values())


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="write the results there, such as bench/results")
    parser.add_argument("--commit", help="the commit that was built, where git cannot tell")


def publish(args: argparse.Namespace, name: str, rows: list[Row], *, hardware: str, model: str) -> None:
    """Prints the rows, and under --save writes them to NAME.json."""
    print(markdown_table(rows), end="\n\n", flush=True)
    if args.save:
        commit = args.commit or current_commit()
        report = Report(command=own_command(), hardware=hardware, model=model, commit=commit, rows=rows)
        report.write(args.save / f"{name}.json")


def own_command() -> str:
    """This program's command line, without the flags that only say where files go, or the folders of absolute paths."""
    words = [Path(word).name if word.startswith("/") else word for word in sys.argv[1:]]
    line = shlex.join([f"bench/{Path(sys.argv[0]).name}", *words])
    return re.sub(r" --(save|commit|keep)[ =]\S+", "", line)


def current_commit() -> str:
    described = subprocess.run("git describe --always --dirty", shell=True, cwd=ROOT, capture_output=True, text=True)
    return described.stdout.strip() or "unknown"


def processor() -> str:
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return named[1] if named else "an unnamed processor"


def hardware(device: str) -> str:
    """Tidepool's name for a device, with the processor's in place of CPU."""
    return device.replace("CPU", processor()) if device.startswith("CPU") else device


def run(*command: object, timeout: float | None = None) -> str:
    words = [str(word) for word in command]
    try:
        done = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=timeout)
    except OSError as error:
        sys.exit(f"cannot run {words[0]}: {error.strerror}")
    if done.returncode != 0:
        sys.exit(f"{' '.join(words)} failed: {done.stderr.strip().splitlines()[-1:]}")
    return done.stdout


def run_json(*command: object, timeout: float | None = None) -> Any:
    return json.loads(run(*command, timeout=timeout))
