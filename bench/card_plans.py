#!/usr/bin/env python3
"""Plan the guide's models for cards of each size, with `tidepool inspect`. Needs a build with CUDA, but no card.

The models have real shapes and no weights: each file is a header and a hole.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import report
from report import ROOT, Row, run_json

sys.path.insert(0, str(ROOT / "tools"))

import synth_gguf  # noqa: E402

CARDS = [  # the card's memory in GB, and a shape
    (8, "llama3.1-8b"),
    (12, "llama3.1-8b"),
    (16, "qwen3.6-35b-a3b"),
    (24, "qwen3.6-27b"),
    (32, "qwen3.6-27b"),
]
GIB = 1 << 30


def plan_row(args: argparse.Namespace, card: int, shape: str, model: Path) -> Row:
    cap = f"{card - (1 if card < 24 else 2)}G"  # leaves room for a desktop
    machine = ("--device", "cuda:0", "--gpu-memory", cap, "--host-memory", "16G")
    plan = run_json(args.tidepool, "inspect", model, *machine, "--json")
    kv = plan["kv"]
    dense = min(kv["dense_tokens"], kv["window_tokens"])
    contexts = kv["live_tokens"] / kv["window_tokens"]
    return {
        "Card": f"{card} GB",
        "Shape": shape,
        "`--gpu-memory`": cap,
        "Context length": kv["window_tokens"],
        "Dense length": dense,
        "Budget at the end": kv["largest_budget_tokens"] if dense < kv["window_tokens"] else "",
        "Host RAM for each context held, GiB": round(plan["memory"]["host_bytes"] / contexts / GIB, 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tidepool", type=Path, default=ROOT / "build" / "tidepool")
    report.add_flags(parser)
    args = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "model.gguf")
        for card, shape in CARDS:
            synth_gguf.write_hollow(shape, model)
            rows.append(plan_row(args, card, shape, model))
    report.publish(args, "card-plans", rows, hardware="none; these are plans", model="real shapes in Q4_K_M")


if __name__ == "__main__":
    main()
