#!/usr/bin/env python3
"""Write the manual's figures from the reports in bench/results.

The tables of docs/figures.md stand between `<!-- results: NAME... -->` and `<!-- end -->`, and the README's between
`<!-- headline -->` and `<!-- end -->`. Reports that share a table are set side by side.
"""

import argparse
import hashlib
import re
import sys
from pathlib import Path

from report import ROOT, Cell, Report, Row, markdown_table, side_by_side

PAGES = ("docs/figures.md", "README.md")
PLOT = "docs/speed.svg"
BLOCK = re.compile(r"(<!-- (?:headline|results: (.+?)) -->\n).*?(<!-- end -->)", re.DOTALL)
Reports = dict[str, Report]  # by the file's stem


def source(report: Report) -> str:
    return f"- `{report.command}`\\\n  Hardware: {report.hardware}. Model: {report.model}. Measured at {report.commit}."


def context_of(row: Row) -> float:
    """In K tokens."""
    return float(str(row["Context"]).rstrip("K"))


def results(reports: list[Report]) -> str:
    rows = [row for report in reports for row in report.rows]
    if len(reports) > 1:
        rows = side_by_side(rows)
    if next(iter(rows[0])) == "Context":
        rows.sort(key=context_of)
    return "\n".join([markdown_table(rows), "", *dict.fromkeys(map(source, reports))])


def headline(reports: Reports) -> str:
    def cell(name: str, row_name: str, heading: str) -> Cell:
        (row,) = (row for row in reports[name].rows if next(iter(row.values())) == row_name)
        return row[heading]

    def short_context(measure: str, phase: str) -> Row:
        ours = cell("short-context", "qwen3.6-27b", f"{phase}, tok/s")
        theirs = cell("short-context-peer", "qwen3.6-27b", f"llama.cpp {phase.lower()}, tok/s")
        return {"Measure": measure, "Tidepool": ours, "llama.cpp": theirs}

    def long_context(context: str, manner: str, heading: str) -> Row:
        return {"Measure": f"Decode at {context} {manner}, tok/s", "Tidepool": cell("long-context", context, heading)}

    deepest = reports["long-context-peer"].rows[-1]
    full_attention = long_context(str(deepest["Context"]), "with full attention", "`--kvflash off`")
    share = f"1/{round(256 * 1024 / int(cell('long-context-pool', '`--gpu-memory 22G`', 'Budget, tokens')))}"
    table = markdown_table(
        [
            short_context("Decode at a short context, tok/s", "Decode"),
            short_context("Prefill of 4,096 tokens, tok/s", "Prefill"),
            full_attention | {"llama.cpp": deepest["llama.cpp, f16"]},
            long_context("256K", f"within 22 GiB, attending to {share} of it", "`--gpu-memory 22G`"),
        ]
    )
    measured = "1/16"
    kept, quoted = (f"{cell(table, measured, 'Kept, %'):.0f}" for table in ("recall", "quoting"))
    return (
        f"{table}\n\nBoth ran on an {reports['long-context'].hardware}.\n"
        f"Attending to only {measured} of 32K, SmolLM3-3B kept {kept} % of its right answers "
        f"and {quoted} % of its quotations."
    )


def filled(page: str, reports: Reports) -> str:
    def block(match: re.Match[str]) -> str:
        opening, names, closing = match.groups()
        body = results([reports[name] for name in names.split()]) if names else headline(reports)
        return f"{opening}\n{body}\n\n{closing}"

    return BLOCK.sub(block, page)


def stamp(title: str, rows: list[Row]) -> str:
    """Stands in a plot for what it shows, since its bytes change with matplotlib's version."""
    return hashlib.sha256(f"{title}\n{markdown_table(rows)}".encode()).hexdigest()


def draw(title: str, rows: list[Row], path: Path) -> None:
    """Plots each column of speeds against the first, which has context lengths such as 64K."""
    import matplotlib.figure  # here, so that the tables do without it

    figure = matplotlib.figure.Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for heading in dict.fromkeys(heading for row in rows for heading in list(row)[1:]):
        points = [(context_of(row), float(row[heading])) for row in sorted(rows, key=context_of) if row.get(heading)]
        axes.plot(*zip(*points, strict=True), marker="o", label=heading.strip("`"))
    axes.set(title=title, xlabel="context, K tokens", ylabel="decode, tokens per second", ylim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, ncols=2, fontsize="small", loc="outside lower center")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "tidepool"}):
        figure.savefig(path, metadata={"Title": stamp(title, rows), "Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if a file is stale")
    parser.add_argument("--root", type=Path, default=ROOT, help="the project's folder")
    args = parser.parse_args()
    reports = {path.stem: Report.read(path) for path in (args.root / "bench/results").glob("*.json")}

    stale = []
    for name in PAGES:
        page = (args.root / name).read_text()
        if (fresh := filled(page, reports)) != page:
            stale.append(name)
            if not args.check:
                (args.root / name).write_text(fresh)
    title = f"The 27B shape with random weights: {reports['long-context'].hardware}"
    curves = side_by_side([*reports["long-context"].rows, *reports["long-context-peer"].rows])
    if stamp(title, curves) not in (args.root / PLOT).read_text():
        stale.append(PLOT)
        if not args.check:
            draw(title, curves, args.root / PLOT)
    if args.check and stale:
        sys.exit(f"stale: {', '.join(stale)}; run bench/figures.py")


if __name__ == "__main__":
    main()
