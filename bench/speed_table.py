#!/usr/bin/env python3
"""Measure the manual's headline speeds on this machine.

    speed_table.py [--only short|long] [--save bench/results] [--peer path/to/llama-bench] [--plot speed.svg]

  short  decode and prefill of each shape, at a short context
  long   decode of the first shape at growing contexts: within --gpu-memory, from a small pool, and with full attention

Each model is a real shape with random weights, which tools/synth_gguf.py writes to a temporary folder: 22 GB at most.
With --peer, llama.cpp runs on the same files.
"""

import argparse
import contextlib
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import figures
import report
from report import ROOT, Row, run_json

TYPES = {
    "qwen3.6-27b": "q4_k_m",
    "qwen3.6-35b-a3b": "q4_k_m",
    "llama3.1-8b": "q4_k_m",
    "qwen2.5-3b": "bf16",
    "qwen3.5-0.8b": "bf16",
}
DEFAULT_SHAPES = ["qwen3.6-27b", "qwen3.6-35b-a3b", "llama3.1-8b"]
SHARPNESS = 2.6  # of attention, at which a random model misses about as many pages as a real one
QUICK_FILL = ("--kvflash-prefill", "window")  # where only decode is timed
MIB = 1 << 20


@contextlib.contextmanager
def synthetic(args: argparse.Namespace, shape: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.gguf")
        flags = ["--type", TYPES[shape], "--sharpness", str(SHARPNESS), "--layers", str(args.layers)]
        subprocess.run([sys.executable, ROOT / "tools/synth_gguf.py", shape, path, *flags], stdout=2, check=True)
        yield path


def kind_of_model(shapes: list[str]) -> str:
    types = " or ".join(dict.fromkeys(TYPES[shape].upper() for shape in shapes))
    return f"{', '.join(shapes)} in {types}, with random weights"


def ours(args: argparse.Namespace, model: Path, *flags: object) -> Any:
    sizes = ("--decode", args.decode, "--repetitions", args.repetitions)
    return run_json(args.tidepool, "bench", model, *sizes, *flags, "--json")


def theirs(args: argparse.Namespace, model: Path, kv_type: str, *flags: object) -> Any:
    settings = ("-fa", 1, "-ub", 2048, "-ctk", kv_type, "-ctv", kv_type, "-n", args.decode)
    return run_json(args.peer, "-m", model, *settings, *flags, "-o", "json")


def in_k(tokens: int) -> str:
    return f"{tokens / 1024:g}K" if tokens else "0"


def short_row(shape: str, result: Any) -> Row:
    row: Row = {
        "Shape": shape,
        "Decode, tok/s": result["decode_tok_s"],
        "Prefill, tok/s": result["prefill_tok_s"],
        "Decode, % of the limit": round(100 * result["decode_share_of_limit"]),
    }
    return row | ({"Tokens a joule": result["decode_tok_j"]} if "decode_tok_j" in result else {})


def short_peer_row(shape: str, tests: Any) -> Row:
    speeds = {"prefill" if test["n_prompt"] else "decode": test["avg_ts"] for test in tests}
    return {"Shape": shape} | {f"llama.cpp {phase}, tok/s": speeds[phase] for phase in ("decode", "prefill")}


def pool_row(flags: str, result: Any) -> Row:
    kv, memory = result["kv"], result["memory"]
    row: Row = {"Flags": f"`{flags}`", "Pool, tokens": kv["pool_tokens"]}
    if kv["pages_in"]:
        row |= {"Budget, tokens": kv["budget_tokens"], "Pages missed, %": round(100 * kv["miss_share"])}
    row["Pool and index, MiB"] = round((memory["pool_bytes"] + memory["index_bytes"]) / MIB)
    return row | ({"Exact prefill, s": result["fill_s"]} if kv["prefill"] == "exact" else {})


def long_context(args: argparse.Namespace, shape: str, model: Path) -> None:
    depths = ",".join(str(args.context * quarters // 4) for quarters in (0, 1, 2, 4))
    fills = {f"--gpu-memory {args.gpu_memory}": (), f"--kvflash {args.pool}": QUICK_FILL, "--kvflash off": QUICK_FILL}
    results = {
        flags: ours(args, model, "--depth", depths, "--prompt", 0, *flags.split(), *fill)
        for flags, fill in fills.items()
    }
    setting = {"hardware": results["--kvflash off"]["device"], "model": kind_of_model([shape])}
    speeds = report.side_by_side(
        {"Context": in_k(at["depth"]), f"`{flags}`": at["decode_tok_s"]}
        for flags, result in results.items()
        for at in result["depths"]
    )
    report.publish(args, "long-context", speeds, **setting)
    report.publish(args, "long-context-pool", [pool_row(*each) for each in results.items()], **setting)
    if args.peer:
        peer = report.side_by_side(
            {"Context": in_k(test["n_depth"]), f"llama.cpp, {kv_type}": test["avg_ts"]}
            for kv_type in ("q8_0", "f16")
            for test in theirs(args, model, kv_type, "-d", depths, "-p", 0, "-r", 1)
        )
        report.publish(args, "long-context-peer", peer, **setting)
        speeds = report.side_by_side([*speeds, *peer])
    if args.plot:
        figures.draw(f"{shape} with random weights: {setting['hardware']}", speeds, args.plot)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=["short", "long"])
    parser.add_argument("--shapes", nargs="+", choices=TYPES, default=DEFAULT_SHAPES)
    parser.add_argument("--tidepool", type=Path, default=ROOT / "build" / "tidepool")
    parser.add_argument("--peer", type=Path, help="llama.cpp's llama-bench")
    parser.add_argument("--plot", type=Path, help="draw decode speed against context; needs matplotlib")
    parser.add_argument("--context", type=int, default=262144)
    parser.add_argument("--gpu-memory", default="22G")
    parser.add_argument("--pool", default="4K")
    parser.add_argument("--prompt", type=int, default=4096)
    parser.add_argument("--decode", type=int, default=128)
    parser.add_argument("--repetitions", type=int, default=3, help="joules need 2 s of decode in all")
    parser.add_argument("--layers", type=int, default=0, help="fewer layers, for a quick check")
    report.add_flags(parser)
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    shapes = args.shapes[:1] if args.only == "long" else args.shapes
    results, peer_rows = {}, []
    for shape in shapes:
        with synthetic(args, shape) as model:
            if args.only != "long":
                results[shape] = ours(args, model, "--prompt", args.prompt)
                if args.peer:
                    peer_rows.append(short_peer_row(shape, theirs(args, model, "q8_0", "-p", args.prompt)))
            if args.only != "short" and shape == shapes[0]:
                long_context(args, shape, model)
    if results:
        setting = {"hardware": results[shapes[0]]["device"], "model": kind_of_model(shapes)}
        report.publish(args, "short-context", [short_row(*each) for each in results.items()], **setting)
        if peer_rows:
            report.publish(args, "short-context-peer", peer_rows, **setting)


if __name__ == "__main__":
    main()
