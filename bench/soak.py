#!/usr/bin/env python3
"""Keep a server under a mixed load, check every reply, and watch its memory.

    soak.py build/tidepool [--requests 5000] [--clients 16] [-- more flags of serve]

The model recalls planted codes, so each reply has one right answer. Requests come through all protocols, streamed and
not, over more documents than the cache holds. Some hang up early, and some are malformed.
"""

import argparse
import collections
import contextlib
import http.client
import itertools
import json
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import report
from report import ROOT, Row

sys.path.insert(0, str(ROOT / "tools"))

import recall_gguf  # noqa: E402

DOCUMENTS = 48
TIMEOUT = 300  # seconds, after which a request counts as hung
FLAGS = "--max-ctx 2K --live-tokens 12K --parallel 8 --kvflash 2K --kvflash-policy exact"
FLAGS += " --kv-cache-budget 24M --draft lookup"
BAD_BODIES = [b"{", b"[]", b'{"messages": 7}', b"[" * 999, b'{"messages": [{"role": "user", "content": "\xff"}]}']


def text_of(data: Any) -> str:
    """Of a whole reply or an event, in any of the protocols."""
    for choice in data.get("choices", ()):
        return str(choice.get("text") or (choice.get("message") or choice.get("delta") or {}).get("content") or "")
    if data.get("type") == "response.output_text.delta":
        return str(data["delta"])
    blocks = data["output"][0]["content"] if data.get("output") else data.get("content", [data.get("delta", {})])
    return "".join(block.get("text", "") for block in blocks)


def make_documents() -> list[tuple[str, dict[str, str]]]:
    """Each text, with the codes that it holds."""
    documents = []
    for seed in itertools.count():
        facts = recall_gguf.make_facts(4, seed)
        with contextlib.suppress(ValueError):  # where two codes are too alike
            documents.append((recall_gguf.haystack(400 + seed * 89 % 1100, facts, [0.1, 0.4, 0.6, 0.9], seed), facts))
        if len(documents) == DOCUMENTS:
            break
    return documents


@dataclass
class Load:
    documents: list[tuple[str, dict[str, str]]]
    port: int

    def request(self, number: int) -> str:
        """Returns what kind it was. Raises if the reply is wrong."""
        rng = random.Random(number)
        text, facts = self.documents[int(DOCUMENTS * rng.random() ** 3)]  # a few are popular
        name, code = rng.choice(sorted(facts.items()))
        prompt, wanted = text + recall_gguf.question(name), recall_gguf.answer(code)
        kind = rng.choices(["whole", "streamed", "abandoned", "malformed", "too long"], [40, 40, 12, 6, 2])[0]
        route = rng.choice(["completions", "chat/completions", "messages", "responses"])
        prompt *= 6 if kind == "too long" else 1
        messages = [{"role": "user", "content": prompt}]
        body = {"prompt": prompt, "messages": messages, "input": prompt, "temperature": 0}
        body |= {"max_tokens": len(wanted), "max_output_tokens": len(wanted), "cache_salt": rng.choice("aaab")}
        body["stream"] = kind in ("streamed", "abandoned")
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=TIMEOUT)
        try:
            connection.request(
                "POST", f"/v1/{route}", rng.choice(BAD_BODIES) if kind == "malformed" else json.dumps(body)
            )
            if kind == "abandoned":
                time.sleep(rng.random() / 5)
                return kind
            response = connection.getresponse()
            reply = response.read().decode()
        finally:
            connection.close()
        if response.status != (400 if kind in ("malformed", "too long") else 200):
            raise RuntimeError(f"request {number}, {kind}: status {response.status}, {reply}")
        parts = [line[6:] for line in reply.splitlines() if line.startswith("data: {")] if body["stream"] else [reply]
        if response.status == 200 and "".join(text_of(json.loads(part)) for part in parts) != wanted:
            raise RuntimeError(f"request {number}, {kind}: not {wanted} but {reply}")
        return kind


def resources(process: int) -> Row:
    status = dict(line.split(":", 1) for line in Path(f"/proc/{process}/status").read_text().splitlines())
    files = len(list(Path(f"/proc/{process}/fd").iterdir()))
    memory = int(status["VmRSS"].split()[0]) / 1024
    return {"Memory, MiB": memory, "Threads": int(status["Threads"]), "Open files": files}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("program")
    parser.add_argument("--requests", type=int, default=5000)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("flags", nargs="*")
    report.add_flags(parser)
    args = parser.parse_intermixed_args()
    documents = make_documents()
    with tempfile.TemporaryDirectory() as folder:
        recall_gguf.write(f"{folder}/recall.gguf")
        command = [args.program, "serve", f"{folder}/recall.gguf", "--port", "0", "--json", "--quiet"]
        command += ["--kv-cache-dir", f"{folder}/cache", *FLAGS.split(), *args.flags]
        server = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        assert server.stdout is not None
        load = Load(documents, int(json.loads(server.stdout.readline())["url"].rsplit(":")[-1]))
        kinds: collections.Counter[str] = collections.Counter()
        rows: list[Row] = []
        try:
            with ThreadPoolExecutor(args.clients) as clients:
                for tenth in range(10):
                    numbers = range(args.requests * tenth // 10, args.requests * (tenth + 1) // 10)
                    kinds.update(clients.map(load.request, numbers))
                    rows.append({"Requests": kinds.total(), **resources(server.pid)})
                    print(rows[-1], file=sys.stderr)
        finally:
            server.terminate()
        if server.wait(TIMEOUT) != 0:
            sys.exit(f"the server ended with status {server.returncode}")
        report.publish(args, "soak", rows, hardware=report.processor(), model="constructed, by tools/recall_gguf.py")
        print("all right:", ", ".join(f"{count} {kind}" for kind, count in kinds.most_common()))


if __name__ == "__main__":
    main()
