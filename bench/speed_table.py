#!/usr/bin/env python3
"""Measure the manual's headline speeds on this machine.

    speed_table.py [--only short|long|pool|small] [--save bench/results] [--peer path/to/llama-bench] [--plot speed.svg]

  short  decode and prefill of each shape, at a short context
  long   decode of the first shape at growing contexts: within --gpu-memory, from a small pool, the same with
         little pinned memory, and with full attention
  pool   what recall costs the 8B, whose steps are short; only if asked for
  small  decode and prefill where the weights do not fit the card, and on the CPU alone; only if asked for

Each model is a real shape with random weights, which tools/synth_gguf.py writes to a temporary folder: 22 GB at most.
With --peer, llama.cpp runs on the same files. It fills each depth from empty, which takes minutes at 256K, so
--peer-depths and --peer-types can spare it some.
"""

import argparse
from pathlib import Path
from typing import Any

import figures
import report
import shapes
from peer import Peer
from report import ROOT, Row, run_json

TYPES = {
    "qwen3.6-27b": "q4_k_m",
    "qwen3.6-35b-a3b": "q4_k_m",
    "llama3.1-8b": "q4_k_m",
    "qwen2.5-3b": "bf16",
    "qwen3.5-0.8b": "bf16",
}
DEFAULT_SHAPES = ["qwen3.6-27b", "qwen3.6-35b-a3b", "llama3.1-8b"]
QUICK_FILL = ("--kvflash-prefill", "window")  # where only decode is timed
MIB = 1 << 20
SMALL_CARDS = {  # flags and the tokens to prefill
    "qwen3.6-35b-a3b": {"--gpu-memory 7G": 2048, "--device cpu --threads 16 --max-ctx 4K": 256},
    "qwen3.6-27b": {"--gpu-memory 11G --threads 8": 2048},
}


def kind_of_model(names: list[str]) -> str:
    types = " or ".join(dict.fromkeys(TYPES[shape].upper() for shape in names))
    return f"{', '.join(names)} in {types}, with random weights"


def ours(args: argparse.Namespace, model: Path, *flags: object) -> Any:
    sizes = ("--decode", args.decode, "--repetitions", args.repetitions)
    return run_json(args.tidepool, "bench", model, *sizes, *flags, "--json")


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


def short_peer_row(args: argparse.Namespace, shape: str, model: Path) -> tuple[Row, str]:
    """And the hardware's name."""
    peer = Peer(llama_bench=args.peer, model=model)
    speeds = peer.speeds(prompts=[args.prompt], decode=args.decode, repetitions=args.peer_repetitions)
    decode, prefill = speeds.decode[0], speeds.prefill[args.prompt]
    return {"Shape": shape, "llama.cpp decode, tok/s": decode, "llama.cpp prefill, tok/s": prefill}, speeds.hardware


def pool_row(flags: str, result: Any) -> Row:
    kv, memory = result["kv"], result["memory"]
    row: Row = {"Flags": f"`{flags}`", "Pool, tokens": kv["pool_tokens"]}
    if kv["pages_in"]:
        row |= {"Budget, tokens": kv["largest_budget_tokens"], "Pages missed, %": round(100 * kv["miss_share"])}
    row["Pool and index, MiB"] = round((memory["pool_bytes"] + memory["index_bytes"]) / MIB)
    return row | ({"Exact prefill, s": result["fill_s"]} if kv["prefill"] == "exact" else {})


def depths_of(args: argparse.Namespace) -> list[int]:
    return [args.context * quarters // 4 for quarters in (0, 1, 2, 4)]


def long_context(args: argparse.Namespace, shape: str, model: Path) -> list[Row]:
    depths = ",".join(map(str, depths_of(args)))
    small_pool = f"--kvflash {args.pool} --kvflash-budget {args.budget}"
    fills = {
        f"--gpu-memory {args.gpu_memory}": (),
        small_pool: QUICK_FILL,
        f"{small_pool} --pinned-memory 1G": QUICK_FILL,
        "--kvflash off": QUICK_FILL,
    }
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
    return speeds


def long_context_of_peer(args: argparse.Namespace, shape: str, model: Path) -> list[Row]:
    depths, rows = args.peer_depths or depths_of(args), list[Row]()
    for kv_type in args.peer_types:
        peer = Peer(llama_bench=args.peer, model=model, kv_type=kv_type)
        speeds = peer.speeds(depths=depths, decode=args.decode, repetitions=1)
        rows += [{"Context": in_k(depth), f"llama.cpp, {kv_type}": speed} for depth, speed in speeds.decode.items()]
    rows = report.side_by_side(rows)
    report.publish(args, "long-context-peer", rows, hardware=speeds.hardware, model=kind_of_model([shape]))
    return rows


def cost_of_recall(args: argparse.Namespace) -> None:
    shape, rows = "llama3.1-8b", []
    budget = f"--kvflash-budget {args.budget}"
    depths = {
        "--kvflash off": (0, 16),
        f"--kvflash {args.pool} {budget}": (16,),
        f"--gpu-memory 7G {budget}": (120,),
        "--gpu-memory 7G": (120,),
    }
    with shapes.synthetic(args, shape, TYPES[shape]) as model:
        for flags, in_ks in depths.items():
            result = ours(
                args, model, "--depth", ",".join(f"{k}K" for k in in_ks), "--prompt", 0, *flags.split(), *QUICK_FILL
            )
            for at in result["depths"]:
                row: Row = {"Flags": f"`{flags}`", "Context": in_k(at["depth"]), "Decode, tok/s": at["decode_tok_s"]}
                if at["kv"]["pages_in"]:
                    row["Pages missed, %"] = round(100 * at["kv"]["miss_share"])
                    row |= {
                        f"{part.title()}, MiB": round(result["memory"][f"{part}_bytes"] / MIB)
                        for part in ("pool", "index")
                    }
                rows.append(row)
    report.publish(args, "cost-of-recall", rows, hardware=result["device"], model=kind_of_model([shape]))


def small_cards(args: argparse.Namespace) -> None:
    rows, devices = [], dict[str, None]()
    for shape, settings in SMALL_CARDS.items():
        with shapes.synthetic(args, shape, TYPES[shape]) as model:
            for flags, prompt in settings.items():
                result = ours(args, model, "--prompt", prompt, *flags.split())
                devices[result["device"]] = None
                row: Row = {"Shape": shape, "Flags": f"`{flags}`", "Decode, tok/s": result["decode_tok_s"]}
                row |= {"Prompt, tokens": prompt, "Prefill, tok/s": result["prefill_tok_s"]}
                if "--device cpu" in flags:
                    row["Decode, % of the limit"] = round(100 * result["decode_share_of_limit"])
                if missed := result["expert_miss_share"]:
                    row["Experts missed, %"] = 100 * missed
                rows.append(row)
    report.publish(args, "small-cards", rows, hardware=", ".join(devices), model=kind_of_model(list(SMALL_CARDS)))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=["short", "long", "pool", "small"])
    parser.add_argument("--shapes", nargs="+", choices=TYPES, default=DEFAULT_SHAPES)
    parser.add_argument("--tidepool", type=Path, default=ROOT / "build" / "tidepool")
    parser.add_argument("--peer", type=Path, help="llama.cpp's llama-bench")
    parser.add_argument("--peer-depths", type=int, nargs="+", help="in place of Tidepool's")
    parser.add_argument("--peer-types", nargs="+", default=["q8_0", "f16"], help="of keys and values, at those depths")
    parser.add_argument("--peer-repetitions", type=int, default=3, help="at a short context")
    parser.add_argument("--peer-alone", action="store_true", help="do not run Tidepool")
    parser.add_argument("--plot", type=Path, help="draw decode speed against context; needs matplotlib")
    parser.add_argument("--context", type=int, default=262144)
    parser.add_argument("--gpu-memory", default="22G")
    parser.add_argument("--pool", default="4K")
    parser.add_argument("--budget", default="2K", help="with that pool")
    parser.add_argument("--prompt", type=int, default=4096)
    parser.add_argument("--decode", type=int, default=128)
    parser.add_argument("--repetitions", type=int, default=3, help="joules need 2 s of decode in all")
    shapes.add_flags(parser)
    report.add_flags(parser)
    args = parser.parse_args()
    if args.peer_alone and not args.peer:
        parser.error("--peer-alone needs --peer")
    return args


def main() -> None:
    args = parse_arguments()
    if args.only in ("pool", "small"):
        (cost_of_recall if args.only == "pool" else small_cards)(args)
        return
    names = args.shapes[:1] if args.only == "long" else args.shapes
    rows, peer_rows, curves = [], [], []
    for shape in names:
        short, long = args.only != "long", args.only != "short" and shape == names[0]
        with shapes.synthetic(args, shape, TYPES[shape]) as model:
            if short and not args.peer_alone:
                result = ours(args, model, "--prompt", args.prompt)
                rows.append(short_row(shape, result))
            if short and args.peer:
                row, peer_hardware = short_peer_row(args, shape, model)
                peer_rows.append(row)
            if long and not args.peer_alone:
                curves += long_context(args, shape, model)
            if long and args.peer:
                curves += long_context_of_peer(args, shape, model)
    if rows:
        report.publish(args, "short-context", rows, hardware=result["device"], model=kind_of_model(names))
    if peer_rows:
        report.publish(args, "short-context-peer", peer_rows, hardware=peer_hardware, model=kind_of_model(names))
    if curves and args.plot:
        figures.draw(f"{names[0]} with random weights", report.side_by_side(curves), args.plot)


if __name__ == "__main__":
    main()
