#!/usr/bin/env python3
"""Compare CPU speed with ik_llama.cpp, on the same files with the same threads.

The two programs take turns, so that a busy or throttled machine slows both alike. The table gives the median of
the rounds. The peer should be compiled for the processor at hand. It gets the better of its two weight layouts.

    cpu_peer.py path/to/llama-bench model.gguf... --threads 2
"""

import argparse
import statistics
from dataclasses import dataclass
from pathlib import Path

import report
from report import ROOT, Row, run_json


@dataclass(frozen=True)
class Trial:
    prompt: int = 0  # tokens to prefill; if none, decode is timed
    depth: int = 0  # tokens before those that are decoded

    def name(self) -> str:
        if self.prompt:
            return f"prefill of {self.prompt:,}"
        return f"decode after {self.depth:,}" if self.depth else "decode"


def tidepool_speed(args: argparse.Namespace, model: Path, trial: Trial) -> float:
    sizes = ("--prompt", trial.prompt, "--decode", 0 if trial.prompt else args.decode, "--depth", trial.depth)
    machine = ("--device", "cpu", "--threads", args.threads)
    result = run_json(args.tidepool, "bench", model, *machine, *sizes, "--repetitions", 1, "--json")
    return float(result["prefill_tok_s" if trial.prompt else "decode_tok_s"])


def peer_speed(args: argparse.Namespace, model: Path, trial: Trial) -> float:
    sizes = ["-p", trial.prompt, "-n", 0 if trial.prompt or trial.depth else args.decode]
    deep = ["-gp", f"{trial.depth},{args.decode}"] if trial.depth else []
    command = (args.peer, "-m", model, "-ngl", 0, "-t", args.threads, *sizes, *deep, "-r", 1, "-o", "json")
    return max(float(run_json(*command, "-rtr", repacked)[0]["avg_ts"]) for repacked in (0, 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("peer", type=Path, help="ik_llama.cpp's llama-bench")
    parser.add_argument("models", type=Path, nargs="+", help="GGUF files")
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--tidepool", type=Path, default=ROOT / "build" / "tidepool")
    parser.add_argument("--prompts", type=int, nargs="*", default=[16, 512], help="lengths to time prefill at")
    parser.add_argument("--depths", type=int, nargs="*", default=[0], help="lengths to time decode after")
    parser.add_argument("--decode", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--name", default="cpu", help="of the file that --save writes")
    report.add_flags(parser)
    args = parser.parse_args()
    if min(args.threads, args.decode, args.rounds, *args.prompts) < 1:
        parser.error("threads, tokens and rounds must be at least 1")

    rows: list[Row] = []
    trials = [*(Trial(prompt=tokens) for tokens in args.prompts), *(Trial(depth=tokens) for tokens in args.depths)]
    for model in args.models:
        for trial in trials:
            rounds = [(tidepool_speed(args, model, trial), peer_speed(args, model, trial)) for _ in range(args.rounds)]
            ours, theirs = (statistics.median(side) for side in zip(*rounds, strict=True))
            measure = f"{model.stem}, {trial.name()}"
            rows.append(
                {"Measure": measure, "Tidepool, tok/s": ours, "ik_llama.cpp, tok/s": theirs, "Ratio": ours / theirs}
            )
    hardware = f"{args.threads} threads of {report.processor()}"
    report.publish(args, args.name, rows, hardware=hardware, model=", ".join(model.name for model in args.models))


if __name__ == "__main__":
    main()
