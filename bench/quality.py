#!/usr/bin/env python3
"""Measure the manual's tables of quality with `tidepool eval`, on a real model.

    quality.py MODEL --scorer SCORER -f prose.txt --code source.py --seconds 240 [--save bench/results] [-- FLAGS]

Each table comes from a study or two, and a study is one run of `eval`. Several run at once, so that the device works
while another loads. A round runs every study with a new seed, and adds its cases to the tables. Rounds go on, with the
first studies, for as long as --seconds allows. FLAGS are added to every run.
"""

import argparse
import itertools
import math
import shlex
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import report
from report import ROOT, Row

TABLES = ("recall", "quoting", "long-replies", "policies", "approximate-prefill", "precision")
NOISE = "full attention after rounding"
USUAL_SHARE = 16
COUNTS = ("solved_by_full_attention", "solved", "gained")
LEAST_LENGTH, LEAST_BUDGET, LEAST_SCORED_TOKENS = 1024, 256, 16  # that eval takes


@dataclass(frozen=True, kw_only=True)
class Study:
    table: str
    tasks: str
    length: int
    budgets: list[int]  # descending; the first is the dense length too
    settings: dict[str, str]  # flags, by the row's name; each of the others is a change to the first
    haystacks: int = 1
    noise: str | None = None  # the name of its row
    divergence: bool = False


def studies(args: argparse.Namespace) -> list[Study]:
    """The most important come first."""
    budgets = [args.length // share for share in args.shares]
    indexes = {"{share}": "", "{share}, two bits": "--kvflash-index-bits 2"}
    by_budget = {"length": args.length, "budgets": budgets, "settings": indexes, "noise": NOISE}
    at_one_budget = {"length": args.length, "budgets": [max(LEAST_BUDGET, args.length // USUAL_SHARE)]}
    scorer = f"--prefill-drafter {shlex.quote(args.scorer)}"
    # Decode is exact here, so that only the prefill loses anything.
    exact = "--kvflash-policy exact"
    compressed = f"{exact} {scorer} --prefill-compression always --prefill-keep-ratio"
    one_long_step = f"--step-tokens {args.length // 2} --parallel 1"
    # A reply of half the context is slow, so the context is shorter.
    reasoning_length = max(LEAST_LENGTH, args.length // 8)
    return [
        Study(table="recall", tasks="needle,values,code,paraphrase", divergence=True, **by_budget),
        Study(table="quoting", tasks="quote", haystacks=2, **by_budget),
        Study(table="recall", tasks="keys,variables,rule,follow_up", **by_budget),
        Study(
            table="precision",
            tasks="needle,keys",
            divergence=True,
            settings={
                "f16, with keys and values in q8_0": f"{exact} --gpu-precision f16",
                "int8, with keys and values in q8_0": "--gpu-precision int8",
                "int8, with keys and values in f16": "--gpu-precision int8 --cache-type-k f16 --cache-type-v f16",
            },
            **at_one_budget,
        ),
        Study(
            table="policies",
            tasks="needle,keys",
            divergence=True,
            settings={"`head`, q8_0 (the defaults)": ""}
            | {kind: f"--cache-type-k {kind} --cache-type-v {kind}" for kind in ("q5_0", "q4_0", "tq3_0")}
            | {f"`{policy}`": f"--kvflash-policy {policy}" for policy in ("lru", "qk")},
            **at_one_budget,
        ),
        Study(
            table="approximate-prefill",
            tasks="keys,follow_up",
            settings={
                "sparse": f"{exact} --kvflash-prefill sparse",
                "windowed": "--kvflash-prefill window",
                "moved text": f"--kvflash-prefill exact --recompute-strategy cacheblend {one_long_step}",
            },
            **at_one_budget,
        ),
        Study(
            table="long-replies",
            tasks="records",
            haystacks=2,
            length=args.length,
            budgets=budgets[1::2] or budgets,
            settings={"`records` at {share}": ""},
            noise=f"`records`, {NOISE}",
        ),
        Study(
            table="long-replies",
            tasks="reasoning",
            length=reasoning_length,
            budgets=[max(LEAST_BUDGET, reasoning_length // USUAL_SHARE)],
            settings={"`reasoning` at {share}": ""},
            noise=f"`reasoning`, {NOISE}",
        ),
        Study(
            table="approximate-prefill",
            tasks="keys,follow_up",
            settings={f"compressed to {ratio}": f"{compressed} {ratio}" for ratio in (0.2, 0.05)},
            **at_one_budget,
        ),
        Study(
            table="policies",
            tasks="needle,keys",
            divergence=True,
            settings={"`drafter`": f"--kvflash-policy drafter {scorer}"},
            **at_one_budget,
        ),
    ]


def eval_command(args: argparse.Namespace, study: Study, round_index: int) -> list[str]:
    """A reply does not depend on the pool, so there is none, which is quickest."""
    budget, *others = study.budgets
    scored = args.scored_tokens if study.divergence and round_index == 0 else LEAST_SCORED_TOKENS
    own, *compared = study.settings.values()
    words = [
        *(args.tidepool, "eval", args.model, "--json", "--quiet", "--ask-all", "-f", args.file),
        *(("--code", args.code) if args.code else ()),
        *("--tasks", study.tasks, "--haystacks", study.haystacks, "--seed", args.seed + round_index),
        *("--lengths", study.length, "--max-ctx", study.length, "--scored-tokens", scored),
        *("--kvflash", "off", "--live-tokens", 3 * study.length, "--parallel", args.parallel),
        *("--kvflash-dense", budget, "--kvflash-budget", budget),
        *(("--budgets", ",".join(map(str, others))) if others else ()),
        *(() if study.noise else ("--no-noise",)),
        *args.flags,
        *shlex.split(own),
        *(f"--compare={flags}" for flags in compared),
    ]
    return [str(word) for word in words]


def trials_by_row(study: Study, result: Any) -> dict[str, Any]:
    trials = {study.noise: result["noise"]} if study.noise else {}
    for name, setting in zip(study.settings, [result, *result.get("comparisons", [])], strict=True):
        for trial in sorted(setting["budgets"], key=lambda trial: -trial["budget_tokens"]):
            trials[name.format(share=f"1/{round(study.length / trial['budget_tokens'])}")] = trial
    return trials


def wilson_interval(successes: int, trials: int) -> tuple[float, float]:
    """At 95 %, as eval gives it for a single run."""
    z = 1.96
    reach = z * math.sqrt(successes * (trials - successes) / trials + z * z / 4)
    centre = successes + z * z / 2
    return max(0, centre - reach) / (trials + z * z), (centre + reach) / (trials + z * z)


@dataclass
class Score:
    """One row, over all rounds."""

    place: tuple[int, int]  # of its study, and within that
    counts: Counter[str] = field(default_factory=Counter)
    divergence: Row = field(default_factory=dict)

    def row(self, name: str) -> Row:
        possible, kept, gained = (self.counts[key] for key in COUNTS)
        row: Row = {"Setting": name, "Solved with full attention": possible, "Kept, %": "", "Interval, %": ""}
        if possible:
            low, high = wilson_interval(kept, possible)
            row |= {"Kept, %": 100 * kept / possible, "Interval, %": f"{100 * low:.0f} to {100 * high:.0f}"}
        return row | {"Gained": gained} | self.divergence


class Survey:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.deadline = time.monotonic() + args.seconds
        self.studies = [study for study in studies(args) if study.table in args.only]
        self.tables: dict[str, dict[str, Score]] = {name: {} for name in args.only}
        self.failed = False

    def seconds_left(self) -> float:
        return float(self.deadline - time.monotonic())

    def evaluate(self, study: Study, round_index: int) -> tuple[Any, float]:
        """The result, and the seconds that it took."""
        began = time.monotonic()
        command = eval_command(self.args, study, round_index)
        return report.run_json(*command, timeout=max(0, self.seconds_left())), time.monotonic() - began

    def add(self, study: Study, round_index: int, result: Any) -> None:
        scores = self.tables[study.table]
        for place, (name, trial) in enumerate(trials_by_row(study, result).items()):
            score = scores.setdefault(name, Score(place=(self.studies.index(study), place)))
            for tally in trial["tasks"].values():
                score.counts.update({key: tally[key] for key in COUNTS})
            if study.divergence and round_index == 0:
                score.divergence = {"KL": trial["kl"], "Top-1, %": 100 * trial["top1_agreement"]}
        rows = [scores[name].row(name) for name in sorted(scores, key=lambda name: scores[name].place)]
        report.publish(self.args, study.table, rows, hardware=report.hardware(result["device"]), model=self.args.kind)

    def run_round(self, chosen: list[Study], round_index: int) -> list[tuple[Study, float]]:
        """Returns the studies that ended, in their order, each with its share of the round's seconds."""
        began, durations = time.monotonic(), {}
        with ThreadPoolExecutor(self.args.jobs) as pool:
            runs = {pool.submit(self.evaluate, study, round_index): study for study in chosen}
            for run in as_completed(runs):
                name = f"{runs[run].table} ({runs[run].tasks}), round {round_index + 1}"
                try:
                    result, durations[run] = run.result()
                except (subprocess.TimeoutExpired, SystemExit) as error:
                    print(f"{name}: {error if isinstance(error, SystemExit) else 'out of time'}", file=sys.stderr)
                    self.failed |= round_index == 0 or isinstance(error, SystemExit)
                    continue
                print(f"{name}: {durations[run]:.0f} s\n")
                self.add(runs[run], round_index, result)
        seconds, total = time.monotonic() - began, sum(durations.values())
        return [(study, seconds * durations[run] / total) for run, study in runs.items() if run in durations]

    def run(self) -> None:
        chosen = self.studies
        for round_index in range(self.args.rounds):
            costs = self.run_round(chosen, round_index)
            ends = itertools.accumulate(seconds for _, seconds in costs)
            chosen = [study for (study, _), end in zip(costs, ends, strict=True) if end < 0.9 * self.seconds_left()]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--scorer", required=True, help="a small model, for compression and the policy drafter")
    parser.add_argument("-f", "--file", required=True, help="prose of at least --length tokens")
    parser.add_argument("--code", help="source code of at least --length tokens, to quote from")
    parser.add_argument("--only", nargs="+", choices=TABLES, default=TABLES)
    parser.add_argument("--length", type=int, default=32768)
    parser.add_argument("--shares", type=int, nargs="+", default=[8, 16, 32, 64], help="the length over each budget")
    parser.add_argument("--scored-tokens", type=int, default=256)
    parser.add_argument("--seed", type=int, default=100, help="of the first round")
    parser.add_argument("--seconds", type=float, default=3600, help="after which what still runs is ended")
    parser.add_argument("--rounds", type=int, default=10, help="at most")
    parser.add_argument("--jobs", type=int, default=4, help="studies at once")
    parser.add_argument("--parallel", type=int, default=16, help="questions at once in each")
    parser.add_argument("--kind", default="as the command names", help="for --save: the models and their kind")
    parser.add_argument("--tidepool", type=Path, default=ROOT / "build" / "tidepool")
    report.add_flags(parser)
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    args = parser.parse_args(sys.argv[1:split], argparse.Namespace(flags=sys.argv[split + 1 :]))
    args.shares.sort()
    if args.shares[0] < 2 or args.length // args.shares[-1] < LEAST_BUDGET:
        parser.error(f"each share must be 2 or more, and leave a budget of {LEAST_BUDGET}; change --shares or --length")
    return args


def main() -> None:
    survey = Survey(parse_arguments())
    survey.run()
    if survey.failed:
        sys.exit("some studies are missing from the tables")


if __name__ == "__main__":
    main()
