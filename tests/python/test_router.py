"""Two servers behind sglang-router, started as docs/many-servers.md says."""

import http.client
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from programs import Tidepool
from servers import Server, cached, eventually, user

ROOT = Path(__file__).parents[2]


class Router(Server):
    def __init__(self):
        manual = (ROOT / "docs/many-servers.md").read_text().replace("\\\n", "")
        (line,) = re.findall(r"^python (-m .*)", manual, re.MULTILINE)
        self.process = subprocess.Popen([sys.executable, *line.split(), "--log-level", "error"], stdout=sys.stderr)
        self.port = 8000

    def __exit__(self, *exception):
        self.process.kill()

    def healthy(self):
        try:
            return sum(worker["is_healthy"] for worker in self.json("/workers")["workers"])
        except ConnectionError:
            assert self.process.poll() is None
            return 0


def scenario(build, model, folder):
    """Runs in a network of its own, where the manual's ports are free."""

    def start(port):
        return Server(Tidepool(Path(build), "cpu"), model, "--port", port, "--kv-cache-dir", folder, "--threads", 1)

    with start(8001) as one, start(8002) as other, Router() as router:
        eventually(lambda: router.healthy() == 2)
        servers, conversations = [one, other], {name: [user(f"{name} " * 300)] for name in "abcdef"}

        def turn(name):
            """Its reply, and which server wrote that."""
            living = [server for server in servers if server.process.poll() is None]
            before = [server.stats()["totals"]["written_tokens"] for server in living]
            reply = router.chat(conversations[name], model="scripted", max_tokens=4)
            conversations[name] += [reply["choices"][0]["message"], user("Go on.")]
            after = [server.stats()["totals"]["written_tokens"] for server in living]
            return reply, next(server for server, a, b in zip(living, before, after, strict=True) if b > a)

        homes = {name: turn(name)[1] for name in conversations}
        for name in [*conversations] * 2:
            reply, server = turn(name)
            assert server is homes[name] and cached(reply) >= 600

        doomed = homes["a"]
        spared = other if doomed is one else one
        eventually(lambda: len(list(Path(folder).rglob("*.chunk"))) >= 9 * len(conversations))
        body = {"model": "scripted", "messages": conversations["a"], "max_tokens": 30000}
        lost, kept = router.events("/v1/chat/completions", body), spared.events("/v1/chat/completions", body)
        next(lost), next(kept)
        doomed.process.kill()
        doomed.process.wait()
        with pytest.raises((http.client.IncompleteRead, ConnectionError, StopIteration)):
            while next(lost)[1] != "[DONE]":
                pass
        assert "choices" in json.dumps([next(kept) for _ in range(50)][-1])
        kept.close()
        for name in conversations:
            reply, server = turn(name)
            assert server is spared and cached(reply) >= 576


def test_conversations_stay_with_their_server_and_survive_its_death(offline, build_dir, scripted_model, tmp_path):
    model = scripted_model("in, ", "out, ", loop=True)
    command = [*offline, sys.executable, __file__, build_dir, model, tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600, env={"PATH": os.environ["PATH"]})
    assert result.returncode == 0, result.stderr[-3000:]


if __name__ == "__main__":
    scenario(*sys.argv[1:])
