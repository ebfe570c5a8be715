#!/usr/bin/env python3
"""Compare speed with llama.cpp across the kinds of work, in one run, and list the worst ratio first.

    width.py path/to/llama-bench [--only PART...] [--models llama3.1-8b:q8_0 real.gguf ...] [--save bench/results]

  prompts  prefill of each length, through HTTP, for each model
  streams  decode of each number of streams in all, through HTTP, for each model
  cli      prefill and decode through `tidepool bench`, for the first model
  python   the same through the Python package, which must be importable

A model is a GGUF file, or SHAPE:TYPE for one with random weights. The default has a shape of each family that
tools/synth_gguf.py writes, and one shape in each file type. One server serves a model's first two parts, and its times
are the client's. llama-batched-bench must lie beside llama-bench.
"""

import argparse
import contextlib
import random
import socket
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import report
import serve_bench
import shapes
from peer import Peer
from report import ROOT, Row

PARTS = ("prompts", "streams", "cli", "python")
FAMILIES = ("llama3.1-8b", "qwen3.6-27b", "qwen3.6-35b-a3b", "qwen3-0.6b", "qwen2.5-3b")
MODELS = [f"{shape}:q4_k_m" for shape in FAMILIES] + [f"llama3.1-8b:{kind}" for kind in ("q8_0", "bf16", "awq")]
STREAM_PROMPT = 128
ORDINARY_TOKENS = range(300, 20000)  # in any vocabulary


@dataclass(frozen=True, kw_only=True)
class Work:
    """A prefill of so many tokens, or else a decode of so many streams."""

    front: str
    prompt: int | None = None
    streams: int | None = None

    def name(self) -> str:
        if self.prompt:
            return f"prefill of {self.prompt:,}"
        return "decode" if self.streams == 1 else f"decode of {self.streams} streams"


Speeds = dict[Work, float]  # tokens per second


def context_length(args: argparse.Namespace) -> int:
    return int(max(*args.prompts, 2 * STREAM_PROMPT) + args.decode + 4 * max(args.streams))


def prefill_speed(args: argparse.Namespace, tokens: int, prefill: Callable[[list[int]], object]) -> float:
    """Every prompt is new to the cache. The first is not timed, as llama-bench's is not."""

    def seconds() -> float:
        prompt = random.choices(ORDINARY_TOKENS, k=tokens)
        began = time.perf_counter()
        prefill(prompt)
        return time.perf_counter() - began

    return tokens / statistics.median([seconds() for _ in range(1 + args.repetitions)][1:])


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def through_http(args: argparse.Namespace, model: Path) -> Speeds:
    def reply_tokens(streams: int) -> int:
        """The first stream must still run when the last begins."""
        return int(args.decode + 4 * streams)

    port, context, most = free_port(), context_length(args), max(args.streams)
    live = max(context, most * (2 * STREAM_PROMPT + reply_tokens(most) + 64))
    flags = ("--port", port, "--max-ctx", context, "--parallel", most, "--live-tokens", live, "--quiet")
    command = [str(word) for word in (args.tidepool, "serve", model, *flags)]
    server = serve_bench.Server(command, port, serve_bench.DEFAULT_TEXT.read_text().split())

    def prefill(prompt: list[int]) -> object:
        return server.call("/v1/completions", {"prompt": prompt, "max_tokens": 1})

    speeds: Speeds = {}
    try:
        for tokens in args.prompts if "prompts" in args.only else ():
            speeds[Work(front="HTTP", prompt=tokens)] = prefill_speed(args, tokens, prefill)
        for count in args.streams if "streams" in args.only else ():
            load = argparse.Namespace(
                streams=[count], tokens=STREAM_PROMPT, reply=reply_tokens(count), temperatures=[1, 1]
            )
            speed = serve_bench.streams(server, load)[-1]["Decode in all, tok/s"]  # the first warms up
            if isinstance(speed, str):
                raise SystemExit(f"{count} streams: {speed}; raise --decode")
            speeds[Work(front="HTTP", streams=count)] = speed
    finally:
        server.stop()
    return speeds


def through_cli(args: argparse.Namespace, model: Path, tokens: int) -> Speeds:
    sizes = ("--prompt", tokens, "--decode", args.decode, "--repetitions", args.repetitions)
    result = report.run_json(args.tidepool, "bench", model, *sizes, "--json")
    return {
        Work(front="CLI", prompt=tokens): result["prefill_tok_s"],
        Work(front="CLI", streams=1): result["decode_tok_s"],
    }


def through_python(args: argparse.Namespace, model: Path, tokens: int) -> Speeds:
    import tidepool  # here, so that the other parts do without it

    with tidepool.load(str(model), max_ctx=context_length(args)) as loaded:
        prefill = prefill_speed(args, tokens, lambda prompt: loaded.generate(prompt, max_tokens=1))
        # With this bias a model writes letters until it is cut off, and each token is one piece of the stream.
        bias = {loaded.tokenize(letter)[-1]: 100.0 for letter in "abcdefgh"}
        times = [time.perf_counter() for _ in loaded.stream("a", max_tokens=args.decode + 1, logit_bias=bias)]
    decode = args.decode / (times[-1] - times[0])
    return {Work(front="Python", prompt=tokens): prefill, Work(front="Python", streams=1): decode}


def ours(args: argparse.Namespace, model: Path, parts: set[str]) -> Speeds:
    usual_prompt = statistics.median_high(args.prompts)
    speeds = through_http(args, model) if parts & {"prompts", "streams"} else {}
    speeds |= through_cli(args, model, usual_prompt) if "cli" in parts else {}
    return speeds | (through_python(args, model, usual_prompt) if "python" in parts else {})


def theirs(args: argparse.Namespace, model: Path, works: list[Work]) -> tuple[Speeds, str]:
    """And the hardware's name."""
    peer = Peer(llama_bench=args.peer, model=model)
    prompts = sorted({work.prompt for work in works if work.prompt})
    counts = sorted({work.streams for work in works if work.streams and work.streams > 1})
    alone = peer.speeds(prompts=prompts or [0], decode=args.decode, repetitions=args.repetitions)
    decode = {1: alone.decode[0]} | (peer.streams(counts, prompt=STREAM_PROMPT, decode=args.decode) if counts else {})
    speeds = {work: decode[work.streams] if work.streams else alone.prefill[work.prompt or 0] for work in works}
    return speeds, alone.hardware


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("peer", type=Path, help="llama.cpp's llama-bench")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--prompts", type=int, nargs="+", default=[16, 64, 256, 1024, 4096, 16384])
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 2, 4, 8, 16, 32, 64])
    parser.add_argument("--decode", type=int, default=128)
    parser.add_argument("--repetitions", type=int, default=3)
    parser.add_argument("--tidepool", type=Path, default=ROOT / "build" / "tidepool")
    shapes.add_flags(parser)
    report.add_flags(parser)
    args = parser.parse_args()
    if min(*args.prompts, *args.streams, args.decode, args.repetitions) < 1:
        parser.error("tokens, streams and repetitions must be at least 1")
    for model in args.models:
        if ":" not in model and not Path(model).is_file():
            parser.error(f"{model} is neither a file nor SHAPE:TYPE")
    return args


def main() -> None:
    args = parse_arguments()
    rows: list[Row] = []
    parts = set(args.only)
    for model in args.models:
        shape, _, file_type = model.partition(":")
        with shapes.synthetic(args, shape, file_type) if file_type else contextlib.nullcontext(Path(model)) as path:
            own = ours(args, path, parts)
            peer, hardware = theirs(args, path, list(own))
        rows += [
            {
                "Work": f"{Path(model).name}, {work.name()}, {work.front}",
                "Tidepool, tok/s": speed,
                "llama.cpp, tok/s": peer[work],
                "Ratio": speed / peer[work],
            }
            for work, speed in own.items()
        ]
        if not (parts := parts - {"cli", "python"}):
            break
    rows.sort(key=lambda row: float(row["Ratio"]))
    report.publish(args, "width", rows, hardware=hardware, model="each SHAPE:TYPE has random weights")


if __name__ == "__main__":
    main()
