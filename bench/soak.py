#!/usr/bin/env python3
"""Keep a server under a mixed load, check every reply, and see whether its memory and CPU time stay level.

    soak.py build/tidepool [--requests 20000] [--clients 16] [-- more flags of serve]

The model recalls planted codes, so each reply has one right answer. Conversations grow turn by turn, through all
protocols, streamed and not. There are more of them than the cache holds, and the long ones do not fit the pool
together. Some requests hang up early, and some are malformed. Thread starts and disk calls fail now and then, which
the server must outlive. In a last stretch allocations fail too, after which it may exit with an error.
"""

import argparse
import collections
import contextlib
import http.client
import itertools
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import report
from report import ROOT, Row

sys.path.insert(0, str(ROOT / "tools"))

import recall_gguf  # noqa: E402
from faults import Faults  # noqa: E402

CONVERSATIONS, LONG_ONES, TURNS = 48, 4, 12
STRETCHES = 10
TIMEOUT = 300  # seconds, after which a request counts as hung
ATTEMPTS = 3
REQUESTS_A_FAULT = 50
CALLS_TO_A_FAULT = {"thread": 10, "disk": 100, "allocation": 20_000}  # at most
MEMORY, CPU = "Memory, MiB", "CPU time a request, ms"
MOST_GROWTH = {MEMORY: 1.1, CPU: 1.25}  # from the early stretches to the late ones
FLAGS = "--max-ctx 4K --live-tokens 32K --parallel 8 --kvflash 4K --kvflash-policy exact"
FLAGS += " --kv-cache-budget 24M --draft lookup"
BAD_BODIES = [b"{", b"[]", b'{"messages": 7}', b"[" * 999, b'{"messages": [{"role": "user", "content": "\xff"}]}']


class FailedError(Exception):
    """The server said that it failed, or broke off. A wrong reply is another matter."""


def text_of(data: Any) -> str:
    """Of a whole reply or an event, in any of the protocols."""
    for choice in data.get("choices", ()):
        return str(choice.get("text") or (choice.get("message") or choice.get("delta") or {}).get("content") or "")
    if data.get("type") == "response.output_text.delta":
        return str(data["delta"])
    blocks = data["output"][0]["content"] if data.get("output") else data.get("content", [data.get("delta", {})])
    return "".join(block.get("text", "") for block in blocks)


@dataclass
class Conversation:
    document: str
    facts: dict[str, str]  # the codes that it holds
    turns: "itertools.count[int]" = field(default_factory=itertools.count)

    def next_turn(self) -> tuple[str, str]:
        """The prompt and its answer. After so many turns it goes back to the document, and asks in another order."""
        session, turn = divmod(next(self.turns), TURNS)
        asked = random.Random(session).choices(sorted(self.facts.items()), k=TURNS)[: turn + 1]
        *history, answer = (
            part for name, code in asked for part in (recall_gguf.question(name), recall_gguf.answer(code))
        )
        return self.document + "".join(history), answer


def make_conversations() -> list[Conversation]:
    """The long ones come first."""
    conversations: list[Conversation] = []
    seeds = itertools.count()
    while len(conversations) < CONVERSATIONS:
        seed = next(seeds)
        facts = recall_gguf.make_facts(4, seed)
        size = (2500 if len(conversations) < LONG_ONES else 400) + seed * 89 % 700
        with contextlib.suppress(ValueError):  # where two codes are too alike
            conversations.append(Conversation(recall_gguf.haystack(size, facts, [0.1, 0.4, 0.6, 0.9], seed), facts))
    return conversations


class Server:
    """It is started again when it exits, as a supervisor would."""

    def __init__(self, command: list[str], faults: Faults, log: Path) -> None:
        self.command, self.faults, self.log = command, faults, log
        self.restarts = 0
        self.lock = threading.Lock()
        self.start()

    def start(self) -> None:
        self.faults.cancel()
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                self.command, stdout=subprocess.PIPE, stderr=log, env=self.faults.environment
            )
        assert self.process.stdout is not None
        self.port = int(json.loads(self.process.stdout.readline() or self.give_up())["url"].rsplit(":")[-1])

    def give_up(self) -> str:
        sys.exit(f"{self.log.read_text()[-4000:]}\nthe server ended with status {self.process.wait(TIMEOUT)}")

    def ask(self, path: str, body: str | bytes | None = None, hang_up_after: float | None = None) -> tuple[int, str]:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=TIMEOUT)) as connection:
            try:
                connection.request("POST" if body else "GET", path, body)
                if hang_up_after is not None:
                    time.sleep(hang_up_after)
                    return 200, ""
                response = connection.getresponse()
                reply = response.read().decode()
            except (ConnectionError, http.client.IncompleteRead) as error:
                raise FailedError(error) from error
        if response.status >= 500 or any(kind in reply for kind in ("server_error", "api_error")):
            raise FailedError(reply)
        return response.status, reply

    def recover(self) -> None:
        with self.lock:
            self.faults.cancel()
            for _ in range(ATTEMPTS):
                with contextlib.suppress(FailedError):
                    self.ask("/health")
                    return
            if self.process.wait(TIMEOUT) != 1 or self.faults.injected("allocation") == 0:
                self.give_up()
            self.restarts += 1
            self.start()

    def cpu_seconds(self) -> float:
        user, system = Path(f"/proc/{self.process.pid}/stat").read_text().rsplit(")")[-1].split()[11:13]
        return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")

    def resources(self) -> Row:
        folder = Path(f"/proc/{self.process.pid}")
        status = dict(line.split(":", 1) for line in (folder / "status").read_text().splitlines())
        memory, files = int(status["VmRSS"].split()[0]) / 1024, len(list((folder / "fd").iterdir()))
        return {MEMORY: memory, "Threads": int(status["Threads"]), "Open files": files}


@dataclass
class Load:
    server: Server
    conversations: list[Conversation]
    fault_kinds: list[str]

    def request(self, number: int) -> str:
        """Returns how it went. Raises if the reply is wrong, or if it fails again and again."""
        rng = random.Random(number)
        if number % REQUESTS_A_FAULT == 0:
            kind = rng.choice(self.fault_kinds)
            with self.server.lock:
                self.server.faults.fail_call(kind, rng.randint(1, CALLS_TO_A_FAULT[kind]))
        for attempt in range(ATTEMPTS):
            try:
                kind = self.attempt(rng)
            except FailedError as error:
                failure = error
                self.server.recover()
            else:
                return "failed and sent again" if attempt else kind
        raise RuntimeError(f"request {number} failed {ATTEMPTS} times: {failure}")

    def attempt(self, rng: random.Random) -> str:
        prompt, wanted = self.conversations[int(CONVERSATIONS * rng.random() ** 3)].next_turn()  # a few are popular
        kind = rng.choices(["whole", "streamed", "abandoned", "malformed", "too long"], [40, 40, 12, 6, 2])[0]
        route = rng.choice(["/v1/completions", "/v1/chat/completions", "/v1/messages", "/v1/responses"])
        prompt *= 12 if kind == "too long" else 1
        body = {"prompt": prompt, "messages": [{"role": "user", "content": prompt}], "input": prompt, "temperature": 0}
        body |= {"max_tokens": len(wanted), "max_output_tokens": len(wanted)}
        body["stream"] = kind in ("streamed", "abandoned")
        if kind == "abandoned":
            self.server.ask(route, json.dumps(body), hang_up_after=rng.random() / 5)
            return kind
        status, reply = self.server.ask(route, rng.choice(BAD_BODIES) if kind == "malformed" else json.dumps(body))
        if status != (400 if kind in ("malformed", "too long") else 200):
            raise RuntimeError(f"{kind}: status {status}, {reply}")
        parts = [line[6:] for line in reply.splitlines() if line.startswith("data: {")] if body["stream"] else [reply]
        if status == 200 and "".join(text_of(json.loads(part)) for part in parts) != wanted:
            raise RuntimeError(f"{kind}: not {wanted} but {reply}")
        return kind


def growth(rows: list[Row], heading: str) -> float:
    """The first two stretches fill the caches."""
    values = [float(row[heading]) for row in rows]
    return statistics.median(values[-3:]) / statistics.median(values[2:5])


def soak(server: Server, requests: int, clients: int) -> list[Row]:
    load = Load(server, make_conversations(), ["thread", "disk"])
    kinds: collections.Counter[str] = collections.Counter()
    rows: list[Row] = []
    size = requests // STRETCHES
    with ThreadPoolExecutor(clients) as pool:
        for first in range(0, STRETCHES * size, size):
            before = server.cpu_seconds()
            kinds.update(pool.map(load.request, range(first, first + size)))
            rows.append({"Requests": kinds.total(), CPU: 1000 * (server.cpu_seconds() - before) / size})
            rows[-1] |= server.resources() | {"Faults": server.faults.injected()}
            print(rows[-1], file=sys.stderr)
        load.fault_kinds = ["allocation"]
        kinds.update(pool.map(load.request, range(STRETCHES * size, (STRETCHES + 1) * size)))
    server.recover()
    print("all right:", ", ".join(f"{count} {kind}" for kind, count in kinds.most_common()))
    print(f"{server.faults.injected('allocation')} failed allocations led to {server.restarts} restarts")
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("program", type=Path, help="in a folder that make build-all has built")
    parser.add_argument("--requests", type=int, default=20_000)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("flags", nargs="*")
    report.add_flags(parser)
    args = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        recall_gguf.write(folder / "recall.gguf")
        command = [str(args.program), "serve", f"{folder}/recall.gguf", "--port", "0", "--json", "--quiet"]
        command += ["--kv-cache-dir", f"{folder}/cache", *FLAGS.split(), *args.flags]
        server = Server(command, Faults(args.program.parent, folder), folder / "log")
        try:
            rows = soak(server, args.requests, args.clients)
        finally:
            server.process.terminate()
        if server.process.wait(TIMEOUT) != 0:
            server.give_up()
    report.publish(args, "soak", rows, hardware=report.processor(), model="constructed, by tools/recall_gguf.py")
    for heading in MOST_GROWTH:
        print(f"{heading}: late stretches have {growth(rows, heading):.2f} times the early ones'")
    if any(growth(rows, heading) > most for heading, most in MOST_GROWTH.items()):
        sys.exit("that is not level")


if __name__ == "__main__":
    main()
