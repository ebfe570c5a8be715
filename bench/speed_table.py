#!/usr/bin/env python3
"""Measure the manual's table of speeds on this machine, and draw decode speed against context.

Each model is a real shape with random weights, written to a temporary folder: 22 GB at most. With --peer, llama.cpp
runs on the same files.

    speed_table.py [--plot docs/speed.svg] [--peer path/to/llama-bench] [--shapes qwen3.6-27b ...]
"""

import argparse
import contextlib
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cpu_peer import run_json

ROOT = Path(__file__).resolve().parents[1]
TYPES = {
    "qwen3.6-27b": "q4_k_m",
    "qwen3.6-35b-a3b": "q4_k_m",
    "llama3.1-8b": "q4_k_m",
    "qwen2.5-3b": "bf16",
    "qwen3.5-0.8b": "bf16",
}
LIKE_REAL, SCATTERED = 2.6, 8  # sharpnesses: the first misses about as many pages as real models do, the second most
QUICK_FILL = ("--kvflash-prefill", "window")  # where only decoding is timed
Curve = dict[int, float]  # tokens per second, by depth


@contextlib.contextmanager
def synthetic(args: argparse.Namespace, shape: str, sharpness: float = 1) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.gguf")
        flags = ["--type", TYPES[shape], "--sharpness", str(sharpness), "--layers", str(args.layers)]
        subprocess.run([sys.executable, ROOT / "tools/synth_gguf.py", shape, path, *flags], stdout=2, check=True)
        yield path


def ours(args: argparse.Namespace, model: Path, *flags: object) -> Any:
    return run_json(args.tidepool, "bench", model, "--decode", args.decode, *flags, "--json")


def theirs(args: argparse.Namespace, model: Path, *flags: object) -> Any:
    return run_json(args.peer, "-m", model, "-fa", 1, "-ub", 2048, "-ctk", "q8_0", "-ctv", "q8_0", *flags, "-o", "json")


def row(measure: str, figure: float, peer: float | None = None, remark: str = "") -> None:
    print(f"| {measure} | {figure:,.1f} | {'' if peer is None else f'{peer:,.1f}'} | {remark} |", flush=True)


def short_context(args: argparse.Namespace, shape: str) -> None:
    with synthetic(args, shape) as model:
        result = ours(args, model, "--prompt", args.prompt, "--repetitions", args.repetitions)
        tests = theirs(args, model, "-p", args.prompt, "-n", args.decode) if args.peer else []
    peer = {bool(test["n_prompt"]): test["avg_ts"] for test in tests}
    name, share = f"{shape} {TYPES[shape]}", f"{result['decode_share_of_limit']:.0%} of the limit"
    if "decode_tok_j" in result:
        share += f"; {result['decode_tok_j']:.2f} tokens a joule"
    row(f"{name}: decode, tok/s", result["decode_tok_s"], peer.get(False), share)
    row(f"{name}: prefill of {args.prompt:,}, tok/s", result["prefill_tok_s"], peer.get(True))


def long_context(args: argparse.Namespace, shape: str) -> tuple[str, dict[str, Curve]]:
    """The device's name, and the curves by their labels."""
    depths = ",".join(str(args.context * sixteenths // 16) for sixteenths in (0, 1, 4, 8, 16))
    paged = ("--prompt", 0, "--kvflash", args.pool)
    with synthetic(args, shape, LIKE_REAL) as model:
        pooled = ours(args, model, "--depth", depths, *paged)
        full = ours(args, model, "--depth", depths, "--prompt", 0, "--kvflash", "off", *QUICK_FILL)
        tests = theirs(args, model, "-d", depths, "-p", 0, "-n", args.decode, "-r", 1) if args.peer else []
    with synthetic(args, shape, SCATTERED) as model:
        scattered = ours(args, model, "--depth", args.context, *paged, *QUICK_FILL)
    peer = {test["n_depth"]: test["avg_ts"] for test in tests}
    for at in [*pooled["depths"][1:], scattered]:
        measure = f"{shape}: decode at {at['depth']:,}, pool {args.pool:,}, tok/s"
        row(measure, at["decode_tok_s"], peer.get(at["depth"]), f"{at['kv']['miss_share']:.0%} of pages missed")
    for at in full["depths"][1:]:
        row(f"{shape}: decode at {at['depth']:,}, `--kvflash off`, tok/s", at["decode_tok_s"], peer.get(at["depth"]))
    row(f"{shape}: exact prefill of {args.context:,}, s", pooled["fill_s"])
    runs = {f"Tidepool, pool of {args.pool:,}": pooled, "Tidepool, all keys and values on the device": full}
    curves = {label: {at["depth"]: at["decode_tok_s"] for at in run["depths"]} for label, run in runs.items()}
    return pooled["device"], curves | ({"llama.cpp": peer} if peer else {})


def draw(title: str, curves: dict[str, Curve], path: Path) -> None:
    import matplotlib.figure  # here, so that the table does without it

    figure = matplotlib.figure.Figure(figsize=(7, 3.5), layout="constrained")
    axes = figure.subplots()
    for label, curve in curves.items():
        axes.plot([depth / 1024 for depth in curve], list(curve.values()), marker="o", label=label)
    axes.set(title=title, xlabel="context, K tokens", ylabel="decode, tokens per second", ylim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shapes", nargs="+", choices=TYPES, default=list(TYPES), help="the first runs at depth too")
    parser.add_argument("--tidepool", type=Path, default=ROOT / "build" / "tidepool")
    parser.add_argument("--peer", type=Path, help="llama.cpp's llama-bench")
    parser.add_argument("--plot", type=Path, help="needs matplotlib")
    parser.add_argument("--context", type=int, default=262144)
    parser.add_argument("--pool", type=int, default=4096)
    parser.add_argument("--prompt", type=int, default=4096)
    parser.add_argument("--decode", type=int, default=128)
    parser.add_argument("--repetitions", type=int, default=3, help="at short context; joules need 2 s of decoding")
    parser.add_argument("--layers", type=int, default=0, help="fewer layers, for a quick check")
    args = parser.parse_args()
    print("| Measure | Tidepool | llama.cpp | |\n|---|---|---|---|")
    device, curves = long_context(args, args.shapes[0])
    if args.plot:
        draw(f"{args.shapes[0]} {TYPES[args.shapes[0]]}, random weights, {device}", curves, args.plot)
    for shape in args.shapes:
        short_context(args, shape)


if __name__ == "__main__":
    main()
