"""Every place at which a server allocates, starts a thread or calls the disk fails once.

The request that a fault meets may fail. The next one must be right, unless the server has exited with an error.
"""

import contextlib
import http.client
import itertools
import json
import subprocess
import time

import pytest

import stored_caches
from faults import Faults
from servers import CHAT, MESSAGES, Server, user

# The queue has so few places that any which faults lose are soon missed. Memory holds two of the documents.
FLAGS = ("--threads", 2, "--max-ctx", 384, "--live-tokens", 384, "--parallel", 1, "--max-queue", 3)
PATIENCE = 60  # seconds, after which the server counts as hung
# How many frames tell places apart. Those of an allocation begin with malloc and operator new.
FRAMES = {"allocation": 5, "thread": 12, "disk": 12}
GREEDY = {"max_tokens": 3, "temperature": 0}
DOCUMENT = stored_caches.text("unpaged")
SALTS = "abcd"
SCHEMA = {"type": "json_object", "schema": {"type": "array", "items": {"type": "integer"}}}
VARYING = {"id", "created", "timings", "usage", "seed"}


def new_document(number):
    return "/v1/completions", {"prompt": DOCUMENT, "cache_salt": str(number)} | GREEDY


def stored_document(number):
    return "/v1/completions", {"prompt": DOCUMENT, "cache_salt": SALTS[number % len(SALTS)]} | GREEDY


def stream(_):
    return MESSAGES, {"messages": [user(DOCUMENT)], "stream": True} | GREEDY


def constrained_choices(_):
    return CHAT, {"messages": [user("Hi")], "response_format": SCHEMA, "n": 2, "logprobs": True} | GREEDY


REQUESTS = (new_document, stored_document, stream, constrained_choices)


def parse(text):
    return json.loads(text, object_hook=lambda fields: {key: fields[key] for key in fields.keys() - VARYING})


class Trial:
    """A server, and after it has exited the next one, on the same disk cache."""

    def __init__(self, programs, folder):
        self.faults = Faults(programs.build_dir, folder)
        self.arguments = (programs, stored_caches.write_model("hybrid", folder), "--kv-cache-dir", folder / "cache")
        self.exits = 0
        self.start()

    def start(self):
        self.server = Server(*self.arguments, *FLAGS, env=self.faults.environment)

    def ask(self, path, body=None):
        """The answer without what varies, or None if the server says that it failed or breaks off."""
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.server.port, timeout=PATIENCE)) as client:
            try:
                client.request("POST" if body else "GET", path, body and json.dumps(body))
                response = client.getresponse()
                text = response.read().decode()
            except (ConnectionError, http.client.IncompleteRead):
                return None
        if response.status >= 500 or "event: error" in text:
            return None
        assert response.status == 200, text
        if not text.startswith("event:"):
            return parse(text)
        events = [parse(line[6:]) for line in text.splitlines() if line.startswith("data: ")]
        return "".join(event.get("delta", {}).get("text", "") for event in events), events[-2:]

    def await_background_work(self):
        time.sleep(0.01)
        while self.faults.pending() and (self.ask("/v1/stats") or {}).get("requests"):
            time.sleep(0.01)

    def check(self, request, wanted):
        if (answer := self.ask(*request)) is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.server.process.wait(PATIENCE)
            assert self.server.process.returncode == 1 and "error: " in self.server.log()[-2000:]
            self.exits += 1
            self.start()
            answer = self.ask(*request)
        assert answer == wanted

    def fail_everywhere(self, kind, request, wanted):
        """Until the request has met no new place with any of the salts."""
        numbers, quiet = itertools.count(self.faults.injected()), 0
        while quiet < len(SALTS):
            before = self.faults.injected()
            self.faults.fail_new_site(kind, FRAMES[kind])
            answer = self.ask(*request(next(numbers)))
            if self.faults.pending():
                self.await_background_work()
            self.faults.cancel()
            assert answer in (wanted, None)
            self.check(request(next(numbers)), wanted)
            quiet = 0 if self.faults.injected() > before else quiet + 1


@pytest.mark.parametrize("kind", FRAMES)
def test_after_any_fault_a_server_answers_rightly_or_has_exited(on_cpu, tmp_path, kind):
    trial = Trial(on_cpu, tmp_path)
    try:
        for request in REQUESTS:
            wanted = trial.ask(*request(0))
            assert wanted
            trial.fail_everywhere(kind, request, wanted)
        trial.server.process.terminate()
        assert trial.server.process.wait(PATIENCE) == 0
    finally:
        trial.server.process.kill()
        print(f"{trial.faults.injected()} faults, {trial.exits} exits. The log ends:\n{trial.server.log()[-6000:]}")
    assert trial.faults.injected(kind) > 0
    assert kind == "allocation" or trial.exits == 0
    assert subprocess.run([on_cpu.build_dir / "tidepool", "cache", "verify", tmp_path / "cache"]).returncode == 0
