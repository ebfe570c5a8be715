#!/usr/bin/env python3
"""Measure through HTTP how a server holds up when requests compete. Needs only the standard library.

    reach.py build/tidepool MODEL [--only PART...] [--flags "--gpu-memory 22G"]

MODEL is a file, or a shape that tools/synth_gguf.py then writes. The parts are:
  features       a reply's own first token and speed with a schema or with logprobs
  bystander      a stream's speed and longest gap beside a hard schema, and beside top_logprobs
  queue          the wait of a short request behind five long ones
  conversations  long conversations that decode at once, against one alone
  disk           a stream beside the load of a long prompt; adds --kv-cache-dir, and starts the server twice
  reuse          cached tokens when a fifth more chats take turns than fit; adds --reuse-flags, to fill the cache soon
"""

import argparse
import contextlib
import itertools
import math
import shlex
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import report
import shapes
import speed_table
from report import Row
from serve_bench import DEFAULT_TEXT, Json, Server, Timed, assistant, user

Arguments = argparse.Namespace
HELLO = [user("Hello")]
LOGPROBS = {"logprobs": True}
TOP_LOGPROBS = LOGPROBS | {"top_logprobs": 20}


def held_to(name: str, **rules: Any) -> Json:
    """The fields that ask for an object with one string. A new name makes it a schema that the server has not seen."""
    schema = {"type": "object", "properties": {name: {"type": "string"} | rules}, "required": [name]}
    return {"response_format": {"type": "json_schema", "json_schema": {"name": name, "schema": schema}}}


HARD_SCHEMA = held_to("words", pattern=r"^(\w+[ ,.]*){1,50}$")


def measured(name: str, value: float, target: str = "") -> Row:
    return {"Measure": name, "Result": value, "Target": target}


def cached_percent(replies: list[Timed]) -> float:
    return 100 * sum(each.cached_tokens for each in replies) / sum(int(each.usage["prompt_tokens"]) for each in replies)


def longest_gap(moments: list[float]) -> float:
    return max(later - earlier for earlier, later in itertools.pairwise(moments))


@dataclass
class Disturbed:
    """How a stream fared beside something else."""

    speed: float  # against its own just before
    gap: float  # the longest, in seconds
    long_gaps: int  # of over 100 ms

    def rows(self, beside: str) -> list[Row]:
        return [
            measured(f"A stream beside {beside}: against one alone", self.speed, "0.9"),
            measured(f"A stream beside {beside}: its longest gap, ms", 1000 * self.gap, "100"),
        ]


@contextlib.contextmanager
def serving(args: Arguments, *more_flags: str) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [args.program, "serve", str(args.path), "--port", str(port), "--quiet", *shlex.split(args.flags)]
    server = Server([*command, *more_flags], port, DEFAULT_TEXT.read_text().split())
    try:
        yield server
    finally:
        server.stop()


def features(server: Server, args: Arguments) -> list[Row]:
    def reply(fields: Json) -> Timed:
        return server.chat(HELLO, args.reply, **server.babble, **fields)

    server.chat(HELLO, 8, **server.babble)  # so that all find it cached
    plain, first_schema = reply({}), reply(held_to("first"))
    second_schema = server.chat(HELLO, 1, **server.babble, **held_to("second"))
    return [
        measured("Decode alone, tok/s", plain.speed),
        measured("Own speed with `logprobs`", reply(LOGPROBS).speed / plain.speed, "0.95"),
        measured("Own speed with `top_logprobs: 20`", reply(TOP_LOGPROBS).speed / plain.speed),
        measured("Own speed under a schema", first_schema.speed / plain.speed, "0.95"),
        measured("What the first schema adds to the first token, s", first_schema.wait - plain.wait, "0.1"),
        measured("What another schema adds to the first token, s", second_schema.wait - plain.wait, "0.1"),
    ]


def stream_beside(server: Server, args: Arguments, disturb: Callable[[], object]) -> Disturbed:
    stream, warm, done = Timed(time.perf_counter()), threading.Event(), threading.Event()

    def listen() -> None:
        try:
            for _ in server.pieces(stream, HELLO, None, server.babble):
                if len(stream.times) == args.reply // 2:
                    warm.set()
                if done.is_set():
                    return
            raise RuntimeError("the stream ended too soon; raise the context length")
        finally:
            warm.set()

    with ThreadPoolExecutor(1) as pool:
        listening = pool.submit(listen)
        warm.wait()
        alone, first = stream.speed, len(stream.times) - 1
        try:
            disturb()
        finally:
            done.set()
        listening.result()
    server.settle()
    beside = Timed(stream.began, stream.times[first:])
    long_gaps = sum(later - earlier > 0.1 for earlier, later in itertools.pairwise(beside.times))
    return Disturbed(speed=beside.speed / alone, gap=longest_gap(beside.times), long_gaps=long_gaps)


def bystander(server: Server, args: Arguments) -> list[Row]:
    def beside(fields: Json) -> Disturbed:
        return stream_beside(server, args, lambda: server.chat(HELLO, args.reply // 2, **server.babble, **fields))

    plain = beside({})
    rows = plain.rows("a plain one")
    for name, fields in {"a hard schema": HARD_SCHEMA, "`top_logprobs: 20`": TOP_LOGPROBS}.items():
        stream = beside(fields)
        rows += stream.rows(name)
        rows.append(measured(f"A stream beside {name}: against one beside a plain one", stream.speed / plain.speed))
    return rows


def queue(server: Server, args: Arguments) -> list[Row]:
    count = 5
    before = server.call("/v1/stats")["totals"]
    with ThreadPoolExecutor(count) as pool:
        long = [pool.submit(server.chat, [user(server.text(args.long))], 1, **server.babble) for _ in range(count)]
        while len(server.call("/v1/stats")["requests"]) < count and not any(each.done() for each in long):
            time.sleep(0.005)
        wait = max(server.chat([user(word)], 1, **server.babble).wait for word in ("One", "Two", "Three"))
        for each in long:
            each.result()
    after = server.call("/v1/stats")["totals"]
    seconds, tokens = (after[key] - before[key] for key in ("read_seconds", "read_tokens"))
    step_tokens = server.call("/props")["prefill"]["step_tokens"]
    step = seconds / tokens * step_tokens
    server.settle()
    name = f"The slowest of three short requests behind five of {args.long:,}"
    return [
        measured(f"{name}, s", wait),
        measured(f"A prefill step of {step_tokens:,} tokens, s", step),
        measured(f"{name}, in such steps", wait / step, "2"),
    ]


def conversations(server: Server, args: Arguments) -> list[Row]:
    chats = [[user(server.text(args.tokens))] for _ in range(max(args.conversations))]
    for chat in chats:
        server.chat(chat, 1, **server.babble)
    rows, alone = [], math.nan
    for count in (1, *args.conversations):
        server.settle()
        before = server.call("/v1/stats")["totals"]
        with ThreadPoolExecutor(count) as pool:
            replies = list(pool.map(lambda chat: server.chat(chat, args.reply, **server.babble), chats[:count]))
        together = Timed(replies[0].began, sorted(moment for reply in replies for moment in reply.times))
        name = f"{count} of {args.tokens:,}, {'exact' if all(reply.exact for reply in replies) else 'approximate'}"
        rows.append(measured(f"{name}: decode in all, tok/s", together.speed))
        rows.append(measured(f"{name}: cached, %", cached_percent(replies)))
        after = server.call("/v1/stats")["totals"]
        missed, chosen = (after[key] - before[key] for key in ("pages_in", "pages_chosen"))
        rows.append(measured(f"{name}: pages missed, %", 100 * missed / max(chosen, 1)))
        if count == 1:
            alone = together.speed
            continue
        gap = max(longest_gap([together.times[0], *reply.times]) for reply in replies)
        rows.append(measured(f"{name}: against one alone", together.speed / alone, "0.85"))
        rows.append(measured(f"{name}: longest gap, s", gap, "2"))
    return rows


def disk(args: Arguments) -> list[Row]:
    loads: list[Timed] = []
    with contextlib.nullcontext(args.cache_dir) if args.cache_dir else tempfile.TemporaryDirectory() as folder:
        if not args.cache_dir:
            with serving(args, "--kv-cache-dir", folder) as server:
                server.chat([user(server.text(args.stored))], 1, **server.babble)
        with serving(args, "--kv-cache-dir", folder) as server:
            chat = [user(server.text(args.stored))]  # every server's first text is the same
            stream = stream_beside(server, args, lambda: loads.append(server.chat(chat, 1, **server.babble)))
    return [
        *stream.rows(f"a disk load of {args.stored:,}"),
        measured("That stream's gaps of over 100 ms", stream.long_gaps),
        measured("That load: its first token, s", loads[0].wait),
        measured("That load: cached, %", cached_percent(loads)),
    ]


def reuse(args: Arguments) -> list[Row]:
    with serving(args, *shlex.split(args.reuse_flags)) as server:

        def turn(chat: list[Json]) -> Timed:
            reply = server.chat(chat, 2, **server.babble)
            chat += [assistant(reply.text), user("Go on")]
            server.settle()
            return reply

        def add_chat() -> None:
            chats.append([user(server.text(args.chat))])
            turn(chats[-1])

        chats: list[list[Json]] = []
        while server.call("/v1/stats")["totals"]["cache_evictions"] == 0:
            add_chat()
        fit = len(chats) - 1
        while len(chats) < 1.2 * fit:
            add_chat()
        replies = [turn(chat) for _ in range(3) for chat in chats]
    return [measured(f"Reuse with {len(chats)} chats where {fit} fit, %", cached_percent(replies), "70")]


ON_ONE_SERVER = {part.__name__: part for part in (features, bystander, queue, conversations)}
ON_THEIR_OWN = {part.__name__: part for part in (disk, reuse)}


def run_parts(args: Arguments) -> Iterator[tuple[str, list[Row]]]:
    if shared := [name for name in ON_ONE_SERVER if name in args.only]:
        with serving(args) as server:
            yield from ((name, ON_ONE_SERVER[name](server, args)) for name in shared)
    yield from ((name, part(args)) for name, part in ON_THEIR_OWN.items() if name in args.only)


def main() -> None:
    parts = [*ON_ONE_SERVER, *ON_THEIR_OWN]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("program")
    parser.add_argument("model")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts, metavar="PART")
    parser.add_argument("--flags", default="--gpu-memory 22G", help="of serve")
    parser.add_argument("--reuse-flags", default="--max-ctx 4K --live-tokens 16K")
    parser.add_argument("--tokens", type=int, default=100_000, help="of each long conversation")
    parser.add_argument("--conversations", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--reply", type=int, default=256, help="tokens of each reply that is timed")
    parser.add_argument("--long", type=int, default=10_000, help="tokens of each request ahead in the queue")
    parser.add_argument("--stored", type=int, default=128 << 10, help="tokens of the prompt on the disk")
    parser.add_argument("--cache-dir", help="that `serve_bench.py turns` filled at that length; saves its prefill")
    parser.add_argument("--chat", type=int, default=1500, help="tokens of each chat that takes turns")
    parser.add_argument("--name", default="reach", help="for --save: each part is written to NAME-PART.json")
    parser.add_argument("--hardware", default=report.processor(), help="for --save: what the server runs on")
    shapes.add_flags(parser)
    report.add_flags(parser)
    args = parser.parse_args()
    file_type = speed_table.TYPES.get(args.model)
    model = speed_table.kind_of_model([args.model]) if file_type else Path(args.model).name
    with (
        shapes.synthetic(args, args.model, file_type) if file_type else contextlib.nullcontext(args.model) as args.path
    ):
        began = time.monotonic()
        for name, rows in run_parts(args):
            report.publish(args, f"{args.name}-{name}", rows, hardware=args.hardware, model=model)
            print(f"{name} ended after {time.monotonic() - began:.0f} s", file=sys.stderr)


if __name__ == "__main__":
    main()
