#!/usr/bin/env python3
"""Compare CPU speed with llama.cpp, on the same files with the same threads.

The two programs take turns, so that a busy or throttled machine slows both alike. The table gives the median of
the rounds. The peer should be compiled for the processor at hand.

    cpu_peer.py path/to/llama-bench model.gguf... --threads 2
"""

import argparse
import statistics
from pathlib import Path

import report
from report import ROOT, Row, run_json

PHASES = ("prefill", "decode")
Speeds = dict[str, float]  # tokens per second, by phase


def tidepool_speeds(args: argparse.Namespace, model: Path) -> Speeds:
    sizes = ("--threads", args.threads, "--prompt", args.prompt, "--decode", args.decode, "--repetitions", 1)
    # Windowed prefill fills the context sooner, and the timed tokens do not use it.
    deep = ("--depth", args.depth, "--kvflash", args.pool, "--kvflash-prefill", "window") if args.depth else ()
    result = run_json(args.tidepool, "bench", model, "--device", "cpu", *sizes, *deep, "--json")
    return {phase: result[f"{phase}_tok_s"] for phase in PHASES}


def peer_speeds(args: argparse.Namespace, model: Path) -> Speeds:
    sizes = ("-t", args.threads, "-p", args.prompt, "-n", args.decode, "-d", args.depth)
    tests = run_json(args.peer, "-m", model, "-ngl", 0, *sizes, "-r", 1, "-o", "json")
    return {"prefill" if test["n_prompt"] else "decode": test["avg_ts"] for test in tests}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("peer", type=Path, help="llama.cpp's llama-bench")
    parser.add_argument("models", type=Path, nargs="+", help="GGUF files")
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--tidepool", type=Path, default=ROOT / "build" / "tidepool")
    parser.add_argument("--prompt", type=int, default=512)
    parser.add_argument("--decode", type=int, default=64)
    parser.add_argument("--depth", type=int, default=0, help="time decode alone, after so many tokens")
    parser.add_argument("--pool", type=int, default=4096, help="Tidepool's, at that depth")
    parser.add_argument("--rounds", type=int, default=3)
    report.add_flags(parser)
    args = parser.parse_args()
    if min(args.threads, args.prompt, args.decode, args.rounds) < 1:
        parser.error("threads, tokens and rounds must be at least 1")
    args.prompt = 0 if args.depth else args.prompt

    rows: list[Row] = []
    for model in args.models:
        rounds = [(tidepool_speeds(args, model), peer_speeds(args, model)) for _ in range(args.rounds)]
        for phase in PHASES[1:] if args.depth else PHASES:
            ours, theirs = (statistics.median(each[phase] for each in side) for side in zip(*rounds, strict=True))
            measure = f"{model.stem}, {phase}"
            rows.append(
                {"Measure": measure, "Tidepool, tok/s": ours, "llama.cpp, tok/s": theirs, "Ratio": ours / theirs}
            )
    hardware = f"{args.threads} threads of {report.processor()}"
    name = "cpu-long-context" if args.depth else "cpu"
    report.publish(args, name, rows, hardware=hardware, model=", ".join(model.name for model in args.models))


if __name__ == "__main__":
    main()
