#!/usr/bin/env python3
"""Measure a server through HTTP, as its clients see it. Needs only the standard library.

    serve_bench.py streams --streams 1 16 --tokens 8192 -- build/tidepool serve MODEL --port 8000 ...

Everything after -- starts the server, which must listen on --port. `streams` also suits llama-server.
  streams       total decode speed while all streams decode
  interrupt     the first token of short requests during another's long prefill
  turns         the first token after a long cached prompt: next turn, after a long reply, and after a restart
  conversation  the first token of turn 8, with and without the cache
  documents     the first token when known documents come in a new order
  delegation    a long conversation and three of a tenth of its length, all decoding at once, and then all going on
  agent         tokens prefilled in a 30-turn agent conversation, against its new text and replies
"""

import argparse
import http.client
import json
import os
import random
import statistics
import string
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import report
from report import Row

Json = dict[str, Any]
DEFAULT_TEXT = Path("/usr/share/common-licenses/GPL-3")


@dataclass
class Timed:
    began: float
    times: list[float] = field(default_factory=list)  # of each piece of text
    text: str = ""
    usage: Json = field(default_factory=dict)
    exact: bool = True

    @property
    def wait(self) -> float:
        return self.times[0] - self.began

    @property
    def speed(self) -> float:
        times = self.times.copy()  # it may still be growing
        return (len(times) - 1) / (times[-1] - times[0])

    @property
    def cached_tokens(self) -> int:
        return int(self.usage["prompt_tokens_details"]["cached_tokens"])

    def row(self, name: str) -> Row:
        prompt, cached = self.usage["prompt_tokens"], self.cached_tokens
        return {"Request": name, "First token, s": self.wait, "Prompt tokens": prompt, "Cached tokens": cached}


class Server:
    def __init__(self, command: list[str], port: int, words: list[str]) -> None:
        self.command, self.port, self.words = command, port, words
        self.dice = random.Random(1)
        self.start()
        sample = self.words_of(2000)
        self.words_per_token = 2000 / len(self.call("/tokenize", {"content": sample})["tokens"])
        letters = [self.call("/tokenize", {"content": c})["tokens"][-1] for c in string.ascii_lowercase]
        # With this a model writes letters until it is cut off, so that each token is one piece of the stream.
        self.babble = {"logit_bias": dict.fromkeys(map(str, letters), 100), "temperature": 1, "seed": 1}
        self.chat([user(self.text(200))], 8, **self.babble)

    def start(self) -> None:
        self.process = subprocess.Popen(self.command, stdout=subprocess.DEVNULL)
        while self.process.poll() is None:
            try:
                self.call("/health")
                return
            except (OSError, RuntimeError):
                time.sleep(0.1)
        raise SystemExit("the server did not start")

    def stop(self) -> None:
        self.process.terminate()
        self.process.wait()

    def open(self, path: str, body: Json | None) -> http.client.HTTPResponse:
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        connection.request(
            "POST" if body else "GET", path, json.dumps(body) if body else None, {"Content-Type": "application/json"}
        )
        response = connection.getresponse()
        if response.status != 200:
            raise RuntimeError(response.read().decode())
        return response

    def call(self, path: str, body: Json | None = None) -> Json:
        return dict(json.load(self.open(path, body)))

    def chat(self, messages: list[Json], max_tokens: int, **fields: Any) -> Timed:
        result = Timed(time.perf_counter())
        for _ in self.pieces(result, messages, max_tokens, fields):
            pass
        return result

    def pieces(self, result: Timed, messages: list[Json], max_tokens: int | None, fields: Json) -> Iterator[str]:
        """Fills in the result as they come. Dropping the iterator hangs up."""
        body = {"messages": messages, "max_tokens": max_tokens, "stream": True}
        with self.open("/v1/chat/completions", body | {"stream_options": {"include_usage": True}} | fields) as lines:
            for line in lines:
                chunk = json.loads(line[6:]) if line.startswith(b"data: {") else {}
                if "error" in chunk:
                    raise RuntimeError(chunk["error"])
                result.usage = chunk.get("usage") or result.usage
                result.exact &= chunk.get("kv", {}).get("exact", True)
                for choice in chunk.get("choices", []):
                    if piece := choice["delta"].get("content") or choice["delta"].get("reasoning_content"):
                        result.times.append(time.perf_counter())
                        result.text += piece
                        yield piece

    def words_of(self, count: int) -> str:
        first = self.dice.randrange(len(self.words))
        return " ".join(self.words[(first + i) % len(self.words)] for i in range(count))

    def text(self, tokens: int) -> str:
        """About so many tokens, which begin unlike any other text."""
        return f"{self.dice.randrange(10**6)} {self.words_of(int(tokens * self.words_per_token))}"

    def settle(self) -> None:
        time.sleep(0.05)
        while self.call("/v1/stats")["requests"]:
            time.sleep(0.02)


def user(text: str) -> Json:
    return {"role": "user", "content": text}


def assistant(text: str) -> Json:
    return {"role": "assistant", "content": text}


def streams(server: Server, args: argparse.Namespace) -> list[Row]:
    def generate(prompts: list[str], length: int, temperature: float) -> list[Timed]:
        fields = server.babble | {"temperature": temperature}
        with ThreadPoolExecutor(len(prompts)) as pool:
            return list(pool.map(lambda text: server.chat([user(text)], length, **fields), prompts))

    def pages() -> Json:
        return dict(server.call("/v1/stats")["totals"]) if "serve" in server.command else {}

    rows: list[Row] = []
    for count in args.streams:
        prompts = [server.text(args.tokens) for _ in range(count)]
        generate(prompts, 1, 0)  # prefills, so that afterwards all streams decode at the same time
        for temperature in args.temperatures:
            before, replies, after = pages(), generate(prompts, args.reply, temperature), pages()
            begin, end = max(reply.times[0] for reply in replies), min(reply.times[-1] for reply in replies)
            pieces = sum(begin < moment <= end for reply in replies for moment in reply.times)
            missed, chosen = (after.get(key, 0) - before.get(key, 0) for key in ("pages_in", "pages_chosen"))
            rows.append(
                {
                    "Streams": f"{count} at temperature {temperature}",
                    "Prompt tokens": replies[0].usage["prompt_tokens"],
                    "Decode in all, tok/s": pieces / (end - begin) if pieces else "they never all ran at once",
                    "Pages missed, %": round(100 * missed / max(1, chosen)),
                }
            )
    return rows


def interrupt(server: Server, args: argparse.Namespace) -> list[Row]:
    waits = []
    with ThreadPoolExecutor(1) as pool:
        long = pool.submit(server.chat, [user(server.text(args.tokens))], 1, **server.babble)
        while wait([long], timeout=1).not_done:
            waits.append(server.chat([user(server.text(50))], 4, **server.babble).wait)
    return [
        long.result().row("the long one"),
        {"Request": "the median short one", "First token, s": statistics.median(waits)},
        {"Request": "the slowest short one", "First token, s": max(waits)},
    ]


def leave_page_cache(files: list[Path]) -> None:
    os.sync()
    for path in files:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def cold_read_speed(files: list[Path]) -> float:
    """In GB/s."""
    leave_page_cache(files)
    began = time.perf_counter()
    with ThreadPoolExecutor(8) as pool:
        size = sum(pool.map(lambda path: len(path.read_bytes()), files))
    return size / (time.perf_counter() - began) / 1e9


def turns(server: Server, args: argparse.Namespace) -> list[Row]:
    messages = [user(server.text(args.tokens))]

    def turn(reply_tokens: int = 4) -> Timed:
        reply = server.chat(messages, reply_tokens, **server.babble)
        messages.extend([assistant(reply.text), user(server.text(180))])
        print(f"a turn took {time.perf_counter() - reply.began:.1f} s", file=sys.stderr)
        return reply

    def turn_when_idle() -> Timed:
        server.settle()
        return turn()

    rows = [turn().row("the first, with nothing cached")]
    _, median, _ = sorted((turn_when_idle() for _ in range(3)), key=lambda reply: reply.wait)
    rows.append(median.row("a turn of 200 new tokens"))
    ended = turn(args.long_reply).times[-1]
    reply = turn_when_idle()
    rows.append(reply.row(f"a turn {reply.began - ended:.1f} s after a reply of {args.long_reply:,} tokens"))
    turn(args.long_reply)
    rows.append(turn().row(f"a turn at once after a reply of {args.long_reply:,} tokens"))
    if "--kv-cache-dir" in server.command:
        server.stop()
        folder = Path(server.command[server.command.index("--kv-cache-dir") + 1])
        files = [path for path in folder.rglob("*") if path.is_file()]
        speed = cold_read_speed(files)
        leave_page_cache(files)
        server.start()
        rows.append(turn().row(f"a turn after a restart, from a disk that reads {speed:.2f} GB/s"))
    return rows


def conversation(server: Server, args: argparse.Namespace) -> list[Row]:
    messages = [{"role": "system", "content": server.text(200)}]
    for _ in range(8):
        messages.append(user(server.text(args.tokens // 16)))
        reply = server.chat(messages, args.tokens // 16, **server.babble)
        messages.append(assistant(reply.text))
        time.sleep(args.pause)
    server.settle()
    cold = server.chat(messages[:-1], 1, cache_prompt=False, **server.babble)
    return [reply.row("turn 8"), cold.row("turn 8, with no cache")]


def documents(server: Server, args: argparse.Namespace) -> list[Row]:
    texts = [server.text(args.tokens // 8) for _ in range(8)]
    server.chat([user("\n\n".join([*texts, server.text(20)]))], 1, **server.babble)
    rows = []
    for name, order in {"reversed": texts[::-1], "interleaved": texts[1::2] + texts[::2]}.items():
        server.settle()
        messages = [user("\n\n".join([*order, server.text(20)]))]
        moved = server.chat(messages, 1, **server.babble)
        server.settle()
        cold = server.chat(messages, 1, cache_prompt=False, cache_salt="cold", **server.babble)
        rows += [moved.row(name), cold.row(f"{name}, with no cache")]
    return rows


def delegation(server: Server, args: argparse.Namespace) -> list[Row]:
    chats = [[user(server.text(args.tokens // share))] for share in (1, 10, 10, 10)]
    rows = [server.chat(chats[0], 1, **server.babble).row("the long one, alone")]
    for turn in (1, 2):
        with ThreadPoolExecutor(len(chats)) as pool:
            replies = list(pool.map(lambda chat: server.chat(chat, args.reply, **server.babble), chats))
        for number, (chat, reply) in enumerate(zip(chats, replies, strict=True), 1):
            rows.append(reply.row(f"turn {turn} of conversation {number}") | {"Decode, tok/s": reply.speed})
            chat += [assistant(reply.text), user(server.text(180))]
    return rows


def agent(server: Server, args: argparse.Namespace) -> list[Row]:
    """For a model that reasons and calls a tool in every reply, such as a scripted one."""
    tools = [
        {"name": f"tool_{i}", "description": server.text(200), "input_schema": {"type": "object"}} for i in range(10)
    ]
    system, new = server.text(args.tokens), 0

    def count(text: str) -> int:
        return len(server.call("/tokenize", {"content": text})["tokens"])

    def ask(messages: list[Json], **fields: Any) -> Json:
        billing = f"x-anthropic-billing-header: cch={server.dice.randrange(10**5)};"
        blocks = [{"type": "text", "text": text} for text in (billing, system)]
        body = {
            "system": blocks,
            "tools": tools,
            "messages": messages,
            "max_tokens": 4096,
            "thinking": {"type": "adaptive"},
        }
        reply = server.call("/v1/messages", body | fields)
        server.settle()
        return reply

    before = server.call("/v1/stats")["totals"]["read_tokens"]
    messages = [user(server.text(100))]
    for turn in range(30):
        reply = ask(messages)
        new += reply["usage"]["output_tokens"] + (reply["usage"]["input_tokens"] if turn == 0 else 0)
        # The reasoning is dropped, and the arguments come back in another order.
        blocks = [block for block in reply["content"] if block["type"] != "thinking"]
        calls = [block for block in blocks if block["type"] == "tool_use"]
        for call in calls if turn % 3 == 0 else []:
            call["input"] = dict(reversed(call["input"].items()))
        texts = [server.text(server.dice.randrange(100, 1500)) for _ in calls] + [server.text(100)] * (turn % 5 == 4)
        results = [
            {"type": "tool_result", "tool_use_id": c["id"], "content": t} for c, t in zip(calls, texts, strict=False)
        ]
        results += [{"type": "text", "text": text} for text in texts[len(calls) :]]
        messages += [{"role": "assistant", "content": blocks}, {"role": "user", "content": results}]
        new += sum(map(count, texts)) if turn < 29 else 0
        if turn % 3 == 1:  # a title, or a sub-agent with the same system prompt and tools
            task = server.text(300)
            side = ask([user(task)], **({} if turn % 2 else {"system": "", "tools": []}))
            new += count(task) + side["usage"]["output_tokens"]
    prefilled = server.call("/v1/stats")["totals"]["read_tokens"] - before
    return [{"Turns": 30, "Tokens prefilled": prefilled, "New text and replies": new, "Ratio": prefilled / new}]


BENCHMARKS: dict[str, Callable[[Server, argparse.Namespace], list[Row]]] = {
    each.__name__: each for each in (streams, interrupt, turns, conversation, documents, delegation, agent)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmarks", nargs="+", choices=BENCHMARKS)
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--tokens", type=int, default=2048, help="of each prompt, or of the whole conversation")
    parser.add_argument("--streams", type=int, nargs="+", default=[1])
    parser.add_argument("--temperatures", type=float, nargs="+", default=[1], help="higher ones vary the queries more")
    parser.add_argument("--reply", type=int, default=256, help="tokens that each stream generates")
    parser.add_argument("--long-reply", type=int, default=2000, help="tokens of the long replies in `turns`")
    parser.add_argument("--pause", type=float, default=2, help="seconds between the turns of a conversation")
    parser.add_argument("--text", type=Path, default=DEFAULT_TEXT, help="to draw prompts from")
    parser.add_argument("--hardware", default=report.processor(), help="for --save: what the server runs on")
    parser.add_argument("--model", default="as the command names", help="for --save: the model and its kind")
    report.add_flags(parser)
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    args = parser.parse_args(sys.argv[1:split])
    if not sys.argv[split + 1 :]:
        parser.error("give the server's command after --")
    server = Server(sys.argv[split + 1 :], args.port, args.text.read_text().split())
    try:
        for name in args.benchmarks:
            rows = BENCHMARKS[name](server, args)
            report.publish(args, f"serve-{name}", rows, hardware=args.hardware, model=args.model)
    finally:
        server.stop()


if __name__ == "__main__":
    main()
