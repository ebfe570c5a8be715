#!/usr/bin/env python3
"""Measure what ten times the input costs a server, what large ones cost at once, and how soon it refuses too much.

    scaling.py build/tidepool MODEL

MODEL gives the tokenizer and the chat template. Each figure comes from a fresh server: the best of three requests, and
the growth of its peak memory.
"""

import argparse
import contextlib
import http.client
import json
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import report
from report import Row

Json = dict[str, Any]
COUNT, CHAT = "/v1/messages/count_tokens", "/v1/chat/completions"


def says(text: str, role: str = "user") -> Json:
    return {"role": role, "content": text}


def turns(count: int) -> list[Json]:
    return [says(f"Turn {i}.", "assistant" if i % 2 else "user") for i in range(count | 1)]


def schema(properties: int) -> Json:
    group = {"type": "object", "properties": {f"field_{i}": {"type": "integer"} for i in range(10)}}
    return {"type": "object", "properties": {f"group_{i}": group | {"title": f"{i}"} for i in range(properties // 10)}}


def tools(count: int, properties: int = 10) -> list[Json]:
    return [{"name": f"tool_{i}", "input_schema": schema(properties)} for i in range(count)]


def held_to(properties: int) -> Json:
    form = {"type": "json_schema", "json_schema": {"name": "s", "schema": schema(properties)}}
    return {"messages": turns(1), "max_tokens": 1, "response_format": form}


# By the name of the larger input: the route, the smaller size, and the body of a size.
GROWING: dict[str, tuple[str, int, Callable[[int], Json]]] = {
    "3.8 MB of prose": (COUNT, 10_000, lambda n: {"messages": [says("The tide came in, and went out again. " * n)]}),
    "one word of 4 MB": (COUNT, 100_000, lambda n: {"messages": [says("tide" * n)]}),
    "4 MB of spaces": (COUNT, 400_000, lambda n: {"messages": [says("a" + " " * n + "b")]}),
    "10,000 messages": (COUNT, 1_000, lambda n: {"messages": turns(n)}),
    "1,000 tools": (COUNT, 100, lambda n: {"messages": turns(1), "tools": tools(n)}),
    "a schema of 2,000 properties": (CHAT, 200, held_to),
}
AT_ONCE: dict[str, tuple[str, Callable[[], Json]]] = {
    "30 MB of prose to `/tokenize`": ("/tokenize", lambda: {"prompt": "The tide came in. " * 1_700_000}),
    "one word of 30 MB to `/tokenize`": ("/tokenize", lambda: {"prompt": "tide" * 7_500_000}),
    "30 MB of prose to `count_tokens`": (COUNT, lambda: {"messages": [says("The tide came in. " * 1_700_000)]}),
    "two million tokens to `/detokenize`": ("/detokenize", lambda: {"tokens": [100] * 2_000_000}),
}
TOO_MUCH: dict[str, tuple[str, Callable[[], Json | bytes]]] = {
    "body": (CHAT, lambda: {"messages": [says("a" * (33 << 20))]}),
    "nesting": (CHAT, lambda: b"[" * (30 << 20)),
    "values": (CHAT, lambda: {"messages": [0] * 5_000_000}),
    "prompt of prose": (CHAT, lambda: {"messages": [says("The tide came in. " * 1_700_000)]}),
    "prompt of one word": (CHAT, lambda: {"messages": [says("tide" * 7_500_000)]}),
    "messages": (CHAT, lambda: {"messages": turns(500_000)}),
    "tools": (COUNT, lambda: {"messages": turns(1), "tools": tools(50_000)}),
    "schema": (CHAT, lambda: held_to(40_000)),
    "stop strings": (CHAT, lambda: {"messages": turns(1), "stop": ["a"] * 1_000_000}),
}


@contextlib.contextmanager
def serving(program: str, model: str) -> Iterator[tuple[int, int]]:
    command = [program, "serve", model, "--port", "0", "--json", "--quiet"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout is not None
            yield server.pid, int(json.loads(server.stdout.readline())["url"].rsplit(":")[-1])
        finally:
            server.kill()


def post(port: int, route: str, body: bytes) -> tuple[float, int]:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        began = time.monotonic()
        with contextlib.suppress(ConnectionError):  # a refusal need not wait for the whole body
            connection.request("POST", route, body)
        response = connection.getresponse()
        response.read()
        return time.monotonic() - began, response.status


@dataclass
class Cost:
    seconds: float
    peak_mib: float
    status: int

    def row(self, name: str) -> Row:
        return {"Input": name, "Status": self.status, "Seconds": self.seconds, "Peak memory, MiB": round(self.peak_mib)}


def measure(program: str, model: str, route: str, body: Json | bytes, runs: int, clients: int = 1) -> Cost:
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    with serving(program, model) as (process, port):
        post(port, CHAT, json.dumps(held_to(10)).encode())
        Path(f"/proc/{process}/clear_refs").write_text("5")  # starts the peak afresh

        def peak() -> float:
            return int(Path(f"/proc/{process}/status").read_text().split("VmHWM:")[1].split()[0]) / 1024

        before = peak()
        with ThreadPoolExecutor(clients) as pool:
            seconds, status = min(max(pool.map(lambda _: post(port, route, data), range(clients))) for _ in range(runs))
        return Cost(seconds=seconds, peak_mib=peak() - before, status=status)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("program")
    parser.add_argument("model")
    report.add_flags(parser)
    args = parser.parse_args()
    setting = {"hardware": report.processor(), "model": f"the tokenizer and template of {Path(args.model).name}"}

    growth: list[Row] = []
    for name, (route, size, body) in GROWING.items():
        runs = 1 if route == CHAT else 3  # a compiled schema is remembered
        small, large = (measure(args.program, args.model, route, body(n), runs) for n in (size, 10 * size))
        growth.append(large.row(name) | {"Times a tenth's time": large.seconds / small.seconds})
    report.publish(args, "input-growth", growth, **setting)
    at_once = [
        measure(args.program, args.model, route, body(), 1, clients=4).row(f"four times {name}")
        for name, (route, body) in AT_ONCE.items()
    ]
    report.publish(args, "input-at-once", at_once, **setting)
    refusals = [
        measure(args.program, args.model, route, body(), 1).row(name) for name, (route, body) in TOO_MUCH.items()
    ]
    report.publish(args, "input-refusals", refusals, **setting)


if __name__ == "__main__":
    main()
